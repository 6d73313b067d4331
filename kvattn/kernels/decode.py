"""Split-KV attention for short queries: decoding, and verifying drafts."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvattn.kernels import records
from kvattn.kernels.attention import Inputs, Query, State, attend_range, empty_state, load_query, settle, store_result
from kvattn.kernels.gpu import Gpu
from kvattn.kernels.launch import await_inputs, launch
from kvattn.kernels.records import NONE, read_details, read_request, record
from kvattn.kernels.tuning import Settings
from kvattn.kernels.variant import Variant
from kvattn.kernels.views import Pointer, Result, store_rows


class Parts(NamedTuple):
    """Scratch for partial results: a `State` for each of `[parts, tokens, q_heads]`.

    The offset and the total stay apart, because their sum in an LSE would lose the total under large scores.
    """

    data: Pointer  # float32: every row's values, then every row's offset and total
    rows: int
    tokens: int
    aligned: bool

    @classmethod
    def allocate(cls, parts: int, tokens: int, v: Variant, device: torch.device) -> "Parts":
        rows = parts * tokens * v.q_heads
        return cls(
            torch.empty(max(rows, 1) * (v.value_width + 2), dtype=torch.float32, device=device), rows, tokens, True
        )


@triton.jit
def part_starts(
    parts: Parts, part: tl.tensor, new: tl.tensor, head: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a partial result's values are, and where its offset is. Its total follows the offset."""
    row = (part.to(tl.int64) * parts.tokens + new) * V.q_heads + head
    return parts.data + row * V.value_width, parts.data + (tl.cast(parts.rows, tl.int64) * V.value_width + 2 * row)


def decode(
    gpu: Gpu, v: Variant, settings: Settings, workers: int, inputs: Inputs, result: Result, parts: Parts
) -> None:
    """Finish the requests that are in one piece, and leave the others' parts for `merge`."""
    # Neighbouring programs take the heads of the same keys, which lie together in memory.
    columns = v.kv_heads * -(-v.group // settings.tile.heads)
    launch(_decode, gpu, (columns, workers, 1), settings.options, inputs, result, parts, v, settings.tile)


@triton.jit
def _decode(inputs: Inputs, result: Result, parts: Parts, V: tl.constexpr, T: tl.constexpr) -> None:
    await_inputs(V.overlap)
    BLOCKS: tl.constexpr = (V.group + T.heads - 1) // T.heads
    first_head = tl.program_id(0) // BLOCKS * V.group + tl.program_id(0) % BLOCKS * T.heads
    piece = tl.program_id(1)
    while piece != NONE:
        at = record(inputs.schedule, records.PIECES, piece)
        request = read_request(at)
        begin, end, part, piece = read_details(at)
        query = load_query(inputs, request, 0, first_head, V, T)
        state = attend_range(empty_state(T.rows, V.value_width), query, inputs, begin, end, V, T, EDGE=True)
        state = settle(state, query, inputs, V)
        if part == NONE:
            store_result(result, state, query.token, query.head, query.live, V)
        else:
            store_part(parts, part, state, query, V)


@triton.jit
def store_part(parts: Parts, part: tl.tensor, state: State, query: Query, V: tl.constexpr) -> None:
    new = query.token - query.request.first_token
    values, offset = part_starts(parts, part, new, query.head, V)
    live = query.live & (new < parts.tokens)
    store_rows(values, live, state.weighted, V.value_width)
    tl.store(offset, state.offset, live)
    tl.store(offset + 1, state.total, live)
