"""Joins attention that was computed in parts."""

from collections.abc import Sequence

import torch

from kvattn.common import checks
from kvattn.providers.choose import triton_obstacle
from kvattn.providers.torch import arithmetic


def merge_states(
    outs: torch.Tensor | Sequence[torch.Tensor], lses: torch.Tensor | Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Join results over disjoint keys into `(out, lse)`, as if attention had seen all the keys at once.

    `outs` is `[parts, tokens, heads, dim]`, and `lses` is float32 `[parts, tokens, heads]` in natural
    logs; either may be a list of parts. A part whose LSE is -inf is left out, whatever its output holds,
    and so is one whose LSE is +inf, which is how FlashAttention-2 marks a row with no keys.
    Pass sinks to only one of the parts, or they are counted once for each.
    """
    outs, lses = _stacked("outs", outs), _stacked("lses", lses)
    checks.tensor("outs", outs, ("parts", "tokens", "heads", "dim"), checks.FLOATS, None)
    checks.tensor("lses", lses, outs.shape[:3], (torch.float32,), outs.device)
    checks.dense("outs", outs)
    traced = torch.compiler.is_compiling()  # the compiler fuses the torch version itself
    if traced or not outs.numel() or triton_obstacle(outs.device, allow_interpreter=False):
        return arithmetic.merge(outs, lses)
    from kvattn.kernels.runtime import gpu
    from kvattn.kernels.standalone import states

    return states.merge_states(gpu.find(outs.device), outs, lses)


def _stacked(name: str, parts: torch.Tensor | Sequence[torch.Tensor]) -> torch.Tensor:
    if isinstance(parts, torch.Tensor):
        return parts
    checks.instance(name, parts, Sequence)
    if not parts:
        raise ValueError(f"{name} must have at least one part, got none")
    checks.instance(f"{name}[0]", parts[0], torch.Tensor)
    for index, part in enumerate(parts):
        checks.tensor(f"{name}[{index}]", part, parts[0].shape, (parts[0].dtype,), parts[0].device)
    return torch.stack(list(parts))
