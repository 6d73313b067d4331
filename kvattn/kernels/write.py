"""Rotary and `reshape_and_cache_flash`, fused when both are wanted."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels import fp8, records
from kvattn.kernels.gpu import Gpu
from kvattn.kernels.launch import Options, await_inputs, launch
from kvattn.kernels.records import NONE, Schedule, header, read_request, record, search
from kvattn.kernels.rotary import Pairing, Rotation, cos_sin, load_pairs, rotate
from kvattn.kernels.variant import Variant
from kvattn.kernels.views import (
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

# Fusing would round differently from one variant of this kernel to the next.
_OPTIONS = Options(enable_fp_fusion=False)


class Places(NamedTuple):
    """Where each token goes. With a schedule, what its header does not mark as given is derived."""

    slots: Pointer  # int64
    positions: Pointer  # int64
    schedule: Schedule | None = None
    table: Matrix | None = None


class Queries(NamedTuple):
    source: Rows
    rotated: Rows


class Entries(NamedTuple):
    k: Rows
    v: Rows
    cache: Cache


@dataclass(frozen=True)
class _Heads:
    """How many heads one program takes: 0 of a kind that is absent."""

    q: int
    kv: int


def write(
    gpu: Gpu,
    v: Variant,
    tokens: int,
    places: Places,
    rotary: tuple[Rotation, Pairing] | None,
    queries: Queries | None,
    entries: Entries | None,
) -> None:
    """Rotate `queries` into a copy, and rotate and store `entries`. Either may be None."""
    blocks, heads = _split(v.q_heads if queries else 0, v.kv_heads if entries else 0, max(v.head_width, v.value_width))
    rotation, pairing = rotary or (None, None)
    launch(_write, gpu, (tokens, blocks, 1), _OPTIONS, places, rotation, queries, entries, v, pairing, heads)


@functools.cache
def _split(q_heads: int, kv_heads: int, width: int) -> tuple[int, _Heads]:
    blocks = triton.cdiv(max(q_heads, kv_heads) * width, 4096)
    return blocks, _Heads(
        *(count and triton.next_power_of_2(triton.cdiv(count, blocks)) for count in (q_heads, kv_heads))
    )


@triton.jit
def _write(
    places: Places,
    rotation: Rotation,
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
        q = load_pairs(row_starts(queries.source, token, q_head), q_head < V.q_heads, V, P)
    if HEADS.kv > 0:
        head = tl.program_id(1) * HEADS.kv + tl.arange(0, HEADS.kv)
        k = load_pairs(row_starts(entries.k, token, head), head < V.kv_heads, V, P)
        v = load_rows(row_starts(entries.v, token, head), head < V.kv_heads, V.value_dim, V.value_width)

    slot, position = locate(places, token, V, ROTATES=P is not None)
    if P is not None:
        turn = cos_sin(rotation, position, V, P)
    if HEADS.q > 0:
        store_rows(row_starts(queries.rotated, token, q_head), q_head < V.q_heads, rotate(q, turn, P), V.head_dim)
    if HEADS.kv > 0:
        _store(entries.cache.k, slot, head, k[0] if P is None else rotate(k, turn, P), V, V.head_dim)
        _store(entries.cache.v, slot, head, v, V, V.value_dim)


@triton.jit
def locate(places: Places, token: tl.tensor, V: tl.constexpr, ROTATES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A token's slot, negative if it is not to be stored, and its rotary position."""
    if places.schedule is None:
        slot = tl.load(places.slots + token)
        position = tl.load(places.positions + token) if ROTATES else slot
    else:
        schedule = places.schedule
        live_count = header(schedule, records.LIVE_COUNT)
        live = token < header(schedule, records.TOKENS)
        # In a batch of decodes, token t is request t.
        at = record(schedule, records.LIVE, tl.minimum(token, schedule.capacity - 1))
        request, parts = read_request(at), tl.load(at + 5)
        if live & ((token >= live_count) | (request.first_token != token)):
            at = search(schedule, records.LIVE, 1, live_count, token)
            request, parts = read_request(at), tl.load(at + 5)
        key = request.kv_len - request.q_len + token - request.first_token

        stored = live & (parts != NONE)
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
def _store(pages: Pages, slot: tl.tensor, head: tl.tensor, rows: tl.tensor, V: tl.constexpr, DIM: tl.constexpr) -> None:
    page = slot // V.page_size
    live = (head < V.kv_heads) & (slot >= 0) & (page < pages.count)
    if V.fp8 is not None:
        rows = fp8.narrow(
            tl.div_rn(rows.to(tl.float32), fp8.scale_of(pages, tl.minimum(head, V.kv_heads - 1))[:, None]), V
        )
    store_rows(slot_starts(pages, page, slot % V.page_size, head), live, rows, DIM)
