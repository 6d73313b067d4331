"""Tiles of latent keys: a tuple of the main slab and, if there is one, the tail. The main slab is also the values.

Apart, 512 and 64 channels each fill a product, where 576 would be padded to 1,024. Queries are the columns of
both products: Hopper's have 64 rows, which channels fill however few the heads are.
"""

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import Cache, Pages, slot_starts
from kvattn.kernels.tiles import fp8
from kvattn.kernels.tiles.formats import ds_mla, floats


@triton.jit
def fit_queries(
    q: tl.tuple, scale: tl.tensor, keys: Pages, kv_head: tl.tensor, V: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    if V.fp8 is not None:
        scale *= fp8.scale_of(keys, kv_head)
        if V.bf16:
            size = fp8.row_sizes(q[0].to(tl.float32))
            if V.tail_dim:
                size = tl.maximum(size, fp8.row_sizes(q[1].to(tl.float32)))
            q, scale = [fp8.divide_queries(slab, size) for slab in q], scale * size
    return q, scale


@triton.jit
def load(
    cache: Cache, page: tl.tensor, row: tl.tensor, head: tl.tensor, present: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    starts = slot_starts(cache.v, page, row, head)
    if V.ds_mla:
        k = ds_mla.load(starts, present, V)
    else:
        k = (floats.load_tile(starts, present, V, V.value_dim, V.value_width),)
        if V.tail_dim:
            k = k[0], floats.load_tile(slot_starts(cache.k, page, row, head), present, V, V.tail_dim, V.tail_width)
    return k


@triton.jit
def products(q: tl.tuple, k: tl.tuple, V: tl.constexpr) -> tl.tensor:
    sums = tl.dot(k[0], tl.trans(q[0]), input_precision="ieee")
    if V.tail_dim:
        sums = tl.dot(k[1], tl.trans(q[1]), sums, input_precision="ieee")
    return tl.trans(sums)


@triton.jit
def add_values(sums: tl.tensor, fade: tl.tensor, weights: tl.tensor, v: tl.tensor) -> tl.tensor:
    faded = tl.trans(sums) * fade[None, :]
    return tl.trans(tl.dot(tl.trans(v), tl.trans(weights.to(v.dtype)), faded, input_precision="ieee"))
