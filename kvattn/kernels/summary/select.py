"""Lists the blocks that each KV head of each request attends: the best by score, or the caller's own.

Either way, every block gets an integer key, and those whose keys pass a threshold are listed in order. So a
block is listed once, and the unfinished one is last: to the decode kernel, the list is a short block table.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels import records, softmax
from kvattn.kernels.attention import Inputs
from kvattn.kernels.gpu import Gpu
from kvattn.kernels.launch import Options, Stride, await_inputs, launch
from kvattn.kernels.picks import OUTGROWN, Picks, picks_start
from kvattn.kernels.records import NONE, Budget, Request, Schedule, header, read_details, read_request, record
from kvattn.kernels.softmax import LN_2, NEVER
from kvattn.kernels.summary.views import TILE, Scores, masses_start, plane_start
from kvattn.kernels.variant import Variant
from kvattn.kernels.views import Matrix, Pointer, matrix_row

_CHUNK = tl.constexpr(4096)  # blocks in registers at a time
_TILES = tl.constexpr(_CHUNK.value // TILE.value)
_OPTIONS = Options(num_warps=16)
_INFINITY = tl.constexpr(0x7F800000)  # as a key, which is a share's bits; a forced block has one more


class Given(NamedTuple):
    """The caller's blocks: int32 `[requests, kv_heads, count]`."""

    data: Pointer
    request_stride: Stride
    head_stride: Stride
    requests: int
    count: int  # type: ignore[assignment]


class Report(NamedTuple):
    """See `providers.base.Report`."""

    blocks: Pointer
    skipped: Pointer
    tokens: int


class _Job(NamedTuple):
    """One KV head of one request."""

    request: Request
    row: tl.tensor  # of the scores
    kv_head: tl.tensor
    keys: tl.tensor  # where its blocks' keys are kept
    blocks: tl.tensor
    window: tl.tensor  # the first block of the local window


class _Cut(NamedTuple):
    """A block is in if its key is at least `high`. So are the first `ties` of those from `low` up to that."""

    low: tl.tensor
    high: tl.tensor
    ties: tl.tensor


def select(
    gpu: Gpu,
    v: Variant,
    inputs: Inputs,
    budget: Budget,
    scores: Scores,
    picks: Picks,
    sinks: Pointer | None,
    given: Given | None,
    report: Report | None,
) -> None:
    """Unless blocks are `given`, this must follow `score`."""
    arguments = inputs.schedule, inputs.table, budget, scores, picks, sinks, given, report
    launch(_select, gpu, (v.kv_heads, scores.rows, 1), _OPTIONS, *arguments, v)


@triton.jit
def _select(
    schedule: Schedule,
    table: Matrix,
    budget: Budget,
    scores: Scores,
    picks: Picks,
    sinks: tl.tensor,
    given: Given,
    report: Report,
    V: tl.constexpr,
) -> None:
    if given is not None:  # otherwise the scoring kernel has already waited for the schedule
        await_inputs(V.overlap)
    kv_head, row = tl.program_id(0), tl.program_id(1)
    at = record(schedule, records.LIVE, row)
    request, live = read_request(at), row < header(schedule, records.LIVE_COUNT)
    _, _, kind, _ = read_details(at)
    await_inputs(V.overlap)
    if not live:
        return

    keys = plane_start(scores, row, kv_head, V.group, V).to(tl.pointer_type(tl.int32))
    window = tl.maximum(request.kv_len - budget.local_window, 0) // V.block_size
    job = _Job(request, row, kv_head, keys, tl.cdiv(request.kv_len, V.block_size), window)
    length = tl.full([], NONE, tl.int32)
    if given is not None:
        if kind != records.DENSE:
            length = tl.full([], OUTGROWN, tl.int32)
            if request.index < given.requests:
                length = _list_blocks(job, _mark_given(job, given), table, picks, None, V)
    elif kind == records.SPARSE:
        _weigh_tiles(job, scores, sinks, report, V)
        cut = _find_cut(job, budget.blocks, _rank_blocks(job, scores, V))
        length = _list_blocks(job, cut, table, picks, report, V)
        if report is not None:
            _report_skipped(job, scores, report, V)
    elif report is not None:
        for start in range(0, tl.where(job.blocks <= budget.blocks, job.blocks, 0), _CHUNK):
            block = start + tl.arange(0, _CHUNK)
            tl.store(_report_start(job, report, picks, V) + block, block, block < job.blocks)
    tl.store(picks_start(picks, request.index, kv_head, V), length)


