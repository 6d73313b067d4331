"""Latent attention. A model caches latents, and would expand them all to heads in every step. kvattn need not."""

from typing import Any

import torch

from kvattn.common import checks
from kvattn.integrations.transformers.stand_in import StandIn, resolve


def can_absorb(module: Any) -> bool:
    """Whether `expand_kv` is transformers' own, and a product with one plain weight: not quantised, adapted or away."""
    linear = getattr(module, "kv_b_proj", None)
    if not type(module).expand_kv.__module__.startswith("transformers.models.") or type(linear) is not torch.nn.Linear:
        return False
    hooked = linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear)
    plain = not hooked and linear.bias is None and type(linear.weight) is torch.nn.Parameter
    return plain and linear.in_features <= checks.MAX_HEAD_DIM and 0 < module.qk_rope_head_dim <= checks.MAX_TAIL


class Expansion:
    """A call of the model's `expand_kv`, put off until somebody needs its keys and values."""

    def __init__(self, module: Any, latents: torch.Tensor, rotated: torch.Tensor) -> None:
        self.module, self.parts = module, (latents, rotated)  # each [batch, 1, columns, dim]
        self.made: tuple[torch.Tensor, ...] | None = None
        unrotated, value_dim = module.qk_nope_head_dim, module.v_head_dim
        by_head = module.kv_b_proj.weight.detach().unflatten(0, (-1, unrotated + value_dim))
        self._to_keys, self._to_values = by_head.split([unrotated, value_dim], 1)  # [heads, dim, rank]
        dims = unrotated + rotated.shape[3], value_dim
        self.new = tuple(by_head.new_empty(latents.shape[0], len(by_head), 0, dim) for dim in dims)  # for their shapes

    def stand_ins(self) -> tuple[StandIn, ...]:
        return tuple(StandIn.of(self, part, self.parts[0].shape[2]) for part in (0, 1))

    def whole(self) -> tuple[torch.Tensor, ...]:
        if self.made is None:
            self.made = self.expand(*resolve(self.parts))
        return self.made

    def expand(self, latents: torch.Tensor, rotated: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(type(self.module).expand_kv(self.module, latents, rotated))

    def absorb(self, q: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Queries `[tokens, heads, dim]` as a latent spec takes them: they give latents the scores of their keys."""
        unrotated = self._to_keys.shape[1]
        return torch.einsum("thd,hdr->thr", q[..., :unrotated], self._to_keys).to(q.dtype), q[..., unrotated:]

    def values(self, out: torch.Tensor) -> torch.Tensor:
        """A mean of latents, `[tokens, heads, rank]`, as the same mean of their values."""
        return torch.einsum("thr,hdr->thd", out, self._to_values)
