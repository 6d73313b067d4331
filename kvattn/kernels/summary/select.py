"""Lists the blocks that each KV head of each request attends: the best by score, or the caller's own.

Either way, every block gets an integer key, and those whose keys pass a threshold are listed in order. So a
block is listed once, and the unfinished one is last: to the decode kernel, the list is a short block table.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options, Stride, launch
from kvattn.kernels.runtime.overlap import await_inputs, read_early
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Matrix, Pointer, Sinks, load_sinks, matrix_row
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.batch import Budget
from kvattn.kernels.schedule.records import NONE, Schedule, header, read_live
from kvattn.kernels.summary.views import TILE, Scores, in_turn, plane_start
from kvattn.kernels.tiles import ranking, softmax
from kvattn.kernels.tiles.picks import OUTGROWN, Picks, picks_start
from kvattn.kernels.tiles.ranking import Cut, scatter
from kvattn.kernels.tiles.softmax import LN_2, NEVER
from kvattn.kernels.tiles.visibility import Request

# Blocks in registers at a time. Lengths are on the device, so the kernel has both sizes and chooses there.
_SMALL, _LARGE = tl.constexpr(2048), tl.constexpr(8192)
_OPTIONS = Options(num_warps=16)  # the most that leave each thread four keys, as `ranking.py` needs
_FORCED = tl.constexpr(0x7F800001)  # above any key, which is the bits of a share


class Given(NamedTuple):
    """The caller's blocks: int32 `[requests, kv_heads, count]`."""

    data: Pointer
    request_stride: Stride
    head_stride: Stride
    requests: int
    count: int  # type: ignore[assignment]


class Report(NamedTuple):
    """See `providers.base.Selection`."""

    blocks: Pointer
    skipped: Pointer
    tokens: int
    count: int  # type: ignore[assignment]


class _Listing(NamedTuple):
    """One KV head of one request."""

    request: Request
    number: tl.tensor  # its place in the metadata
    row: tl.tensor  # of the scores
    kv_head: tl.tensor
    blocks: tl.tensor
    window: tl.tensor  # the first block of the local window
    keys: tl.tensor  # room for its blocks' keys
    pages: tl.tensor  # its row of the block table
    entries: tl.tensor  # where its list goes
    back: tl.tensor  # the drafts after it. Only a request's last token reports its blocks.


def select(
    gpu: Gpu,
    v: Variant,
    work: Schedule,
    table: Matrix,
    budget: Budget,
    scores: Scores,
    picks: Picks,
    sinks: Sinks | None,
    given: Given | None,
    report: Report | None,
) -> None:
    """`work` is the schedule for scoring. Unless blocks are `given`, this must follow `score`."""
    arguments = work, table, budget, scores, picks, sinks, given, report
    launch(_select, gpu, (v.kv_heads, scores.rows, 1), _OPTIONS, *arguments, v)


