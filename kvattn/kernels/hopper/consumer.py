"""A warpgroup that attends with half of a job's rows.

Each step scores one tile of keys and adds in the values of the tile before, as in FlashAttention-3
(arXiv 2407.08608). One loop runs on from job to job. That carries the overlap across them, and keeps
the code small: separate first and last steps overflow the instruction cache.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from kvattn.kernels.hopper.compat import barrier
from kvattn.kernels.hopper.job import ROWS, Channels, Job, collect, key_tiles
from kvattn.kernels.hopper.registers import (
    by_row,
    max_in_thread,
    operand,
    pack,
    rescale,
    rough_tanh,
    sum_in_thread,
    unpack,
)
from kvattn.kernels.hopper.ring import acquire, release
from kvattn.kernels.hopper.store import store_part, store_result
from kvattn.kernels.runtime.views import Cache, Result
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.records import NONE, Schedule, header
from kvattn.kernels.tiles import fp8, softmax
from kvattn.kernels.tiles.attention import State
from kvattn.kernels.tiles.parts import Parts
from kvattn.kernels.tiles.softmax import LOG2_E, NEVER

# Weights may reach 2^8 before a row's offset moves, so that few tiles need rescaling (FlashAttention-4's idea).
_SLACK = gl.constexpr(8)
_ROUGH_CAP = gl.constexpr(64.0)  # up to this cap, `rough_tanh` moves a weight by about as much as float16 rounds it


@gluon.jit
def consume(
    channels: Channels,
    result: Result,
    parts: Parts,
    schedule: Schedule,
    scale: gl.tensor,
    cache: Cache,
    HALF: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    score_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, T.keys, 16])
    value_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, V.value_dim, 16])
    folded: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16])
    q_layout: gl.constexpr = gl.DotOperandLayout(0, score_layout, 2)
    DTYPE: gl.constexpr = channels.k.tiles.dtype
    # Queries in registers spare shared memory a fifth of its reads, and make way early for the next job's.
    # A soft cap needs those registers for a second copy of the scores.
    HOLDS_Q: gl.constexpr = V.head_dim <= (128 if V.soft_cap is None else 64)
    reach = header(schedule, records.LEFT), header(schedule, records.RIGHT)
    unit = (scale if V.soft_cap is None else gl.to_tensor(V.soft_cap)) * LOG2_E
    if V.fp8 is not None:
        unit = gl.full([ROWS], 1, gl.float32, gl.SliceLayout(1, folded))

    if HOLDS_Q:
        held = pack(gl.full([ROWS, V.head_dim], 0, DTYPE, q_layout))
    no_scores = gl.full([ROWS, T.keys], 0, gl.float32, score_layout)
    weights = operand(no_scores, DTYPE, value_layout)
    values = gl.full([ROWS, V.value_dim], 0, gl.float32, value_layout)
    offset = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, folded))
    totals = gl.zeros([ROWS, 8], gl.float32, folded)  # added up across threads only when a job ends
    turn, n, key, left, adding = -1, 0, 0, 0, False  # `left` counts the job's tiles that are still to be scored
    job = Job(n, n, n, n, n, n, n, n, n, n, n)  # one with no rows, to start from

    while job.high >= 0:
        ending, ended, ended_offset = left == 0, job, offset
        key -= T.keys
        # `n >> 31` is 0. Were this address known not to change, those of all its slices would be kept in registers.
        q_tile = channels.q.tiles.index(HALF if HOLDS_Q else HALF + (n >> 31)).reshape([ROWS, V.head_dim])
        if ending:
            turn += 1
            job = collect(channels.jobs, turn, 4)
            key, left = key_tiles(job, T)
            ended_offset, offset = softmax.settle(offset, unit), gl.full_like(offset, NEVER)
            acquire(channels.q, 2 * turn)
            if HOLDS_Q:
                queries = q_tile.load(q_layout)
                if V.fp8 is not None:
                    unit = gl.full_like(unit, scale * LOG2_E * fp8.scale_of(cache.k, job.head // V.group))
                    if queries.dtype == gl.bfloat16:
                        queries, size = fp8.fit_queries(queries)
                        unit *= gl.convert_layout(size, unit.type.layout, assert_trivial=True)
                held = pack(queries)
                barrier()
                release(channels.q, 2 * turn)
        left -= 1

        # The first step has no values, and the last no keys. They multiply whatever is there, and drop the product.
        q = unpack(held, DTYPE, q_layout) if HOLDS_Q else q_tile
        k = acquire(channels.k, n).reshape([T.keys, V.head_dim])
        pending_scores = warpgroup_mma(q, k.permute((1, 0)), no_scores, use_acc=False, is_async=True)
        v = acquire(channels.v, n).reshape([T.keys, V.value_dim])
        pending_values = warpgroup_mma(weights, v, values, use_acc=adding, is_async=True)

        scores = warpgroup_mma_wait(1, deps=(pending_scores,))
        release(channels.k, n)
        if not HOLDS_Q:
            release(channels.q, 2 * turn, left == 0)
        scores = _score(scores, scale, job, key, reach, HALF, V, T)
        slope, base, fade, offset = softmax.advance(gl.max(max_in_thread(scores, folded), 1), unit, offset, _SLACK)
        # ptxas would hoist the wait below above the search for maxima, and so undo the overlap. Waiting
        # again on a barrier that we hold passes at once, and its branch ends the basic block.
        acquire(channels.v, n)
        values, weights, slope, base = warpgroup_mma_wait(0, deps=(pending_values, weights, slope, base))
        release(channels.v, n)

        if ending:
            state = State(values, ended_offset, gl.sum(totals, 1))
            gain = 1.0 if V.fp8 is None else fp8.scale_of(cache.v, ended.head // V.group)
            if ended.part == NONE:
                store_result(result, state, gain, ended, HALF, V, T)
            else:
                store_part(parts, state, gain, ended, HALF, V, T)
            totals = gl.zeros_like(totals)
        # The exponentials set the pace here, so rounding and rescaling go on between them for nothing.
        exact = gl.exp2(scores * by_row(slope, score_layout) - by_row(base, score_layout))
        totals = totals * fade[:, None] + sum_in_thread(exact, folded)
        weights = operand(exact, DTYPE, value_layout)
        values = rescale(values, by_row(fade, value_layout))
        adding = not ending
        n += 1


@gluon.jit
def _score(
    scores: gl.tensor,
    scale: gl.tensor,
    job: Job,
    key: gl.tensor,
    reach: gl.tuple,
    HALF: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> gl.tensor:
    """Cap the scores, and mask them if this tile has a key that one of the rows cannot see."""
    if V.soft_cap is not None and V.soft_cap <= _ROUGH_CAP:
        scores = rough_tanh(scores * (scale / V.soft_cap))
    elif V.soft_cap is not None:
        scores = softmax.cap_scores(scores, scale, V.soft_cap, False)
    left, right = reach
    TOKENS: gl.constexpr = ROWS // T.heads
    first = job.position + HALF * TOKENS - key  # positions are counted from the tile's first key
    edge = gl.minimum(first + right + 1, job.kv_len - key) < T.keys
    if V.windowed:
        edge |= first + TOKENS - 1 > left
    if edge:
        layout: gl.constexpr = scores.type.layout
        position = first + gl.arange(0, ROWS, gl.SliceLayout(1, layout)) // T.heads
        column = gl.arange(0, T.keys, gl.SliceLayout(0, layout))[None, :]
        # Only these two bits of a column differ between threads. With them moved to the bound's side,
        # the columns are constants, and do not take up 32 registers.
        lane, column = column & 6, column & ~6
        visible = column <= gl.minimum(position + right, job.kv_len - key - 1)[:, None] - lane
        if V.windowed:
            visible &= column >= (position - left)[:, None] - lane
        scores = gl.where(visible, scores, NEVER)
    return scores
