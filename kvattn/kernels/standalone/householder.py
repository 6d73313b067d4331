"""Carries each chunk of PaTH's keys through every later chunk, in one pass from the end of the sequence.

With `M` the product of the later chunks, a chunk's keys become `k @ M`, and then `M -= w2.T @ (w1 @ M)`.
The columns of `M` never mix, so each program keeps a few of them, transposed, in its registers.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options, launch
from kvattn.kernels.runtime.overlap import await_inputs
from kvattn.kernels.runtime.views import Pointer, Rows, load_rows, row_starts

_LARGEST_CHUNK = 96 << 10  # bytes of k, w1 and w2: more would not fit in registers
_COLUMNS = 16  # the fewest that a matrix product takes, so that a sequence has as many programs as it can


@dataclass(frozen=True)
class _CarryTile:
    chunk: int
    chunk_width: int
    dim: int
    dim_width: int
    columns: int
    precision: int  # of a float32 product: 0 is exact, and otherwise the number of bfloat16 products in it
    overlap: bool


class CarrySettings(NamedTuple):
    tile: _CarryTile
    options: Options


@functools.cache
def settings(gpu: Gpu, dim: int, chunk: int, dtypes: tuple[torch.dtype, ...]) -> CarrySettings | None:
    """None if a chunk of `k`, `w1` and `w2`, which have these dtypes, is too large for one program."""
    chunk_width, dim_width = (max(triton.next_power_of_2(size), 16) for size in (chunk, dim))
    chunk_bytes = chunk_width * dim_width * sum(dtype.itemsize for dtype in dtypes)
    room = gpu.shared_bytes - (16 << 10)
    if chunk_bytes > min(room, _LARGEST_CHUNK):
        return None
    precision = 0 if gpu.backend == "interpreter" else 6 if dtypes[0] == torch.float32 else 3
    stages = min(room // chunk_bytes, 3 if gpu.backend == "cuda" else 1)
    tile = _CarryTile(chunk, chunk_width, dim, dim_width, _COLUMNS, precision, gpu.at_least(90))
    return CarrySettings(tile, Options(4, stages))


def carry(
    gpu: Gpu, settings: CarrySettings, tensors: Sequence[torch.Tensor], bounds: Pointer | None, batch: int
) -> None:
    """`tensors` are `k`, `w1`, `w2` and a new output, each `[tokens, heads, dim]`.

    `bounds` cuts the tokens into sequences. Without it, they are `batch` sequences of one length.
    """
    tokens, heads, dim = tensors[0].shape
    sequences = batch if bounds is None else len(bounds) - 1
    grid = (sequences * heads * -(-dim // settings.tile.columns), 1, 1)
    launch(_carry, gpu, grid, settings.options, *map(Rows.of, tensors), bounds, tokens // batch, heads, settings.tile)


@triton.jit
def _carry(k: Rows, w1: Rows, w2: Rows, out: Rows, bounds: tl.tensor, length: int, heads: int, T: tl.constexpr) -> None:
    await_inputs(T.overlap)
    SHARES: tl.constexpr = (T.dim + T.columns - 1) // T.columns
    column = tl.program_id(0) % SHARES * T.columns + tl.arange(0, T.columns)
    head, sequence = tl.program_id(0) // SHARES % heads, tl.program_id(0) // SHARES // heads
    if bounds is None:
        begin, end = sequence * length, (sequence + 1) * length
    else:
        begin = tl.minimum(tl.maximum(tl.load(bounds + sequence), 0), length)
        end = tl.minimum(tl.maximum(tl.load(bounds + sequence + 1), begin), length)

    later = (column[:, None] == tl.arange(0, T.dim_width)[None, :]).to(tl.float32)
    row, chunks = tl.arange(0, T.chunk_width), tl.cdiv(end - begin, T.chunk)
    for done in range(chunks):
        token = begin + (chunks - 1 - done) * T.chunk + row
        live = (row < T.chunk) & (token < end)
        keys = load_rows(row_starts(k, token, head), live, T.dim, T.dim_width)
        first = load_rows(row_starts(w1, token, head), live, T.dim, T.dim_width)
        second = load_rows(row_starts(w2, token, head), live, T.dim, T.dim_width)
        carried = _product(later, tl.trans(keys), None, T)
        later = _product(-_product(later, tl.trans(first), None, T), second, later, T)
        at = row_starts(out, token, head)[None, :] + column[:, None]
        tl.store(at, carried, live[None, :] & (column < T.dim)[:, None])


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, onto: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """`onto + a @ b`, where `a` is float32. Rounding it to `b`'s dtype would add an error at every chunk."""
    if b.dtype != tl.float32:
        high = a.to(b.dtype)
        total = tl.dot(high, b, tl.dot((a - high.to(tl.float32)).to(b.dtype), b, onto))
    elif T.precision == 3:
        total = tl.dot(a, b, onto, input_precision="bf16x3")
    elif T.precision == 6:
        total = tl.dot(a, b, onto, input_precision="bf16x6")
    else:
        total = tl.dot(a, b, onto, input_precision="ieee")
    return total
