"""Turns a tile of an fp8 cache into float16, on its way from the loader to the consumers.

Multiplying in fp8 would be faster, but would round queries and weights to four bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from kvattn.kernels.hopper.channels import STAGERS
from kvattn.kernels.hopper.ring import Ring, acquire, announce, release, reserve, tile_of

_BATCH = gl.constexpr(2048)  # elements read ahead of those being widened, as many as the registers hold
# Four codes in a word become four halves in two.
_FROM_E4M3 = gl.constexpr(
    "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
)
_FROM_E5M2 = gl.constexpr("prmt.b32 $0, 0, $2, 0x5040; prmt.b32 $1, 0, $2, 0x7060;")


@gluon.jit
def widen(source: Ring, target: Ring, n: gl.tensor, V: gl.constexpr, T: gl.constexpr) -> None:
    WIDEN: gl.constexpr = _FROM_E4M3 if V.fp8 == "e4m3" else _FROM_E5M2
    KEYS: gl.constexpr = T.keys
    WIDTH: gl.constexpr = source.tiles.shape[4]
    ROWS: gl.constexpr = _BATCH // WIDTH
    BATCHES: gl.constexpr = KEYS // ROWS  # in a slab
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [STAGERS, 1], [1, 0])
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
