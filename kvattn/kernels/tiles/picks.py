"""The blocks that summary decode picked, as the decode kernel reads them."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Pointer
from kvattn.kernels.tiles.attention import find_pages, page_rows

OUTGROWN = tl.constexpr(-2)  # as a length: a graph was replayed with more requests than its `selected` has


class Picks(NamedTuple):
    """int32 `[live requests, kv_heads, count]`: blocks of the cache. Block `b` holds the slots from `b * block_size`.

    The schedule knows which requests are sparse, and how many keys those have.
    """

    data: Pointer
    count: int  # type: ignore[assignment]


class GivenPicks(NamedTuple):
    """The same for a caller's blocks, of which the schedule knows nothing."""

    data: Pointer
    count: int  # type: ignore[assignment]
    lengths: Pointer  # int32 [live requests, kv_heads]: the keys listed, or a negative number for dense attention


def allocate_picks(requests: int, count: int, given: bool, v: Variant, device: torch.device) -> Any:
    empty = functools.partial(torch.empty, requests, v.kv_heads, dtype=torch.int32, device=device)
    return GivenPicks(empty(count), count, empty()) if given else Picks(empty(count), count)


@triton.jit
def picks_start(picks: Picks, rank: tl.tensor, kv_head: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return picks.data + (rank * V.kv_heads + kv_head).to(tl.int64) * picks.count


@triton.jit
def stretch(key: tl.tensor, planned: tl.tensor, actual: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Move a cut in a request that the schedule took to have `planned` keys."""
    if planned != actual:
        moved = (key.to(tl.int64) * actual // tl.maximum(planned, 1)).to(tl.int32) // TILE * TILE
        key = tl.where(key >= planned, actual, moved)
    return key


@triton.jit
def find_slots(
    listing: tl.tensor, sparse: tl.tensor, start: tl.tensor, end: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each key's page and row. `listing` has picked blocks if `sparse`, and is a row of the block table if not."""
    keys = start + tl.arange(0, T.keys)
    if V.page_size == V.block_size:  # then the two are alike
        page, row = find_pages(listing, start, end, V, T), page_rows(keys, V)
    else:
        page, row = find_slot(listing, sparse, keys, end, V)
    return page, row


@triton.jit
def find_slot(
    listing: tl.tensor, sparse: tl.tensor, keys: tl.tensor, end: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The same for any keys, or for one. From `end` on, the page is outside every cache."""
    key = keys.to(tl.uint32)
    if V.block_size == 0 or V.block_size == V.page_size:
        page, row = tl.load(listing + (key // V.page_size).to(tl.int32), keys < end, other=-1), key % V.page_size
    else:
        PER_PAGE: tl.constexpr = V.page_size // V.block_size
        column = tl.where(sparse, key // V.block_size, key // V.page_size)
        entry = tl.load(listing + column.to(tl.int32), keys < end, other=-1).to(tl.uint32)
        page = tl.where(sparse, entry // PER_PAGE, entry).to(tl.int32)
        row = tl.where(sparse, entry % PER_PAGE * V.block_size + key % V.block_size, key % V.page_size)
    return page, row
