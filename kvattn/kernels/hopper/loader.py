"""The warp that keeps TMA ahead of the tensor cores.

Its instructions hold up the consumer warps that share its scheduler, so it is kept short. A second
warp for the values would only hold up more of them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from kvattn.common import checks
from kvattn.kernels.hopper.compat import barrier, tma_load
from kvattn.kernels.hopper.job import Channels, Job, box_rows, collect, key_tiles, pick
from kvattn.kernels.hopper.ring import DETOUR, reserve, skip, slot
from kvattn.kernels.runtime.views import Matrix, matrix_row

_NOTICE = gl.constexpr(3)  # tiles before a job's end at which the scheduler is sent for the next
_UNPAGED = gl.constexpr(checks.UNPAGED)


@gluon.jit
def load_tiles(
    channels: Channels,
    k_map: tma.tensor_descriptor,
    v_map: tma.tensor_descriptor,
    table: Matrix,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    keys, values = channels.landed_k, channels.landed_v
    turn, n, detours = 0, 0, 0
    skip(values, n)  # the consumers' first step has no values
    job = collect(channels.jobs, turn, 1)
    while job.high >= 0:
        key, tiles = key_tiles(job, T)
        for done in range(tiles):
            mbarrier.arrive(channels.hungry, pred=done == gl.maximum(tiles - _NOTICE, 0))
            pages, sticks_out = _find_pages(job, key, table, V, T), _sticks_out(job, key, V, T)
            tile, full = reserve(keys, n)
            _copy(tile, full, k_map, pages, job, key, V, T)
            n += 1  # a tile's values are used one step after its keys
            tile, full = reserve(values, n)
            _copy(tile, values.full.index(gl.where(sticks_out, DETOUR, slot(values, n))), v_map, pages, job, key, V, T)
            if sticks_out:
                mbarrier.wait(values.full.index(DETOUR), detours & 1)
                _scrub(tile.reshape([T.keys, V.value_dim]), job.first_owned - key, job.kv_len - key)
                mbarrier.arrive(full)
                detours += 1
            key -= T.keys  # from the diagonal back
        turn += 1
        job = collect(channels.jobs, turn, 1)
    skip(keys, n)  # and their last has no keys


@gluon.jit
def _find_pages(job: Job, key: gl.tensor, table: Matrix, V: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """The page of each box, one to a lane. A box that no row sees gets -1, which TMA reads as zeros."""
    BOX: gl.constexpr = box_rows(V, T)
    first = key + gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0])) * BOX
    wanted = first < gl.minimum(job.high, key + T.keys)
    if V.windowed:
        wanted &= (first + BOX > job.low) & (job.high > job.low)
    return gl.load(matrix_row(table, job.request) + (first.to(gl.uint32) // V.page_size), wanted, other=-1)


@gluon.jit
def _sticks_out(job: Job, key: gl.tensor, V: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """Whether one of a tile's boxes brings in rows that the request does not own."""
    BOX: gl.constexpr = box_rows(V, T)
    sticks_out = gl.minimum((job.high + BOX - 1) & -BOX, key + T.keys) > job.kv_len
    if V.windowed:
        sticks_out |= gl.maximum(job.low & -BOX, key) < job.first_owned
    return sticks_out


@gluon.jit
def _copy(
    tile: gl.shared_memory_descriptor,
    landed: gl.shared_memory_descriptor,
    tensor_map: tma.tensor_descriptor,
    pages: gl.tensor,
    job: Job,
    key: gl.tensor,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    BOX: gl.constexpr = box_rows(V, T)
    mbarrier.expect(landed, tensor_map.block_type.nbytes * (T.keys // BOX))
    for box in gl.static_range(T.keys // BOX):
        row = 0 if V.page_size == BOX else ((key + box * BOX).to(gl.uint32) % V.page_size).to(gl.int32)
        page = pick(pages, box)
        if V.page_size == _UNPAGED:  # the map has one page of all the tokens, so that TMA stops at the last
            page, row = gl.minimum(page, 0), page + row
        tma_load(tensor_map, [page, job.head // V.group, row, 0], landed, tile.slice(box * BOX, BOX, dim=2))


@gluon.jit
def _scrub(tile: gl.shared_memory_descriptor, low: gl.tensor, high: gl.tensor) -> None:
    """Zero the rows outside `low:high`, which came with a page but are not the request's: 0 x NaN is NaN."""
    KEYS: gl.constexpr = tile.shape[0]
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [1, 1], [1, 0])
    for first in gl.static_range(0, KEYS, 8):
        if (first < low) | (first + 8 > high):
            row, rows = gl.arange(0, 8, gl.SliceLayout(1, layout))[:, None], tile.slice(first, 8)
            rows.store(gl.where((row >= low - first) & (row < high - first), rows.load(layout), 0))
    fence_async_shared()
    barrier()
