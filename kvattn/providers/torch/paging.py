"""Reads and writes the cache by slot, in shapes that never depend on the slots' values."""

import torch

from kvattn.cache.paged import Layer
from kvattn.common.checks import UNPAGED
from kvattn.planning.step import Step

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # fp8 has no indexed copy, and integers keep every bit


def slots_of(step: Step, requests: torch.Tensor | int, keys: torch.Tensor, page_size: int) -> torch.Tensor:
    """The slot of each key of a request; negative where there is none. Past the request's length it may be any."""
    table, columns = step.block_table, keys // page_size
    if not table.numel():
        return torch.full_like(keys, -1)
    if step.table_rows is not None:
        table, columns, requests = table.T, step.table_rows[requests] + columns, 0
    pages = table[requests, columns.clamp(0, table.shape[1] - 1)].long()
    first = pages if page_size == UNPAGED else pages * page_size
    return (first + keys % page_size).where((keys >= 0) & (columns < table.shape[1]), -1)


def load(pages: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype, slots: torch.Tensor) -> torch.Tensor:
    """Slots `[batch, keys]` as float32 `[batch, kv_heads, keys, dim]`; zeros for a slot outside the cache."""
    rows = load_bits(pages.view(_BITS[dtype.itemsize]), slots).view(dtype).float()
    return (rows if scale is None else rows.mul_(scale.reshape(-1, 1))).transpose(1, 2)


def load_layer(layer: Layer, dtype: torch.dtype, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`load` for the keys and the values."""
    return load(layer.keys, layer.k_scale, dtype, slots), load(layer.values, layer.v_scale, dtype, slots)


def load_by_head(
    pages: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype, slots: torch.Tensor
) -> torch.Tensor:
    """Each head's own slots, `[kv_heads, keys]`, as float32 `[kv_heads, keys, dim]`."""
    heads = torch.arange(len(slots), device=slots.device)[:, None]
    rows = load_bits(pages.view(_BITS[dtype.itemsize]), slots, heads).view(dtype).float()
    return rows if scale is None else rows.mul_(scale.reshape(-1, 1, 1))


def load_bits(pages: torch.Tensor, slots: torch.Tensor, *more_indices: torch.Tensor) -> torch.Tensor:
    """Index the first two axes of an integer tensor as one."""
    page_size = pages.shape[1]
    outside = (slots < 0) | (slots >= len(pages) * page_size)
    slots = slots.masked_fill(outside, 0)
    rows = pages[(slots // page_size, slots % page_size, *more_indices)]
    if pages.is_cpu:  # where selecting costs no wait, and is much faster
        rows[outside] = 0
        return rows
    return rows.masked_fill_(outside.view(*slots.shape, *[1] * (rows.ndim - slots.ndim)), 0)


def store(
    pages: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype, slots: torch.Tensor, rows: torch.Tensor
) -> None:
    """Store `[tokens, kv_heads, dim]`, leaving out the tokens whose slot is outside the cache."""
    if dtype.itemsize == 1:
        largest = torch.finfo(dtype).max
        rows = (rows.float() if scale is None else rows.float() / scale.reshape(-1, 1)).clamp(-largest, largest)
    bits = _BITS[dtype.itemsize]
    store_bits(pages.view(bits), slots, rows.to(dtype).view(bits))


def store_bits(pages: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
    if not len(slots):
        return
    page_size = pages.shape[1]
    inside = (slots >= 0) & (slots < len(pages) * page_size)
    if pages.is_cpu:
        slots, rows = (slots, rows) if inside.all() else (slots[inside], rows[inside])
    else:
        # Selecting would wait for the device. A token that is left out repeats one that is stored
        # instead, or, if none is, rewrites slot 0 with what it holds.
        source = torch.arange(len(slots), device=slots.device).where(inside, inside.int().argmax())
        slots, rows = slots.where(inside, 0)[source], rows[source].where(inside.any(), pages[0, 0])
    pages[slots // page_size, slots % page_size] = rows