@triton.jit
def _select(
    work: Schedule,
    table: Matrix,
    budget: Budget,
    scores: Scores,
    picks: Picks,
    sinks: Sinks,
    given: Given,
    report: Report,
    V: tl.constexpr,
) -> None:
    kv_head, row = tl.program_id(0), tl.program_id(1)
    rank = scores.first + row
    read_early(V.overlap)
    # With nothing to do, a waiting program would only keep decode from its processor.
    if given is None and report is None and (kv_head + row > 0) & (header(work, records.CHAINS) == 0):
        return
    request, number, _, kind = read_live(work, tl.maximum(rank, 0))
    live = (rank >= 0) & (rank < header(work, records.LIVE_COUNT))
    await_inputs(V.overlap)
    if not live:
        return
    back = 0
    if V.sparse_len > 1:  # a turn has all of a request's tokens, or none
        number //= V.sparse_len
        lives = header(work, records.LIVE_COUNT)
        while (rank + back + 1 < lives) & (read_live(work, rank + back + 1).number // V.sparse_len == number):
            back += 1
        if not in_turn(scores, row + back, V):
            return

    keys = plane_start(scores, row, kv_head, V.group, V).to(tl.pointer_type(tl.int32))
    window = tl.maximum(request.kv_len - budget.local_window, 0) // V.block_size
    pages, entries = matrix_row(table, request.index), picks_start(picks, rank, kv_head, V)
    blocks = tl.cdiv(request.kv_len, V.block_size)
    own = _Listing(request, number, row, kv_head, blocks, window, keys, pages, entries, back)
    if given is not None:
        length = tl.full([], NONE, tl.int32)
        if kind != records.DENSE:
            length = tl.full([], OUTGROWN, tl.int32)
            if number < given.requests:
                _mark_given(own, given)
                listed = _list_blocks(own, _load_keys(own, 0, _SMALL), Cut(blocks * 0, blocks * 0), None, V)
                length = request.kv_len - (blocks - listed) * V.block_size
        tl.store(picks.lengths + rank * V.kv_heads + kv_head, length)  # type: ignore[attr-defined]
    elif kind == records.SPARSE:
        bins = ranking.reserve_bins(V)
        if own.blocks <= _SMALL:
            _list_best(own, scores, sinks, bins, budget, report, V, _SMALL)
        else:
            _list_best(own, scores, sinks, bins, budget, report, V, _LARGE)
        if report is not None:
            _report_skipped(own, scores, report, V)
    elif report is not None:
        for start in range(0, tl.where(own.blocks <= budget.blocks, own.blocks, 0), _SMALL):
            block = start + tl.arange(0, _SMALL)
            tl.store(_report_start(own, report, V) + block, block, (block < own.blocks) & (own.back == 0))


@triton.jit
def _list_best(
    own: _Listing,
    scores: Scores,
    sinks: Sinks,
    bins: tl.tensor,
    budget: Budget,
    report: Report,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """The first `CHUNK` keys stay in registers. Only a longer request goes through memory for the rest."""
    first, more = _rank_blocks(own, scores, sinks, V, CHUNK), own.keys if CHUNK == _LARGE else None
    cut = ranking.find_cut(bins, first, more, tl.cdiv(own.blocks, TILE) * TILE, budget.blocks, V, SIGNED=False)
    _list_blocks(own, first, cut, report, V)


@triton.jit
def _rank_blocks(own: _Listing, scores: Scores, sinks: Sinks, V: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """A block's key is its share of each query head's attention, added up over the group.

    The sums' order depends on the request alone, so neither drafts nor neighbours change its choice.
    """
    HEADS: tl.constexpr = min(triton.next_power_of_2(V.group), 4)  # more would spill registers
    block, shares = tl.arange(0, CHUNK), tl.zeros([CHUNK], tl.float32)
    for first in range(0, V.group, HEADS):
        member = first + tl.arange(0, HEADS)[:, None]
        whole = tl.full(member.shape, NEVER, tl.float32)  # the log2 of each head's mass
        if sinks is not None:
            whole = load_sinks(sinks, own.kv_head * V.group + tl.minimum(member, V.group - 1)) / LN_2
        if CHUNK == _LARGE:
            for start in range(CHUNK, own.blocks, CHUNK):
                whole = _weigh(_load_masses(own, scores, start + block[None, :], member, V), whole)[2]
        weights, top, whole = _weigh(_load_masses(own, scores, block[None, :], member, V), whole)
        whole = softmax.or_zero(whole)
        shares += tl.sum(weights * tl.exp2(top - whole), 0)
        if CHUNK == _LARGE:
            for start in range(CHUNK, own.blocks, CHUNK):
                later = tl.sum(tl.exp2(_load_masses(own, scores, start + block[None, :], member, V) - whole), 0)
                if first > 0:
                    later += _load_keys(own, start, CHUNK).to(tl.float32, bitcast=True)
                so_far = later.to(tl.int32, bitcast=True)
                _store_keys(own, start, tl.where(first + HEADS < V.group, so_far, _key(own, start + block, later)))
                tl.debug_barrier()
    return _key(own, block, shares)


@triton.jit
def _weigh(masses: tl.tensor, whole: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add blocks to each head's `whole`. First return their weights, and the mass that has a weight of 1."""
    top = tl.maximum(tl.max(masses, 1, keep_dims=True), whole)
    weights = tl.exp2(masses - softmax.or_zero(top))
    total = tl.sum(weights, 1, keep_dims=True) + tl.exp2(whole - softmax.or_zero(top))
    return weights, top, top + tl.log2(total)


@triton.jit
def _key(own: _Listing, block: tl.tensor, shares: tl.tensor) -> tl.tensor:
    keys = tl.minimum(shares.to(tl.int32, bitcast=True) & 0x7FFFFFFF, _FORCED - 1)  # which tames NaN
    return tl.where((block > 0) & (block < own.window), keys, tl.where(block < own.blocks, _FORCED, -1))


@triton.jit
def _mark_given(own: _Listing, given: Given) -> None:
    for start in range(0, own.blocks, _SMALL):
        block = start + tl.arange(0, _SMALL)
        _store_keys(own, start, ((block >= own.window) & (block < own.blocks)).to(tl.int32))
    tl.debug_barrier()
    row = given.data + own.number.to(tl.int64) * given.request_stride + own.kv_head * given.head_stride
    for start in range(0, given.count, _SMALL):
        index = start + tl.arange(0, _SMALL)
        chosen = tl.load(row + index, index < given.count, other=-1)
        tl.store(own.keys + chosen, 1, (chosen >= 0) & (chosen < own.blocks))
    tl.debug_barrier()


@triton.jit
def _list_blocks(own: _Listing, first: tl.tensor, cut: Cut, report: Report, V: tl.constexpr) -> tl.tensor:
    """Write the list, and return how many blocks are in it."""
    CHUNK: tl.constexpr = first.shape[0]
    PER_PAGE: tl.constexpr = V.page_size // V.block_size
    listed, keys = 0, first
    for start in range(0, own.blocks, CHUNK):
        if start > 0:
            keys = _load_keys(own, start, CHUNK)
        block = start + tl.arange(0, CHUNK)
        kept, cut = ranking.keep(keys, cut, V)
        entry = tl.load(own.pages + block // PER_PAGE, kept, other=-1)
        if PER_PAGE > 1:
            entry = tl.where(entry.to(tl.uint32) < 2**31 // PER_PAGE, entry * PER_PAGE + block % PER_PAGE, -1)
        place, count = ranking.number(kept, V)
        scatter(own.entries + listed + place, entry, kept, V)
        if report is not None:
            scatter(_report_start(own, report, V) + listed + place, block, kept & (own.back == 0), V)
            _store_keys(own, start, kept.to(tl.int32))
        listed += count
    return listed


@triton.jit
def _report_skipped(own: _Listing, scores: Scores, report: Report, V: tl.constexpr) -> None:
    """By now the keys say which blocks were kept."""
    tl.debug_barrier()
    for member in range(V.group):
        whole = tl.full([1, 1], NEVER, tl.float32)
        for start in range(0, own.blocks, _SMALL):
            masses = _load_masses(own, scores, start + tl.arange(0, _SMALL), member, V)
            whole = _weigh(tl.where(_load_keys(own, start, _SMALL) == 0, masses, NEVER)[None, :], whole)[2]
        token = own.request.first_token
        at = report.skipped + token.to(tl.int64) * V.q_heads + own.kv_head * V.group + member
        tl.store(at, tl.max(whole) * LN_2, token < report.tokens)


@triton.jit
def _report_start(own: _Listing, report: Report, V: tl.constexpr) -> tl.tensor:
    return report.blocks + (own.number * V.kv_heads + own.kv_head).to(tl.int64) * report.count


@triton.jit
def _load_masses(own: _Listing, scores: Scores, block: tl.tensor, member: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Planes are written in whole tiles, so that loads can be vectors. The last block is not scored."""
    written = (block < tl.cdiv(own.blocks - 1, TILE) * TILE) & (member < V.group)
    at = plane_start(scores, own.row, own.kv_head, member, V) + block
    return tl.load(at, written, other=NEVER, eviction_policy="evict_first")  # L2 was keeping them only for this


@triton.jit
def _load_keys(own: _Listing, start: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    block = start + tl.arange(0, CHUNK)
    return tl.load(own.keys + block, block < tl.cdiv(own.blocks, TILE) * TILE, other=-1)


@triton.jit
def _store_keys(own: _Listing, start: tl.tensor, keys: tl.tensor) -> None:
    block = start + tl.arange(0, keys.shape[0])
    tl.store(own.keys + block, keys, block < tl.cdiv(own.blocks, TILE) * TILE)
