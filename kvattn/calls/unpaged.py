"""What a step with no cache needs besides attention itself."""

from dataclasses import replace
from typing import Any

import torch

from kvattn.cache.layer import Layer
from kvattn.planning.step import Step
from kvattn.providers.base import Call, Provider
from kvattn.spec import AttentionSpec


def spec_for(spec: AttentionSpec) -> AttentionSpec:
    """Less all that speaks of storage."""
    if spec.latent:
        raise ValueError("a latent spec needs a block_table: attend_ragged takes expanded heads, and a spec of those")
    return replace(spec, kv_dtype=spec.dtype, kv_format=None, summary=None)


def key_places(step: Step, keys: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each key's row, and its position, which is its place in its request."""
    firsts = step.block_table[:, 0].contiguous()
    key = torch.arange(keys, device=firsts.device)
    request = (torch.searchsorted(firsts, key, right=True) - 1).clamp(min=0)
    return key, key - firsts[request]


def rotate(provider: Provider[Any], call: Call[Any]) -> None:
    """Give the call rotated copies of its queries and keys."""
    call.q = provider.prepare(call.step, call.work, call.layer, call.q, None)
    if len(call.step.block_table):
        rows, positions = call.step.key_places or key_places(call.step, len(call.layer.keys))
        k, v = call.layer.keys[: len(rows), 0], call.layer.values[: len(rows), 0]
        call.layer = Layer.unpaged(k.new_empty(k.shape), v.new_empty(v.shape))
        provider.store(call.layer, (k, v), rows, positions)
