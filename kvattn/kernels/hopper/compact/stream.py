"""One warp's stream of compact rows through shared memory.

A row is copied whole. Fetching its keys, its values and its steps apart would take twice the requests to L2.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from kvattn.kernels.hopper.compat import barrier, copy_async, reinterpret
from kvattn.kernels.hopper.maps import tile_layout
from kvattn.kernels.runtime.views import Pages, matrix_row, slot_starts
from kvattn.kernels.schedule.records import Piece
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.picks import find_slot
from kvattn.kernels.tiles.prefetch import prefetch_lines

STAGES = gl.constexpr(2)  # with eight programs on a processor, more gain nothing
_BOX = gl.constexpr(16)  # rows that are in one page


@gluon.constexpr_function
def _widths(V: gl.constexpr) -> tuple[int, int]:
    """A tile's sides are powers of two, so a row lies in two tiles."""
    first = 1 << V.compact.row_bytes.bit_length() - 1
    return first, 1 << (V.compact.row_bytes - first - 1).bit_length()


@gluon.jit
def make_buffers(V: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    return _allocate(_widths(V)[0], T), _allocate(_widths(V)[1], T)


@gluon.jit
def _allocate(WIDTH: gl.constexpr, T: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.uint8, [STAGES, T.keys, WIDTH], tile_layout(WIDTH, 8, 2))


@gluon.jit
def find_boxes(
    listing: gl.tensor, sparse: gl.tensor, start: gl.tensor, end: gl.tensor, V: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    """The page and the row of each box of a tile."""
    boxes = ()
    for box in gl.static_range(T.keys // _BOX):
        boxes = boxes + (find_slot(listing, sparse, start + box * _BOX, end, V),)  # type: ignore[assignment]
    return boxes


@gluon.jit
def prefetch(inputs: Inputs, piece: Piece, head: gl.tensor, V: gl.constexpr) -> None:
    """As `tiles/prefetch.py` does."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [1, 1], [1, 0])
    keys = piece.begin + gl.arange(0, 32, gl.SliceLayout(1, layout))
    page, row = find_slot(matrix_row(inputs.table, piece.request.index), False, keys, piece.end, V)
    byte, rows = gl.arange(0, 4, gl.SliceLayout(0, layout))[None, :] * 128, inputs.cache.k
    present = page.to(gl.uint32) < gl.cast(rows.count, gl.uint32)
    prefetch_lines(slot_starts(rows, page, row, head)[:, None] + byte, present[:, None] & (byte < V.compact.row_bytes))


@gluon.jit
def request(
    buffers: gl.tuple, stage: gl.tensor, rows: Pages, boxes: gl.tuple, head: gl.tensor, V: gl.constexpr
) -> None:
    """Start to copy a tile. A page outside the cache arrives as zeros."""
    FIRST: gl.constexpr = buffers[0].shape[2]
    for box in gl.static_range(len(boxes)):
        page, row = boxes[box]
        start, present = slot_starts(rows, page, row, head), page.to(gl.uint32) < gl.cast(rows.count, gl.uint32)
        for i in gl.static_range(2):
            target = buffers[i].index(stage).slice(box * _BOX, _BOX)
            _copy(target, start + i * FIRST, rows.row_stride, present, V.compact.row_bytes - i * FIRST)
    async_copy.commit_group()


@gluon.jit
def _copy(
    target: gl.shared_memory_descriptor, start: gl.tensor, stride: gl.tensor, present: gl.tensor, BYTES: gl.constexpr
) -> None:
    LANES: gl.constexpr = min(target.shape[1] // 16, 8)
    layout: gl.constexpr = gl.BlockedLayout([1, 16], [32 // LANES, LANES], [1, 1], [1, 0])
    byte = gl.arange(0, target.shape[1], gl.SliceLayout(0, layout))[None, :]
    row = gl.arange(0, _BOX, gl.SliceLayout(1, layout))[:, None].to(gl.int64)
    copy_async(target, start + (row * stride + byte), (byte < BYTES) & present)


@gluon.jit
def receive(buffers: gl.tuple, stage: gl.tensor) -> gl.tuple:
    """Wait for the oldest tile that is on its way, and return it."""
    async_copy.wait_group(STAGES - 1)
    barrier()
    return buffers[0].index(stage), buffers[1].index(stage)


@gluon.jit
def drain() -> None:
    """The tiles past a piece's end are zeros, which must land before the next piece's do."""
    async_copy.wait_group(0)


@gluon.jit
def read(tile: gl.tuple, AT: gl.constexpr, BYTES: gl.constexpr, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Some bytes of each row. Their number is a power of two that divides `AT`."""
    FIRST: gl.constexpr = tile[0].shape[1]
    SIZE: gl.constexpr = DTYPE.primitive_bitwidth // 8
    buffer = tile[AT // FIRST]
    WIDTH: gl.constexpr = buffer.shape[1] // SIZE
    typed = reinterpret(buffer, DTYPE, [buffer.shape[0], WIDTH], tile_layout(WIDTH, 8 * SIZE, 2))
    return typed.slice(AT % FIRST // SIZE, BYTES // SIZE, 1).load(LAYOUT)
