"""Refuses a write to a layer whose tensors overlap, where one part of it would overwrite another.

Reading such a layer is harmless. So is writing it, if a row of values lies over its own row of keys and both are
given the same numbers. Layers may share memory with one another, as those of a hybrid model do in vLLM.
"""

from itertools import combinations
from typing import Any

import torch

from kvattn.cache.layer import Layer
from kvattn.common import overlap


def check_write(layer: Layer, k: Any, v: Any, rotated: int = 0) -> None:
    """`rotated` is how many leading channels of `k` change on their way in. A latent layer needs neither."""
    assert layer.memo is not None
    if (clashes := layer.memo.get("clashes")) is None:
        clashes = layer.memo["clashes"] = _clashes(layer)
    if clashes and not (clashes == ["keys and values"] and _agree(layer, k, v, rotated)):
        raise ValueError(
            f"this layer's {clashes[0]} share memory, so a write would overwrite part of itself: "
            f"give PagedKVCache.{'wrap_rows' if layer.compact else 'wrap'} tensors that do not overlap"
        )


def _clashes(layer: Layer) -> list[str]:
    named = {**layer.tensors, "summaries": layer.summaries}
    held = {name: tensor for name, tensor in named.items() if tensor is not None}
    clashes = [
        "rows" if name == "rows" else f"rows of {name}" for name, tensor in held.items() if overlap.within(tensor)
    ]
    return clashes + [f"{a} and {b}" for a, b in combinations(held, 2) if overlap.between(held[a], held[b])]


def _agree(layer: Layer, k: torch.Tensor, v: torch.Tensor, rotated: int) -> bool:
    keys, values = layer.keys, layer.values
    shift = (values.data_ptr() - keys.data_ptr()) // keys.itemsize  # the channel of a key at which its value begins
    low, high = max(shift, 0), min(keys.shape[3], shift + values.shape[3])
    if keys.stride() != values.stride() or not rotated <= low < high:
        return False
    width = max(keys.shape[3], shift + values.shape[3]) - min(shift, 0)
    both = (values if shift < 0 else keys).as_strided((*keys.shape[:3], width), keys.stride())
    shared = k[..., low:high], v[..., low - shift : high - shift]
    return not overlap.within(both) and same(*shared) and same(layer.k_scale, layer.v_scale)


def same(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    """Unless they are one view, this waits for the device, which a CUDA graph cannot."""
    if a is None or b is None:
        return a is b
    if (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride()):
        return True
    return not (a.is_cuda and torch.cuda.is_current_stream_capturing()) and bool((a == b).all())
