"""Scratch for parts: the partial results that pieces leave for `merge` when they share a row's keys."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Pointer, load_rows, store_rows
from kvattn.kernels.tiles import softmax
from kvattn.kernels.tiles.softmax import NEVER, State

SLICE = tl.constexpr(128)  # channels that a program merges. Slices lie along the grid's last axis.
_IN_FLIGHT = tl.constexpr(64 * 128)  # floats that a program loads before it needs the first


class Parts(NamedTuple):
    """Rows of `State`. Each request that is in parts has a run of them, `[new tokens, q_heads, its parts]`.

    The offset and the total stay apart, because their sum in an LSE would lose the total under large scores.
    """

    data: Pointer  # float32: every row's values, then every row's offset and total
    rows: int
    aligned: bool

    @classmethod
    def allocate(cls, rows: int, v: Variant, device: torch.device) -> "Parts":
        return cls(torch.empty(max(rows, 1) * (v.value_width + 2), dtype=torch.float32, device=device), rows, True)


@triton.jit
def part_row(first: tl.tensor, parts: tl.tensor, new: tl.tensor, head: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """`first` is the row of the same part for the first new token and head."""
    return first + (new * V.q_heads + head) * parts


@triton.jit
def part_starts(parts: Parts, row: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where a part's values are, and where its offset is. Its total follows the offset."""
    row = row.to(tl.int64)
    return parts.data + row * V.value_width, parts.data + (tl.cast(parts.rows, tl.int64) * V.value_width + 2 * row)


@triton.jit
def store_part(parts: Parts, row: tl.tensor, live: tl.tensor, state: State, V: tl.constexpr) -> None:
    store_rows(part_starts(parts, row, V)[0], live, state.weighted, V.value_width, KEEP=True)
    store_mass(parts, row, live, state, V)


@triton.jit
def store_mass(parts: Parts, row: tl.tensor, live: tl.tensor, state: State, V: tl.constexpr) -> None:
    _, offset = part_starts(parts, row, V)
    tl.store(offset, state.offset, live)
    tl.store(offset + 1, state.total, live)


def slices(v: Variant) -> int:
    return triton.cdiv(v.value_dim, SLICE.value)


@triton.jit
def slice_start(V: tl.constexpr) -> tl.tensor:
    return tl.program_id(2) * SLICE if V.value_dim > SLICE else 0


@triton.jit
def merge_parts(
    parts: Parts, first: tl.tensor, count: tl.tensor, most: tl.tensor, STRIDE: tl.constexpr, V: tl.constexpr
) -> State:
    """For a slice of each row, `count` parts from `first` on, `STRIDE` apart. `most` is the largest count."""
    BLOCK: tl.constexpr = max(_IN_FLIGHT // (first.shape[0] * SLICE), 1)
    WIDTH: tl.constexpr = min(V.value_width, SLICE)
    state = softmax.empty_state(first.shape[0], WIDTH)
    for start in range(0, most, BLOCK):
        values_at, offset_at = part_starts(parts, first + start * STRIDE, V)
        loaded, top = (), state.offset
        for index in tl.static_range(BLOCK):
            live = index < count - start
            weighted = load_rows(values_at + slice_start(V) + index * STRIDE * V.value_width, live, WIDTH, WIDTH)
            offset = tl.load(offset_at + 2 * index * STRIDE, live, other=NEVER)
            total = tl.load(offset_at + (2 * index * STRIDE + 1), live, other=0.0)
            loaded = loaded + ((weighted, offset, total),)  # type: ignore[assignment]
        for index in tl.static_range(BLOCK):
            top = tl.maximum(top, loaded[index][1])
        state = softmax.faded(state, top)
        for index in tl.static_range(BLOCK):
            state = softmax.add(state, softmax.faded(State(*loaded[index]), top))
    return state
