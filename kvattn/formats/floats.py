"""Formats with one number for each channel."""

import torch
from torch import Tensor

from kvattn.formats.base import Format, as_bits


class Floats(Format):
    """As they come, with keys and values in a tensor each."""

    @property
    def widths(self) -> tuple[int, ...]:
        return self.head_dim, self.value_dim

    def encode(self, k: Tensor, v: Tensor, k_scale: Tensor | None, v_scale: Tensor | None) -> tuple[Tensor, ...]:
        return as_bits(self._narrow(k, k_scale)), as_bits(self._narrow(v, v_scale))

    def keys(self, bits: Tensor, scale: Tensor | None) -> Tensor:
        heads = bits.view(self.dtype).float()
        return heads if scale is None else heads.mul_(scale)

    def values(self, bits: Tensor, scale: Tensor | None) -> Tensor:
        return self.keys(bits[..., : self.value_dim], scale)

    def _narrow(self, heads: Tensor, scale: Tensor | None) -> Tensor:
        return heads.to(self.dtype)


class Fp8(Floats):
    """Divided by the layer's scale, and saturating."""

    def _narrow(self, heads: Tensor, scale: Tensor | None) -> Tensor:
        if heads.dtype == self.dtype and scale is None:
            return heads
        largest = torch.finfo(self.dtype).max
        return (heads.float() if scale is None else heads.float() / scale).clamp(-largest, largest).to(self.dtype)


class LatentFloats(Floats):
    """Keys alone."""

    latent = True

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.head_dim,)

    def encode(self, k: Tensor, v: Tensor, k_scale: Tensor | None, v_scale: Tensor | None) -> tuple[Tensor, ...]:
        return (as_bits(self._narrow(k, k_scale)),)


class LatentFp8(LatentFloats, Fp8):
    """The key's scale serves the value too."""
