"""Scratch for parts: the partial results that pieces leave for `merge` when they share a row's keys."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Pointer, store_rows
from kvattn.kernels.tiles.softmax import State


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
