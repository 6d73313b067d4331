"""The warp that keeps TMA ahead of the tensor cores.

Its instructions hold up the consumer warps that share its scheduler, so it is kept short. A second
warp for the values would only hold up more of them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from kvattn.common import checks
from kvattn.kernels.hopper.channels import Channels, key_tiles
from kvattn.kernels.hopper.compat import barrier, tma_load
from kvattn.kernels.hopper.mail import collect, pick
from kvattn.kernels.hopper.maps import box_rows
from kvattn.kernels.hopper.ring import DETOUR, Ring, reserve, skip, slot, tile_of
from kvattn.kernels.runtime.overlap import await_inputs
from kvattn.kernels.runtime.views import Matrix, matrix_row
from kvattn.kernels.schedule.records import Piece, Schedule, read_rule
from kvattn.kernels.tiles import visibility

_NOTICE = gl.constexpr(3)  # tiles before a piece's end at which the scheduler is sent for the next
_UNPAGED = gl.constexpr(checks.UNPAGED)


@gluon.jit
def load_tiles(
    channels: Channels,
    schedule: Schedule,
    maps: gl.tuple,
    table: Matrix,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    keys, values = channels.landed_k, channels.landed_v
    turn, n, detours = 0, 0, 0
    skip(values, n)  # the consumers' first step has no values
    rule = read_rule(schedule, V)
    piece, kv_head = collect(channels.pieces, turn, 1)
    while piece.end >= 0:
        key, tiles = key_tiles(piece, T)
        first_owned = visibility.first_owned(rule, piece.request)
        pages = _find_pages(piece, key, table, V, T)
        await_inputs(V.overlap)
        for done in range(tiles):
            mbarrier.arrive(channels.hungry, pred=done == gl.maximum(tiles - _NOTICE, 0))
            sticks_out = V.compact is None and _sticks_out(piece, first_owned, key, V, T)
            if V.compact is not None:
                steps = channels.landed_steps
                _copy(steps, n, reserve(steps, n), maps[2], pages, kv_head, key, V, T)
            _copy(keys, n, reserve(keys, n), maps[0], pages, kv_head, key, V, T)
            n += 1  # a tile's values are used one step after its keys
            full = reserve(values, n)
            landed = values.full.index(gl.where(sticks_out, DETOUR, slot(values, n)))
            _copy(values, n, landed, maps[1], pages, kv_head, key, V, T)
            if V.compact is None and sticks_out:
                mbarrier.wait(values.full.index(DETOUR), detours & 1)
                _scrub(
                    tile_of(values, n).reshape([T.keys, V.value_width]), first_owned - key, piece.request.kv_len - key
                )
                mbarrier.arrive(full)
                detours += 1
            key -= T.keys  # from the diagonal back
            pages = _find_pages(piece, key, table, V, T)
        turn += 1
        piece, kv_head = collect(channels.pieces, turn, 1)
    skip(keys, n)  # and their last has no keys


@gluon.jit
def _find_pages(piece: Piece, key: gl.tensor, table: Matrix, V: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """The page of each box, one to a lane. A box that no row sees gets -1, which TMA reads as zeros."""
    BOX: gl.constexpr = box_rows(V, T)
    first = key + gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0])) * BOX
    wanted = (first < gl.minimum(piece.end, key + T.keys)) & (key >= 0)
    if V.windowed:
        wanted &= (first + BOX > piece.begin) & (piece.end > piece.begin)
    return gl.load(matrix_row(table, piece.request.index) + (first.to(gl.uint32) // V.page_size), wanted, other=-1)


@gluon.jit
def _sticks_out(piece: Piece, first_owned: gl.tensor, key: gl.tensor, V: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """Whether one of a tile's boxes brings in rows that the request does not own."""
    BOX: gl.constexpr = box_rows(V, T)
    sticks_out = gl.minimum((piece.end + BOX - 1) & -BOX, key + T.keys) > piece.request.kv_len
    if V.windowed:
        sticks_out |= gl.maximum(piece.begin & -BOX, key) < first_owned
    return sticks_out


@gluon.jit
def _copy(
    ring: Ring,
    n: gl.tensor,
    landed: gl.shared_memory_descriptor,
    tensor_map: tma.tensor_descriptor,
    pages: gl.tensor,
    kv_head: gl.tensor,
    key: gl.tensor,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    BOX: gl.constexpr = box_rows(V, T)
    SLABS: gl.constexpr = ring.tiles.shape[0] // ring.empty.shape[0]
    mbarrier.expect(landed, tensor_map.block_type.nbytes * (T.keys // BOX) * SLABS)
    for box in gl.static_range(T.keys // BOX):
        row = 0 if V.page_size == BOX else ((key + box * BOX).to(gl.uint32) % V.page_size).to(gl.int32)
        page = pick(pages, box)
        if V.page_size == _UNPAGED:  # the map has one page of all the tokens, so that TMA stops at the last
            page, row = gl.minimum(page, 0), page + row
        for slab in gl.static_range(SLABS):
            target = tile_of(ring, n, slab).slice(box * BOX, BOX, dim=2)
            tma_load(tensor_map, [page, kv_head, row, slab * tensor_map.block_shape[3]], landed, target)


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
