"""Describes a cache's pages to TMA."""

from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kvattn.common.checks import UNPAGED
from kvattn.kernels.runtime.launch import Descriptor
from kvattn.kernels.runtime.variant import Variant


class TensorMap(TensorDescriptor, Descriptor):
    """Skips Triton's checks, which the provider has made."""

    def __post_init__(self) -> None:
        self.kind = (self.base.dtype, *self.block_shape)

    def typed(self) -> Any:
        return TensorDescriptor(self.base, self.shape, self.strides, self.block_shape, self.layout)


@gluon.constexpr_function
def tile_layout(width: int, bits: int, rank: int = 4) -> gl.NVMMASharedLayout:
    """As widely swizzled as its rows allow."""
    size = width * bits // 8
    return gl.NVMMASharedLayout(min(size, 128) if size > 16 else 0, bits, rank=rank)


@gluon.constexpr_function
def box_rows(V: gl.constexpr, T: gl.constexpr) -> int:
    """The keys that one TMA copy brings: the largest power of two that divides both a page and a tile."""
    return min(V.page_size & -V.page_size, T.keys)


def map_pages(pages: torch.Tensor, v: Variant, box: int, width: int) -> TensorMap:
    """Four axes take any strides, K and V side by side among them. A bad page id or a channel too many reads as 0."""
    (count, _, _, dim), (page_stride, row_stride, head_stride, _) = pages.shape, pages.stride()
    count, rows = (1, count) if v.page_size == UNPAGED else (count, v.page_size)
    strides = [page_stride or 16, head_stride or 16, row_stride, 1]  # an axis of size 1 may have 0
    layout = tile_layout.fn(width, 8 * pages.itemsize)
    return TensorMap(pages, [count, v.kv_heads, rows, dim], strides, [1, 1, box, width], layout)
