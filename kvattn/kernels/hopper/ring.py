"""A ring of one, two or four slots in shared memory, filled by one partition of warps and read by others.

The n-th use of a ring takes slot `n % slots`. Its reader waits on `full` with parity `(n // slots) % 2`. Its
writer waits on `empty` with the opposite parity, which a fresh barrier passes at once.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kvattn.kernels.hopper.compat import barrier

DETOUR = gl.constexpr(4)  # a spare `full` barrier, for a writer that must see a tile land before its readers do


class Ring(NamedTuple):
    tiles: Any  # as many for each slot
    full: Any
    empty: Any


@gluon.jit
def make_ring(tiles: gl.shared_memory_descriptor, SLOTS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    full = gl.allocate_shared_memory(gl.int64, [DETOUR + 1, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(SLOTS):
        mbarrier.init(full.index(index), count=1)
        mbarrier.init(empty.index(index), count=READERS)
    mbarrier.init(full.index(DETOUR), count=1)
    return Ring(tiles, full, empty)


@gluon.jit
def slot(ring: Ring, n: gl.tensor) -> gl.tensor:
    return n & (ring.empty.shape[0] - 1)


@gluon.jit
def tile_of(ring: Ring, n: gl.tensor, which: gl.tensor = 0) -> Any:
    return ring.tiles.index(slot(ring, n) * (ring.tiles.shape[0] // ring.empty.shape[0]) + which)


@gluon.jit
def reserve(ring: Ring, n: gl.tensor) -> Any:
    """Wait until use `n` may be written. Return the barrier that announces it."""
    mbarrier.wait(ring.empty.index(slot(ring, n)), _parity(ring, n) ^ 1)
    return ring.full.index(slot(ring, n))


@gluon.jit
def announce(full: gl.shared_memory_descriptor) -> None:
    barrier()  # one thread arrives for all, so all must be done
    mbarrier.arrive(full)


@gluon.jit
def skip(ring: Ring, n: gl.tensor) -> None:
    """Announce use `n` without writing it."""
    announce(reserve(ring, n))


@gluon.jit
def acquire(ring: Ring, n: gl.tensor) -> None:
    """Wait until use `n` has been written."""
    mbarrier.wait(ring.full.index(slot(ring, n)), _parity(ring, n))


@gluon.jit
def release(ring: Ring, n: gl.tensor, when: gl.tensor = True) -> None:
    mbarrier.arrive(ring.empty.index(slot(ring, n)), pred=when)


@gluon.jit
def _parity(ring: Ring, n: gl.tensor) -> gl.tensor:
    return n >> ring.empty.shape[0] // 2 & 1
