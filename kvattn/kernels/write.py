"""Rotary and `reshape_and_cache_flash`, fused when both are wanted."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options, launch
from kvattn.kernels.runtime.overlap import await_inputs
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import (
    Cache,
    Matrix,
    Pages,
    Pointer,
    Rows,
    load_rows,
    matrix_row,
    row_starts,
    slot_starts,
    store_rows,
)
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.records import Schedule, find_live, header, read_live
from kvattn.kernels.tiles import fp8, slabs
from kvattn.kernels.tiles.formats import compact, ds_mla
from kvattn.kernels.tiles.rotary import CosSin, Pairing, Rotation, cos_sin, load_pairs, rotate

_WARP_ELEMENTS = 1024  # of one tensor


class PageLists(NamedTuple):
    """A block table with its rows end to end: request `r` has `pages[starts[r]:starts[r + 1]]`."""

    requests: Pointer  # of each token
    starts: Pointer
    pages: Pointer
    request_count: int
    page_count: int


class Places(NamedTuple):
    """Where each token goes. With a schedule, what its header does not mark as given is derived.

    With `lists`, a token's slot is that of its position in its request. With neither these nor `slots`, it is
    the token's own number, which lets a plain tensor stand for a cache with pages of one token.
    """

    slots: Pointer | None  # int64, or int32 if there is no schedule
    positions: Pointer | None
    schedule: Schedule | None = None
    table: Matrix | None = None
    lists: PageLists | None = None
    found: Pointer | None = None  # int64 [tokens]: receives each token's slot


class Queries(NamedTuple):
    """Latent heads are `SlabRows`, here and in `Entries`."""

    source: Any
    rotated: Any


class Entries(NamedTuple):
    k: Any
    v: Rows | None
    cache: Cache


@dataclass(frozen=True)
class _HeadCounts:
    """How many heads one program takes: 0 of a kind that is absent."""

    q: int
    kv: int


def write(
    gpu: Gpu,
    v: Variant,
    tokens: int,
    places: Places,
    rotary: tuple[Rotation | CosSin, Pairing] | None,
    queries: Queries | None,
    entries: Entries | None,
) -> None:
    """Rotate `queries`, and rotate and store `entries`. Either may be None."""
    angles, pairing = rotary or (None, None)
    counts, width = (v.q_heads if queries else 0, v.kv_heads if entries else 0), max(v.head_width, v.value_width)
    blocks, heads, options = _split(*counts, width, isinstance(angles, CosSin))
    launch(
        _write_latent if v.latent else _write,
        gpu,
        (tokens, blocks, 1),
        options,
        places,
        angles,
        queries,
        entries,
        v,
        pairing,
        heads,
    )


@functools.cache
def _split(q_heads: int, kv_heads: int, width: int, tabled: bool) -> tuple[int, _HeadCounts, Options]:
    """Programs of one warp finish a few tokens soonest. But each program loads a table's row, so that wants fewer."""
    warps = 4 if tabled else 1
    blocks = triton.cdiv(max(q_heads, kv_heads) * width, warps * _WARP_ELEMENTS)
    heads = _HeadCounts(
        *(count and triton.next_power_of_2(triton.cdiv(count, blocks)) for count in (q_heads, kv_heads))
    )
    # Fusing would round differently from one variant of this kernel to the next.
    return blocks, heads, Options(warps, enable_fp_fusion=False)


