"""Scratch for partial results, which attention kernels leave for `merge` when they split a request's keys."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Pointer, store_rows
from kvattn.kernels.tiles.attention import Query, State


class Parts(NamedTuple):
    """Rows of `State`. The decode kernel's come first, as `[new tokens, q_heads, parts]`.

    The spare rows after them are for long queries: `[new tokens, q_heads, splits]` for each one that is split.
    The offset and the total stay apart, because their sum in an LSE would lose the total under large scores.
    """

    data: Pointer  # float32: every row's values, then every row's offset and total
    rows: int
    parts: int
    first_spare: int
    aligned: bool

    @classmethod
    def allocate(cls, parts: int, tokens: int, spare: int, v: Variant, device: torch.device) -> "Parts":
        first_spare = parts * tokens * v.q_heads
        rows = max(first_spare + spare, 1)
        data = torch.empty(rows * (v.value_width + 2), dtype=torch.float32, device=device)
        return cls(data, rows, parts, first_spare, True)


@triton.jit
def part_starts(
    parts: Parts, part: tl.tensor, stride: tl.tensor, new: tl.tensor, head: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a partial result's values are, and where its offset is. Its total follows the offset.

    `part` is its row for the first new token and head, and `stride` is the rows from one head to the next.
    """
    row = (new * V.q_heads + head).to(tl.int64) * stride + part
    return parts.data + row * V.value_width, parts.data + (tl.cast(parts.rows, tl.int64) * V.value_width + 2 * row)


@triton.jit
def store_part(parts: Parts, part: tl.tensor, stride: tl.tensor, state: State, query: Query, V: tl.constexpr) -> None:
    values, offset = part_starts(parts, part, stride, query.token - query.request.first_token, query.head, V)
    store_rows(values, query.live, state.weighted, V.value_width, KEEP=True)
    tl.store(offset, state.offset, query.live)
    tl.store(offset + 1, state.total, query.live)
