"""The two warps that move what TMA cannot: each piece's queries, and an fp8 cache's tiles once they have landed."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from kvattn.kernels.hopper.channels import ROWS, STAGERS, Channels, collect, key_tiles, slab_width, slabs
from kvattn.kernels.hopper.compat import copy_async
from kvattn.kernels.hopper.ring import Ring, acquire, announce, release, reserve, skip, tile_of
from kvattn.kernels.hopper.widen import widen
from kvattn.kernels.runtime.overlap import await_inputs
from kvattn.kernels.runtime.views import Rows, row_starts
from kvattn.kernels.schedule import pieces
from kvattn.kernels.schedule.records import Piece


@gluon.jit
def stage(channels: Channels, q: Rows, V: gl.constexpr, T: gl.constexpr) -> None:
    """With fp8, it follows the loader tile for tile, the empty first values and last keys included."""
    turn, n = 0, 0
    if V.fp8 is not None:
        acquire(channels.landed_v, n)
        skip(channels.v, n)
        release(channels.landed_v, n)
    piece, kv_head = collect(channels.pieces, turn, STAGERS)
    await_inputs(V.overlap)  # the consumers touch no tensor before they have queries, so this waits for them too
    while piece.end >= 0:
        _load_queries(channels.q, turn, q, piece, kv_head, V, T)
        if V.fp8 is not None:
            for _tile in range(key_tiles(piece, T)[1]):
                widen(channels.landed_k, channels.k, n, V, T)
                n += 1
                widen(channels.landed_v, channels.v, n, V, T)
        turn += 1
        piece, kv_head = collect(channels.pieces, turn, STAGERS)
    skip(channels.q, turn)
    if V.fp8 is not None:
        skip(channels.k, n)


@gluon.jit
def _load_queries(
    ring: Ring, turn: gl.tensor, q: Rows, piece: Piece, kv_head: gl.tensor, V: gl.constexpr, T: gl.constexpr
) -> None:
    """Row by row, since TMA could take only a power of two of each token's heads."""
    SLAB: gl.constexpr = slab_width(V)
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [STAGERS, 1], [1, 0])
    channel = gl.arange(0, SLAB, gl.SliceLayout(0, layout))[None, :]
    full = reserve(ring, turn)
    for half in range(2):
        row = half * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
        new, head, live = pieces.find_rows(piece, kv_head * V.group, row, q.tokens, V, T)
        starts = row_starts(q, piece.request.first_token + new, head).to(gl.pointer_type(ring.tiles.dtype))
        for slab in gl.static_range(slabs(V)):
            wanted = live[:, None]
            if (slab + 1) * SLAB > V.head_dim:
                wanted = wanted & (slab * SLAB + channel < V.head_dim)
            copy_async(tile_of(ring, turn, half * slabs(V) + slab), starts[:, None] + (slab * SLAB + channel), wanted)
    async_copy.mbarrier_arrive(full)  # holds the barrier back until this thread's copies have landed
    announce(full)