@triton.jit
def _write(
    places: Places,
    angles: Rotation,
    queries: Queries,
    entries: Entries,
    V: tl.constexpr,
    P: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    await_inputs(V.overlap)
    token = tl.program_id(0)
    # The rows are loaded first, so that they travel while the token's place is looked up.
    if HEADS.q > 0:
        q_head = tl.program_id(1) * HEADS.q + tl.arange(0, HEADS.q)
        q = _load_heads(row_starts(queries.source, token, q_head), q_head < V.q_heads, V, P)
    if HEADS.kv > 0:
        head = tl.program_id(1) * HEADS.kv + tl.arange(0, HEADS.kv)
        k = _load_heads(row_starts(entries.k, token, head), head < V.kv_heads, V, P)
        if entries.v is not None:
            v = load_rows(row_starts(entries.v, token, head), head < V.kv_heads, V.value_dim, V.value_width)

    slot, position = locate(places, token, V, ROTATES=P is not None)
    if places.found is not None:
        tl.store(places.found + token, slot, tl.program_id(1) == 0)
    turn = None if P is None else cos_sin(angles, position, V, P)
    if places.slots is None and places.lists is None:
        tl.debug_barrier()  # the rows may be rotated in place, and several threads may load the same element
    if HEADS.q > 0:
        _store_heads(row_starts(queries.rotated, token, q_head), q_head < V.q_heads, q, turn, None, V, P)
    if HEADS.kv > 0 and V.compact is not None:
        starts, live = _find_rows(entries.cache.k, slot, head, V)
        compact.store(starts, live, _whole_heads(k, turn, V, P), v, V)
    elif HEADS.kv > 0:
        starts, live = _find_rows(entries.cache.k, slot, head, V)
        _store_heads(starts, live, k, turn, None if V.fp8 is None else _scale(entries.cache.k, head, V), V, P)
        if entries.v is not None:
            starts, live = _find_rows(entries.cache.v, slot, head, V)
            _store(starts, live, v, None if V.fp8 is None else _scale(entries.cache.v, head, V), V, V.value_dim)


@triton.jit
def _write_latent(
    places: Places,
    angles: Rotation,
    queries: Queries,
    entries: Entries,
    V: tl.constexpr,
    P: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """A query's main slab is copied only if some of it turns."""
    await_inputs(V.overlap)
    token = tl.program_id(0)
    slot, position = locate(places, token, V, ROTATES=P is not None)
    if HEADS.q > 0:
        head = tl.program_id(1) * HEADS.q + tl.arange(0, HEADS.q)
        q, live = (
            slabs.load_turned(queries.source, token, head, head < V.q_heads, angles, position, V, P),
            head < V.q_heads,
        )
        if P.dim > V.tail_dim:
            store_rows(row_starts(queries.rotated.main, token, head), live, q[0], V.value_dim)
        if V.tail_dim:
            store_rows(row_starts(queries.rotated.tail, token, head), live, q[1], V.tail_dim)
    if HEADS.kv > 0:
        head = tl.program_id(1) * HEADS.kv + tl.arange(0, HEADS.kv)
        k = slabs.load_turned(entries.k, token, head, head < V.kv_heads, angles, position, V, P)
        starts, live = _find_rows(entries.cache.v, slot, head, V)
        if V.ds_mla:
            ds_mla.store(starts, live, k[0], k[1])
        else:
            scale = None if V.fp8 is None else _scale(entries.cache.k, head, V)
            _store(starts, live, k[0], scale, V, V.value_dim)
            if V.tail_dim:
                _store(_find_rows(entries.cache.k, slot, head, V)[0], live, k[1], scale, V, V.tail_dim)


@triton.jit
def locate(places: Places, token: tl.tensor, V: tl.constexpr, ROTATES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A token's slot, negative if it is not to be stored, and its rotary position."""
    if places.lists is not None:
        position = tl.load(places.positions + token)
        slot = _listed_slot(places.lists, token, position, V)
    elif places.schedule is None:
        slot = token if places.slots is None else tl.load(places.slots + token)
        position = tl.load(places.positions + token) if ROTATES else slot
    else:
        schedule = places.schedule
        live_count = header(schedule, records.LIVE_COUNT)
        live = token < header(schedule, records.TOKENS)
        # In a batch of decodes, token t is request t.
        own = read_live(schedule, tl.minimum(token, schedule.capacity - 1))
        if live & ((token >= live_count) | (own.request.first_token != token)):
            own = find_live(schedule, token)
        request = own.request
        key = request.kv_len - request.q_len + token - request.first_token

        stored = live & (own.broken == 0)
        has_slots = header(schedule, records.HAS_SLOTS) != 0
        has_positions = header(schedule, records.HAS_POSITIONS) != 0
        derives = stored & ~has_slots & (key >= 0)
        page = tl.load(matrix_row(places.table, request.index) + key // V.page_size, derives, other=-1)
        given = tl.load(places.slots + token, stored & has_slots, other=-1)
        slot = tl.where(derives, page.to(tl.int64) * V.page_size + key % V.page_size, given)
        position = tl.load(places.positions + token, live & has_positions, other=0)
        position = tl.where(live & ~has_positions, key.to(tl.int64), position)
    return slot, position


@triton.jit
def _listed_slot(lists: PageLists, token: tl.tensor, position: tl.tensor, V: tl.constexpr) -> tl.tensor:
    request = tl.load(lists.requests + token)
    known = (request >= 0) & (request < lists.request_count) & (position >= 0)
    at = tl.load(lists.starts + request, known, other=0).to(tl.int64) + position // V.page_size
    end = tl.minimum(tl.load(lists.starts + request + 1, known, other=0), lists.page_count)
    page = tl.load(lists.pages + at, known & (at >= 0) & (at < end), other=-1)
    return page.to(tl.int64) * V.page_size + position % V.page_size


@triton.jit
def _load_heads(starts: tl.tensor, live: tl.tensor, V: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """The pairs that rotate, if any, and then the channels that do not, if any."""
    if P is None:
        parts = (load_rows(starts, live, V.head_dim, V.head_width),)
    else:
        parts = (load_pairs(starts, live, P),)
        if P.dim < V.head_dim:
            parts = parts + (load_rows(starts + P.dim, live, V.head_dim - P.dim, V.head_width),)  # type: ignore[assignment]
    return parts


@triton.jit
def _store_heads(
    starts: tl.tensor,
    live: tl.tensor,
    parts: tl.tuple,
    turn: tl.tuple,
    scale: tl.tensor,
    V: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """Rotate and store what `_load_heads` gave."""
    if P is None:
        _store(starts, live, parts[0], scale, V, V.head_dim)
    else:
        first, second = rotate(parts[0], turn)
        if P.interleaved:
            _store(starts, live, tl.reshape(tl.join(first, second), [first.shape[0], 2 * P.width]), scale, V, P.dim)
        else:
            _store(starts, live, first, scale, V, P.pairs)
            _store(starts + P.pairs, live, second, scale, V, P.pairs)
        if P.dim < V.head_dim:
            _store(starts + P.dim, live, parts[1], scale, V, V.head_dim - P.dim)


@triton.jit
def _whole_heads(parts: tl.tuple, turn: tl.tuple, V: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """Rotate what `_load_heads` gave, and put it back in order, as `[heads, V.head_width]`."""
    if P is None:
        heads = parts[0]
    else:
        first, second = rotate(parts[0], turn)
        channel = tl.arange(0, V.head_width)[None, :].broadcast_to(first.shape[0], V.head_width)
        place = channel if P.interleaved else 2 * (channel % P.pairs) + channel // P.pairs
        turned = channel < P.dim
        heads = tl.where(turned, tl.gather(tl.interleave(first, second), tl.where(turned, place, 0), 1), 0.0)
        if P.dim < V.head_dim:
            heads = tl.where(turned, heads, tl.gather(parts[1], tl.maximum(channel - P.dim, 0), 1).to(tl.float32))
    return heads


@triton.jit
def _find_rows(pages: Pages, slot: tl.tensor, head: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where each head of a slot starts, and whether it is in the cache."""
    page = slot // V.page_size
    live = (head < V.kv_heads) & (slot >= 0) & (page < pages.count)
    return slot_starts(pages, page, slot % V.page_size, head), live


@triton.jit
def _scale(pages: Pages, head: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return fp8.scale_of(pages, tl.minimum(head, V.kv_heads - 1))[:, None]


@triton.jit
def _store(
    starts: tl.tensor, live: tl.tensor, rows: tl.tensor, scale: tl.tensor, V: tl.constexpr, DIM: tl.constexpr
) -> None:
    """As fp8, if there is a scale."""
    if scale is not None:
        rows = fp8.narrow(tl.div_rn(rows.to(tl.float32), scale), V.fp8 == "e4m3")
    store_rows(starts, live, rows, DIM)
