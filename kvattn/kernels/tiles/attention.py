"""The steps that the Triton attention kernels share: load queries, attend to a tile of keys, store."""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import (
    Cache,
    Matrix,
    Pages,
    Result,
    Rows,
    Scoring,
    load_rows,
    matrix_row,
    row_starts,
    slot_starts,
    store_rows,
)
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.records import Request, Schedule, header
from kvattn.kernels.tiles import fp8, softmax
from kvattn.kernels.tiles.softmax import LOG2_E, NEVER


class Inputs(NamedTuple):
    """What an attention kernel reads."""

    q: Rows
    cache: Cache
    table: Matrix
    scoring: Scoring
    schedule: Schedule


class Query(NamedTuple):
    """A tile of query rows. The fields up to `last_key` have one entry for each row."""

    q: tl.tensor
    token: tl.tensor
    head: tl.tensor
    live: tl.tensor
    scale: tl.tensor
    position: tl.tensor
    first_key: tl.tensor
    last_key: tl.tensor
    request: Request
    kv_head: tl.tensor
    first_owned: tl.tensor  # keys before this are left of every window, and may hold anything


class State(NamedTuple):
    """Attention so far: the weighted values `[rows, dim]`, and the softmax's state.

    From `start_state` to `settle`, `total` is `[rows, columns]`, still to be added up.
    """

    weighted: tl.tensor
    offset: tl.tensor
    total: tl.tensor


