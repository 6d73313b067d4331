"""Turns a tile of fp8 or of compact codes into 16-bit floats, on its way from the loader to the consumers.

Multiplying in fp8 would be faster, but would round queries and weights to four bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from kvattn.kernels.hopper.channels import Channels, stagers, steps_of
from kvattn.kernels.hopper.compat import barrier
from kvattn.kernels.hopper.registers import widening
from kvattn.kernels.hopper.ring import Ring, acquire, announce, release, reserve, tile_of
from kvattn.kernels.tiles.formats import compact, planes

_BATCH = gl.constexpr(1024)  # elements of fp8 that a warp reads ahead of those being widened, as its registers hold


@gluon.jit
def widen(source: Ring, target: Ring, n: gl.tensor, SIDE: gl.constexpr, V: gl.constexpr, T: gl.constexpr) -> None:
    acquire(source, n)
    if V.compact is None:
        full = _widen_fp8(source, target, n, V, T)
    else:
        full = _widen_codes(source, target, n, SIDE, V, T)
    fence_async_shared()
    announce(full)
    release(source, n)


@gluon.jit
def pass_steps(
    channels: Channels, n: gl.tensor, low: gl.tensor, high: gl.tensor, V: gl.constexpr, T: gl.constexpr
) -> None:
    """Zero the steps outside `low:high`, whose rows came with a page but are not the request's. Any code is finite."""
    layout: gl.constexpr = gl.BlockedLayout([1, 2], [32, 1], [stagers(V), 1], [1, 0])
    key = gl.arange(0, T.keys, gl.SliceLayout(1, layout))[:, None]
    acquire(channels.landed_steps, n)
    landed = tile_of(channels.landed_steps, n).reshape([T.keys, 4]).slice(0, 2, 1).load(layout)
    steps = gl.split(gl.where((key >= low) & (key < high), landed, 0.0))
    for side in gl.static_range(2):  # in the order that `pair_up` undoes
        in_fours = steps[side].reshape([T.keys // 16, 2, 4, 2]).permute((0, 2, 1, 3))
        steps_of(channels, n, side).store(in_fours.reshape([T.keys]))
    barrier()
    release(channels.landed_steps, n)


@gluon.jit
def _widen_fp8(
    source: Ring, target: Ring, n: gl.tensor, V: gl.constexpr, T: gl.constexpr
) -> gl.shared_memory_descriptor:
    WIDEN: gl.constexpr = widening(V)
    KEYS: gl.constexpr = T.keys
    WIDTH: gl.constexpr = source.tiles.shape[4]
    ROWS: gl.constexpr = min(_BATCH * stagers(V) // WIDTH, KEYS)
    BATCHES: gl.constexpr = KEYS // ROWS  # in a slab
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [stagers(V), 1], [1, 0])
    ahead = _batch(source, n, 0, ROWS).load(layout)
    full = reserve(target, n)
    for batch in gl.static_range(source.tiles.shape[0] * BATCHES):
        rows = ahead
        if batch + 1 < source.tiles.shape[0] * BATCHES:
            ahead = _batch(source, n, batch + 1, ROWS).load(layout)
        _batch(target, n, batch, ROWS).store(gl.inline_asm_elementwise(WIDEN, "=r,=r,r", [rows], gl.float16, True, 4))
    return full


@gluon.jit
def _batch(ring: Ring, n: gl.tensor, BATCH: gl.constexpr, ROWS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Rows are counted on from slab to slab."""
    KEYS: gl.constexpr = ring.tiles.shape[3]
    tile = tile_of(ring, n, BATCH * ROWS // KEYS).reshape([KEYS, ring.tiles.shape[4]])
    return tile.slice(BATCH * ROWS % KEYS, ROWS)


@gluon.jit
def _widen_codes(
    source: Ring, target: Ring, n: gl.tensor, SIDE: gl.constexpr, V: gl.constexpr, T: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A thread has a row, so that neighbours meet in no bank. It takes a vector from each plane of bytes at a time."""
    WIDTH: gl.constexpr = target.tiles.shape[4]
    PLANES: gl.constexpr = compact.byte_planes(V, SIDE)
    PLANE: gl.constexpr = WIDTH * V.compact.bits[SIDE] // 8 // PLANES
    DOWN: gl.constexpr = min(T.keys // 32, stagers(V))
    BYTES: gl.constexpr = min(16 * stagers(V) // DOWN, PLANE)
    CHANNELS: gl.constexpr = WIDTH * BYTES // PLANE
    ROWS: gl.constexpr = 32 * DOWN
    BATCHES: gl.constexpr = PLANE // BYTES
    layout: gl.constexpr = gl.BlockedLayout([1, 16], [32, 1], [DOWN, stagers(V) // DOWN], [1, 0])
    landed = tile_of(source, n).reshape([T.keys, source.tiles.shape[4]])
    levels = tile_of(target, n).reshape([T.keys, WIDTH])
    ahead = _load_planes(landed.slice(0, ROWS), 0, BYTES, PLANE, PLANES, layout)
    full = reserve(target, n)
    for batch in gl.static_range(T.keys // ROWS * BATCHES):
        packed = ahead
        if batch + 1 < T.keys // ROWS * BATCHES:
            rows = landed.slice((batch + 1) // BATCHES * ROWS, ROWS)
            ahead = _load_planes(rows, (batch + 1) % BATCHES * BYTES, BYTES, PLANE, PLANES, layout)
        stretch = levels.slice(batch // BATCHES * ROWS, ROWS).slice(batch % BATCHES * CHANNELS, CHANNELS, 1)
        stretch.store(compact.levels(planes.join(compact.unpack(packed, V, SIDE)), target.tiles.dtype, V, SIDE))
    return full


@gluon.jit
def _load_planes(
    rows: gl.shared_memory_descriptor,
    AT: gl.constexpr,
    BYTES: gl.constexpr,
    PLANE: gl.constexpr,
    PLANES: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tuple:
    packed = ()
    for plane in gl.static_range(PLANES):
        packed = packed + (rows.slice(plane * PLANE + AT, BYTES, 1).load(LAYOUT),)  # type: ignore[assignment]
    return packed
