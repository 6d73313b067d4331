"""For a cache that is widened: takes a consumer's queries into the units of its keys, and its sums out of its values'.

As in `tiles/formats`, the keys become float16, and a compact format's rotation is applied once for each row.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvattn.kernels.hopper.channels import ROWS, slabs
from kvattn.kernels.hopper.registers import butterflies
from kvattn.kernels.hopper.ring import Ring, tile_of
from kvattn.kernels.tiles import fp8
from kvattn.kernels.tiles.formats import hadamard


@gluon.jit
def fit_queries(q: gl.tensor, turn: gl.tensor, V: gl.constexpr, FIRST_LANE_BIT: gl.constexpr = 1) -> tuple[gl.tensor, gl.tensor]:
    """`q` may be typed float16, whatever its bits are. Return the rows and their divisors."""
    if V.bf16:
        q = q.to(gl.bfloat16, bitcast=True)
    if V.rotated and not V.knobs[2]:
        q = butterflies(q.to(gl.float32) * _gains(q, turn), FIRST_LANE_BIT)
    return fp8.fit_queries(q)


@gluon.jit
def fit_in_place(ring: Ring, turn: gl.tensor, LAYOUT: gl.constexpr, HALF: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """The same, for queries that stay in shared memory. Those in several slabs are bfloat16, and are not rotated."""
    if slabs(V) == 1:
        queries, size = fit_queries(tile_of(ring, turn, HALF).load(LAYOUT), turn, V)
        tile_of(ring, turn, HALF).store(queries)
    else:
        size = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, LAYOUT))
        for slab in range(HALF * slabs(V), (HALF + 1) * slabs(V)):
            rows = tile_of(ring, turn, slab).load(LAYOUT).to(gl.bfloat16, bitcast=True)
            size = gl.maximum(size, fp8.row_sizes(rows.to(gl.float32)))
        for slab in range(HALF * slabs(V), (HALF + 1) * slabs(V)):
            tile = tile_of(ring, turn, slab)
            tile.store(fp8.divide_queries(tile.load(LAYOUT).to(gl.bfloat16, bitcast=True), size))
    return size


@gluon.jit
def unrotate(sums: gl.tensor, turn: gl.tensor, V: gl.constexpr, FIRST_LANE_BIT: gl.constexpr = 1) -> gl.tensor:
    return butterflies(sums, FIRST_LANE_BIT) * _gains(sums, turn) if V.rotated and not V.knobs[2] else sums


@gluon.jit
def _gains(like: gl.tensor, turn: gl.tensor) -> gl.tensor:
    """`turn >> 31` is 0. Were the gains known to be constant, they would hold their registers between pieces."""
    channel = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    return hadamard.gains(channel + (turn >> 31))
