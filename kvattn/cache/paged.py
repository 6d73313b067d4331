"""The paged KV cache."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kvattn import formats
from kvattn.cache import aliasing, moves, pickling, transfer
from kvattn.cache.layer import Layer  # version 0.1's pickles look for it here
from kvattn.common import checks
from kvattn.common.handles import Handled
from kvattn.formats.base import as_bits
from kvattn.spec import AttentionSpec


class PagedKVCache(Handled):
    """Keys and values of every layer, in pages. Get one from a backend, `wrap` or `wrap_rows`."""

    # What the tensors cannot say, and the last backend to use them did: see `learn`.
    _kv_dtype: torch.dtype | None = None
    _block_size: int | None = None
    _compact: tuple[str, int, int] | None = None  # a compact format's name and head sizes, known from the start

    def __init__(self, layers: Sequence[Layer], compact: tuple[str, int, int] | None = None) -> None:
        super().__init__()
        self._compact = compact
        self.num_layers = len(layers)
        self.num_pages, self.page_size = layers[0].keys.shape[:2]
        self.device = layers[0].keys.device
        self._hold(layers)

    @classmethod
    def wrap(
        cls,
        keys: Sequence[torch.Tensor],
        values: Sequence[torch.Tensor],
        *,
        k_scales: Sequence[torch.Tensor] | None = None,
        v_scales: Sequence[torch.Tensor] | None = None,
        summaries: Sequence[torch.Tensor] | None = None,
    ) -> "PagedKVCache":
        """Hold an engine's own tensors, one per layer, by reference. No page is read or written.

        Keys and values are `[pages, page_size, kv_heads, dim]`, with any strides that leave the last
        axis dense. An fp8 cache may be typed uint8. Its scales are float32 tensors on the same device,
        with one value or one per KV head; changes made to them in place are seen.

        For a latent spec, each layer's values are the view `keys[..., :value_dim]`, and `k_scales` serves both.

        Summaries are uint8 `[pages, spec.summary_bytes(page_size)]`, with any page stride and any contents.

        A layer whose tensors overlap can be read. A write that would overwrite part of itself is refused.
        """
        lists = {"keys": keys, "values": values, "k_scales": k_scales, "v_scales": v_scales, "summaries": summaries}
        layers = [Layer(k, v, ks, vs, False, summary) for k, v, ks, vs, summary in _by_layer(lists)]
        for index, layer in enumerate(layers):
            _check_layer(index, layer, layers[0])
        return cls([Layer.of(*layer[:4], layer.summaries) for layer in layers])

    @classmethod
    def wrap_rows(
        cls, spec: AttentionSpec, rows: Sequence[torch.Tensor], *, summaries: Sequence[torch.Tensor] | None = None
    ) -> "PagedKVCache":
        """As `wrap`, for uint8 `[pages, page_size, kv_heads, spec.row_bytes]` in any format, with a dense last axis.

        A row of floats or of fp8 is the key and then, unless it is latent, the value. fp8's scales are 1.
        """
        checks.instance("spec", spec, AttentionSpec)
        given = _by_layer({"rows": rows, "summaries": summaries})
        shape = ("pages", "page_size", spec.num_kv_heads, spec.row_bytes)
        checks.tensor("rows[0]", rows[0], shape, [torch.uint8], None)
        checks.integer("the number of pages", len(rows[0]))
        layers: list[Layer] = []
        for index, (own, summary) in enumerate(given):
            _check_pages(name := f"rows[{index}]", own, rows[0].shape, torch.uint8, rows[0].device)
            _check_summaries(index, summary, given[0][1], own)
            if math.gcd(own.data_ptr(), own.storage_offset(), *own.stride()[:-1]) % spec._format.alignment:
                unit = torch.float32 if spec.kv_format else spec.kv_dtype
                raise ValueError(f"{name} must have rows that start on whole {unit}, got {own.stride()}")
            tensors = own.view(spec.kv_dtype).split(list(spec._format.widths), -1)
            layers.append(Layer.made_for(spec, tensors, summaries=summary))
        cache = cls(layers, _compact(spec))
        cache._kv_dtype = spec.kv_dtype
        return cache

    def key(self, layer: int) -> torch.Tensor:
        """A writable view, `[pages, page_size, kv_heads, head_dim]`. A compact format has none: see `read`."""
        return self._viewable_layer(layer).keys

    def value(self, layer: int) -> torch.Tensor:
        """A writable view, `[pages, page_size, kv_heads, value_dim]`."""
        return self._viewable_layer(layer).values

    @torch.no_grad()
    def read(self, layer: int, slots: Sequence[int] | torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """These slots' keys and values as attention sees them, in any format: float32 `[slots, kv_heads, dim]`."""
        stored, format = self._layer(layer), self._format
        if format.name == "uint8":
            raise ValueError(f"this cache cannot be read yet. {transfer.UNTYPED}")
        ids = moves.indices(checks.integers("slots", slots, 0, self.num_pages * self.page_size - 1), self.device)
        keys, values = (as_bits(x)[ids // self.page_size, ids % self.page_size] for x in (stored.keys, stored.values))
        k_scale, v_scale = stored.scales()
        return format.keys(keys, k_scale), format.values(values, v_scale)

    def scales(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of an fp8 layer's `(k_scale, v_scale)`: float32 vectors of one value, or of one per KV head."""
        stored = self._fp8_layer(layer)
        k_scale, v_scale = (
            torch.ones(1, dtype=torch.float32, device=self.device)
            if scale is None
            else scale.detach().flatten().clone()
            for scale in (stored.k_scale, stored.v_scale)
        )
        return k_scale, v_scale

    @torch.inference_mode()  # the one mode that may change a tensor wherever that was made
    def set_scales(
        self,
        layer: int,
        k_scale: float | Sequence[float] | torch.Tensor,
        v_scale: float | Sequence[float] | torch.Tensor,
    ) -> None:
        """Set an fp8 layer's scales, each one value or one per KV head: stored = value / scale.

        Tokens already stored are not converted, so set the scales first.
        """
        stored = self._fp8_layer(layer)
        updates = [
            self._read_scale("k_scale", k_scale, stored.k_scale),
            self._read_scale("v_scale", v_scale, stored.v_scale),
        ]
        if stored.latent and (updates[0][1].cpu() != updates[1][1].cpu()).any():
            raise ValueError(f"a latent cache has one scale for keys and values, got {k_scale} and {v_scale}")
        for target, scale in updates:
            target.copy_(scale if scale.numel() > 1 else scale.reshape(()))

    @torch.inference_mode()
    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy whole pages in every layer, with their summaries, as copy on write needs.

        A page that one copy writes cannot be read or written by another.
        """
        if len(sources) != len(targets):
            raise ValueError(f"targets must be as many as sources ({len(sources)}), got {len(targets)}")
        for page in (*sources, *targets):
            checks.integer("a page id", page, 0, self.num_pages - 1)
        copies = {(source, target) for source, target in zip(sources, targets, strict=True) if source != target}
        used = {source for source, _ in copies}
        for _, target in copies:
            if target in used:
                raise ValueError(f"page {target} is the target of one copy, so it cannot be in another")
            used.add(target)
        for layer in self._layers:
            for pages in (*layer.tensors.values(), layer.summaries):
                if pages is not None:
                    for source, target in copies:
                        pages[target] = pages[source]

    def export_pages(
        self, pages: Sequence[int] | torch.Tensor, *, device: torch.device | str = "cpu"
    ) -> dict[str, Any]:
        """A copy of whole pages of every layer, on `device`, for `import_pages` here or on another machine.

        It is a dict of tensors and plain values, which `torch.load` opens with `weights_only`.
        """
        ids = checks.integers("pages", pages, 0, self.num_pages - 1)
        return transfer.export_pages(self, ids, checks.device(device))

    def import_pages(self, pages: Sequence[int] | torch.Tensor, data: Mapping[str, Any]) -> None:
        """Fill these pages with exported ones, in order. Data of another format, shape or scale is refused.

        The data holds no summaries: call `AttentionBackend.refresh_summaries` afterwards.
        """
        transfer.import_pages(self, checks.integers("pages", pages, 0, self.num_pages - 1), data)

    def _hold(self, layers: Sequence[Layer]) -> None:
        """`_form` is all that `check_fits` depends on."""
        self._layers = list(layers)
        keys, values, summaries = layers[0].keys, layers[0].values, layers[0].summaries
        summary_bytes = None if summaries is None else summaries.shape[1]
        self._form = (
            *keys.shape,
            values.shape[3],
            keys.dtype,
            keys.device,
            summary_bytes,
            self._compact,
            layers[0].latent,
        )

    @property
    def _format(self) -> formats.Format:
        keys, values = self._layers[0][:2]
        name, head_dim, value_dim = self._compact or (None, keys.shape[3], values.shape[3])
        return formats.find(name, self._kv_dtype or keys.dtype, head_dim, value_dim, self._layers[0].latent)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the memos: pickle would give the views in them storage of their own."""
        return vars(self) | {"_layers": pickling.pack(layer._replace(memo={}) for layer in self._layers)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold([Layer(*pickling.unpack(layer)) for layer in state["_layers"]])
        self.device = self._layers[0].keys.device  # which `map_location` may have changed

    def _layer(self, layer: int) -> Layer:
        if torch.compiler.is_compiling():
            raise RuntimeError("torch.compile cannot order direct use of the cache against the backend's writes")
        return self._layers[checks.integer("layer", layer, 0, self.num_layers - 1)]

    def _viewable_layer(self, layer: int) -> Layer:
        stored = self._layer(layer)
        if stored.compact:
            raise ValueError(f"a cache in kv_format {self._format.name!r} has no view of its keys or values: use read")
        return stored

    def _fp8_layer(self, layer: int) -> Layer:
        stored = self._layer(layer)
        if stored.compact or stored.keys.itemsize != 1:
            kind = self._format.name if stored.compact else stored.keys.dtype
            raise ValueError(f"only an fp8 cache has scales, and this one is {kind}")
        return stored

    def _read_scale(self, name: str, given: object, target: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        if target is None:
            raise ValueError(f"this cache has nowhere to keep {name}: pass {name}s to PagedKVCache.wrap")
        scale = torch.as_tensor(given, dtype=torch.float32).detach()
        if scale.ndim > 1 or scale.numel() not in (1, target.numel()):
            raise ValueError(f"{name} must have 1 or {target.numel()} values, got shape {list(scale.shape)}")
        for value in scale.flatten().tolist():
            checks.positive(name, value)
        return target, scale


@torch.inference_mode(False)  # so that `key` and `value` are writable in every mode
def allocate(
    spec: AttentionSpec, num_layers: int, num_pages: int, page_size: int, device: torch.device
) -> PagedKVCache:
    """A zeroed cache for `spec`, with scales of 1 if it is fp8."""
    checks.integer("num_layers", num_layers)
    checks.integer("num_pages", num_pages)

    def scale() -> torch.Tensor | None:
        fp8 = spec.kv_dtype in checks.FP8
        return torch.ones(spec.num_kv_heads, dtype=torch.float32, device=device) if fp8 else None

    def pages(width: int) -> torch.Tensor:
        """A compact row ends in the middle of a burst of memory, so the next should be one that is read with it."""
        zeros = functools.partial(torch.zeros, num_pages, dtype=spec.kv_dtype, device=device)
        if spec.kv_format:
            return zeros(spec.num_kv_heads, page_size, width).transpose(1, 2)
        return zeros(page_size, spec.num_kv_heads, width)

    def layer() -> Layer:
        k_scale = scale()
        return Layer.made_for(
            spec,
            [pages(width) for width in spec._format.widths],
            k_scale=k_scale,
            v_scale=k_scale if spec.latent else scale(),
        )

    return holding(spec, [layer() for _ in range(num_layers)])


def holding(spec: AttentionSpec, layers: Sequence[Layer]) -> PagedKVCache:
    """A cache of layers that were made for `spec`, with new summaries if it needs them."""
    cache = PagedKVCache(layers, _compact(spec))
    add_summaries(cache, spec)
    learn(cache, spec)
    return cache


def learn(cache: PagedKVCache, spec: AttentionSpec) -> None:
    """Note how a spec that fits the cache reads its bytes, for the calls that move tokens with no backend at hand."""
    if spec.latent and not cache._layers[0].latent:
        cache._hold([_as_latent(index, layer) for index, layer in enumerate(cache._layers)])
    cache._kv_dtype = spec.kv_dtype
    if spec.summary and cache._layers[0].summaries is not None:
        cache._block_size = spec.summary.block_size


def add_summaries(cache: PagedKVCache, spec: AttentionSpec) -> None:
    """Allocate the summaries that `spec` needs, unless the cache has some."""
    if spec.summary and cache._layers[0].summaries is None:
        shape = (cache.num_layers, cache.num_pages, spec.summary_bytes(cache.page_size))
        stack = torch.zeros(shape, dtype=torch.uint8, device=cache.device)
        cache._hold([layer._replace(summaries=own) for layer, own in zip(cache._layers, stack, strict=True)])


def check_fits(cache: PagedKVCache, spec: AttentionSpec, page_size: int, device: torch.device) -> None:
    """Raise unless `cache` is one that a backend with these settings can use."""
    checks.instance("cache", cache, PagedKVCache)
    if cache._compact != _compact(spec):
        wanted, got = (
            f"kv_format {compact[0]!r} with heads of {compact[1]} and {compact[2]}" if compact else "no kv_format"
            for compact in (_compact(spec), cache._compact)
        )
        raise ValueError(f"cache must have {wanted}, as the spec does, got {got}: see PagedKVCache.wrap_rows")
    dtypes = (spec.kv_dtype, torch.uint8) if spec.kv_dtype in checks.FP8 else (spec.kv_dtype,)
    layer = cache._layer(0)
    if layer.latent and not spec.latent:
        raise ValueError("cache holds latent keys, so it needs a spec with latent=True")
    views = [("cache.key(0)", layer.keys, spec.head_dim), ("cache.value(0)", layer.values, spec.value_dim)]
    for name, pages, width in [("the cache's rows", layer.keys, spec.row_bytes)] if spec.kv_format else views:
        checks.tensor(name, pages, ("pages", page_size, spec.num_kv_heads, width), dtypes, device)
    if spec.summary:
        checks.integer("the number of blocks in the cache", cache.num_pages * page_size // spec.summary.block_size)
        if (summaries := cache._layers[0].summaries) is not None:
            checks.tensor("summaries[0]", summaries, ("pages", spec.summary_bytes(page_size)), (torch.uint8,), device)


def _as_latent(index: int, layer: Layer) -> Layer:
    keys, values = layer.keys, layer.values
    if (keys.data_ptr(), keys.stride()) != (values.data_ptr(), values.stride()):
        raise ValueError(f"for a latent spec, values[{index}] must be the view keys[{index}][..., :value_dim]")
    if layer.v_scale is not None and not aliasing.same(layer.k_scale, layer.v_scale):
        raise ValueError(f"a latent cache has one scale for keys and values: v_scales[{index}] differs from k_scales'")
    return layer._replace(v_scale=layer.k_scale, memo={}, latent=True)


def _compact(spec: AttentionSpec) -> tuple[str, int, int] | None:
    return None if spec.kv_format is None else (spec.kv_format, spec.head_dim, spec.value_dim)


def _by_layer(lists: dict[str, Any]) -> list[tuple[Any, ...]]:
    """Turn arguments that have a tensor for each layer into a tuple for each layer. Those for tokens are required."""
    first = next(iter(lists.values()))
    for name, tensors in lists.items():
        if tensors is None and name not in ("keys", "values", "rows"):
            continue
        if not isinstance(tensors, (Sequence, torch.Tensor)) or (
            isinstance(tensors, torch.Tensor) and tensors.ndim in (0, 2 if name == "summaries" else 4)
        ):
            raise TypeError(f"{name} must be a list with one tensor per layer, got {type(tensors).__name__}")
        if len(tensors) != len(first) or not len(first):
            raise ValueError(
                f"{name} must have one tensor for each of {len(first) or 'the'} layers, got {len(tensors)}"
            )
    return list(zip(*([None] * len(first) if tensors is None else tensors for tensors in lists.values()), strict=True))


def _check_pages(name: str, pages: Any, shape: Sequence[int | str], dtype: torch.dtype, device: torch.device) -> None:
    checks.tensor(name, pages, shape, [dtype], device)
    checks.dense(name, pages)
    checks.writable(name, pages)


def _check_summaries(index: int, own: torch.Tensor | None, first: torch.Tensor | None, pages: torch.Tensor) -> None:
    if first is not None or own is not None:
        size = "bytes" if first is None or index == 0 else first.shape[1]
        _check_pages(f"summaries[{index}]", own, [len(pages), size], torch.uint8, pages.device)


def _check_layer(index: int, layer: Layer, first: Layer) -> None:
    storage = (*checks.FLOATS, *checks.FP8, torch.uint8)
    checks.tensor("keys[0]", first.keys, ["pages", "page_size", "kv_heads", "head_dim"], storage, None)
    checks.integer("the number of pages", len(first.keys))
    dtype, device = first.keys.dtype, first.keys.device
    checks.tensor("values[0]", first.values, [*first.keys.shape[:3], "value_dim"], [dtype], device)
    for name, pages, like in (("keys", layer.keys, first.keys), ("values", layer.values, first.values)):
        _check_pages(f"{name}[{index}]", pages, like.shape, dtype, device)
    _check_summaries(index, layer.summaries, first.summaries, first.keys)
    for name, scale in (("k_scales", layer.k_scale), ("v_scales", layer.v_scale)):
        if scale is not None:
            if dtype.itemsize != 1:
                raise ValueError(f"{name} is for an fp8 cache, got a cache of {dtype}")
            checks.instance(f"{name}[{index}]", scale, torch.Tensor)
            shape = [1] * scale.ndim if scale.numel() == 1 else [first.keys.shape[2]]
            checks.tensor(f"{name}[{index}]", scale, shape, [torch.float32], device)
