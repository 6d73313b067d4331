"""The two warps that turn tiles of an fp8 cache into float16, between the loader and the consumers.

Multiplying in fp8 would be faster, but would round queries and weights to four bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from kvattn.kernels.hopper.compat import barrier
from kvattn.kernels.hopper.job import Channels, collect, key_tiles
from kvattn.kernels.hopper.ring import Ring, acquire, release, reserve, skip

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
    job = collect(channels.jobs, turn, WIDENERS)
    while job.high >= 0:
        _, tiles = key_tiles(job, T)
        for _ in range(tiles):
            _widen(channels.landed_k, channels.k, n, V, T)
            n += 1
            _widen(channels.landed_v, channels.v, n, V, T)
        turn += 1
        job = collect(channels.jobs, turn, WIDENERS)
    skip(channels.k, n)


@gluon.jit
def _widen(source: Ring, target: Ring, n: gl.tensor, V: gl.constexpr, T: gl.constexpr) -> None:
    WIDEN: gl.constexpr = _FROM_E4M3 if V.fp8 == "e4m3" else _FROM_E5M2
    KEYS: gl.constexpr = T.keys
    ROWS: gl.constexpr = _BATCH // V.head_dim
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // V.head_dim, V.head_dim // 8], [WIDENERS, 1], [1, 0])
    codes = acquire(source, n).reshape([KEYS, V.head_dim])
    ahead = codes.slice(0, ROWS).load(layout)
    tile, full = reserve(target, n)
    halves = tile.reshape([KEYS, V.head_dim])
    for first in gl.static_range(0, KEYS, ROWS):
        rows = ahead
        if first + ROWS < KEYS:
            ahead = codes.slice(first + ROWS, ROWS).load(layout)
        halves.slice(first, ROWS).store(gl.inline_asm_elementwise(WIDEN, "=r,=r,r", [rows], gl.float16, True, 4))
    fence_async_shared()
    barrier()
    mbarrier.arrive(full)
    release(source, n)
