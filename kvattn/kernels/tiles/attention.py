"""The steps that the Triton attention kernels share: load queries, attend to a tile of keys, store."""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import Cache, Matrix, Result, Rows, load_rows, matrix_row, row_starts, store_rows
from kvattn.kernels.tiles import formats, fp8, scores, softmax, visibility
from kvattn.kernels.tiles.parts import slice_start
from kvattn.kernels.tiles.scores import Scoring
from kvattn.kernels.tiles.softmax import State
from kvattn.kernels.tiles.visibility import Masks, Sight


class Inputs(NamedTuple):
    """What an attention kernel reads."""

    q: Rows
    cache: Cache
    table: Matrix
    scoring: Scoring
    masks: Masks
    q_tail: Rows | None = None  # of latent queries, whose main slab is `q`


class Query(NamedTuple):
    """A tile of query rows."""

    q: tl.tensor  # or a tuple of latent slabs
    head: tl.tensor  # one for each row, as is the scale
    scale: tl.tensor
    kv_head: tl.tensor
    sight: Sight


@triton.jit
def load_query(inputs: Inputs, sight: Sight, head: tl.tensor, kv_head: tl.tensor, V: tl.constexpr) -> Query:
    q = load_rows(row_starts(inputs.q, sight.token, head), sight.live, V.head_dim - V.tail_dim, V.head_width)
    if V.tail_dim:
        q = q, load_rows(row_starts(inputs.q_tail, sight.token, head), sight.live, V.tail_dim, V.tail_width)
    elif V.latent:
        q = (q,)
    scale = tl.full(head.shape, inputs.scoring.scale, tl.float32)
    q, scale = formats.fit_queries(q, scale, inputs.cache.k, kv_head, V)
    return Query(q, head, scale, kv_head, sight)


@triton.jit
def start_state(V: tl.constexpr, T: tl.constexpr) -> State:
    """Until `settle`, the total is `[rows, columns]`, still to be added up.

    A low tile's keys are spread over the warps. With a total for each key, they need not meet to add.
    """
    weighted, offset, _ = softmax.empty_state(T.rows, V.value_width)
    return State(weighted, offset, tl.full([T.rows, T.keys if T.rows == 16 else 1], 0, tl.float32))


