"""Ragged, paged attention for long queries, on any GPU."""

import triton
import triton.language as tl

from kvattn.kernels.runtime import tuning
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import await_inputs, launch
from kvattn.kernels.runtime.tuning import Settings
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Result
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.records import NONE, find_item, header, split_keys
from kvattn.kernels.tiles.attention import Inputs, attend_range, load_query, settle, start_state, store_result
from kvattn.kernels.tiles.parts import Parts, store_part

_ITEM_ROWS = tl.constexpr(tuning.ITEM_ROWS)


def prefill(
    gpu: Gpu, v: Variant, settings: Settings, most_items: int, inputs: Inputs, result: Result, parts: Parts
) -> None:
    programs = most_items * (tuning.ITEM_ROWS // settings.tile.rows)
    launch(_prefill, gpu, (programs, 1, 1), settings.options, inputs, result, parts, v, settings.tile)


@triton.jit
def _prefill(inputs: Inputs, result: Result, parts: Parts, V: tl.constexpr, T: tl.constexpr) -> None:
    await_inputs(V.overlap)
    SHARES: tl.constexpr = _ITEM_ROWS // T.rows  # programs to an item
    TOKENS: tl.constexpr = T.rows // T.heads
    number = tl.program_id(0) // SHARES
    if number >= header(inputs.schedule, records.ITEM_COUNT):
        return
    item = find_item(inputs.schedule, number, V.q_heads // T.heads, SHARES * TOKENS)
    request, start = item.request, item.start + tl.program_id(0) % SHARES * TOKENS
    if start >= request.q_len:
        return
    query = load_query(inputs, request, start, item.pack * T.heads, V, T)

    # Some row sees each key from `low` to `high`, and every row sees the tiles from `inner` to `outer`.
    left, right = header(inputs.schedule, records.LEFT), header(inputs.schedule, records.RIGHT)
    prefix = request.kv_len - request.q_len
    first, last = prefix + start, prefix + tl.minimum(start + TOKENS, request.q_len) - 1
    low = tl.maximum(first - left, 0) // T.keys * T.keys
    low, high = split_keys(item, low, tl.minimum(last + right + 1, request.kv_len), T.keys)
    common = tl.minimum(first + right + 1, request.kv_len if inputs.scoring.mask is None else prefix)
    if inputs.scoring.bits is not None:
        common = tl.minimum(common, 0)
    inner = tl.cdiv(tl.maximum(last - left, low), T.keys) * T.keys
    outer = tl.maximum(tl.minimum(common, high) // T.keys * T.keys, inner)

    state = start_state(V, T)
    if V.windowed:
        state = attend_range(state, query, inputs, low, tl.minimum(inner, high), V, T, EDGE=True)
    state = attend_range(state, query, inputs, inner, outer, V, T, EDGE=False)
    state = attend_range(state, query, inputs, outer, high, V, T, EDGE=True)
    state = settle(state, query, inputs, V)
    if item.part == NONE:
        store_result(result, state, query.token, query.head, query.live, V)
    else:
        store_part(parts, item.part, item.splits, state, query, V)
