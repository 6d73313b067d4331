"""The warps that move what TMA cannot: each piece's queries, and tiles that must be widened once they have landed."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from kvattn.kernels.hopper.channels import ROWS, Channels, key_tiles, slab_width, slabs, stagers
from kvattn.kernels.hopper.compat import copy_async
from kvattn.kernels.hopper.mail import collect
from kvattn.kernels.hopper.ring import Ring, acquire, announce, release, reserve, skip, tile_of
from kvattn.kernels.hopper.widen import pass_steps, widen
from kvattn.kernels.runtime.overlap import await_inputs
from kvattn.kernels.runtime.views import Rows, row_starts
from kvattn.kernels.schedule import pieces
from kvattn.kernels.schedule.records import Piece, Schedule, read_rule
from kvattn.kernels.tiles import visibility
from kvattn.kernels.tiles.formats.compact import KEYS, VALUES


@gluon.jit
def stage(channels: Channels, schedule: Schedule, q: Rows, V: gl.constexpr, T: gl.constexpr) -> None:
    """If it widens, it follows the loader tile for tile, the empty first values and last keys included."""
    turn, n = 0, 0
    if V.widens:
        acquire(channels.landed_v, n)
        skip(channels.v, n)
        release(channels.landed_v, n)
    piece, kv_head = collect(channels.pieces, turn, stagers(V))
    await_inputs(V.overlap)  # the consumers touch no tensor before they have queries, so this waits for them too
    while piece.end >= 0:
        _load_queries(channels.q, turn, q, piece, kv_head, V, T)
        if V.widens:
            key, tiles = key_tiles(piece, T)
            first_owned = visibility.first_owned(read_rule(schedule, V), piece.request) if V.windowed else 0
            for _tile in range(tiles):
                if V.compact is not None:
                    pass_steps(channels, n, first_owned - key, piece.request.kv_len - key, V, T)
                widen(channels.landed_k, channels.k, n, KEYS, V, T)
                n, key = n + 1, key - T.keys
                widen(channels.landed_v, channels.v, n, VALUES, V, T)
        turn += 1
        piece, kv_head = collect(channels.pieces, turn, stagers(V))
    skip(channels.q, turn)
    if V.widens:
        skip(channels.k, n)


@gluon.jit
def _load_queries(
    ring: Ring, turn: gl.tensor, q: Rows, piece: Piece, kv_head: gl.tensor, V: gl.constexpr, T: gl.constexpr
) -> None:
    """Row by row, since TMA could take only a power of two of each token's heads."""
    SLAB: gl.constexpr = slab_width(V)
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [stagers(V), 1], [1, 0])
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
