"""Attention for tokens that each have a list of keys.

Every list is as long as the next, so the host can deal them evenly, and the schedule is asked only whose a token is.
A tile's rows are one token's heads. If those tiles are too few to fill the GPU, the lists are cut into parts.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options, launch
from kvattn.kernels.runtime.overlap import await_inputs
from kvattn.kernels.runtime.tuning import DecodeSettings
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Matrix, Result, matrix_row
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.records import Schedule, find_live, header, read_rule, step_fails
from kvattn.kernels.tiles import attention, softmax, visibility
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.parts import Parts, merge_parts, part_row, store_part

_LEAST_TILES = 4  # that are worth a part
_LANES = tl.constexpr(4)  # that share a row's parts
_SERVED, _PADDING, _FAILED = (tl.constexpr(status) for status in range(3))


class Lists(NamedTuple):
    ids: Matrix  # int32 [tokens, length]
    length: int
    rule_kind: int  # as for `merge`


def attend_picked(
    gpu: Gpu,
    v: Variant,
    settings: DecodeSettings,
    schedule: Schedule,
    inputs: Inputs,
    lists: Lists,
    result: Result,
    parts: Parts,
    invariant: bool,
) -> None:
    """Fill every row of the result."""
    tokens, tile = inputs.q.tokens, settings.low
    room = min(settings.workers, parts.rows // v.q_heads) // tokens
    cuts = 1 if invariant else max(min(room, lists.length // (_LEAST_TILES * tile.keys)), 1)
    grid = (tokens * settings.columns, cuts, 1)
    launch(_attend_picked, gpu, grid, settings.options, schedule, inputs, lists, result, parts, v, tile)
    if cuts > 1:
        launch(_merge_picked, gpu, (tokens, v.q_heads, 1), Options(), schedule, lists.rule_kind, result, parts, cuts, v)


@triton.jit
def _attend_picked(
    schedule: Schedule, inputs: Inputs, lists: Lists, result: Result, parts: Parts, V: tl.constexpr, T: tl.constexpr
) -> None:
    SHARES: tl.constexpr = (V.group + T.heads - 1) // T.heads  # of a KV head's group
    token, column = tl.program_id(0) // (V.kv_heads * SHARES), tl.program_id(0) % (V.kv_heads * SHARES)
    cut, cuts, kv_head, row = tl.program_id(1), tl.num_programs(1), column // SHARES, tl.arange(0, T.rows)
    member = column % SHARES * T.heads + row
    head, live = kv_head * V.group + tl.minimum(member, V.group - 1), (row < T.heads) & (member < V.group)
    await_inputs(V.overlap)
    status = _status(schedule, token, result.out.tokens, lists.rule_kind, V)
    if status != _SERVED:
        attention.fill_rows(result, token.to(tl.int64) * V.q_heads + head, live & (cut == 0), status == _FAILED, V)
        return

    request, rule = find_live(schedule, token).request, read_rule(schedule, V)
    new = tl.zeros_like(row) + (token - request.first_token)
    sight = visibility.sight_of(rule, inputs.masks, request, request.kv_len, new, live)
    query, state = attention.load_query(inputs, sight, head, kv_head, V), attention.start_state(V, T)
    ids, pages = matrix_row(lists.ids, token), matrix_row(inputs.table, request.index)
    share = tl.cdiv(lists.length, cuts * T.keys) * T.keys
    for start in range(cut * share, tl.minimum((cut + 1) * share, lists.length), T.keys):
        place = start + tl.arange(0, T.keys)
        key = tl.load(ids + place, place < lists.length, other=-1).to(tl.uint32)
        owned = key < request.kv_len.to(tl.uint32)
        page = tl.load(pages + (key // V.page_size).to(tl.int32), owned, other=-1)
        listed = tl.where(owned, key.to(tl.int32), request.kv_len)  # which no row sees
        state = attention.attend_tile(state, query, inputs, 0, page, key % V.page_size, V, EDGE=True, listed=listed)

    state = attention.settle(state, query, inputs, V)
    if cuts == 1:
        attention.store_result(result, state, sight.token, head, live, V)
    else:
        store_part(parts, part_row(cut, cuts, token, head, V), live, state, V)


@triton.jit
def _merge_picked(schedule: Schedule, rule_kind: int, result: Result, parts: Parts, cuts: int, V: tl.constexpr) -> None:
    await_inputs(V.overlap)
    if _status(schedule, tl.program_id(0), result.out.tokens, rule_kind, V) == _SERVED:
        lane = tl.arange(0, _LANES)
        token, head = tl.zeros_like(lane) + tl.program_id(0), tl.zeros_like(lane) + tl.program_id(1)
        count, most = (cuts - lane + (_LANES - 1)) // _LANES, tl.cdiv(cuts, _LANES)
        state = merge_parts(parts, part_row(lane, cuts, token, head, V), count, most, _LANES, V)
        attention.store_result(result, softmax.combine_rows(state), token, head, lane == 0, V)


@triton.jit
def _status(schedule: Schedule, token: tl.tensor, rows: int, rule_kind: int, V: tl.constexpr) -> tl.tensor:
    tokens, failed = header(schedule, records.TOKENS), step_fails(schedule, rows, rule_kind, V)
    if (token < tokens) & ~failed:
        failed = find_live(schedule, token).broken != 0
    return tl.where(failed, _FAILED, tl.where(token < tokens, _SERVED, _PADDING))
