"""The tuples in which tensors reach a kernel, and the helpers that address them. Offsets are 64-bit."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from kvattn.common import checks
from kvattn.kernels.runtime.launch import Stride

Pointer = Any  # a torch.Tensor on the host, a pointer inside a kernel
_FP16, _FP32 = (tl.constexpr(checks.FLOATS.index(dtype)) for dtype in (torch.float16, torch.float32))


class Rows(NamedTuple):
    """`[tokens, heads, dim]`."""

    data: Pointer
    token_stride: Stride
    head_stride: Stride
    tokens: int
    aligned: bool

    @classmethod
    def of(cls, x: torch.Tensor) -> "Rows":
        """An unaligned tensor is copied: that is cheap beside attention, and halves what must be compiled."""
        (tokens, _, dim), strides, size = x.shape, x.stride(), x.itemsize
        aligned = dim * size % 16 == 0
        if aligned and (0 in strides or (x.data_ptr() | (strides[0] | strides[1]) * size) % 16):
            x = x.new_empty(x.shape).copy_(x)
            strides = x.stride()
        return cls(x, strides[0], strides[1], tokens, aligned)


class Pages(NamedTuple):
    """`[pages, page_size, kv_heads, dim]`: one layer's keys, or its values. fp8 is typed uint8."""

    data: Pointer
    page_stride: Stride
    row_stride: Stride
    head_stride: Stride
    count: int  # type: ignore[assignment]
    scale: Pointer | None
    scale_stride: int
    aligned: bool

    @classmethod
    def of(cls, x: torch.Tensor, scale: torch.Tensor | None, aligned: bool) -> "Pages":
        strides = x.stride()
        scale_stride = 0 if scale is None or scale.numel() == 1 else scale.stride(0)
        data = x.view(torch.uint8) if x.element_size() == 1 else x
        return cls(data, strides[0], strides[1], strides[2], x.shape[0], scale, scale_stride, aligned)


class Matrix(NamedTuple):
    """A block table or a mask: two axes, the last one dense."""

    data: Pointer
    row_stride: Stride

    @classmethod
    def of(cls, x: torch.Tensor) -> "Matrix":
        return cls(x.view(torch.uint8) if x.dtype == torch.bool else x, x.stride(0))


class Cache(NamedTuple):
    """Of latent keys, `v` is the main slab and `k` the tail. A format with rows of bytes has those as both."""

    k: Pages
    v: Pages


class Sinks(NamedTuple):
    """`[q_heads]` as bytes. One kernel reads any of the three float types, so no call casts them."""

    data: Pointer
    kind: int  # the type's place in `checks.FLOATS`

    @classmethod
    def of(cls, x: torch.Tensor | None) -> "Sinks | None":
        return None if x is None else cls(x.view(torch.uint8), checks.FLOATS.index(x.dtype))


class Result(NamedTuple):
    """Where finished rows go, and the sinks that join them on the way."""

    out: Rows
    lse: Pointer | None  # float32 [tokens, q_heads], contiguous
    sinks: Sinks | None
    scale: Pointer | None = None  # float32: `out` is then e4m3, typed uint8, and holds the rows divided by this


@triton.jit
def load_sinks(sinks: Sinks, head: tl.tensor) -> tl.tensor:
    half = tl.load(sinks.data.to(tl.pointer_type(tl.uint16)) + head, sinks.kind != _FP32, other=0)
    whole = tl.load(sinks.data.to(tl.pointer_type(tl.float32)) + head, sinks.kind == _FP32, other=0.0)
    from_bf16 = (half.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    from_fp16 = half.to(tl.float16, bitcast=True).to(tl.float32)
    return tl.where(sinks.kind == _FP32, whole, tl.where(sinks.kind == _FP16, from_fp16, from_bf16))


@triton.jit
def row_starts(rows: Rows, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return rows.data + (token.to(tl.int64) * rows.token_stride + head.to(tl.int64) * rows.head_stride)


@triton.jit
def slot_starts(pages: Pages, page: tl.tensor, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    start = pages.data + (_offset(head, pages.head_stride) + _offset(row, pages.row_stride))
    if pages.data.dtype.element_ty.primitive_bitwidth == 16:  # counted in bytes, a page is found in one instruction
        page_bytes = _unsigned(pages.page_stride) * 2
        return (start.to(tl.pointer_type(tl.uint8)) + _offset(page, page_bytes)).to(pages.data.dtype)
    return start + _offset(page, pages.page_stride)


@triton.jit
def _offset(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Unsigned, the product of two 32-bit numbers is one instruction. Signed, it is five."""
    return _unsigned(index).to(tl.int64) * _unsigned(stride).to(tl.int64)


@triton.jit
def _unsigned(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32) if x.dtype.primitive_bitwidth == 32 else x


@triton.jit
def matrix_row(matrix: Matrix, row: tl.tensor) -> tl.tensor:
    return matrix.data + row.to(tl.int64) * matrix.row_stride


@triton.jit
def _within(live: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    inside = live[:, None]
    if DIM < WIDTH:
        inside = inside & (tl.arange(0, WIDTH) < DIM)[None, :]
    return inside


@triton.jit
def load_rows(starts: tl.tensor, live: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """`[rows, WIDTH]`, with zeros in the rows that are not live and the channels from `DIM` on."""
    return tl.load(starts[:, None] + tl.arange(0, WIDTH)[None, :], _within(live, DIM, WIDTH), other=0.0)


@triton.jit
def store_rows(
    starts: tl.tensor, live: tl.tensor, rows: tl.tensor, DIM: tl.constexpr, KEEP: tl.constexpr = False
) -> None:
    """`KEEP` is for a small result that the next kernel reads: it should outlast the keys that stream through L2."""
    WIDTH: tl.constexpr = rows.shape[1]
    at = starts[:, None] + tl.arange(0, WIDTH)[None, :]
    tl.store(at, rows, _within(live, DIM, WIDTH), eviction_policy="evict_last" if KEEP else "")


@triton.jit
def search(first: tl.tensor, STRIDE: tl.constexpr, count: tl.tensor, value: tl.tensor) -> tl.tensor:
    """For each `value`, the last of `count` ascending words that is at most it."""
    low = value * 0
    while count > 1:
        half = count >> 1
        low = tl.where(tl.load(first + (low + half) * STRIDE) <= value, low + half, low)
        count -= half
    return low


@triton.jit
def search_in_lanes(
    first: tl.tensor, STRIDE: tl.constexpr, count: tl.tensor, value: tl.tensor, lane: tl.tensor
) -> tl.tensor:
    """`search` for one value. Each lane tries a word, so it waits for a fifth as many loads."""
    low = value * 0
    while count > 1:
        step = tl.cdiv(count, lane.shape[0])
        tried = (lane > 0) & (lane * step < count)
        passed = step * tl.sum(
            (tried & (tl.load(first + (low + lane * step) * STRIDE, tried) <= value)).to(tl.int32), 0
        )
        low, count = low + passed, tl.minimum(step, count - passed)
    return low
