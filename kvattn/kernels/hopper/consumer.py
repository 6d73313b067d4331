"""A warpgroup that attends with half of an item's rows.

Each step's softmax runs while the tensor cores multiply the previous step's weights by its values, as
in FlashAttention-3 (arXiv 2407.08608).
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from kvattn.kernels import records, softmax
from kvattn.kernels.hopper.compat import barrier
from kvattn.kernels.hopper.job import Channels, Job, collect, key_tiles
from kvattn.kernels.hopper.ring import Ring, acquire, release
from kvattn.kernels.records import Schedule, header
from kvattn.kernels.softmax import LOG2_E, NEVER
from kvattn.kernels.views import Result, row_starts

ROWS = gl.constexpr(64)


@gluon.jit
def consume(
    channels: Channels,
    result: Result,
    schedule: Schedule,
    scale: gl.tensor,
    HALF: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    score_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, T.keys, 16])
    value_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, V.value_dim, 16])
    per_row: gl.constexpr = gl.SliceLayout(1, score_layout)
    no_scores = gl.full([ROWS, T.keys], 0, gl.float32, score_layout)
    reach = header(schedule, records.LEFT), header(schedule, records.RIGHT)
    unit = (scale if V.soft_cap is None else gl.to_tensor(V.soft_cap)) * LOG2_E

    turn, n = gl.to_tensor(HALF), 0  # uses of the ring of queries, and of the rings of keys and values
    acquire(channels.q, turn)
    job = collect(channels.jobs, HALF)
    while job.high >= 0:
        q = channels.q.tiles.index(HALF).reshape([ROWS, V.head_dim])
        key, tiles = key_tiles(job, T)

        scores = warpgroup_mma(q, _tile(channels.k, n).permute((1, 0)), no_scores, use_acc=False, is_async=True)
        scores = warpgroup_mma_wait(0, deps=(scores,))
        release(channels.k, n)
        offset, total = gl.full([ROWS], NEVER, gl.float32, per_row), gl.zeros([ROWS], gl.float32, per_row)
        scores = _score(scores, scale, job, key, reach, HALF, V, T)
        exact, fade, offset, total = softmax.update(scores, unit, offset, total)
        weights = _operand(exact, q.dtype, value_layout)
        values = gl.full([ROWS, V.value_dim], 0, gl.float32, value_layout)
        if (job.high + _box(V, T) - 1) // _box(V, T) * _box(V, T) > job.kv_len:
            _scrub(_tile(channels.v, n), key, job)

        for _ in range(1, tiles):
            key -= T.keys
            k = _tile(channels.k, n + 1)
            pending_scores = warpgroup_mma(q, k.permute((1, 0)), no_scores, use_acc=False, is_async=True)
            pending_values = warpgroup_mma(weights, _tile(channels.v, n), values, is_async=True)
            scores = warpgroup_mma_wait(1, deps=(pending_scores,))
            release(channels.k, n + 1)
            scores = _score(scores, scale, job, key, reach, HALF, V, T)
            exact, fade, offset, total = softmax.update(scores, unit, offset, total)
            # ptxas would hoist the wait below above the exponentials, and so undo the overlap. Waiting
            # again on a barrier that we hold passes at once, and its branch ends the basic block.
            acquire(channels.v, n)
            values, weights, total = warpgroup_mma_wait(0, deps=(pending_values, weights, total))
            release(channels.v, n)
            weights = _operand(exact, q.dtype, value_layout)
            values *= _by_row(fade, value_layout)
            n += 1

        release(channels.q, turn)
        if V.windowed:  # noqa: SIM102
            if job.low // _box(V, T) * _box(V, T) < job.first_owned:
                _scrub(_tile(channels.v, n), key, job)
        pending_values = warpgroup_mma(weights, _tile(channels.v, n), values, is_async=True)
        token, head, live = _rows(job, per_row, HALF, T)
        factor, lse = softmax.finish(softmax.settle(offset, unit), total, result.sinks, head)
        if result.lse is not None:
            gl.store(result.lse + token.to(gl.int64) * V.q_heads + head, lse, live)
        values, weights = warpgroup_mma_wait(0, deps=(pending_values, weights))
        release(channels.v, n)
        _store(result, (values * _by_row(factor, value_layout)).to(q.dtype), job, HALF, T)

        n += 1
        turn += 2
        acquire(channels.q, turn)
        job = collect(channels.jobs, HALF)


@gluon.constexpr_function
def _box(V: Any, T: Any) -> int:
    return min(V.page_size & -V.page_size, T.keys)


@gluon.jit
def _tile(ring: Ring, n: gl.tensor) -> Any:
    tile = acquire(ring, n)
    return tile.reshape([tile.shape[2], tile.shape[3]])


@gluon.jit
def _rows(
    job: Job, LAYOUT: gl.constexpr, HALF: gl.constexpr, T: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Each row's token and head, and whether it is the request's."""
    row = HALF * ROWS + gl.arange(0, ROWS, LAYOUT)
    return job.token + row // T.heads, job.head + row % T.heads, row // T.heads < job.tokens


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
    if V.soft_cap is not None:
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
        visible = column <= gl.minimum(position + right, job.kv_len - key - 1)[:, None]
        if V.windowed:
            visible &= column >= (position - left)[:, None]
        scores = gl.where(visible, scores, NEVER)
    return scores


@gluon.jit
def _scrub(tile: gl.shared_memory_descriptor, key: gl.tensor, job: Job) -> None:
    """Zero the values that TMA brought in with a page but the request does not own: 0 x NaN is NaN.

    Both consumers do this to the one tile. They write the same bytes, so neither waits for the other.
    """
    SLAB: gl.constexpr = 16
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    for slab in gl.static_range(tile.shape[0] // SLAB):
        keys = key + slab * SLAB + gl.arange(0, SLAB, gl.SliceLayout(1, layout))
        rows = tile.slice(slab * SLAB, SLAB)
        rows.store(gl.where(((keys >= job.first_owned) & (keys < job.kv_len))[:, None], rows.load(layout), 0.0))
    fence_async_shared()
    barrier()


@gluon.jit
def _operand(weights: gl.tensor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)


@gluon.jit
def _by_row(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]


@gluon.jit
def _store(result: Result, out: gl.tensor, job: Job, HALF: gl.constexpr, T: gl.constexpr) -> None:
    """Plain stores, since TMA could not stop at the request's last row."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    token, head, live = _rows(job, gl.SliceLayout(1, layout), HALF, T)
    channel = gl.arange(0, out.shape[1], gl.SliceLayout(0, layout))
    gl.store(
        row_starts(result.out, token, head)[:, None] + channel[None, :], gl.convert_layout(out, layout), live[:, None]
    )