@triton.jit
def _weigh_tiles(job: _Job, scores: Scores, sinks: tl.tensor, report: Report, V: tl.constexpr) -> None:
    """Replace each tile's log mass by its share of its query head's attention."""
    HEADS: tl.constexpr = min(triton.next_power_of_2(V.group), 16)
    tiles = tl.cdiv(job.blocks - 1, TILE)  # the last block is not scored
    for first in range(0, V.group, HEADS):
        member = first + tl.arange(0, HEADS)
        head = job.kv_head * V.group + tl.minimum(member, V.group - 1)
        starts, live = masses_start(scores, job.row, head, V)[:, None], (member < V.group)[:, None]
        offset, total = tl.full([HEADS], NEVER, tl.float32), tl.full([HEADS], 0, tl.float32)
        if sinks is not None:
            offset, total = tl.load(sinks + head) / LN_2, total + 1
        for start in range(0, tiles, 128):
            tile = start + tl.arange(0, 128)[None, :]
            masses = tl.load(starts + tile, tile < tiles, other=NEVER)
            top = softmax.or_zero(tl.maximum(offset, tl.max(masses, 1)))
            offset, total = top, total * tl.exp2(offset - top) + tl.sum(tl.exp2(masses - top[:, None]), 1)
        whole = offset + tl.log2(total)
        for start in range(0, tiles, 128):
            tile = start + tl.arange(0, 128)[None, :]
            masses = tl.load(starts + tile, tile < tiles)
            tl.debug_barrier()  # several threads may hold the same element
            tl.store(starts + tile, tl.exp2(masses - whole[:, None]), live & (tile < tiles))
        if report is not None:
            at = report.skipped + job.request.first_token.to(tl.int64) * V.q_heads + head
            tl.store(at, whole * LN_2, job.request.first_token < report.tokens)
    tl.debug_barrier()


