"""Merges finished attention results by their LSEs."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options, Stride, launch
from kvattn.kernels.runtime.overlap import await_inputs
from kvattn.kernels.runtime.views import Pointer
from kvattn.kernels.tiles import softmax
from kvattn.kernels.tiles.softmax import LN_2, NEVER, State, combine, empty_state

_ROWS = tl.constexpr(8)
_CHANNELS = tl.constexpr(128)


class _Stack(NamedTuple):
    """`[parts, tokens, heads, ...]`."""

    data: Pointer
    part_stride: Stride
    token_stride: Stride
    head_stride: Stride


def merge_states(gpu: Gpu, outs: torch.Tensor, lses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    parts, tokens, heads, dim = outs.shape
    out, lse = outs.new_empty(tokens, heads, dim), lses.new_empty(tokens, heads)
    grid = (-(-tokens * heads // _ROWS.value), -(-dim // _CHANNELS.value), 1)
    stacks = _Stack(outs, *outs.stride()[:3]), _Stack(lses, *lses.stride())
    launch(_merge_states, gpu, grid, Options(), *stacks, out, lse, parts, tokens, heads, dim, gpu.at_least(90))
    return out, lse


@triton.jit
def _merge_states(
    outs: _Stack,
    lses: _Stack,
    out: tl.tensor,
    lse: tl.tensor,
    parts: int,
    tokens: int,
    heads: int,
    dim: int,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    token, head, channel = row // heads, row % heads, tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)
    live = (token < tokens)[:, None] & (channel < dim)[None, :]
    out_at = (outs.data + token * outs.token_stride + head * outs.head_stride)[:, None] + channel[None, :]
    lse_at = lses.data + token * lses.token_stride + head * lses.head_stride

    state = empty_state(_ROWS, _CHANNELS)
    for _ in range(parts):
        offset = tl.load(lse_at, token < tokens, other=NEVER)
        offset = tl.where(offset == -NEVER, NEVER, offset) / LN_2  # FlashAttention-2 marks an empty row with +inf
        values = tl.load(out_at, live & (offset != NEVER)[:, None], other=0.0).to(tl.float32)
        state = combine(state, State(values, offset, tl.full([_ROWS], 1.0, tl.float32)))
        out_at += outs.part_stride
        lse_at += lses.part_stride
    factor, merged = softmax.finish(state.offset, state.total, None, head)
    tl.store(out + row[:, None] * dim + channel[None, :], state.weighted * factor[:, None], live)
    tl.store(lse + row, merged, (token < tokens) & (tl.program_id(1) == 0))
