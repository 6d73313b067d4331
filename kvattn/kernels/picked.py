"""Attention for tokens that each have a list of keys, in the pieces of `schedule/lists.py`."""

import triton
import triton.language as tl

from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options, launch
from kvattn.kernels.runtime.overlap import await_inputs, read_early, start_next
from kvattn.kernels.runtime.tuning import DecodeSettings
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Result
from kvattn.kernels.schedule import lists as listed
from kvattn.kernels.schedule import pieces
from kvattn.kernels.schedule.lists import Lists
from kvattn.kernels.schedule.records import NONE, Schedule, read_rule
from kvattn.kernels.tiles import attention, softmax
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.parts import Parts, merge_parts, part_row, slices, store_part

_ROWS = tl.constexpr(4)  # that a program merges at once, or lanes that share one row's parts
_FEW_CUTS = 8  # with more, a row has a program to itself


def attend_picked(
    gpu: Gpu,
    v: Variant,
    settings: DecodeSettings,
    schedule: Schedule,
    inputs: Inputs,
    lists: Lists,
    result: Result,
    parts: Parts,
) -> None:
    """Finish the rows that are in one piece, and leave the rest to `merge_picked`."""
    grid = (inputs.q.tokens * lists.cuts * settings.columns, 1, 1)
    launch(_attend_picked, gpu, grid, settings.options, schedule, inputs, lists, result, parts, v, settings.low)


def merge_picked(gpu: Gpu, v: Variant, schedule: Schedule, lists: Lists, result: Result, parts: Parts) -> None:
    """Merge parts, and fill the rows that are not served."""
    programs = v.q_heads if lists.cuts > _FEW_CUTS else triton.cdiv(v.q_heads, _ROWS.value)
    grid = (result.out.tokens, 1, 1) if lists.cuts == 1 else (result.out.tokens, programs, slices(v))
    launch(_merge_picked, gpu, grid, Options(), schedule, lists, result, parts, v)


@triton.jit
def _attend_picked(
    schedule: Schedule, inputs: Inputs, lists: Lists, result: Result, parts: Parts, V: tl.constexpr, T: tl.constexpr
) -> None:
    COLUMNS: tl.constexpr = V.kv_heads * ((V.group + T.heads - 1) // T.heads)
    kv_head, first_head = pieces.column_heads(tl.program_id(0) % COLUMNS, V, T)
    read_early(V.overlap)
    rule = read_rule(schedule, V)
    piece = listed.find_piece(schedule, lists, tl.program_id(0) // COLUMNS, inputs.q.tokens, V, T)
    await_inputs(V.overlap)
    if piece.end < 0:
        return
    new, head, sight = pieces.listed_rows(rule, inputs, piece, first_head, tl.arange(0, T.rows), V, T)
    query, state = attention.load_query(inputs, sight, head, kv_head, V), attention.start_state(V, T)
    for start in range(piece.begin, piece.end, T.keys):
        key = listed.load_keys(lists, piece, start + tl.arange(0, T.keys))
        known, page = listed.find_pages(inputs.table, piece.request, key, V)
        row = key.to(tl.uint32) % V.page_size
        state = attention.attend_tile(state, query, inputs, 0, page, row, V, EDGE=True, listed=known)

    state = attention.settle(state, query, inputs, V)
    if piece.part == NONE:
        attention.store_result(result, state, sight.token, head, sight.live, V)
    else:
        store_part(parts, part_row(piece.part, piece.parts, new, head, V), sight.live, state, V)


@triton.jit
def _merge_picked(schedule: Schedule, lists: Lists, result: Result, parts: Parts, V: tl.constexpr) -> None:
    start_next(V.overlap)
    read_early(V.overlap)
    token, lane, cuts = tl.program_id(0), tl.arange(0, _ROWS), lists.cuts
    status, _ = listed.find_owner(schedule, lists, token, result.out.tokens, V)
    await_inputs(V.overlap)
    if status != listed.SERVED:
        for first in range(tl.program_id(1) * _ROWS, V.q_heads, tl.num_programs(1) * _ROWS):
            row = token.to(tl.int64) * V.q_heads + first + lane
            attention.fill_rows(result, row, first + lane < V.q_heads, status == listed.FAILED, V)
    elif cuts > 1:
        tokens = tl.zeros_like(lane) + token
        if tl.num_programs(1) == V.q_heads:
            head, count = tl.zeros_like(lane) + tl.program_id(1), (cuts - lane + (_ROWS - 1)) // _ROWS
            state = merge_parts(parts, part_row(lane, cuts, tokens, head, V), count, tl.cdiv(cuts, _ROWS), _ROWS, V)
            state, live = softmax.combine_rows(state), lane == 0
        else:
            head = tl.minimum(tl.program_id(1) * _ROWS + lane, V.q_heads - 1)
            state = merge_parts(parts, part_row(0, cuts, tokens, head, V), tl.zeros_like(lane) + cuts, cuts, 1, V)
            live = tl.program_id(1) * _ROWS + lane < V.q_heads
        attention.store_result(result, state, tokens, head, live, V)
