"""Tiles of floats, and of fp8, which widens to float16 and leaves its scales to the rows."""

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import Cache, Pages, load_rows, slot_starts
from kvattn.kernels.tiles import fp8


@triton.jit
def fit_queries(
    q: tl.tensor, scale: tl.tensor, keys: Pages, kv_head: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if V.fp8 is not None:
        scale *= fp8.scale_of(keys, kv_head)
        if q.dtype == tl.bfloat16:
            q, size = fp8.fit_queries(q)
            scale *= size
    return q, scale


@triton.jit
def load(
    cache: Cache,
    page: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    present: tl.tensor,
    V: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    k = load_tile(slot_starts(cache.k, page, row, head), present, V, V.head_dim, V.head_width)
    starts = slot_starts(cache.v, page, row, head)
    # Shared memory can transpose only 16-bit elements, so a low tile reads fp8 values two channels at a time.
    if V.fp8_pairs and cache.v.aligned and ROWS == 16:
        v = load_rows(starts.to(tl.pointer_type(tl.uint16)), present, V.value_dim // 2, V.value_width // 2)
    else:
        v = load_tile(starts, present, V, V.value_dim, V.value_width)
    return k, v


@triton.jit
def add_values(sums: tl.tensor, fade: tl.tensor, weights: tl.tensor, v: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if v.dtype == tl.uint16:
        sums = fp8.add_product(sums, fade, weights.to(tl.float16), v, V)
    else:
        sums = tl.dot(weights.to(v.dtype), v, sums * fade[:, None], input_precision="ieee")
    return sums


@triton.jit
def restore(sums: tl.tensor, values: Pages, kv_head: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.fp8 is not None:
        sums *= fp8.scale_of(values, kv_head)
    return sums


@triton.jit
def read_keys(
    keys: Pages, starts: tl.tensor, live: tl.tensor, head: tl.tensor, channel: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    k = tl.load(starts + channel[None, :], live & (channel < V.head_dim)[None, :], other=0.0)
    if V.fp8 is not None:
        k = fp8.widen(k, V).to(tl.float32) * fp8.scale_of(keys, head)
    return k.to(tl.float32)


@triton.jit
def load_tile(
    starts: tl.tensor, present: tl.tensor, V: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    tile = load_rows(starts, present, DIM, WIDTH)
    if V.fp8 is not None:
        tile = fp8.widen(tile, V)
        if V.fp32:
            tile = tile.to(tl.float32)
    return tile
