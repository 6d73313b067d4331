"""For a cache that is widened: takes a consumer's queries into the units of its keys, and its sums out of its values'.

As in `tiles/formats`, the keys become float16, and a compact format's rotation is applied once for each row.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from kvattn.kernels.hopper.channels import ROWS, Channels, holds_rotation, slabs
from kvattn.kernels.hopper.compat import reinterpret
from kvattn.kernels.hopper.maps import tile_layout
from kvattn.kernels.hopper.registers import butterflies, operand
from kvattn.kernels.hopper.ring import tile_of
from kvattn.kernels.tiles import fp8
from kvattn.kernels.tiles.formats import hadamard


@gluon.jit
def fit_queries(
    q: gl.tensor, turn: gl.tensor, V: gl.constexpr, FIRST_LANE_BIT: gl.constexpr = 1
) -> tuple[gl.tensor, gl.tensor]:
    """`q` may be typed float16, whatever its bits are. Return the rows and their divisors."""
    if V.bf16:
        q = q.to(gl.bfloat16, bitcast=True)
    if V.rotated:
        q = butterflies(q.to(gl.float32) * _gains(q, turn), FIRST_LANE_BIT)
    return fp8.fit_queries(q)


@gluon.jit
def fill_rotation(matrix: gl.shared_memory_descriptor) -> None:
    """With signs, `[channel, rotated channel]`. A product with it is far less code than the butterflies."""
    SIZE: gl.constexpr = matrix.shape[0]
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    strips = reinterpret(matrix, gl.float16, [SIZE * SIZE // 1024, 16, 64], tile_layout(64, 16, 2))  # as it is stored
    for strip in range(strips.shape[0]):
        channel = strip * 16 % SIZE + gl.arange(0, 16, gl.SliceLayout(1, layout))[:, None]
        rotated = strip * 16 // SIZE * 64 + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
        ones = gl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [channel & rotated], gl.int32, True, 1)
        strips.index(strip).store(gl.where((ones & 1 != 0) != hadamard.flips(channel), -1.0, 1.0).to(gl.float16))


@gluon.jit
def take_queries(channels: Channels, q: gl.tensor, turn: gl.tensor, V: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """`fit_queries`, for a consumer."""
    if holds_rotation(V):
        fitted, size = fp8.fit_queries(q.to(gl.bfloat16 if V.bf16 else gl.float16, bitcast=True))
        zeros = gl.full([ROWS, 64], 0, gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
        rotated = _multiply(fitted, channels.rotation.slice(0, 64, 1), zeros).to(gl.float16)
        if V.head_dim > 64:  # in halves, for want of registers
            second = _multiply(fitted, channels.rotation.slice(64, 64, 1), zeros).to(gl.float16)
            rotated = gl.join(rotated, second).permute((0, 2, 1)).reshape(q.shape)
        q, size = gl.convert_layout(rotated, q.type.layout, assert_trivial=True), size * V.head_dim**-0.5
    else:
        q, size = fit_queries(q, turn, V)
    return q, size


@gluon.jit
def take_sums(channels: Channels, sums: gl.tensor, turn: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """`unrotate`, for a consumer."""
    if holds_rotation(V):
        fitted, size = fp8.fit_queries(sums)
        sums = _multiply(fitted, channels.rotation.permute((1, 0)), sums) * (size * V.value_dim**-0.5)[:, None]
    else:
        sums = unrotate(sums, turn, V)
    return sums


@gluon.jit
def _multiply(rows: gl.tensor, matrix: gl.shared_memory_descriptor, into: gl.tensor) -> gl.tensor:
    layout: gl.constexpr = into.type.layout
    return warpgroup_mma(operand(rows, gl.float16, layout), matrix, into, use_acc=False)


@gluon.jit
def fit_in_place(
    channels: Channels, turn: gl.tensor, LAYOUT: gl.constexpr, HALF: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    """The same, for queries that stay in shared memory. Those in several slabs are bfloat16, and are not rotated."""
    if slabs(V) == 1:
        queries, size = take_queries(channels, tile_of(channels.q, turn, HALF).load(LAYOUT), turn, V)
        tile_of(channels.q, turn, HALF).store(queries)
    else:
        size = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, LAYOUT))
        for slab in range(HALF * slabs(V), (HALF + 1) * slabs(V)):
            rows = tile_of(channels.q, turn, slab).load(LAYOUT).to(gl.bfloat16, bitcast=True)
            size = gl.maximum(size, fp8.row_sizes(rows.to(gl.float32)))
        for slab in range(HALF * slabs(V), (HALF + 1) * slabs(V)):
            tile = tile_of(channels.q, turn, slab)
            tile.store(fp8.divide_queries(tile.load(LAYOUT).to(gl.bfloat16, bitcast=True), size))
    return size


@gluon.jit
def unrotate(sums: gl.tensor, turn: gl.tensor, V: gl.constexpr, FIRST_LANE_BIT: gl.constexpr = 1) -> gl.tensor:
    return butterflies(sums, FIRST_LANE_BIT) * _gains(sums, turn) if V.rotated else sums


@gluon.jit
def _gains(like: gl.tensor, turn: gl.tensor) -> gl.tensor:
    """`turn >> 31` is 0. Were the gains known to be constant, they would hold their registers between pieces."""
    channel = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    return hadamard.gains(channel + (turn >> 31))
