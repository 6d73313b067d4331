"""The shared memory through which the warps meet, and the shapes of what passes through it."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kvattn.kernels.hopper.mail import FLAT, make_mail
from kvattn.kernels.hopper.maps import tile_layout
from kvattn.kernels.hopper.ring import Ring, make_ring
from kvattn.kernels.schedule.records import Piece

ROWS = gl.constexpr(64)  # of each consumer
_Q_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2))


class Channels(NamedTuple):
    pieces: Ring  # from the scheduler to all the others
    hungry: Any  # a barrier on which the loader asks for the next piece
    q: Ring  # one slot: the slabs of one consumer's rows, then of the other's
    k: Ring  # a tile for each slab
    v: Ring
    landed_k: Ring  # where TMA copies to: the two above, unless the cache is widened
    landed_v: Ring
    landed_steps: Ring  # the last three mean something only for a compact cache
    steps: Any  # see `steps_of`
    rotation: Any  # see `units.py`


@gluon.constexpr_function
def stagers(V: gl.constexpr) -> int:
    """Warps: the two that the loader's warpgroup has left, or a warpgroup of their own."""
    return 4 if V.compact and V.value_width <= 128 else 2


@gluon.constexpr_function
def holds_rotation(V: gl.constexpr) -> bool:
    """Whether shared memory has room for a format's rotation as a matrix."""
    return V.rotated and V.head_dim == V.value_dim <= 128


@gluon.constexpr_function
def slab_width(V: gl.constexpr) -> int:
    """A tile's sides are powers of two, so wide queries and keys come in slabs. Heads of 192 then need no padding."""
    return V.head_width if V.head_width <= 128 or V.compact else 64


@gluon.constexpr_function
def slabs(V: gl.constexpr) -> int:
    return 1 if V.head_width <= 128 or V.compact else -(-V.head_dim // 64)


@gluon.jit
def make_channels(maps: gl.tuple, V: gl.constexpr, T: gl.constexpr) -> Channels:
    """`maps` are TMA's, for the keys, the values and perhaps the steps."""
    DTYPE: gl.constexpr = gl.float16 if V.widens else maps[0].dtype
    # A weight times a step needs bfloat16's range, or else a lift, which costs instructions.
    VALUE_DTYPE: gl.constexpr = gl.bfloat16 if V.compact is not None and V.bf16 else DTYPE
    SLAB: gl.constexpr = slab_width(V)
    SLABS: gl.constexpr = slabs(V)
    q = make_ring(gl.allocate_shared_memory(DTYPE, [2 * SLABS, ROWS, SLAB], _Q_LAYOUT), 1, 2)
    k = make_ring(gl.allocate_shared_memory(DTYPE, [2 * SLABS, 1, 1, T.keys, SLAB], tile_layout(SLAB, 16)), 2, 2)
    v = make_ring(
        gl.allocate_shared_memory(VALUE_DTYPE, [2, 1, 1, T.keys, V.value_width], tile_layout(V.value_width, 16)), 2, 2
    )
    landed_k, landed_v, landed_steps, steps = k, v, k, k.tiles
    if V.widens:
        landed_k, landed_v = _make_landing(maps[0], SLABS, T), _make_landing(maps[1], 1, T)
    if V.compact is not None:
        landed_steps, steps = _make_landing(maps[2], 1, T), gl.allocate_shared_memory(gl.float32, [8, T.keys], FLAT)
    SIZE: gl.constexpr = V.head_dim if holds_rotation(V) else 8
    rotation = gl.allocate_shared_memory(gl.float16, [SIZE, SIZE], tile_layout(SIZE, 16, 2))
    hungry = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(hungry, count=1)
    return Channels(make_mail(4), hungry, q, k, v, landed_k, landed_v, landed_steps, steps, rotation)


@gluon.jit
def _make_landing(tensor_map: tma.tensor_descriptor, SLABS: gl.constexpr, T: gl.constexpr) -> Ring:
    SHAPE: gl.constexpr = [SLABS, 1, 1, T.keys, tensor_map.block_shape[3]]
    return make_ring(gl.allocate_shared_memory(tensor_map.dtype, SHAPE, tensor_map.layout), 1, 1)


@gluon.jit
def steps_of(channels: Channels, n: gl.tensor, SIDE: gl.constexpr) -> gl.shared_memory_descriptor:
    """They come with tile `n` of the keys. Those of four tiles are kept, so that none is overwritten while in use."""
    return channels.steps.index((n & 3) * 2 + SIDE)


@gluon.jit
def key_tiles(piece: Piece, T: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The first key of the last tile, and the number of tiles. With no keys there is one, all hidden."""
    first = piece.begin // T.keys
    last = gl.maximum((piece.end - 1) // T.keys, first)
    return last * T.keys, last - first + 1
