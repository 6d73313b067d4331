"""The two products of one warp, on a tile from `stream.py`. Codes go from its words straight into the operands.

That leaves the channels in an order of the format's own, so the queries and the sums are kept in planes to match.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from kvattn.kernels.hopper.compact.stream import read
from kvattn.kernels.hopper.registers import operand, pair_up
from kvattn.kernels.tiles.formats import compact, planes
from kvattn.kernels.tiles.formats.compact import KEYS, VALUES

SUMS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8]))
_LEFT, _RIGHT = (gl.constexpr(gl.DotOperandLayout(side, SUMS.value, 2)) for side in (0, 1))


@gluon.constexpr_function
def runs(size: int) -> gl.BlockedLayout:
    """The rows of a product, with `size` neighbouring columns in each thread."""
    return gl.BlockedLayout([1, size], [8, 4], [1, 1], [1, 0])


@gluon.constexpr_function
def key_planes(V: gl.constexpr) -> int:
    return 4 if V.compact.name == "k6v4" else 1


@gluon.constexpr_function
def value_planes(V: gl.constexpr) -> int:
    return 16 // V.compact.bits[VALUES.value]


@gluon.jit
def query_operands(q: gl.tensor, V: gl.constexpr) -> gl.tuple:
    return [gl.convert_layout(pair_up(plane), _LEFT, assert_trivial=True) for plane in planes.split(q, key_planes(V))]


@gluon.jit
def score(queries: gl.tuple, tile: gl.tuple, V: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """Without the keys' steps."""
    PLANE: gl.constexpr = V.head_dim // key_planes(V)
    packed = ()
    for plane in gl.static_range(compact.byte_planes(V, KEYS)):
        packed = packed + (read(tile, plane * PLANE, PLANE, gl.uint8, runs(4)),)  # type: ignore[assignment]
    codes, sums = compact.unpack(packed, V, KEYS), gl.full([T.rows, T.keys], 0, gl.float32, SUMS)
    for plane in gl.static_range(len(codes)):
        keys = pair_up(compact.levels(codes[plane], gl.float16, V, KEYS)).permute((1, 0))
        sums = mma_v2(queries[plane], gl.convert_layout(keys, _RIGHT, assert_trivial=True), sums)
    return sums


@gluon.jit
def read_steps(tile: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """The keys' and the values', each as a row."""
    layout: gl.constexpr = gl.DistributedLinearLayout(
        [[0, 1], [1, 0], [8, 0], [16, 0]], [[2, 0], [4, 0], [0, 0], [0, 0], [0, 0]], [], [], [32, 2]
    )
    steps = gl.split(read(tile, V.compact.steps_at, 8, gl.float32, layout))
    return [gl.convert_layout(step, gl.SliceLayout(0, SUMS), assert_trivial=True)[None, :] for step in steps]


@gluon.jit
def no_sums(V: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    zeros = gl.full([T.rows, V.value_dim // value_planes(V)], 0, gl.float32, SUMS)
    return (zeros, zeros) if value_planes(V) == 2 else (zeros, zeros, zeros, zeros)


@gluon.jit
def add_values(sums: gl.tuple, weights: gl.tensor, tile: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """`weights` have the values' steps in them. In bfloat16, any step fits."""
    DTYPE: gl.constexpr = gl.bfloat16 if V.bf16 else gl.float16
    AT: gl.constexpr = V.compact.values_at
    HALF: gl.constexpr = (V.compact.steps_at - AT) // 2  # the whole may straddle the buffers
    halves = gl.join(read(tile, AT, HALF, gl.uint16, _RIGHT), read(tile, AT + HALF, HALF, gl.uint16, _RIGHT))
    words = gl.convert_layout(halves.permute((0, 2, 1)).reshape([weights.shape[1], HALF]), _RIGHT, assert_trivial=True)
    left, values, added = operand(weights, DTYPE, SUMS), compact.value_levels(words, DTYPE, V), ()
    for plane in gl.static_range(len(sums)):
        added = added + (mma_v2(left, values[plane], sums[plane]),)  # type: ignore[assignment]
    return added


@gluon.jit
def join_sums(sums: gl.tuple) -> gl.tensor:
    return gl.convert_layout(planes.join(sums), runs(2 * len(sums)), assert_trivial=True)
