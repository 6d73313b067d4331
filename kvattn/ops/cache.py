"""Writing to a paged cache that the caller owns."""

import torch

from kvattn import formats
from kvattn.cache.paged import Layer
from kvattn.common import checks
from kvattn.ops import arguments, route
from kvattn.providers.torch import paging

Tensor = torch.Tensor

_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@route.eager
def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: float | Tensor | None,
    v_scale: float | Tensor | None,
) -> None:
    """Store `[tokens, heads, dim]` in caches `[pages, page_size, heads, dim]`. The arguments are vLLM's.

    Token `t` goes to page `slot // page_size`, row `slot % page_size`. A negative slot is skipped, and so
    are the rows of `key` beyond `slot_mapping`. `kv_cache_dtype="auto"` copies bits, and reads no scale.
    `"fp8"`, `"fp8_e4m3"` and `"fp8_e5m2"` store value / scale, saturating, in a cache of that dtype or
    of uint8. A scale is one value, or one for each head.
    """
    arguments.one_of("kv_cache_dtype", kv_cache_dtype, ("auto", *_FP8))
    fp8 = _FP8.get(kv_cache_dtype)
    named = {"key": key, "value": value, "key_cache": key_cache, "value_cache": value_cache}
    check_entries(named, fp8)
    last_slot = key_cache.shape[0] * key_cache.shape[1] - 1
    slots = arguments.integers("slot_mapping", slot_mapping, ("tokens",), key.device, high=last_slot)
    if slots.shape[0] > key.shape[0]:
        raise ValueError(f"slot_mapping must have at most key's {len(key)} rows, got {len(slots)}")
    scales = {"k_scale": k_scale, "v_scale": v_scale} if fp8 else {}
    layer = Layer.of(key_cache, value_cache, *(arguments.scale(*x, key.shape[1], key.device) for x in scales.items()))

    if (gpu := route.gpu_for(key.device)) is None:
        store_in_torch((key, value), layer, slots, fp8)
    else:
        from kvattn.kernels import write
        from kvattn.kernels.standalone import unplanned

        unplanned.store(gpu, (key, value), layer, fp8, slots.shape[0], write.Places(slots, None))


def check_entries(named: dict[str, Tensor], fp8: torch.dtype | None) -> None:
    """`named` holds new keys, new values and their two caches, in that order. `fp8` is what to narrow them to."""
    names, (k, v, keys, values) = list(named), named.values()
    arguments.rows(names[0], k, ("tokens", "heads", "head_dim"), checks.FLOATS if fp8 else checks.FLOATS + checks.FP8)
    arguments.rows(names[1], v, (*k.shape[:2], "value_dim"), (k.dtype,), k.device)
    storage = (fp8, torch.uint8) if fp8 else (k.dtype,)
    arguments.rows(names[2], keys, ("pages", "page_size", *k.shape[1:]), storage, k.device, written=True)
    arguments.rows(names[3], values, (*keys.shape[:2], *v.shape[1:]), (keys.dtype,), k.device, written=True)
    if not keys.numel() or not values.numel():
        raise ValueError(f"the caches must not be empty, got shapes {list(keys.shape)} and {list(values.shape)}")


@torch.no_grad()
def store_in_torch(kv: tuple[Tensor, Tensor], layer: Layer, slots: Tensor, fp8: torch.dtype | None) -> None:
    k, v = (new[: len(slots)] for new in kv)
    paging.store(layer, formats.find(None, fp8 or k.dtype, k.shape[2], v.shape[2]), slots.long(), k, v)
