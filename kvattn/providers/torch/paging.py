"""Reads and writes the cache by slot, in shapes that never depend on the slots' values."""

import torch

from kvattn.cache.layer import Layer
from kvattn.common.checks import UNPAGED
from kvattn.formats.base import Format, as_bits
from kvattn.planning.step import Step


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


def load_keys(layer: Layer, format: Format, slots: torch.Tensor) -> torch.Tensor:
    """Slots `[batch, keys]` as float32 `[batch, kv_heads, keys, dim]`; zeros for a slot outside the cache."""
    return format.keys(load_bits(as_bits(layer.keys), slots), layer.scales()[0]).transpose(1, 2)


def load_layer(layer: Layer, format: Format, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As `load_keys`, with the values."""
    bits, (k_scale, v_scale) = [load_bits(as_bits(x), slots) for x in layer.tensors.values()], layer.scales()
    if layer.latent and layer.keys.shape[3] < format.head_dim:  # the tails are apart
        bits = [torch.cat([load_bits(as_bits(layer.values), slots), *bits], -1)]
    k = format.keys(bits[0], k_scale)
    v = k[..., : format.value_dim] if format.latent else format.values(bits[-1], v_scale)
    return k.transpose(1, 2), v.transpose(1, 2)


def load_by_head(layer: Layer, format: Format, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each head's own slots, `[kv_heads, keys]`, as float32 keys and values `[kv_heads, keys, dim]`."""
    heads = torch.arange(len(slots), device=slots.device)[:, None]
    bits = [load_bits(as_bits(x), slots, heads) for x in layer.tensors.values()]
    k_scale, v_scale = (None if scale is None else scale[..., None] for scale in layer.scales())
    return format.keys(bits[0], k_scale), format.values(bits[-1], v_scale)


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


def store(layer: Layer, format: Format, slots: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    """Store `[tokens, kv_heads, dim]`, leaving out the tokens whose slot is outside the cache."""
    for pages, bits in zip(layer.tensors.values(), format.encode(k, v, *layer.scales()), strict=True):
        store_bits(as_bits(pages), slots, bits)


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
