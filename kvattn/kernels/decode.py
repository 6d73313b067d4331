"""Split-KV attention for short queries: decoding, and verifying drafts."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvattn.kernels import records
from kvattn.kernels.attention import (
    Inputs,
    Query,
    State,
    attend_tile,
    empty_state,
    find_pages,
    load_query,
    settle,
    store_result,
)
from kvattn.kernels.gpu import Gpu
from kvattn.kernels.launch import await_inputs, launch
from kvattn.kernels.records import NONE, header, read_details, read_request, record
from kvattn.kernels.tuning import Settings
from kvattn.kernels.variant import Variant
from kvattn.kernels.views import Pointer, Result, store_rows


class Parts(NamedTuple):
    """Scratch for partial results: a `State` for each of `[new tokens, q_heads, parts]`.

    The offset and the total stay apart, because their sum in an LSE would lose the total under large scores.
    """

    data: Pointer  # float32: every row's values, then every row's offset and total
    rows: int
    parts: int
    aligned: bool

    @classmethod
    def allocate(cls, parts: int, tokens: int, v: Variant, device: torch.device) -> "Parts":
        rows = parts * tokens * v.q_heads
        return cls(
            torch.empty(max(rows, 1) * (v.value_width + 2), dtype=torch.float32, device=device), rows, parts, True
        )


@triton.jit
def part_starts(
    parts: Parts, part: tl.tensor, new: tl.tensor, head: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a partial result's values are, and where its offset is. Its total follows the offset."""
    row = (new * V.q_heads + head).to(tl.int64) * parts.parts + part
    return parts.data + row * V.value_width, parts.data + (tl.cast(parts.rows, tl.int64) * V.value_width + 2 * row)


def decode(
    gpu: Gpu, v: Variant, settings: Settings, workers: int, above: int, inputs: Inputs, result: Result, parts: Parts
) -> None:
    """Finish the requests that are in one piece, and leave the others' parts for `merge`.

    Does nothing unless the step's longest short query is over `above` tokens and fits in the tile. So a
    host that does not know that length launches each height of tile, and one of them does the work.
    """
    # Neighbouring programs take the heads of the same keys, which lie together in memory.
    columns = v.kv_heads * -(-v.group // settings.tile.heads)
    launch(_decode, gpu, (columns, workers, 1), settings.options, inputs, result, parts, above, v, settings.tile)


@triton.jit
def _decode(inputs: Inputs, result: Result, parts: Parts, above: int, V: tl.constexpr, T: tl.constexpr) -> None:
    await_inputs(V.overlap)
    BLOCKS: tl.constexpr = (V.group + T.heads - 1) // T.heads
    first_head = tl.program_id(0) // BLOCKS * V.group + tl.program_id(0) % BLOCKS * T.heads
    longest = header(inputs.schedule, records.LONGEST_SHORT)
    chosen = (longest > above) & (longest <= T.rows // T.heads)
    piece = tl.program_id(1)
    while piece != NONE:
        at = record(inputs.schedule, records.PIECES, piece)
        request = read_request(at)
        begin, end, part, piece = read_details(at)
        piece = tl.where(chosen, piece, NONE)
        if chosen & (request.q_len > 0):
            query = load_query(inputs, request, 0, first_head, V, T)
            state = empty_state(T.rows, V.value_width)
            for start in range(begin, end, T.keys):
                keys = start + tl.arange(0, T.keys)
                pages = find_pages(query, inputs, keys, end, V, EDGE=True)
                state = attend_tile(state, query, inputs, keys, pages, V, T.keys, EDGE=True)
            state = settle(state, query, inputs, V)
            if part == NONE:
                store_result(result, state, query.token, query.head, query.live, V)
            else:
                store_part(parts, part, state, query, V)


@triton.jit
def store_part(parts: Parts, part: tl.tensor, state: State, query: Query, V: tl.constexpr) -> None:
    values, offset = part_starts(parts, part, query.token - query.request.first_token, query.head, V)
    store_rows(values, query.live, state.weighted, V.value_width)
    tl.store(offset, state.offset, query.live)
    tl.store(offset + 1, state.total, query.live)
