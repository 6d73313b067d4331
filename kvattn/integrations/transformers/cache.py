"""Turns the `DynamicCache` that transformers made, or that the user gave it, into a paged one."""

import copy
import functools
import math
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from kvattn import AttentionSpec, PagedKVCache, SummaryDecode
from kvattn.integrations.transformers.stand_in import StandIn
from kvattn.integrations.transformers.table import BatchTable

Pair = tuple[torch.Tensor, ...]  # keys and values, or a latent's two parts, each [batch, heads, columns, dim]


class Enabled(NamedTuple):
    """Those of `enable`. A model that an earlier release saved has only the first."""

    summary: SummaryDecode | None = None
    kv_format: str | None = None


class Shared:
    """What the layers of one cache have in common."""

    selections = 0  # of rows, that the table has made
    kv_format: str | None = None

    def __init__(self, summary: SummaryDecode | None, kv_format: str | None) -> None:
        self.summary, self.kv_format = summary, kv_format
        self.table = BatchTable(math.lcm(16, summary.block_size if summary else 1))


def adopt(cache: Cache, options: Enabled) -> Shared:
    """Called ahead of each layer. The cache is changed in place, so whoever holds it can go on using it."""
    if (shared := getattr(cache, "_kvattn", None)) is None:
        if not isinstance(cache, DynamicCache) or cache.offloading:
            kind = "an offloaded one" if isinstance(cache, DynamicCache) else type(cache).__name__
            raise ValueError(f'kvattn needs a DynamicCache (cache_implementation="dynamic"), got {kind}')
        shared = cache._kvattn = Shared(*options)
        ordinary = all(type(layer).__module__ == Cache.__module__ for layer in cache.layers)
        for layer in cache.layers if ordinary else ():  # a model's own kind of layer may reach into the others
            # A windowed layer that is in use may have dropped keys, and the table has a place for every one.
            if type(layer) is DynamicLayer or (type(layer) is DynamicSlidingWindowLayer and not layer.get_seq_length()):
                become(layer, PagedLayer(shared, copy.copy(layer)))
        if cache.layer_class_to_replicate is DynamicLayer:
            cache.layer_class_to_replicate = functools.partial(PagedLayer, shared)
    for name, wanted in options._asdict().items():
        if (filled := getattr(shared, name)) != wanted:
            raise ValueError(f"the cache was filled with {name}={filled}, and the model has {name}={wanted}")
    return shared


def become(layer: CacheLayerMixin, other: CacheLayerMixin) -> None:
    """A layer does not know its cache, and a model may hold it too. So it changes in place."""
    layer.__class__, layer.__dict__ = type(other), vars(other)


class Update:
    """The keys and values that one step gave to a layer. Attention stores them, as it has the mask."""

    def __init__(self, layer: "PagedLayer", new: Pair, shown: int) -> None:
        self.layer, self.new, self.end = layer, new, layer.get_seq_length()
        self.start = self.end - new[0].shape[2]
        self.made: Pair | None = None
        self._shown, self._version = shown, layer.version

    @property
    def is_paged(self) -> bool:
        return isinstance(self.layer, PagedLayer) and self.layer.version == self._version

    def whole(self) -> Pair:
        """What transformers' own layer would have returned."""
        if self.made is None and not self.is_paged:
            raise ValueError("these keys and values lay in a paged cache, which has changed since their step")
        if self.made is None and self.layer.pending is self:
            self.layer.hand_back()  # a model that works on them ahead of attention will do so in every step
        if self.made is None:
            parts = zip(*([self.layer.read(self.start)] if self.start else []), self.new, strict=True)
            self.made = tuple(torch.cat(part, 2)[:, :, -self._shown :] for part in parts)
        return self.made


def _handed_back(name: str) -> property:
    """Whoever asks for a layer's tensors may change them, so they have to be the layer's own."""
    return property(
        lambda layer: getattr(layer.hand_back(), name) if layer.get_seq_length() else None,
        lambda layer, tensor: setattr(layer.hand_back(), name, tensor),
    )


