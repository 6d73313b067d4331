"""Moves tokens from slot to slot, in every layer."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from kvattn.cache import summaries
from kvattn.formats.base import as_bits

if TYPE_CHECKING:
    from kvattn.cache.paged import PagedKVCache


def check_movable(cache: "PagedKVCache") -> None:
    if cache._layers[0].summaries is not None and cache._block_size is None:
        raise ValueError(
            "this cache has summaries, and has met no backend that would tell it their block size: "
            "pass it to AttentionBackend.from_cache first"
        )


@torch.inference_mode()
def move_tokens(caches: Sequence["PagedKVCache"], sources: Mapping[int, int]) -> None:
    """Give each slot what `sources[slot]` holds now, and summarise each block whose last slot is among them.

    Everything is read before anything is written, so slots may form chains and layers may share memory.
    """
    writes = []
    for cache in caches:
        slots = indices([list(sources), list(sources.values())], cache.device)
        target, source = zip(slots // cache.page_size, slots % cache.page_size, strict=True)
        stored = [indexable(pages) for layer in cache._layers for pages in layer.tensors.values()]
        writes += [(pages, target, pages[source]) for pages in stored]
    for pages, target, rows in writes:
        pages[target] = rows
    for cache in caches:
        if (size := cache._block_size) and (ends := [slot for slot in sources if (slot + 1) % size == 0]):
            _summarise(cache, size, indices(ends, cache.device) // size)


def indices(values: Sequence[Any], device: torch.device) -> torch.Tensor:
    """Uploaded with no wait for the device."""
    return torch.tensor(values, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


def indexable(pages: torch.Tensor) -> torch.Tensor:
    """fp8 has no indexed copy, so it is moved as bytes."""
    return pages.view(torch.uint8) if pages.itemsize == 1 else pages


def _summarise(cache: "PagedKVCache", size: int, blocks: torch.Tensor) -> None:
    per_page = cache.page_size // size
    index = blocks // per_page, blocks % per_page
    for layer in cache._layers:
        assert layer.summaries is not None
        keys = cache._format.keys(as_bits(layer.keys).unflatten(1, (per_page, size))[index], layer.scales()[0])
        layer.summaries.unflatten(1, (per_page, -1))[index] = summaries.encode(keys.transpose(1, 2)).flatten(1)
