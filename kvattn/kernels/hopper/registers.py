"""Work on a product's registers, without going through shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

EACH_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))  # of a warpgroup holds all of up to 64 elements


@gluon.jit
def operand(weights: gl.tensor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)


@gluon.jit
def by_row(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]


@gluon.jit
def max_in_thread(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Reduce `[rows, keys]` to `[rows, 8]`, as far as each thread can without its neighbours."""
    return gl.convert_layout(gl.max(x.reshape([x.shape[0], x.shape[1] // 8, 8]), 1), LAYOUT, assert_trivial=True)


@gluon.jit
def sum_in_thread(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(gl.sum(x.reshape([x.shape[0], x.shape[1] // 8, 8]), 1), LAYOUT, assert_trivial=True)


@gluon.jit
def pack(x: gl.tensor) -> gl.tensor:
    """Pairs of 16-bit values as words. Carried around a loop unpacked, each would take a whole register."""
    low, high = gl.split(x.to(gl.uint16, bitcast=True).reshape([x.shape[0], x.shape[1] // 2, 2]))
    return low.to(gl.uint32) | (high.to(gl.uint32) << 16)


@gluon.jit
def unpack(words: gl.tensor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    halves = gl.join(words.to(gl.uint16), (words >> 16).to(gl.uint16)).reshape([words.shape[0], words.shape[1] * 2])
    return gl.convert_layout(halves.to(DTYPE, bitcast=True), LAYOUT, assert_trivial=True)


@gluon.jit
def pair_up(x: gl.tensor) -> gl.tensor:
    """Renumber the columns of one side of a product, as those of the other side must be too.

    A word of codes gives a thread four neighbouring columns, where a product wants two pairs that are 8 apart.
    """
    return x.reshape([x.shape[0], x.shape[1] // 16, 4, 2, 2]).permute((0, 1, 3, 2, 4)).reshape(x.shape)


@gluon.jit
def rescale(x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    """`x * factor`, skipped where the factor is 1. That saves no cycle, but power, which is what limits the clock."""
    return gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.neu.f32 p, $2, 1.0; @p mul.f32 $0, $0, $2; }", "=f,0,f", [x, factor], gl.float32, True, 1
    )


@gluon.constexpr_function
def widening(V: gl.constexpr) -> str:
    """PTX by which four fp8 codes in a word become four float16 in two."""
    if V.fp8 == "e5m2":
        return "{ .reg .b32 w; mov.b32 w, $2; prmt.b32 $0, 0, w, 0x5040; prmt.b32 $1, 0, w, 0x7060; }"
    return "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"


@gluon.jit
def butterflies(x: gl.tensor, FIRST_LANE_BIT: gl.constexpr) -> gl.tensor:
    """Multiply float32 rows by the Hadamard matrix. That bit of a column, and the next, say which thread has it."""
    ROWS: gl.constexpr = x.shape[0]
    SIZE: gl.constexpr = x.shape[1]
    layout: gl.constexpr = x.type.layout
    for stage in gl.static_range(8):
        if stage == FIRST_LANE_BIT or stage == FIRST_LANE_BIT + 1:
            partner = gl.inline_asm_elementwise(
                _exchange(1 << stage - FIRST_LANE_BIT), "=f,f", [x], gl.float32, True, 1
            )
            column = gl.arange(0, SIZE, gl.SliceLayout(0, layout))[None, :]
            x = gl.fma(x, gl.where(column >> stage & 1 != 0, -1.0, 1.0).broadcast_to(ROWS, SIZE), partner)
        elif 1 << stage < SIZE:
            a, b = gl.split(x.reshape([ROWS, SIZE >> stage + 1, 2, 1 << stage]).permute((0, 1, 3, 2)))
            x = gl.convert_layout(gl.join(a + b, a - b).permute((0, 1, 3, 2)).reshape([ROWS, SIZE]), layout, True)
    return x


@gluon.constexpr_function
def _exchange(lanes: int) -> str:
    return f"shfl.sync.bfly.b32 $0, $1, {lanes}, 31, -1;"


@gluon.jit
def rough_tanh(x: gl.tensor) -> gl.tensor:
    """One instruction. PTX promises only 11 bits, but on sm_90 it is within 1e-5, and a test holds it to that."""
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)