class PagedLayer(CacheLayerMixin):
    """One layer's pages. It takes the place of `plain`, whose keys move in with the next step's."""

    is_croppable = True
    supports_early_init = False
    keys, values = _handed_back("keys"), _handed_back("values")

    is_sliding = False
    sliding_window: int | None = None  # of `plain`, which drops the keys behind it. Pages are all kept.
    pending: Update | None = None  # until it is stored
    version = 0  # changes when the latest update no longer follows from the pages
    _plain: DynamicLayer | None = None
    _compact: AttentionSpec | None = None  # what its rows hold, if it has a `kv_format`
    _rank: int | None = None  # where its rows part, if they are latent
    _selections = _latest_start = 0

    def __init__(self, shared: Shared, plain: DynamicLayer | None = None) -> None:
        self.shared, self._plain, self._selections = shared, plain, shared.selections
        self._columns = 0 if plain is None else plain.get_seq_length()
        self.is_initialized = self._columns > 0
        if plain is not None and plain.is_sliding:
            self.is_sliding, self.sliding_window = True, plain.sliding_window
        self._tensors: list[torch.Tensor] = []  # keys and values, or compact or latent rows, and perhaps summaries
        self._pages: PagedKVCache | None = None

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Pair:
        if self.pending is not None:
            raise ValueError("this cache was left half written by a step that failed")
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.hand_back)().update(keys, values)
        self._columns += (new := keys.shape[2])
        if (plain := self._filled_plain()) is not None:
            (keys, values), self._plain = plain.update(keys, values), None
        shown = min(self._columns, self.sliding_window - 1 + new) if self.sliding_window else self._columns
        self.version, self.is_initialized = self.version + 1, True
        self.pending = update = Update(self, (keys, values), shown)
        self._latest_start = update.start
        return StandIn.of(update, 0, shown), StandIn.of(update, 1, shown)

    def pages(self, spec: AttentionSpec, device: torch.device) -> PagedKVCache:
        """This layer's storage, ready for the step that the table holds."""
        if not self._tensors:
            rows = self.shared.table.page_size, spec.num_kv_heads
            self._compact = spec if spec.kv_format else None
            self._rank = spec.value_dim if spec.latent else None
            formats = [([*rows, width], spec.kv_dtype) for width in spec._format.widths]
            if spec.summary:
                formats.append(([spec.summary_bytes(rows[0])], torch.uint8))
            self._tensors = [torch.empty(0, *shape, dtype=dtype, device=device) for shape, dtype in formats]
        return self._follow_table()

    def read(self, columns: int) -> Pair:
        """A copy of the first `columns`, with zeros for padding."""
        slots = self.shared.table.slots()[:, :columns].to(self._tensors[0].device)
        if (spec := self._compact) is None:
            rows = [tensor.flatten(0, 1)[slots] for tensor in self._tensors[:2]]
        else:
            read = self._wrap().read(0, slots.clamp(min=0).flatten())
            rows = [part.to(spec.dtype).unflatten(0, slots.shape) for part in read]
        if self._rank:
            rows = [rows[0][..., : self._rank], rows[0][..., self._rank :]]
        return tuple(part.masked_fill(slots[:, :, None, None] < 0, 0).transpose(1, 2) for part in rows)

    def hand_back(self) -> DynamicLayer:
        """Become transformers' own layer again, with every key. The layer stays so."""
        plain, pending = DynamicLayer() if self._plain is None else self._plain, self.pending
        if paged := (self._columns if pending is None else pending.start) - plain.get_seq_length():
            if self.shared.table.columns > paged:  # an earlier layer has begun the step
                self._follow_table()
            plain.update(*self.read(paged))
        if pending is not None:
            pending.made = plain.update(*pending.new)
        become(self, plain)
        return self

    def lazy_initialization(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        """`pages` allocates, once attention has said what the layer computes."""

    def activate_past_recording(self, **options: Any) -> None:
        if self._plain is not None and self.is_sliding:
            self._plain.activate_past_recording(**options)

    def get_seq_length(self) -> int:
        return self._columns

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        hidden = max(self._columns - self.sliding_window + 1, 0) if self.sliding_window else 0
        return self._columns - hidden + query_length, hidden

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens: int) -> None:
        """As in transformers, a negative number is how many to remove, and a positive one how many to keep."""
        self._cut(min(tokens, self._columns) if tokens > 0 else max(self._columns + tokens, 0))

    def reset(self) -> None:
        self.pending, self.is_initialized = None, False
        self._cut(0)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if (plain := self._filled_plain()) is not None:
            plain.batch_select_indices(indices)
        self._select(torch.as_tensor(indices))

    def batch_repeat_interleave(self, repeats: int) -> None:
        if (plain := self._filled_plain()) is not None:
            plain.batch_repeat_interleave(repeats)
        self._select(torch.arange(self.shared.table.batch_size).repeat_interleave(repeats))

    def _select(self, indices: torch.Tensor) -> None:
        """transformers tells every layer, and the first to hear tells the table."""
        shared, table = self.shared, self.shared.table
        self.version, self._selections = self.version + 1, self._selections + 1
        if self._selections > shared.selections:
            shared.selections = self._selections
            if table.columns:
                table.select(torch.arange(table.batch_size)[indices.cpu()].tolist())

    def _cut(self, columns: int) -> None:
        if (columns := int(columns)) < self._columns:
            if (plain := self._filled_plain()) is not None:
                plain.crop(columns - self._columns)
            self.version += columns < self._latest_start
            self._columns = columns
            self.shared.table.crop(columns)

    def _filled_plain(self) -> DynamicLayer | None:
        return self._plain if self._plain is not None and self._plain.get_seq_length() else None

    def _follow_table(self) -> PagedKVCache:
        """Have every page that the table names. Growing by a quarter keeps copies rare."""
        table = self.shared.table
        if self._pages is None or self._pages.num_pages < table.num_pages:
            tensors = [old.new_empty(table.num_pages * 5 // 4 + 1, *old.shape[1:]) for old in self._tensors]
            for old, tensor in zip(self._tensors, tensors, strict=True):
                tensor[: len(old)] = old
            self._tensors = tensors
            self._pages = self._wrap()
        if self.pending is not None:
            self._pages.copy_pages(*table.copies)
        return self._pages

    def _wrap(self) -> PagedKVCache:
        tensors = self._tensors
        if self._compact:
            return PagedKVCache.wrap_rows(self._compact, tensors[:1], summaries=tensors[1:] or None)
        if self._rank:
            return PagedKVCache.wrap(tensors, [tensors[0][..., : self._rank]])
        return PagedKVCache.wrap(tensors[:1], tensors[1:2], summaries=tensors[2:] or None)
