"""Pages on their way out of one cache and into another.

Version 1 of the data is a dict:

    version          1
    format           the name of the stored dtype, such as "bfloat16" or "float8_e4m3fn"
    keys, values     [layers, pages, page_size, kv_heads, dim], typed uint8 if they are fp8
    k_scales,        float32 [layers, kv_heads] if they are fp8, and otherwise None
    v_scales

For latent keys, the name begins with "latent ", and there are no values.

For a compact format, `format` is its name, and in place of keys and values there are:

    rows             uint8 [layers, pages, page_size, kv_heads, row_bytes]
    dims             [head_dim, value_dim]
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from kvattn.cache import aliasing
from kvattn.cache.moves import indexable, indices
from kvattn.common import checks

if TYPE_CHECKING:
    from kvattn.cache.paged import PagedKVCache

VERSION = 1
UNTYPED = "A cache typed uint8 learns its format from a backend: see from_cache and warm_up(cache=)"


def export_pages(cache: "PagedKVCache", pages: list[int], device: torch.device) -> dict[str, Any]:
    data: dict[str, Any] = {"version": VERSION, "format": cache._format.name, **_dims(cache)}
    ids = indices(pages, cache.device)
    for name, stored in _storage(cache).items():
        data[name] = stored[0].new_empty(len(stored), len(pages), *stored[0].shape[1:], device=device)
        for target, source in zip(data[name], stored, strict=True):
            target.copy_(source[ids])
    return data | _scales(cache, device)


def import_pages(cache: "PagedKVCache", pages: list[int], data: Mapping[str, Any]) -> None:
    if len(set(pages)) != len(pages):
        raise ValueError(f"pages must all differ, got {len(set(pages))} different ids among {len(pages)}")
    _check(cache, len(pages), data)
    ids = indices(pages, cache.device)
    with torch.inference_mode():
        for name, stored in _storage(cache).items():
            for target, source in zip(stored, data[name], strict=True):
                target[ids] = source.to(cache.device)


def _check(cache: "PagedKVCache", count: int, data: Mapping[str, Any]) -> None:
    checks.instance("data", data, Mapping)
    if data.get("version", VERSION) != VERSION:
        raise ValueError(f"data['version'] must be {VERSION}, the one that this kvattn reads, got {data['version']!r}")
    if data.get("format", own := cache._format.name) != own:
        hint = f". {UNTYPED}" if "uint8" in (own, data["format"]) else ""
        raise ValueError(f"data['format'] must be this cache's, {own!r}, got {data['format']!r}{hint}")
    entries = ("version", "format", *_dims(cache), *cache._layers[0].tensors, "k_scales", "v_scales")
    if missing := [name for name in entries if name not in data]:
        raise ValueError(f"data must come from export_pages, got one that lacks {', '.join(missing)}")
    for name, dims in _dims(cache).items():
        if data[name] != dims:
            raise ValueError(f"data[{name!r}] must be this cache's, {dims}, got {data[name]!r}")
    for name, stored in _storage(cache).items():
        shape = (len(stored), count, *stored[0].shape[1:])
        checks.tensor(f"data[{name!r}]", data[name], shape, (stored[0].dtype,), None)
    for name, scales in _scales(cache, torch.device("cpu")).items():
        if scales is not None:
            checks.tensor(f"data[{name!r}]", data[name], scales.shape, (torch.float32,), None)
            if len(unlike := (data[name].cpu() != scales).any(1).nonzero()):
                layer = int(unlike[0])
                raise ValueError(
                    f"data[{name!r}][{layer}] must be this cache's, {scales[layer].tolist()}, "
                    f"got {data[name][layer].tolist()}: call set_scales first"
                )
    given = [data[name] for name in cache._layers[0].tensors]
    for stored_layer, k, v in zip(cache._layers, given[0], given[-1], strict=True):
        aliasing.check_write(stored_layer, k, v)


def _dims(cache: "PagedKVCache") -> dict[str, list[int]]:
    """Where the tensors' shapes do not tell them."""
    return {"dims": [cache._format.head_dim, cache._format.value_dim]} if cache._compact else {}


def _storage(cache: "PagedKVCache") -> dict[str, list[torch.Tensor]]:
    return {name: [indexable(layer.tensors[name]) for layer in cache._layers] for name in cache._layer(0).tensors}


def _scales(cache: "PagedKVCache", device: torch.device) -> dict[str, torch.Tensor | None]:
    if cache._compact or cache.key(0).itemsize != 1:
        return {"k_scales": None, "v_scales": None}
    layers, heads = map(cache.scales, range(cache.num_layers)), cache.key(0).shape[2]
    k, v = (torch.stack([scale.expand(heads) for scale in side]).to(device) for side in zip(*layers, strict=True))
    return {"k_scales": k, "v_scales": v}
