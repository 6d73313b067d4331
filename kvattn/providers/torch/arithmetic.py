"""Rotary, attention and merging in plain torch, on tensors that are no longer paged."""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention

from kvattn.rotary import RADIANS_PER_STEP, Turns
from kvattn.spec import AttentionSpec


def rotate(x: torch.Tensor, positions: torch.Tensor, turns: Turns) -> torch.Tensor:
    """Rotate `[tokens, heads, dim]` into a new float32 tensor."""
    dim = len(turns.steps)
    angles = (positions[:, None, None] * turns.steps).float() * RADIANS_PER_STEP
    own = x[..., :dim].float()
    partner = own.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) if turns.interleaved else own.roll(dim // 2, -1)
    rotated = own * (angles.cos() * turns.gain) + partner * (angles.sin() * turns.gain)
    return torch.cat([rotated, x[..., dim:].float()], -1)


def attend(
    spec: AttentionSpec,
    qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    visible: torch.Tensor,
    distance: torch.Tensor,
    sinks: torch.Tensor | None,
    slopes: torch.Tensor | None,
    want_lse: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Attention in float32 on q `[batch, rows, q_heads, dim]` and k, v `[batch, kv_heads, keys, dim]`.

    `visible` and `distance` (a key's position less the row's) are `[batch, rows, keys]`.
    """
    q, k, v = qkv
    rows, heads = q.shape[1], (spec.num_kv_heads, -1, 1, 1)
    # A KV head's query heads become extra rows, so that K and V are never repeated.
    q = q.float().transpose(1, 2).reshape(len(q), spec.num_kv_heads, -1, spec.head_dim)
    if not (want_lse or spec.soft_cap or sinks is not None or slopes is not None):
        mask = visible.repeat(1, q.shape[2] // rows, 1)[:, None]
        out = scaled_dot_product_attention(q, k, v, mask, scale=spec.scale)
        out = out.reshape(len(q), spec.num_q_heads, rows, -1).transpose(1, 2)
        return out.where(visible.any(-1)[..., None, None], 0), None

    scores = (q @ k.mT).mul_(spec.scale).unflatten(2, (-1, rows))  # [batch, kv_heads, group, rows, keys]
    if spec.soft_cap:
        scores.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)
    if slopes is not None:
        scores += slopes.view(heads) * distance[:, None, None]
    scores.masked_fill_(~visible[:, None, None], -math.inf)
    top = scores.amax(-1, keepdim=True)
    if sinks is not None:
        top = top.maximum(sinks.view(heads))
    top = top.where(top != -math.inf, 0)
    weights = scores.sub_(top).exp_()
    total = weights.sum(-1, keepdim=True)
    if sinks is not None:
        total += (sinks.view(heads) - top).exp()
    out = (weights.flatten(2, 3) @ v).unflatten(2, (-1, rows)) / total.where(total != 0, 1)
    return out.flatten(1, 2).transpose(1, 2), (top + total.log()).flatten(1, 2).transpose(1, 2)[..., 0]


def merge(outs: torch.Tensor, lses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Join `[parts, tokens, heads, dim]` by their LSEs."""
    empty = lses == -math.inf
    weights = lses.softmax(0).masked_fill(empty, 0)
    out = (outs.float().masked_fill(empty[..., None], 0) * weights[..., None]).sum(0)
    return out.to(outs.dtype), lses.logsumexp(0)
