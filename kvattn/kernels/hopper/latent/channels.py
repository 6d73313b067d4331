"""The shared memory through which the warpgroups meet."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvattn.kernels.hopper.mail import FLAT, make_mail
from kvattn.kernels.hopper.maps import tile_layout
from kvattn.kernels.hopper.ring import Ring, make_ring, slot, tile_of

WARPS = gl.constexpr(4)  # in each role
TAIL = gl.constexpr(64)  # channels
_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2))
_BY_COLUMN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0, 1]))


class Channels(NamedTuple):
    """What is not a ring goes with the ring before it, slot for slot."""

    pieces: Ring  # from the gatherer to the others
    q: Ring  # one slot: the main slab, in halves
    q_tail: Any
    k: Ring  # several such slots. Each adder's values are one half.
    k_tails: Any
    scales: Any  # of `fp8_ds_mla`, if it stays in codes
    keys: Any  # which those are, if they were picked
    weights: Ring  # from the scorer to the adders
    fades: Any
    masses: Ring  # one slot: when a piece ends, its rows' offsets and their totals


@gluon.constexpr_function
def in_codes(V: gl.constexpr, T: gl.constexpr) -> bool:
    """Whether fp8 stays fp8 in shared memory. See `codes.py`."""
    return bool(V.fp8 or V.ds_mla) and T.rows < 64


@gluon.jit
def make_channels(DTYPE: gl.constexpr, V: gl.constexpr, T: gl.constexpr) -> Channels:
    """`DTYPE` is the queries'."""
    HALF: gl.constexpr = V.value_dim // 2
    CODES: gl.constexpr = in_codes(V, T)
    SLOTS: gl.constexpr = 4 if CODES else 2
    WEIGHT_SLOTS: gl.constexpr = 2 if CODES else 1
    HALVED: gl.constexpr = gl.float16 if CODES and V.fp8 is not None else DTYPE
    main = _allocate_keys(gl.uint8 if CODES else DTYPE, 2 * SLOTS, HALF, T)
    return Channels(
        make_mail(3),
        make_ring(gl.allocate_shared_memory(gl.float16 if CODES else DTYPE, [2, T.rows, HALF], _LAYOUT), 1, 1),
        gl.allocate_shared_memory(HALVED, [1, T.rows, TAIL], _LAYOUT),
        make_ring(main, SLOTS, 3 if CODES else 2),
        _allocate_keys(DTYPE if V.ds_mla else main.dtype, SLOTS, TAIL, T),
        gl.allocate_shared_memory(gl.float32, [SLOTS, T.keys if CODES else 1, 4], _BY_COLUMN),
        gl.allocate_shared_memory(gl.int32, [SLOTS, T.keys], FLAT),
        make_ring(gl.allocate_shared_memory(HALVED, [WEIGHT_SLOTS, T.rows, T.keys], _LAYOUT), WEIGHT_SLOTS, 2),
        gl.allocate_shared_memory(gl.float32, [WEIGHT_SLOTS, T.rows], FLAT),
        make_ring(gl.allocate_shared_memory(gl.float32, [2, T.rows], FLAT), 1, 2),
    )


@gluon.jit
def _allocate_keys(
    DTYPE: gl.constexpr, COUNT: gl.constexpr, WIDTH: gl.constexpr, T: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [COUNT, 1, 1, T.keys, WIDTH], tile_layout(WIDTH, DTYPE.primitive_bitwidth))


@gluon.jit
def key_slabs(channels: Channels, n: gl.tensor) -> gl.tuple:
    """Of tile `n`: the halves of the main slab, and the tail."""
    return tile_of(channels.k, n, 0), tile_of(channels.k, n, 1), channels.k_tails.index(slot(channels.k, n))


@gluon.jit
def as_matrix(slab: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """Without the two axes that TMA needs."""
    return slab.reshape([slab.shape[2], slab.shape[3]])


@gluon.jit
def own_rows(buffer: gl.shared_memory_descriptor, T: gl.constexpr) -> gl.shared_memory_descriptor:
    """A low tile has only the first."""
    return buffer if buffer.shape[0] == T.rows else buffer.slice(0, T.rows)
