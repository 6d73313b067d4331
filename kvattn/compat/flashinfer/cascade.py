"""Joins attention over disjoint keys. A state is an output `v` and its base-2 LSE `s`."""

import torch

from kvattn import states
from kvattn.common import checks
from kvattn.ops import arguments
from kvattn.ops.attention import LOG2_E

Tensor = torch.Tensor


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Join two states, each `[tokens, heads, dim]` and `[tokens, heads]`."""
    return _merge_two({"v_a": v_a, "s_a": s_a, "v_b": v_b, "s_b": s_b})


def merge_state_in_place(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None) -> None:
    """Join the other state into `v` and `s`, for the tokens where `mask` is true if it is given."""
    out, lse = _merge_two({"v": v, "s": s, "v_other": v_other, "s_other": s_other})
    checks.writable("v", v)
    checks.writable("s", s)
    if mask is not None:
        checks.tensor("mask", mask, (len(v),), (torch.bool, torch.uint8), v.device)
        out, lse = out.where(mask.bool()[:, None, None], v), lse.where(mask.bool()[:, None], s)
    v.copy_(out)
    s.copy_(lse)


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Join `[tokens, states, heads, dim]` and `[tokens, states, heads]` along their second axis."""
    arguments.rows("v", v, ("tokens", "states", "heads", "dim"), checks.FLOATS)
    checks.tensor("s", s, v.shape[:3], checks.FLOATS, v.device)
    return _merge(v.transpose(0, 1), s.transpose(0, 1))


def _merge_two(named: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    names, (v, s, v_other, s_other) = list(named), named.values()
    checks.tensor(names[0], v, ("tokens", "heads", "dim"), checks.FLOATS, None)
    checks.tensor(names[2], v_other, v.shape, (v.dtype,), v.device)
    for name, lse in ((names[1], s), (names[3], s_other)):
        checks.tensor(name, lse, v.shape[:2], checks.FLOATS, v.device)
    return _merge(torch.stack([v, v_other]), torch.stack([s, s_other]))


def _merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = states.merge_states(outs, lses.float() / LOG2_E)
    return out.contiguous(), (lse * LOG2_E).contiguous()