@triton.jit
def find_pages(pages: tl.tensor, start: tl.tensor, end: tl.tensor, V: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """From a row of a block table: the page of each key in a tile, or -1 for a page that starts past `end`."""
    key, left = tl.arange(0, T.keys), end - start
    start = tl.cast(start, tl.uint32)
    if T.keys % V.page_size == 0 or V.page_size % T.keys == 0:  # then a thread's entries lie at constant distances
        column = key // V.page_size
        return tl.load(pages + start // V.page_size + column, column * V.page_size < left, other=-1)
    return tl.load(pages + ((start + key) // V.page_size).to(tl.int32), key < left, other=-1)


@triton.jit
def page_rows(keys: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The row of each key in its page, for a tile that starts on a multiple of its size or of a page's."""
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
    """Attend to the request's keys from `begin`, to `end`.

    If a tile holds whole pages, or a page whole tiles, `begin` must be a multiple of the smaller.
    """
    for start in range(begin, end, T.keys):
        pages = find_pages(matrix_row(inputs.table, query.sight.request.index), start, end, V, T)
        state = attend_tile(state, query, inputs, start, pages, page_rows(start + tl.arange(0, T.keys), V), V, EDGE)
    return state


@triton.jit
def attend_tile(
    state: State,
    query: Query,
    inputs: Inputs,
    start: tl.tensor,
    page: tl.tensor,
    row: tl.tensor,
    V: tl.constexpr,
    EDGE: tl.constexpr,
    listed: tl.tensor = None,
) -> State:
    """Attend to the keys from `start`, or to those `listed` from there, each in its `page` and `row`.

    Only an `EDGE` tile may hold one that a query cannot see. A page outside the cache counts as zeros, unread.
    """
    ROWS: tl.constexpr = query.head.shape[0]
    key, sight = tl.arange(0, page.shape[0]) if listed is None else listed, query.sight
    present = page.to(tl.uint32) < tl.cast(inputs.cache.k.count, tl.uint32)
    if V.unpaged:  # the one page starts at its number, and ends with the tensor
        present &= page.to(tl.uint32) + row < tl.cast(inputs.cache.k.count, tl.uint32)
    if EDGE:  # the rest of a page may hold anything, and 0 x NaN is NaN
        present &= key < sight.end - start
        if V.windowed:
            present &= key >= visibility.first_owned(sight.rule, sight.request) - start
    k, v = formats.load(inputs.cache, page, row, query.kv_head, present, V, ROWS)

    logits = _score(formats.products(query.q, k, V), query, inputs, start + key[None, :], V)
    if EDGE:
        hides = True  # a low tile has too few scores for a branch to pay
        if ROWS > 16 and listed is None:
            inner, outer = visibility.seen_by_all(sight.rule, inputs.masks, sight.request, 0, sight.request.q_len - 1)
            hides = (start < inner) | (start + page.shape[0] > tl.minimum(outer, sight.end))
        if hides:
            logits = visibility.hide(logits, sight, inputs.masks, start, key[None, :], V)
    unit = scores.unit(query.scale, inputs.scoring, V)
    slope, base, fade, offset = softmax.advance(formats.top(logits, unit, v, V), unit, state.offset)
    weights = tl.exp2(logits * slope[:, None] - base[:, None])
    total = state.total * fade[:, None] + (weights if state.total.shape[1] > 1 else tl.sum(weights, 1)[:, None])
    return State(formats.add_values(state.weighted, fade, weights, v, V), offset, total)


@triton.jit
def settle(state: State, query: Query, inputs: Inputs, V: tl.constexpr) -> State:
    """After the last tile: a state in plain units, ready to be merged or stored."""
    values = formats.restore(state.weighted, inputs.cache.v, query.kv_head, V)
    offset = softmax.settle(state.offset, scores.unit(query.scale, inputs.scoring, V))
    return State(values, offset, tl.sum(state.total, 1))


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
    """The state may have only this program's slice of the channels."""
    WIDTH: tl.constexpr = state.weighted.shape[1]
    factor, lse = softmax.finish(state.offset, state.total, result.sinks, head)
    starts, rows = row_starts(result.out, token, head), as_output(state.weighted * factor[:, None], result, V)
    if WIDTH == V.value_width:
        store_rows(starts, live, rows, V.value_dim, KEEP)
    else:
        channel = slice_start(V) + tl.arange(0, WIDTH)[None, :]
        tl.store(starts[:, None] + channel, rows, live[:, None] & (channel < V.value_dim))
    if result.lse is not None:
        tl.store(result.lse + token.to(tl.int64) * V.q_heads + head, lse, live)


@triton.jit
def fill_rows(result: Result, row: tl.tensor, live: tl.tensor, failed: tl.tensor, V: tl.constexpr) -> None:
    """Make rows empty, or NaN. `row` is int64, and counts through the heads of each token."""
    values = tl.full([row.shape[0], V.value_width], tl.where(failed, float("nan"), 0.0), tl.float32)
    starts = row_starts(result.out, row // V.q_heads, row % V.q_heads)
    store_rows(starts, live, as_output(values, result, V), V.value_dim)
    if result.lse is not None:
        tl.store(result.lse + row, tl.where(failed, float("nan"), softmax.NEVER), live)


@triton.jit
def as_output(rows: tl.tensor, result: Result, V: tl.constexpr) -> tl.tensor:
    """From float32 to what a store to `result.out` takes."""
    if result.scale is not None:
        rows *= 1.0 / tl.load(result.scale)
        rows = rows.to(tl.float8e4nv).to(tl.uint8, bitcast=True) if V.native_e4m3 else fp8.narrow(rows, E4M3=True)
    return rows


@triton.jit
def _score(products: tl.tensor, query: Query, inputs: Inputs, keys: tl.tensor, V: tl.constexpr) -> tl.tensor:
    products = scores.cap(products, query.scale[:, None], V)
    if inputs.scoring.slopes is not None:
        distance = visibility.key_positions(query.sight, inputs.masks, keys) - query.sight.position[:, None]
        products = scores.add_bias(products, query.scale[:, None], inputs.scoring, query.head, distance, V)
    return products
