"""Ragged, paged attention for long queries, on any GPU."""

import triton
import triton.language as tl

from kvattn.kernels.runtime import tuning
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import launch
from kvattn.kernels.runtime.overlap import await_inputs
from kvattn.kernels.runtime.tuning import PrefillSettings
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Result
from kvattn.kernels.schedule import pieces, records
from kvattn.kernels.schedule.pieces import PIECE_ROWS
from kvattn.kernels.schedule.records import NONE, Schedule, header, read_rule
from kvattn.kernels.tiles import visibility
from kvattn.kernels.tiles.attention import Inputs, attend_range, load_query, settle, start_state, store_result
from kvattn.kernels.tiles.parts import Parts, part_row, store_part


def prefill(
    gpu: Gpu,
    v: Variant,
    settings: PrefillSettings,
    schedule: Schedule,
    inputs: Inputs,
    result: Result,
    parts: Parts,
    most_pieces: int,
) -> None:
    programs = most_pieces * (tuning.PIECE_ROWS // settings.tile.rows)
    launch(_prefill, gpu, (programs, 1, 1), settings.options, schedule, inputs, result, parts, v, settings.tile)


@triton.jit
def _prefill(
    schedule: Schedule, inputs: Inputs, result: Result, parts: Parts, V: tl.constexpr, T: tl.constexpr
) -> None:
    SHARES: tl.constexpr = PIECE_ROWS // T.rows  # programs to a piece
    number, first_row = tl.program_id(0) // SHARES, tl.program_id(0) % SHARES * T.rows
    await_inputs(V.overlap)
    if number >= header(schedule, records.LONG_PIECES):
        return
    rule = read_rule(schedule, V)
    piece, kv_head = pieces.find_long_piece(schedule, rule, inputs.masks.spans, number, V, T, tl.arange(0, 32))
    request, first = piece.request, pieces.new_token(piece, first_row, T)
    if first >= request.q_len:
        return
    new, head, live = pieces.find_rows(
        piece, kv_head * V.group, first_row + tl.arange(0, T.rows), inputs.q.tokens, V, T
    )
    sight = pieces.own_sight(rule, inputs.masks, piece, new, live)
    query = load_query(inputs, sight, head, kv_head, V)

    # Some row sees each key from `low` to `high`, and every row sees the tiles from `inner` to `outer`.
    last = tl.minimum(pieces.new_token(piece, first_row + T.rows - 1, T), request.q_len - 1)
    low, high = visibility.seen_by_any(rule, inputs.masks.spans, request, first, last)
    low, high = tl.maximum(low, piece.begin) // T.keys * T.keys, tl.minimum(high, piece.end)
    inner, outer = visibility.seen_by_all(rule, inputs.masks, request, first, last)
    inner = tl.cdiv(tl.maximum(inner, low), T.keys) * T.keys
    outer = tl.maximum(tl.minimum(outer, high) // T.keys * T.keys, inner)

    state = start_state(V, T)
    if V.windowed:
        state = attend_range(state, query, inputs, low, tl.minimum(inner, high), V, T, EDGE=True)
    state = attend_range(state, query, inputs, inner, outer, V, T, EDGE=False)
    state = attend_range(state, query, inputs, outer, high, V, T, EDGE=True)
    state = settle(state, query, inputs, V)
    if piece.part == NONE:
        store_result(result, state, sight.token, head, live, V)
    else:
        store_part(parts, part_row(piece.part, piece.parts, new, head, V), live, state, V)
