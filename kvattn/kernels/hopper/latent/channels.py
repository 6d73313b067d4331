"""The shared memory through which the warpgroups meet."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvattn.kernels.hopper.mail import FLAT, make_mail
from kvattn.kernels.hopper.maps import TILE_LAYOUT
from kvattn.kernels.hopper.ring import Ring, make_ring, slot, tile_of

WARPS = gl.constexpr(4)  # in each role
TAIL = gl.constexpr(64)  # channels
_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2))


class Channels(NamedTuple):
    """What is not a ring goes with the ring before it, slot for slot."""

    pieces: Ring  # from the gatherer to the others
    q: Ring  # one slot: the main slab, in halves
    q_tail: Any
    k: Ring  # two such slots. Each adder's values are one half.
    k_tails: Any
    keys: Any  # which those are, if they were picked
    weights: Ring  # one slot, from the scorer to the adders
    fade: Any
    masses: Ring  # one slot: when a piece ends, its rows' offsets and their totals


@gluon.jit
def make_channels(DTYPE: gl.constexpr, V: gl.constexpr, T: gl.constexpr) -> Channels:
    HALF: gl.constexpr = V.value_dim // 2
    return Channels(
        make_mail(3),
        make_ring(gl.allocate_shared_memory(DTYPE, [2, T.rows, HALF], _LAYOUT), 1, 1),
        gl.allocate_shared_memory(DTYPE, [1, T.rows, TAIL], _LAYOUT),
        make_ring(gl.allocate_shared_memory(DTYPE, [4, 1, 1, T.keys, HALF], TILE_LAYOUT), 2, 2),
        gl.allocate_shared_memory(DTYPE, [2, 1, 1, T.keys, TAIL], TILE_LAYOUT),
        gl.allocate_shared_memory(gl.int32, [2, T.keys], FLAT),
        make_ring(gl.allocate_shared_memory(DTYPE, [1, T.rows, T.keys], _LAYOUT), 1, 2),
        gl.allocate_shared_memory(gl.float32, [T.rows], FLAT),
        make_ring(gl.allocate_shared_memory(gl.float32, [2, T.rows], FLAT), 1, 2),
    )


@gluon.jit
def key_slabs(channels: Channels, n: gl.tensor) -> gl.tuple:
    """Of tile `n`: the halves of the main slab, and the tail."""
    return tile_of(channels.k, n, 0), tile_of(channels.k, n, 1), channels.k_tails.index(slot(channels.k, n))


@gluon.jit
def as_matrix(slab: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """Without the two axes that TMA needs."""
    return slab.reshape([slab.shape[2], slab.shape[3]])
