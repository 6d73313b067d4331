"""Turns the `DynamicCache` that transformers made, or that the user gave it, into a paged one."""

import functools
import math
from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from kvattn import AttentionSpec, PagedKVCache, SummaryDecode
from kvattn.integrations.transformers.table import BatchTable


class Shared:
    """What the layers of one cache have in common."""

    def __init__(self, summary: SummaryDecode | None) -> None:
        self.summary = summary
        self.table = BatchTable(math.lcm(16, summary.block_size if summary else 1))
        self.num_layers = 0
        self.expects_update = False


def adopt(cache: Cache, summary: SummaryDecode | None) -> None:
    """Called ahead of each layer. The cache is changed in place, so whoever holds it can go on using it."""
    if (shared := getattr(cache, "_kvattn", None)) is None:
        if not isinstance(cache, DynamicCache) or cache.offloading:
            kind = "an offloaded one" if isinstance(cache, DynamicCache) else type(cache).__name__
            raise ValueError(f'kvattn needs a DynamicCache (cache_implementation="dynamic"), got {kind}')
        plain = [type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers]
        if any(swap and layer.get_seq_length() for swap, layer in zip(plain, cache.layers, strict=True)):
            raise ValueError("kvattn cannot continue a cache that another attention implementation filled")
        shared = cache._kvattn = Shared(summary)
        cache.layers = [PagedLayer(shared) if swap else layer for swap, layer in zip(plain, cache.layers, strict=True)]
        if cache.layer_class_to_replicate is not None:
            cache.layer_class_to_replicate = functools.partial(PagedLayer, shared)
    if shared.summary != summary:
        raise ValueError(f"the cache was filled with summary={shared.summary}, and the model has summary={summary}")
    shared.expects_update = True


class PagedLayer(CacheLayerMixin):
    """One layer's pages. `update` only labels the new keys and values: attention stores them, as it has the mask."""

    is_sliding = False  # every layer keeps every page, so one description of the mask serves them all
    is_croppable = True
    supports_early_init = False

    def __init__(self, shared: Shared) -> None:
        super().__init__()
        self.shared = shared
        self.stored = True  # whether the latest keys are in their pages
        self._leads = shared.num_layers == 0  # transformers tells each layer to reorder or crop, and one must do it
        shared.num_layers += 1
        self._columns = 0
        self._tensors: list[torch.Tensor] = []  # keys, values and perhaps summaries
        self._pages: PagedKVCache | None = None

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if not (self.shared.expects_update and self.stored):
            raise ValueError("this cache is paged, so it needs a model on which kvattn is enabled, and no failed step")
        self.shared.expects_update = self.stored = False
        self._columns += keys.shape[2]
        keys, values = keys.view_as(keys), values.view_as(values)
        vars(keys)["_kvattn"] = vars(values)["_kvattn"] = self
        return keys, values

    def pages(self, spec: AttentionSpec, device: torch.device) -> PagedKVCache:
        """This layer's storage, with every page that the table names. Growing by a quarter keeps copies rare."""
        table = self.shared.table
        if self._pages is None or self._pages.num_pages < table.num_pages:
            count, rows = table.num_pages * 5 // 4 + 1, (table.page_size, spec.num_kv_heads)
            formats = [([*rows, spec.head_dim], spec.dtype), ([*rows, spec.value_dim], spec.dtype)]
            if spec.summary:
                formats.append(([spec.summary_bytes(table.page_size)], torch.uint8))
            tensors = [torch.empty(count, *shape, dtype=dtype, device=device) for shape, dtype in formats]
            for old, tensor in zip(self._tensors, tensors, strict=False):
                tensor[: len(old)] = old
            self._tensors, self.is_initialized = tensors, True
            self._pages = PagedKVCache.wrap(tensors[:1], tensors[1:2], summaries=tensors[2:] or None)
        return self._pages

    def lazy_initialization(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        """`pages` allocates, once attention has said what the layer computes."""

    def get_seq_length(self) -> int:
        return self._columns

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._columns + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens: int) -> None:
        """As in transformers, a negative number is how many to remove, and a positive one how many to keep."""
        self._cut(min(tokens, self._columns) if tokens > 0 else max(self._columns + tokens, 0))

    def reset(self) -> None:
        self.stored = True
        self._cut(0)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._leads and self._columns:
            rows = torch.arange(self.shared.table.batch_size)
            self.shared.table.select(rows[torch.as_tensor(indices).cpu()].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.shared.table.batch_size).repeat_interleave(repeats))

    def _cut(self, columns: int) -> None:
        self._columns = int(columns)
        if self._leads:
            self.shared.table.crop(self._columns)