@triton.jit
def load_query(
    inputs: Inputs, request: Request, start: tl.tensor, first_head: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> Query:
    """The request's new tokens from `start`, for `T.heads` query heads from `first_head`."""
    row = tl.arange(0, T.rows)
    new = start + row // T.heads
    token, head, kv_head = request.first_token + new, first_head + row % T.heads, first_head // V.group
    live = (new < request.q_len) & (token < inputs.q.tokens) & (head < (kv_head + 1) * V.group)
    head = tl.minimum(head, V.q_heads - 1)
    q = load_rows(row_starts(inputs.q, token, head), live, V.head_dim, V.head_width)

    scale = tl.full([T.rows], inputs.scoring.scale, tl.float32)
    if V.fp8 is not None:
        scale *= fp8.scale_of(inputs.cache.k, kv_head)
        if q.dtype == tl.bfloat16:
            q, size = fp8.fit_queries(q)
            scale *= size

    prefix, left = request.kv_len - request.q_len, header(inputs.schedule, records.LEFT)
    position = prefix + new
    last_key = tl.minimum(position + header(inputs.schedule, records.RIGHT), request.kv_len - 1)
    return Query(q, token, head, live, scale, position, position - left, last_key, request, kv_head, prefix - left)


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> State:
    return State(tl.zeros([ROWS, WIDTH], tl.float32), tl.full([ROWS], NEVER, tl.float32), tl.zeros([ROWS], tl.float32))


@triton.jit
def start_state(V: tl.constexpr, T: tl.constexpr) -> State:
    """A low tile's keys are spread over the warps. With a total for each key, they need not meet to add."""
    weighted, offset, _ = empty_state(T.rows, V.value_width)
    return State(weighted, offset, tl.full([T.rows, T.keys if T.rows == 16 else 1], 0, tl.float32))


@triton.jit
def _find_pages(
    query: Query, inputs: Inputs, keys: tl.tensor, end: tl.tensor, V: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    """The page of each key; -1 for a key from `end` on, or one that the request does not own."""
    owned = keys < end
    if EDGE and V.windowed:
        owned &= keys >= query.first_owned
    column = (keys.to(tl.uint32) // V.page_size).to(tl.int32)
    return tl.load(matrix_row(inputs.table, query.request.index) + column, owned, other=-1)


@triton.jit
def find_rows(keys: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The row of each key in its page, for a tile that starts on a multiple of its size."""
    SIZE: tl.constexpr = keys.shape[0]
    return (tl.arange(0, SIZE) if SIZE % V.page_size == 0 else keys).to(tl.uint32) % V.page_size


@triton.jit
def attend_range(
    state: State,
    query: Query,
    inputs: Inputs,
    begin: tl.tensor,
    end: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
    EDGE: tl.constexpr,
) -> State:
    """Attend to the request's keys from `begin`, a multiple of the tile, to `end`."""
    for start in range(begin, end, T.keys):
        keys = start + tl.arange(0, T.keys)
        pages = _find_pages(query, inputs, keys, end, V, EDGE)
        state = attend_tile(state, query, inputs, keys, pages, find_rows(keys, V), V, EDGE)
    return state


@triton.jit
def attend_tile(
    state: State,
    query: Query,
    inputs: Inputs,
    keys: tl.tensor,
    page: tl.tensor,
    row: tl.tensor,
    V: tl.constexpr,
    EDGE: tl.constexpr,
) -> State:
    """Attend to `keys`, each in its `page` and `row`. Only an `EDGE` tile may hold one that a query cannot see.

    A page outside the cache is never read: it counts as zeros.
    """
    present = page.to(tl.uint32) < tl.cast(inputs.cache.k.count, tl.uint32)
    k = _load_tile(inputs.cache.k, page, row, query.kv_head, present, V, V.head_dim, V.head_width)
    # Shared memory can transpose only 16-bit elements, so a low tile reads fp8 values two channels at a time.
    PAIRED: tl.constexpr = V.fp8_pairs and inputs.cache.v.aligned and query.q.shape[0] == 16
    if PAIRED:
        starts = slot_starts(inputs.cache.v, page, row, query.kv_head).to(tl.pointer_type(tl.uint16))
        v = load_rows(starts, present, V.value_dim // 2, V.value_width // 2)
    else:
        v = _load_tile(inputs.cache.v, page, row, query.kv_head, present, V, V.value_dim, V.value_width)

    scores = _score(tl.dot(query.q, tl.trans(k), input_precision="ieee"), query, inputs.scoring, keys, V)
    if EDGE:
        scores = tl.where(_visible(query, inputs, keys, V), scores, NEVER)
    slope, base, fade, offset = softmax.advance(tl.max(scores, 1), _unit(query, inputs.scoring, V), state.offset)
    weights = tl.exp2(scores * slope[:, None] - base[:, None])
    total = state.total * fade[:, None] + (weights if state.total.shape[1] > 1 else tl.sum(weights, 1)[:, None])
    if PAIRED:
        values = fp8.add_product(state.weighted, fade, weights.to(tl.float16), v, V)
    else:
        values = tl.dot(weights.to(v.dtype), v, state.weighted * fade[:, None], input_precision="ieee")
    return State(values, offset, total)


@triton.jit
def settle(state: State, query: Query, inputs: Inputs, V: tl.constexpr) -> State:
    """After the last tile: a state in plain units, ready to be merged or stored."""
    values = state.weighted
    if V.fp8 is not None:
        values *= fp8.scale_of(inputs.cache.v, query.kv_head)
    return State(values, softmax.settle(state.offset, _unit(query, inputs.scoring, V)), tl.sum(state.total, 1))


@triton.jit
def store_result(
    result: Result,
    state: State,
    token: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    V: tl.constexpr,
    KEEP: tl.constexpr = False,
) -> None:
    factor, lse = softmax.finish(state.offset, state.total, result.sinks, head)
    store_rows(row_starts(result.out, token, head), live, state.weighted * factor[:, None], V.value_dim, KEEP)
    if result.lse is not None:
        tl.store(result.lse + token.to(tl.int64) * V.q_heads + head, lse, live)


@triton.jit
def _load_tile(
    pages: Pages,
    page: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    present: tl.tensor,
    V: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    tile = load_rows(slot_starts(pages, page, row, head), present, DIM, WIDTH)
    if V.fp8 is not None:
        tile = fp8.widen(tile, V)
        if V.fp32:
            tile = tile.to(tl.float32)
    return tile


@triton.jit
def _score(products: tl.tensor, query: Query, scoring: Scoring, keys: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Scores in units of `_unit`."""
    scale = query.scale[:, None]
    if V.soft_cap is not None:
        products = softmax.cap_scores(products, scale, V.soft_cap, V.fp32)
        scale = V.soft_cap
    if scoring.slopes is not None:
        distance = (keys[None, :] - query.position[:, None]).to(tl.float32)
        products = products * scale + tl.load(scoring.slopes + query.head)[:, None] * distance
    return products


@triton.jit
def _unit(query: Query, scoring: Scoring, V: tl.constexpr) -> tl.tensor:
    if scoring.slopes is not None:
        unit = tl.full(query.scale.shape, LOG2_E, tl.float32)
    elif V.soft_cap is not None:
        unit = tl.full(query.scale.shape, V.soft_cap * LOG2_E, tl.float32)
    else:
        unit = query.scale * LOG2_E
    return unit


@triton.jit
def _visible(query: Query, inputs: Inputs, keys: tl.tensor, V: tl.constexpr) -> tl.tensor:
    visible = keys[None, :] <= query.last_key[:, None]
    if V.windowed:
        visible &= keys[None, :] >= query.first_key[:, None]
    if inputs.scoring.mask is not None:
        new = keys - (query.request.kv_len - query.request.q_len)
        ruled = query.live[:, None] & ((new >= 0) & (header(inputs.schedule, records.HAS_MASK) != 0))[None, :]
        rows = matrix_row(inputs.scoring.mask, query.token)
        visible &= tl.load(rows[:, None] + new[None, :], ruled & visible, other=1) != 0
    if inputs.scoring.bits is not None:
        bit = tl.load(inputs.scoring.bits.starts + query.token, query.live, other=0)[:, None] + keys[None, :]
        byte = tl.load(inputs.scoring.bits.data + (bit >> 3), query.live[:, None] & visible, other=0)
        visible &= (byte >> (bit & 7).to(tl.uint8)) & 1 != 0
    return visible
