"""Copies selected blocks and a local window out of an unpaged cache."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvattn.common.checks import is_aligned
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options, Stride, launch
from kvattn.kernels.runtime.overlap import await_inputs
from kvattn.kernels.runtime.views import Pointer

_TILE_BYTES = 8 << 10


class Columns(NamedTuple):
    """What is recorded of each gathered column. All are contiguous `[batch, width]`."""

    live: Pointer  # uint8
    candidates: Pointer  # int64
    safe: Pointer  # int64
    width: int


class _Unpaged(NamedTuple):
    """`[batch, heads, tokens, dim]`."""

    data: Pointer
    batch_stride: Stride
    head_stride: Stride
    token_stride: Stride
    channel_stride: int | None  # None if dense
    aligned: bool

    @classmethod
    def of(cls, x: torch.Tensor) -> "_Unpaged":
        batch, head, token, channel = x.stride()
        return cls(x, batch, head, token, None if channel == 1 else channel, channel == 1 and is_aligned(x))


class _Chosen(NamedTuple):
    blocks: Pointer  # [batch, block_count]
    batch_stride: int
    block_stride: int
    block_count: int
    block_size: int
    window_start: int
    length: int


@dataclass(frozen=True)
class _GatherTile:
    columns: int
    dim: int
    dim_width: int
    overlap: bool


def gather(
    gpu: Gpu,
    sources: tuple[torch.Tensor, torch.Tensor],
    targets: tuple[torch.Tensor, torch.Tensor],
    selected: torch.Tensor,
    block_size: int,
    window_start: int,
    columns: Columns,
) -> None:
    batch, heads, length, dim = sources[0].shape
    dim_width = triton.next_power_of_2(dim)
    tile = _GatherTile(max(_TILE_BYTES // (dim_width * sources[0].element_size()), 1), dim, dim_width, gpu.at_least(90))
    strides = selected.stride()
    selection = _Chosen(selected, strides[0], strides[2], selected.shape[2], block_size, window_start, length)
    grid = (batch * heads * -(-columns.width // tile.columns), 1, 1)
    launch(_gather, gpu, grid, Options(), *map(_Unpaged.of, sources + targets), selection, columns, heads, tile)


@triton.jit
def _gather(
    keys: _Unpaged,
    values: _Unpaged,
    keys_out: _Unpaged,
    values_out: _Unpaged,
    selection: _Chosen,
    columns: Columns,
    heads: int,
    T: tl.constexpr,
) -> None:
    await_inputs(T.overlap)
    tiles = tl.cdiv(columns.width, T.columns)
    column = tl.program_id(0) % tiles * T.columns + tl.arange(0, T.columns)
    head, request = tl.program_id(0) // tiles % heads, (tl.program_id(0) // tiles // heads).to(tl.int64)
    inside = column < columns.width
    token = _find_tokens(selection, request, column)
    safe = tl.minimum(token, selection.length - 1)

    wanted = inside[:, None] & (tl.arange(0, T.dim_width) < T.dim)[None, :]
    k = tl.load(_addresses(keys, request, head, safe, T), wanted)
    v = tl.load(_addresses(values, request, head, safe, T), wanted)
    tl.store(_addresses(keys_out, request, head, column, T), k, wanted)
    tl.store(_addresses(values_out, request, head, column, T), v, wanted)
    if head == 0:
        at = request * columns.width + column
        tl.store(columns.live + at, (token < selection.length).to(tl.uint8), inside)
        tl.store(columns.candidates + at, token, inside)
        tl.store(columns.safe + at, safe, inside)


@triton.jit
def _find_tokens(selection: _Chosen, request: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Each column's token, or the length where it has none."""
    chosen = selection.block_count * selection.block_size
    index = (column // selection.block_size).to(tl.int64)
    at = selection.blocks + request * selection.batch_stride + index * selection.block_stride
    block = tl.load(at, column < chosen, other=-1).to(tl.int64)
    first = tl.where(block < 0, selection.length, tl.minimum(block, selection.length)) * selection.block_size
    token = tl.where(column < chosen, first + column % selection.block_size, selection.window_start + column - chosen)
    return tl.minimum(token, selection.length)


@triton.jit
def _addresses(x: _Unpaged, request: tl.tensor, head: tl.tensor, token: tl.tensor, T: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, T.dim_width)
    if x.channel_stride is not None:
        channel = channel.to(tl.int64) * x.channel_stride
    starts = x.data + request * x.batch_stride + head.to(tl.int64) * x.head_stride + token.to(tl.int64) * x.token_stride
    return starts[:, None] + channel[None, :]
