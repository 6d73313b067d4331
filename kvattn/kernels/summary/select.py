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
from kvattn.kernels.summary.views import TILE, Scores, in_turn, part_mass, plane_start, scatter
from kvattn.kernels.tiles import softmax
from kvattn.kernels.tiles.picks import OUTGROWN, Picks, picks_start
from kvattn.kernels.tiles.softmax import LN_2, NEVER
from kvattn.kernels.tiles.visibility import Request

# Blocks in registers at a time. Lengths are on the device, so the kernel has both sizes and chooses there.
_SMALL, _LARGE = tl.constexpr(2048), tl.constexpr(8192)
_OPTIONS = Options(num_warps=16)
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


class _Cut(NamedTuple):
    """A block is in if its key is at least `high`. So are the first `ties` of those from `low` up to that."""

    low: tl.tensor
    high: tl.tensor
    ties: tl.tensor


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
    read_early(V.overlap)
    rank = scores.first + row
    request, number, _, kind, first_part, parts = read_live(work, tl.maximum(rank, 0))
    live = (rank >= 0) & (rank < header(work, records.LIVE_COUNT))
    await_inputs(V.overlap)
    if not live:
        return
    back = 0
    if V.sparse_len > 1:  # the pieces that were scored are its request's last token's
        number //= V.sparse_len
        lives = header(work, records.LIVE_COUNT)
        while (rank + back + 1 < lives) & (read_live(work, rank + back + 1).number // V.sparse_len == number):
            back += 1
        if not in_turn(scores, row + back, V):
            return
        last = read_live(work, rank + back)
        first_part, parts = last.first_part, last.parts

    keys = plane_start(scores, row, kv_head, V.group, V).to(tl.pointer_type(tl.int32))
    window = tl.maximum(request.kv_len - budget.local_window, 0) // V.block_size
    pages, entries = matrix_row(table, request.index), picks_start(picks, rank, kv_head, V)
    blocks = tl.cdiv(request.kv_len, V.block_size)
    own = _Listing(request, number, row, kv_head, blocks, window, keys, pages, entries + 1, back)
    length = tl.full([], NONE, tl.int32)
    if given is not None:
        if kind != records.DENSE:
            length = tl.full([], OUTGROWN, tl.int32)
            if number < given.requests:
                _mark_given(own, given)
                length = _list_blocks(own, _load_keys(own, 0, _SMALL), _Cut(1, 1, 0), None, V)
    elif kind == records.SPARSE:
        whole = _whole_masses(scores, first_part, parts, back, kv_head, sinks, V)
        if own.blocks <= _SMALL:
            length = _list_best(own, scores, whole, budget, report, V, _SMALL)
        else:
            length = _list_best(own, scores, whole, budget, report, V, _LARGE)
        if report is not None:
            _report_skipped(own, scores, report, V)
    elif report is not None:
        for start in range(0, tl.where(own.blocks <= budget.blocks, own.blocks, 0), _SMALL):
            block = start + tl.arange(0, _SMALL)
            tl.store(_report_start(own, report, V) + block, block, (block < own.blocks) & (own.back == 0))
    tl.store(entries, length)


@triton.jit
def _whole_masses(
    scores: Scores,
    first_part: tl.tensor,
    parts: tl.tensor,
    back: tl.tensor,
    kv_head: tl.tensor,
    sinks: Sinks,
    V: tl.constexpr,
) -> tl.tensor:
    """The log2 of the mass of each query head in the group, from those of the pieces that were scored."""
    GROUP: tl.constexpr = triton.next_power_of_2(V.group)
    head = kv_head * V.group + tl.minimum(tl.arange(0, GROUP), V.group - 1)[None, :]
    part, mass = tl.arange(0, 32)[:, None], softmax.no_mass([32, GROUP])
    if sinks is not None:
        mass = softmax.add_mass(mass, tl.where(part == 0, load_sinks(sinks, head) / LN_2, NEVER))
    start = 0
    while start < parts:  # a `for` would be unrolled, and this nearly always runs once
        at = part_mass(scores, first_part + start + part, back, head, V)
        mass = softmax.add_mass(mass, tl.load(at, start + part < parts, other=NEVER))
        start += 32
    return softmax.log_mass(mass)


@triton.jit
def _list_best(
    own: _Listing,
    scores: Scores,
    whole: tl.tensor,
    budget: Budget,
    report: Report,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The first `CHUNK` keys stay in registers. Only a longer request goes through memory for the rest."""
    first = _rank_blocks(own, scores, whole, tl.arange(0, CHUNK), V)
    least, most = _bounds(first)
    if CHUNK == _LARGE:
        for start in range(CHUNK, own.blocks, _SMALL):
            keys = _rank_blocks(own, scores, whole, start + tl.arange(0, _SMALL), V)
            _store_keys(own, start, keys)
            tl.debug_barrier()
            low, high = _bounds(keys)
            least, most = tl.minimum(least, low), tl.maximum(most, high)
    return _list_blocks(own, first, _find_cut(own, first, budget.blocks, least, most + 1), report, V)


@triton.jit
def _rank_blocks(own: _Listing, scores: Scores, whole: tl.tensor, block: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A block's key is its share of each query head's attention, added up over the group."""
    HEADS: tl.constexpr = min(whole.shape[0], 2 * _LARGE // block.shape[0])  # more would spill registers
    shares = tl.zeros(block.shape, tl.float32)
    for first in range(0, V.group, HEADS):
        member = first + tl.arange(0, HEADS)[:, None]
        masses = _load_masses(own, scores, block[None, :], member, V)
        total = tl.sum(tl.where(member == tl.arange(0, whole.shape[0])[None, :], whole[None, :], 0.0), 1)
        shares += tl.sum(tl.exp2(masses - total[:, None]), 0)
    keys = tl.minimum(shares.to(tl.int32, bitcast=True) & 0x7FFFFFFF, _FORCED - 1)  # which tames NaN
    return tl.where((block > 0) & (block < own.window), keys, tl.where(block < own.blocks, _FORCED, -1))


@triton.jit
def _bounds(keys: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The least and the greatest of the keys that are not forced.

    One maximum over keys and their negatives would save a reduction, but seems miscompiled for sm_90 by Triton 3.6.
    """
    return tl.min(tl.where(keys < 0, _FORCED, keys)), tl.max(tl.where(keys == _FORCED, 0, keys))


@triton.jit
def _find_cut(own: _Listing, first: tl.tensor, wanted: tl.tensor, low: tl.tensor, high: tl.tensor) -> _Cut:
    """Narrow the bounds until exactly `wanted` keys pass, or only equal keys are left to choose among.

    The log of the count is nearly linear in the key, so interpolating takes a third fewer rounds than bisecting.
    """
    CHUNK: tl.constexpr = first.shape[0]
    forced = 1 + own.blocks - own.window
    passed, reached = forced, own.blocks  # how many keys are at least `high`, and at least `low`
    while (passed < wanted) & (high - low > 1):
        far = _rough_log(reached - forced)
        fraction = (far - _rough_log(wanted - forced)) / (far - _rough_log(passed - forced))
        step = (tl.minimum(tl.maximum(fraction, 1 / 16), 15 / 16) * (high - low)).to(tl.int32)
        middle = low + tl.maximum(step, 1)
        counts = (first >= middle).to(tl.int32)
        if CHUNK == _LARGE:
            for start in range(CHUNK, own.blocks, CHUNK):
                counts += _load_keys(own, start, CHUNK) >= middle
        count = tl.sum(counts)
        fits = count <= wanted
        low, reached = tl.where(fits, low, middle), tl.where(fits, reached, count)
        high, passed = tl.where(fits, middle, high), tl.where(fits, count, passed)
    return _Cut(low, high, wanted - passed)


@triton.jit
def _rough_log(count: tl.tensor) -> tl.tensor:
    """A float's bits rise as its logarithm does."""
    return ((count + 1).to(tl.float32).to(tl.int32, bitcast=True) - 0x3F800000).to(tl.float32)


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
def _list_blocks(own: _Listing, first: tl.tensor, cut: _Cut, report: Report, V: tl.constexpr) -> tl.tensor:
    """Write the list, and return how many keys are in it."""
    CHUNK: tl.constexpr = first.shape[0]
    PER_PAGE: tl.constexpr = V.page_size // V.block_size
    listed, ties, keys = 0, cut.ties, first
    for start in range(0, own.blocks, CHUNK):
        if start > 0:
            keys = _load_keys(own, start, CHUNK)
        if ties > 0:
            tied = (keys >= cut.low) & (keys < cut.high)
            keys = tl.where(tied & (tl.cumsum(tied.to(tl.int32)) <= ties), cut.high, keys)
            ties -= tl.sum(tied.to(tl.int32))
        block, kept = start + tl.arange(0, CHUNK), keys >= cut.high
        entry = tl.load(own.pages + block // PER_PAGE, kept, other=-1)
        if PER_PAGE > 1:
            entry = tl.where(entry.to(tl.uint32) < 2**31 // PER_PAGE, entry * PER_PAGE + block % PER_PAGE, -1)
        place = tl.where(kept, listed - 1 + tl.cumsum(kept.to(tl.int32)), -1)
        scatter(own.entries + place, entry, place >= 0, V)
        listed += tl.sum(kept.to(tl.int32))
        if report is not None:
            scatter(_report_start(own, report, V) + place, block, (place >= 0) & (own.back == 0), V)
            _store_keys(own, start, kept.to(tl.int32))
    return own.request.kv_len - (own.blocks - listed) * V.block_size


@triton.jit
def _report_skipped(own: _Listing, scores: Scores, report: Report, V: tl.constexpr) -> None:
    """By now the keys say which blocks were kept."""
    tl.debug_barrier()
    for member in range(V.group):
        mass = softmax.no_mass([_SMALL])
        for start in range(0, own.blocks, _SMALL):
            masses = _load_masses(own, scores, start + tl.arange(0, _SMALL), member, V)
            mass = softmax.add_mass(mass, tl.where(_load_keys(own, start, _SMALL) == 0, masses, NEVER))
        token = own.request.first_token
        at = report.skipped + token.to(tl.int64) * V.q_heads + own.kv_head * V.group + member
        tl.store(at, softmax.log_mass(mass) * LN_2, token < report.tokens)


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
