"""`fp8_ds_mla`: DeepSeek V3.2's latent row, as vLLM writes it.

512 bytes of e4m3, then a float32 scale for each 128 of them, then the 64 channels of the tail in bfloat16.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvattn.formats.base import Format

MAIN, TAIL, GROUP = 512, 64, 128
SCALES_AT = MAIN
TAIL_AT = SCALES_AT + 4 * (MAIN // GROUP)
ROW_BYTES = TAIL_AT + 2 * TAIL
LARGEST, LEAST_SCALE = 448.0, 1e-4


@dataclass(frozen=True)
class DsMla(Format):
    latent = True

    def __post_init__(self) -> None:
        if (self.head_dim, self.value_dim) != (MAIN + TAIL, MAIN):
            raise ValueError(
                f"kv_format 'fp8_ds_mla' takes a head_dim of {MAIN + TAIL} and a value_dim of {MAIN}, "
                f"got {self.head_dim} and {self.value_dim}"
            )

    @property
    def alignment(self) -> int:
        return 4

    @property
    def widths(self) -> tuple[int, ...]:
        return (ROW_BYTES,)

    def encode(self, k: Tensor, v: Tensor, k_scale: Tensor | None, v_scale: Tensor | None) -> tuple[Tensor, ...]:
        groups = k[..., :MAIN].float().unflatten(-1, (-1, GROUP))
        least = (groups.abs().amax(-1) * (1 / LARGEST)).clamp(min=LEAST_SCALE)
        rounded = ((least.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)  # up, to a power of two
        scales = rounded.where(least.isfinite(), least)
        codes = (groups / scales[..., None]).clamp(-LARGEST, LARGEST).flatten(-2).to(torch.float8_e4m3fn)
        parts = codes, scales, k[..., MAIN:].to(torch.bfloat16)
        return (torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1),)

    def keys(self, bits: Tensor, scale: Tensor | None) -> Tensor:
        return torch.cat([self.values(bits, scale), bits[..., TAIL_AT:].view(torch.bfloat16).float()], -1)

    def values(self, bits: Tensor, scale: Tensor | None) -> Tensor:
        groups = bits[..., :MAIN].view(torch.float8_e4m3fn).float().unflatten(-1, (-1, GROUP))
        return groups.mul_(bits[..., SCALES_AT:TAIL_AT].view(torch.float32)[..., None]).flatten(-2)
