"""One warp's stream of compact rows through shared memory.

A row is copied whole. Fetching its keys, its values and its steps apart would take twice the requests to L2.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from kvattn.kernels.hopper.compat import barrier, copy_async, tma_load
from kvattn.kernels.runtime.views import Pages, slot_starts
from kvattn.kernels.tiles.picks import find_slot

BOX = gl.constexpr(16)  # rows that lie together in the cache


class Stream(NamedTuple):
    buffers: gl.tuple  # for each of `widths`: uint8 [stages, keys, width]
    full: Any


@gluon.constexpr_function
def stages(V: gl.constexpr) -> int:
    return V.knobs[9] or 3


@gluon.constexpr_function
def widths(V: gl.constexpr) -> tuple[int, ...]:
    """A tile's sides are powers of two, so a row lies in two tiles."""
    size = V.compact.row_bytes
    first = 1 << size.bit_length() - 1
    if V.knobs[10] == 2 and size - first > 16:
        return (2 * first,)
    return first, 1 << (size - first - 1).bit_length()


@gluon.constexpr_function
def shared_layout(width: int, bits: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(width, 128) if width > 16 else 0, bits, rank=rank)


@gluon.jit
def make_stream(V: gl.constexpr, T: gl.constexpr) -> Stream:
    WIDTHS: gl.constexpr = widths(V)
    buffers = ()
    for i in gl.static_range(len(WIDTHS)):
        buffer = gl.allocate_shared_memory(gl.uint8, [stages(V), 1, 1, T.keys, WIDTHS[i]], shared_layout(WIDTHS[i], 8, 4))
        buffers = buffers + (buffer,)  # type: ignore[assignment]
    full = gl.allocate_shared_memory(gl.int64, [stages(V), 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(stages(V)):
        mbarrier.init(full.index(stage), count=1)
    fence_async_shared()
    return Stream(buffers, full)


@gluon.jit
def find_boxes(
    listing: gl.tensor, sparse: gl.tensor, start: gl.tensor, end: gl.tensor, V: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    """The page and the row of each box of a tile."""
    boxes = ()
    for box in gl.static_range(T.keys // BOX):
        boxes = boxes + (find_slot(listing, sparse, start + box * BOX, end, V),)  # type: ignore[assignment]
    return boxes


@gluon.jit
def request(
    stream: Stream, n: gl.tensor, maps: gl.tuple, rows: Pages, boxes: gl.tuple, kv_head: gl.tensor, wanted: gl.tensor, V: gl.constexpr
) -> None:
    """Start to copy tile `n`. A page outside the cache arrives as zeros."""
    WIDTHS: gl.constexpr = widths(V)
    stage = (n.to(gl.uint32) % stages(V)).to(gl.int32)
    if V.knobs[10] == 0:
        if wanted:
            full = stream.full.index(stage)
            mbarrier.expect(full, len(boxes) * BOX * (WIDTHS[0] + WIDTHS[1]))
            for box in gl.static_range(len(boxes)):
                page, row = boxes[box]
                for i in gl.static_range(2):
                    target = stream.buffers[i].index(stage).slice(box * BOX, BOX, dim=2)
                    tma_load(maps[i], [page, kv_head, row.to(gl.int32), i * WIDTHS[0]], full, target)
    else:
        for box in gl.static_range(len(boxes)):
            page, row = boxes[box]
            first = slot_starts(rows, page, row, kv_head)
            present = page.to(gl.uint32) < gl.cast(rows.count, gl.uint32)
            for i in gl.static_range(len(WIDTHS)):
                target = stream.buffers[i].index(stage).reshape([len(boxes) * BOX, WIDTHS[i]]).slice(box * BOX, BOX)
                _copy(target, first + i * WIDTHS[0], rows.row_stride, present, V.compact.row_bytes - i * WIDTHS[0])
        async_copy.commit_group()


@gluon.jit
def _copy(target, first, stride, present, BYTES: gl.constexpr):
    W: gl.constexpr = target.shape[1]
    layout: gl.constexpr = gl.BlockedLayout([1, 16], [32 // (W // 16), W // 16], [1, 1], [1, 0])
    byte = gl.arange(0, W, gl.SliceLayout(0, layout))[None, :]
    offset = (gl.arange(0, BOX, gl.SliceLayout(1, layout))[:, None] * stride + byte).to(gl.uint32).to(gl.int64)
    copy_async(target, first + offset, (byte < BYTES) & present)


@gluon.jit
def receive(stream: Stream, n: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """Wait for tile `n`, and return its buffers."""
    stage = (n.to(gl.uint32) % stages(V)).to(gl.int32)
    if V.knobs[10] == 0:
        mbarrier.wait(stream.full.index(stage), (n.to(gl.uint32) // stages(V) & 1).to(gl.int32))
    else:
        async_copy.wait_group(stages(V) - 1)
        barrier()
    return [buffer.index(stage) for buffer in stream.buffers]


@gluon.jit
def drain(V: gl.constexpr) -> None:
    if V.knobs[10]:
        async_copy.wait_group(0)


@gluon.jit
def read(tile: gl.tuple, AT: gl.constexpr, BYTES: gl.constexpr, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Some bytes of each row. Their number is a power of two that divides `AT`."""
    FIRST: gl.constexpr = tile[0].shape[3]
    buffer = tile[AT // FIRST]
    WIDTH: gl.constexpr = buffer.shape[3]
    SIZE: gl.constexpr = DTYPE.primitive_bitwidth // 8
    typed = buffer._reinterpret(DTYPE, [buffer.shape[2], WIDTH // SIZE], shared_layout(WIDTH, 8 * SIZE, 2))
    return typed.slice(AT % FIRST // SIZE, BYTES // SIZE, 1).load(LAYOUT)
