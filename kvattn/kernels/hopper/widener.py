"""The two warps that turn tiles of an fp8 cache into float16, between the loader and the consumers.

Multiplying in fp8 would be faster, but would round queries and weights to four bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from kvattn.kernels.hopper.channels import Channels, collect, key_tiles
from kvattn.kernels.hopper.ring import Ring, acquire, announce, release, reserve, skip, tile_of

WIDENERS = gl.constexpr(2)  # warps: all that the loader's warpgroup has left
_BATCH = gl.constexpr(2048)  # elements read ahead of those being widened, as many as the registers hold
# Four codes in a word become four halves in two.
_FROM_E4M3 = gl.constexpr(
    "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
)
_FROM_E5M2 = gl.constexpr("prmt.b32 $0, 0, $2, 0x5040; prmt.b32 $1, 0, $2, 0x7060;")


@gluon.jit
def widen_tiles(channels: Channels, V: gl.constexpr, T: gl.constexpr) -> None:
    """Follows the loader tile for tile, the empty first values and last keys included."""
    turn, n = 0, 0
    acquire(channels.landed_v, n)
    skip(channels.v, n)
    release(channels.landed_v, n)
    piece, _ = collect(channels.pieces, turn, WIDENERS)
    while piece.end >= 0:
        for _tile in range(key_tiles(piece, T)[1]):
            _widen(channels.landed_k, channels.k, n, V, T)
            n += 1
            _widen(channels.landed_v, channels.v, n, V, T)
        turn += 1
        piece, _ = collect(channels.pieces, turn, WIDENERS)
    skip(channels.k, n)


@gluon.jit
def _widen(source: Ring, target: Ring, n: gl.tensor, V: gl.constexpr, T: gl.constexpr) -> None:
    WIDEN: gl.constexpr = _FROM_E4M3 if V.fp8 == "e4m3" else _FROM_E5M2
    KEYS: gl.constexpr = T.keys
    WIDTH: gl.constexpr = source.tiles.shape[4]
    ROWS: gl.constexpr = _BATCH // WIDTH
    BATCHES: gl.constexpr = KEYS // ROWS  # in a slab
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [WIDENERS, 1], [1, 0])
    acquire(source, n)
    ahead = _batch(source, n, 0, ROWS).load(layout)
    full = reserve(target, n)
    for batch in gl.static_range(source.tiles.shape[0] * BATCHES):
        rows = ahead
        if batch + 1 < source.tiles.shape[0] * BATCHES:
            ahead = _batch(source, n, batch + 1, ROWS).load(layout)
        _batch(target, n, batch, ROWS).store(gl.inline_asm_elementwise(WIDEN, "=r,=r,r", [rows], gl.float16, True, 4))
    fence_async_shared()
    announce(full)
    release(source, n)


@gluon.jit
def _batch(ring: Ring, n: gl.tensor, BATCH: gl.constexpr, ROWS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Rows are counted on from slab to slab."""
    KEYS: gl.constexpr = ring.tiles.shape[3]
    tile = tile_of(ring, n, BATCH * ROWS // KEYS).reshape([KEYS, ring.tiles.shape[4]])
    return tile.slice(BATCH * ROWS % KEYS, ROWS)
