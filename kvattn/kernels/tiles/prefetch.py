"""Fetches a program's first keys and values into L2, while the kernel before it is still running.

That kernel may be writing the cache. But L2 is coherent, so a line that is fetched too soon costs only time.
"""

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import Pages, matrix_row, slot_starts
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.formats import ds_mla

_KEYS = tl.constexpr(64)  # more would hold up the loads that follow the wait
_LINE_BYTES = tl.constexpr(128)
_PREFETCH = tl.constexpr("{ .reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0")


@triton.jit
def prefetch(
    inputs: Inputs, table_row: tl.tensor, begin: tl.tensor, end: tl.tensor, kv_head: tl.tensor, V: tl.constexpr
) -> None:
    keys = (begin + tl.arange(0, _KEYS)).to(tl.uint32)
    page = tl.load(matrix_row(inputs.table, table_row) + keys // V.page_size, keys < end.to(tl.uint32), other=-1)
    present = page.to(tl.uint32) < tl.cast(inputs.cache.k.count, tl.uint32)
    if V.compact is None and not V.ds_mla:
        if not V.latent:
            _prefetch_rows(inputs.cache.k, page, keys % V.page_size, kv_head, present, V.head_dim, V.head_width)
        elif V.tail_dim:
            _prefetch_rows(inputs.cache.k, page, keys % V.page_size, kv_head, present, V.tail_dim, V.tail_width)
        _prefetch_rows(inputs.cache.v, page, keys % V.page_size, kv_head, present, V.value_dim, V.value_width)
    else:
        ROW: tl.constexpr = ds_mla.ROW_BYTES if V.ds_mla else V.compact.row_bytes
        _prefetch_rows(inputs.cache.k, page, keys % V.page_size, kv_head, present, ROW, triton.next_power_of_2(ROW))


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
    prefetch_lines(slot_starts(pages, page, row, head)[:, None] + channel, live[:, None] & (channel < DIM))


@triton.jit
def prefetch_lines(at: tl.tensor, wanted: tl.tensor) -> None:
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [at, wanted.to(tl.int32)], tl.int32, False, 1)
