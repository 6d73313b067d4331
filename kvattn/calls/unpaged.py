"""What a step with no cache needs besides attention itself."""

from dataclasses import replace
from typing import Any

import torch

from kvattn.cache.layer import Layer
from kvattn.providers.base import Call, Provider
from kvattn.spec import AttentionSpec


def spec_for(spec: AttentionSpec) -> AttentionSpec:
    """Less all that speaks of storage."""
    if spec.latent:
        raise ValueError("a latent spec needs a block_table: attend_ragged takes expanded heads, and a spec of those")
    return replace(spec, kv_dtype=spec.dtype, kv_format=None, summary=None)


def rotate(provider: Provider[Any], call: Call[Any]) -> None:
    """Give the call rotated copies of its queries and keys. A key's position is its place in its request."""
    k, v, firsts = call.layer.keys[:, 0], call.layer.values[:, 0], call.step.block_table[:, 0].contiguous()
    call.q = provider.prepare(call.step, call.work, call.layer, call.q, None)
    if len(firsts):
        key = torch.arange(len(k), device=k.device)
        request = (torch.searchsorted(firsts, key, right=True) - 1).clamp(min=0)
        call.layer = Layer.unpaged(k.new_empty(k.shape), v.new_empty(v.shape))
        provider.store(call.layer, (k, v), key, key - firsts[request])