@triton.jit
def _load_shares(job: _Job, scores: Scores, start: tl.tensor, member: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """One query head's attention to a chunk of blocks."""
    tile = start // TILE + tl.arange(0, _TILES)[:, None]
    scored = tile * TILE < job.blocks - 1
    of_tile = tl.load(masses_start(scores, job.row, job.kv_head * V.group + member, V) + tile, scored, other=0.0)
    at = plane_start(scores, job.row, job.kv_head, member, V) + tile * TILE + tl.arange(0, TILE)[None, :]
    return tl.reshape(tl.load(at, scored, other=0.0) * of_tile, [_CHUNK])


@triton.jit
def _rank_blocks(job: _Job, scores: Scores, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Key each block by its shares, added up over the group. Return bounds on the keys that are not forced."""
    least, most = tl.full([_CHUNK], _INFINITY, tl.int32), tl.zeros([_CHUNK], tl.int32)
    for start in range(0, job.blocks, _CHUNK):
        shares = tl.zeros([_CHUNK], tl.float32)
        for member in tl.range(V.group, loop_unroll_factor=min(V.group, 8)):
            shares += _load_shares(job, scores, start, member, V)
        block = start + tl.arange(0, _CHUNK)
        key = tl.minimum(shares.to(tl.int32, bitcast=True) & 0x7FFFFFFF, _INFINITY)
        free = (block > 0) & (block < job.window)
        least, most = tl.where(free, tl.minimum(least, key), least), tl.where(free, tl.maximum(most, key), most)
        _store_keys(job, start, tl.where(free, key, _INFINITY + 1))
    least, most = tl.split(tl.max(tl.join(-least, most), 0))
    tl.debug_barrier()
    return -least, most + 1


@triton.jit
def _find_cut(job: _Job, wanted: tl.tensor, bounds: tl.tuple) -> _Cut:
    """Bisect until exactly `wanted` keys pass, or only equal keys are left to choose among."""
    low, high = bounds
    passed = 1 + job.blocks - job.window
    first = _load_keys(job, 0)
    while (passed < wanted) & (high - low > 1):
        middle = low + (high - low) // 2
        counts = (first >= middle).to(tl.int32)
        for start in range(_CHUNK, job.blocks, _CHUNK):
            counts += _load_keys(job, start) >= middle
        count = tl.sum(counts)
        fits = count <= wanted
        low, high, passed = tl.where(fits, low, middle), tl.where(fits, middle, high), tl.where(fits, count, passed)
    return _Cut(low, high, wanted - passed)


@triton.jit
def _mark_given(job: _Job, given: Given) -> _Cut:
    for start in range(0, job.blocks, _CHUNK):
        _store_keys(job, start, (start + tl.arange(0, _CHUNK) >= job.window).to(tl.int32))
    tl.debug_barrier()
    row = given.data + job.request.index.to(tl.int64) * given.request_stride + job.kv_head * given.head_stride
    for start in range(0, given.count, _CHUNK):
        index = start + tl.arange(0, _CHUNK)
        block = tl.load(row + index, index < given.count, other=-1)
        tl.store(job.keys + block, 1, (block >= 0) & (block < job.blocks))
    tl.debug_barrier()
    return _Cut(1, 1, 0)


@triton.jit
def _list_blocks(job: _Job, cut: _Cut, table: Matrix, picks: Picks, report: Report, V: tl.constexpr) -> tl.tensor:
    """Write the list, and return how many keys are in it."""
    PER_PAGE: tl.constexpr = V.page_size // V.block_size
    entries = picks_start(picks, job.request.index, job.kv_head, V) + 1
    passed, tied = 0, 0
    for start in range(0, job.blocks, _CHUNK):
        block, key = start + tl.arange(0, _CHUNK), _load_keys(job, start)
        passes, ties = key >= cut.high, (key >= cut.low) & (key < cut.high)
        page = tl.load(matrix_row(table, job.request.index) + block // PER_PAGE, key >= cut.low, other=-1)
        flags = passes.to(tl.int32) | (ties.to(tl.int32) << 16)  # one scan counts both
        before = tl.cumsum(flags) - flags
        ties_before = tied + (before >> 16)
        place = passed + (before & 0xFFFF) + tl.minimum(ties_before, cut.ties)
        kept = passes | (ties & (ties_before < cut.ties))
        entry = tl.where(page.to(tl.uint32) < 2**31 // PER_PAGE, page * PER_PAGE + block % PER_PAGE, -1)
        tl.store(entries + place, entry, kept)
        if report is not None:
            tl.store(_report_start(job, report, picks, V) + place, block, kept)
            tl.debug_barrier()
            _store_keys(job, start, kept.to(tl.int32))
        both = tl.sum(flags)
        passed, tied = passed + (both & 0xFFFF), tied + (both >> 16)
    return job.request.kv_len - (job.blocks - passed - tl.minimum(tied, cut.ties)) * V.block_size


@triton.jit
def _report_skipped(job: _Job, scores: Scores, report: Report, V: tl.constexpr) -> None:
    """By now the report has each head's whole mass, and the keys say which blocks were kept."""
    tl.debug_barrier()
    for member in range(V.group):
        skipped = tl.zeros([_CHUNK], tl.float32)
        for start in range(0, job.blocks, _CHUNK):
            skipped += tl.where(_load_keys(job, start) == 0, _load_shares(job, scores, start, member, V), 0.0)
        at = report.skipped + job.request.first_token.to(tl.int64) * V.q_heads + job.kv_head * V.group + member
        live = job.request.first_token < report.tokens
        whole = tl.load(at, live)
        tl.debug_barrier()
        tl.store(at, whole + tl.log(tl.sum(skipped)), live)


@triton.jit
def _report_start(job: _Job, report: Report, picks: Picks, V: tl.constexpr) -> tl.tensor:
    return report.blocks + (job.request.index * V.kv_heads + job.kv_head).to(tl.int64) * picks.count


@triton.jit
def _load_keys(job: _Job, start: tl.tensor) -> tl.tensor:
    """A chunk of keys, with -1 past the last block."""
    block = start + tl.arange(0, _CHUNK)
    return tl.load(job.keys + block, block < tl.cdiv(job.blocks, TILE) * TILE, other=-1)


@triton.jit
def _store_keys(job: _Job, start: tl.tensor, keys: tl.tensor) -> None:
    """Whole tiles are stored, so that loads and stores can be vectors."""
    block = start + tl.arange(0, _CHUNK)
    tl.store(job.keys + block, tl.where(block < job.blocks, keys, -1), block < tl.cdiv(job.blocks, TILE) * TILE)
