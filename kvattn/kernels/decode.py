"""Split-KV attention for short queries: decoding, and verifying drafts."""

import triton
import triton.language as tl

from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import await_inputs, launch, start_beside
from kvattn.kernels.runtime.tuning import Settings
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Result, matrix_row
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.records import NONE, Request, header, read_details, read_request, record
from kvattn.kernels.tiles.attention import (
    Inputs,
    Query,
    State,
    attend_range,
    attend_tile,
    load_query,
    settle,
    start_state,
    store_result,
)
from kvattn.kernels.tiles.parts import Parts, store_part
from kvattn.kernels.tiles.picks import OUTGROWN, Picks, find_slots, picks_start, stretch
from kvattn.kernels.tiles.prefetch import prefetch_piece, readable_entries


def decode(
    gpu: Gpu,
    v: Variant,
    settings: Settings,
    workers: int,
    above: int,
    beside: bool,
    inputs: Inputs,
    result: Result,
    parts: Parts,
    picks: Picks | None,
) -> None:
    """Finish the requests that are in one piece, and leave the others' parts for `merge`.

    Does nothing unless the step's longest short query is over `above` tokens and fits in the tile. So a
    host that does not know that length launches each height of tile, and one of them does the work.

    `beside` says that the launch before this one is attention for other rows, so that the two may run together.
    """
    # Neighbouring programs take the heads of the same keys, which lie together in memory.
    grid = (v.kv_heads * -(-v.group // settings.tile.heads), workers, 1)
    arguments = inputs, result, parts, picks, above, int(beside), readable_entries(inputs.table)
    launch(_decode, gpu, grid, settings.options, *arguments, v, settings.tile)


@triton.jit
def _decode(
    inputs: Inputs,
    result: Result,
    parts: Parts,
    picks: Picks,
    above: int,
    beside: int,
    table_entries: int,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (V.group + T.heads - 1) // T.heads
    if beside:
        start_beside(V.overlap)
    elif picks is None:  # otherwise the kernel that picked has already waited for the schedule
        if V.overlap:
            prefetch_piece(inputs, table_entries, tl.program_id(1), tl.program_id(0) // BLOCKS, V)
        await_inputs(V.overlap)
    first_head = tl.program_id(0) // BLOCKS * V.group + tl.program_id(0) % BLOCKS * T.heads
    longest = header(inputs.schedule, records.LONGEST_SHORT)
    chosen = (longest > above) & (longest <= T.rows // T.heads)
    piece = tl.program_id(1)
    while piece != NONE:
        at = record(inputs.schedule, records.PIECES, piece)
        request = read_request(at)
        begin, end, part, piece = read_details(at)
        piece = tl.where(chosen, piece, NONE)
        if picks is not None:
            await_inputs(V.overlap)
        if chosen & (request.q_len > 0):
            if picks is None:
                query = load_query(inputs, request, 0, first_head, V, T)
                state = attend_range(start_state(V, T), query, inputs, begin, end, V, T, EDGE=True)
            else:
                query, state = _attend_picked(inputs, picks, request, begin, end, first_head, V, T)
            state = settle(state, query, inputs, V)
            if part == NONE:
                store_result(result, state, query.token, query.head, query.live, V, KEEP=True)
            else:
                store_part(parts, part, parts.parts, state, query, V)
    # The last to start does the waiting, so that it keeps no other program from a processor.
    if (beside != 0) & (tl.program_id(0) == 0) & (tl.program_id(1) == tl.num_programs(1) - 1):
        await_inputs(V.overlap)


@triton.jit
def _attend_picked(
    inputs: Inputs,
    picks: Picks,
    request: Request,
    begin: tl.tensor,
    end: tl.tensor,
    first_head: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> tuple[Query, State]:
    """A sparse request is attended as a dense one whose only keys are those picked for this KV head."""
    own = picks_start(picks, request.index, first_head // V.group, V)
    picked = tl.load(own)
    sparse = picked >= 0
    kv_len = tl.where(sparse, tl.minimum(picked, picks.count * V.block_size), request.kv_len)
    begin, end = stretch(begin, request.kv_len, kv_len, T.keys), stretch(end, request.kv_len, kv_len, T.keys)
    listing = own + 1 if sparse else matrix_row(inputs.table, request.index)

    request = Request(request.index, request.first_token, request.q_len, kv_len)
    query, state = load_query(inputs, request, 0, first_head, V, T), start_state(V, T)
    for start in range(begin, end, T.keys):
        keys = start + tl.arange(0, T.keys)
        pages, rows = find_slots(listing, sparse, keys, end, V)
        state = attend_tile(state, query, inputs, keys, pages, rows, V, EDGE=True)
    return query, State(state.weighted, state.offset, tl.where(picked == OUTGROWN, float("nan"), state.total))
