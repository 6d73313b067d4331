"""What a block's summary holds: its keys at two bits each, in the manner of FIER (arXiv 2508.08256).

A page's summaries are bytes, `[blocks, kv_heads, rows, channels]`. For each channel:

- Row 0 is a centre, in e4m3.
- Row 1 is a step, in e5m2.
- Row `2 + n` has the codes of tokens `4n` to `4n + 3`. Token `4n + i` has bits `7 - i` and `3 - i`.

A key is estimated as `centre + level * step`, with a level of 1, 4, -1 or -4. Those levels are cheap: in
e5m2, bit 7 negates and adding bit 3 multiplies by four, so `step + (codes << i & 0x88)` is already an
operand for the tensor cores.
"""

import torch

from kvattn.summary import STEP, STEP_RANGE, summary_shape


def encode(keys: torch.Tensor) -> torch.Tensor:
    """Summarise float32 `[..., block_size, head_dim]` as bytes `[..., rows, channels]`."""
    block_size, head_dim = keys.shape[-2:]
    low, high = keys.amin(-2, True), keys.amax(-2, True)
    centre = ((low + high) / 2).clamp(-448, 448).to(torch.float8_e4m3fn)
    offsets = keys - centre.float()  # from the rounded centre, so that the step makes up for the rounding
    step = (offsets.abs().amax(-2, True) * STEP).clamp(*STEP_RANGE).to(torch.float8_e5m2)
    bits = (offsets < 0) * 0x80 + (offsets.abs() > 2.5 * step.float()) * 0x08

    rows, channels = summary_shape(block_size, head_dim)
    bits = torch.nn.functional.pad(bits, (0, 0, 0, -block_size % 4))
    codes = (bits.unflatten(-2, (rows - 2, 4)) >> _shifts(keys)).sum(-2).to(torch.uint8)
    summary = torch.cat([centre.view(torch.uint8), step.view(torch.uint8), codes], -2)
    return torch.nn.functional.pad(summary, (0, channels - head_dim))


def products(summaries: torch.Tensor, q: torch.Tensor, block_size: int) -> torch.Tensor:
    """Estimate `q . k`, from `[kv_heads, blocks, rows, channels]` and float32 `[kv_heads, group, head_dim]`.

    Returns `[kv_heads, group, blocks, block_size]`.
    """
    summaries = summaries[..., : q.shape[-1]]
    centres = summaries[:, :, 0].view(torch.float8_e4m3fn).float()
    offsets = (summaries[:, :, 2:, None] << _shifts(q)).bitwise_and_(0x88).add_(summaries[:, :, 1:2, None])
    widened = offsets.short().bitwise_left_shift_(8).view(torch.float16).float()  # e5m2 is float16's top byte
    within = (q @ widened.flatten(1, 3).mT).unflatten(2, (summaries.shape[1], -1))[..., :block_size]
    return within + (q @ centres.mT)[..., None]


def _shifts(like: torch.Tensor) -> torch.Tensor:
    return torch.arange(4, dtype=torch.uint8, device=like.device)[:, None]
