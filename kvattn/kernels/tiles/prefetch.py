"""Fetches a decode program's first keys and values into L2, while the kernel before it is still running.

That kernel may be writing the schedule, the block table or the cache. So what is read here is only a guess: it is
bounded before use, and kept out of L1. L2 is coherent, so a wrong guess costs time and nothing else.
"""

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import Matrix, Pages, slot_starts
from kvattn.kernels.schedule import records
from kvattn.kernels.tiles.attention import Inputs

_KEYS = tl.constexpr(64)  # more would hold up the loads that follow the wait
_LINE_BYTES = tl.constexpr(128)
_PREFETCH = tl.constexpr("{ .reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0")


def readable_entries(table: Matrix) -> int:
    """How far a guess may read from the table's start."""
    rows, columns = table.data.shape
    return rows and columns and min((rows - 1) * table.row_stride + columns, 2**31 - 1)


@triton.jit
def prefetch_piece(inputs: Inputs, entries: int, piece: tl.tensor, kv_head: tl.tensor, V: tl.constexpr) -> None:
    at = records.record(inputs.schedule, records.PIECES, piece)
    request, begin, end = _guess(at), _guess(at + 4), _guess(at + 5)
    keys = (begin + tl.arange(0, _KEYS)).to(tl.uint32)
    entry = request.to(tl.int64) * inputs.table.row_stride + keys // V.page_size
    listed = (keys < end.to(tl.uint32)) & (entry >= 0) & (entry < entries)
    page = tl.load(inputs.table.data + entry, listed, other=-1, cache_modifier=".cg")
    present = page.to(tl.uint32) < tl.cast(inputs.cache.k.count, tl.uint32)
    _prefetch_rows(inputs.cache.k, page, keys % V.page_size, kv_head, present, V.head_dim, V.head_width)
    _prefetch_rows(inputs.cache.v, page, keys % V.page_size, kv_head, present, V.value_dim, V.value_width)


@triton.jit
def _guess(at: tl.tensor) -> tl.tensor:
    return tl.load(at, cache_modifier=".cg")


@triton.jit
def _prefetch_rows(
    pages: Pages,
    page: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    LINE: tl.constexpr = 8 * _LINE_BYTES // pages.data.dtype.element_ty.primitive_bitwidth
    channel = tl.arange(0, (WIDTH + LINE - 1) // LINE)[None, :] * LINE
    at, wanted = slot_starts(pages, page, row, head)[:, None] + channel, live[:, None] & (channel < DIM)
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [at, wanted.to(tl.int32)], tl.int32, False, 1)
