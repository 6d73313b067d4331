"""Rotary, attention and merging in plain torch, on tensors that are no longer paged."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from kvattn.rotary import RADIANS_PER_STEP, Turns
from kvattn.spec import AttentionSpec


def rotate(x: torch.Tensor, positions: torch.Tensor, turns: Turns) -> torch.Tensor:
    """Rotate `[tokens, heads, dim]` into a new float32 tensor."""
    dim, turned = len(turns.steps), slice(turns.first, turns.first + len(turns.steps))
    angles = (positions[:, None, None] * turns.steps).float() * RADIANS_PER_STEP
    own = x[..., turned].float()
    partner = own.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) if turns.interleaved else own.roll(dim // 2, -1)
    rotated = (own * angles.cos()).add_(partner * angles.sin()).mul_(turns.gain)
    if dim == x.shape[-1]:
        return rotated
    return torch.cat([x[..., : turned.start].float(), rotated, x[..., turned.stop :].float()], -1)


class Keys(NamedTuple):
    """Some keys, for queries `[batch, rows, q_heads, dim]`."""

    k: torch.Tensor  # float32 [batch, kv_heads, keys, dim]
    v: torch.Tensor
    visible: torch.Tensor  # [batch, 1 or kv_heads, rows, keys]
    distance: torch.Tensor | None  # [batch, rows, keys]: the key's position less the row's, for ALiBi


def attend_plain(spec: AttentionSpec, q: torch.Tensor, keys: Keys) -> torch.Tensor:
    """On SDPA, which has no cap, sinks or LSE."""
    mask = keys.visible.repeat(1, 1, spec.num_q_heads // spec.num_kv_heads, 1)
    out = scaled_dot_product_attention(_fold(spec, q), keys.k, keys.v, mask, scale=spec.scale)
    out = out.reshape(len(q), spec.num_q_heads, q.shape[1], -1).transpose(1, 2)
    return out.where(keys.visible.any(-1).mT[..., None], 0)


class Softmax(NamedTuple):
    """An online softmax, part way. Each field broadcasts to `[batch, kv_heads, group, rows, 1 or value_dim]`."""

    top: torch.Tensor  # the highest score
    total: torch.Tensor  # of the weights, each relative to the top's
    weighted: torch.Tensor  # the values, added up by those weights

    @classmethod
    def begin(cls, spec: AttentionSpec, sinks: torch.Tensor | None, device: torch.device) -> "Softmax":
        zero = torch.zeros((), dtype=torch.float32, device=device)
        top = zero - math.inf if sinks is None else sinks.view(spec.num_kv_heads, -1, 1, 1)
        return cls(top, (top != -math.inf).float(), zero)

    def for_rows(self, spec: AttentionSpec, rows: int) -> "Softmax":
        """A copy for each of so many rows, which `rows` and `put` can then index."""
        shape, widths = (1, spec.num_kv_heads, spec.num_q_heads // spec.num_kv_heads, rows), (1, 1, spec.value_dim)
        return Softmax(*(x.expand(*shape, width).clone() for x, width in zip(self, widths, strict=True)))

    def rows(self, rows: torch.Tensor | slice) -> "Softmax":
        return Softmax(*(x[:, :, :, rows] for x in self))

    def put(self, rows: torch.Tensor, other: "Softmax") -> None:
        for own, given in zip(self, other, strict=True):
            own[:, :, :, rows] = given

    def finish(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The output `[batch, rows, q_heads, value_dim]`, and its LSE."""
        out, lse = self.weighted / self.total.where(self.total != 0, 1), (self.top + self.total.log())[..., 0]
        return out.flatten(1, 2).transpose(1, 2), lse.flatten(1, 2).transpose(1, 2)


def attend(
    spec: AttentionSpec,
    q: torch.Tensor,
    chunks: Iterable[Keys],
    sinks: torch.Tensor | None,
    slopes: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """With every option."""
    return accumulate(spec, q, chunks, Softmax.begin(spec, sinks, q.device), slopes).finish()


def accumulate(
    spec: AttentionSpec, q: torch.Tensor, chunks: Iterable[Keys], softmax: Softmax, slopes: torch.Tensor | None
) -> Softmax:
    """Carry a softmax on over more keys. A chunk that a row cannot see leaves its bits alone."""
    rows, per_head = q.shape[1], (spec.num_kv_heads, -1, 1, 1)
    q, (top, total, weighted) = _fold(spec, q), softmax
    for keys in chunks:
        scores = (q @ keys.k.mT).mul_(spec.scale).unflatten(2, (-1, rows))  # [batch, kv_heads, group, rows, keys]
        if spec.soft_cap:
            scores.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)
        if slopes is not None:
            assert keys.distance is not None
            scores += slopes.view(per_head) * keys.distance[:, None, None]
        scores.masked_fill_(~keys.visible[:, :, None], -math.inf)
        previous, top = top, scores.amax(-1, keepdim=True).maximum(top)
        base = top.where(top != -math.inf, 0)
        fade, weights = (previous - base).exp(), scores.sub_(base).exp_()
        total = total * fade + weights.sum(-1, keepdim=True)
        weighted = weighted * fade + (weights.flatten(2, 3) @ keys.v).unflatten(2, (-1, rows))
    return Softmax(top, total, weighted)


def _fold(spec: AttentionSpec, q: torch.Tensor) -> torch.Tensor:
    """Make a KV head's query heads into extra rows, so that K and V are never repeated."""
    return q.float().transpose(1, 2).reshape(len(q), spec.num_kv_heads, -1, spec.head_dim)


def merge(outs: torch.Tensor, lses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Join `[parts, tokens, heads, dim]` by their LSEs."""
    empty = lses.isinf()
    lses = lses.masked_fill(empty, -math.inf)
    weights = lses.softmax(0).masked_fill(empty, 0)
    out = (outs.float().masked_fill(empty[..., None], 0) * weights[..., None]).sum(0)
    return out.to(outs.dtype), lses.logsumexp(0)
