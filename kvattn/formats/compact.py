"""What the compact formats share: a row of bytes, and the rounding of a head to even levels.

A row is the key's codes, the value's codes, and 16 bytes that begin with the float32 step of each.
Every part starts on a multiple of 16 bytes, so that a kernel copies it in whole vectors.
"""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvattn.formats.base import Format

VECTOR_BYTES = 16


class Compact(Format):
    """A channel is a level times its head's step. Levels are 1 apart, and the top one is the largest magnitude."""

    bits: ClassVar[tuple[int, int]]  # of a code, for a key and for a value
    tops: ClassVar[tuple[float, float]]  # levels run from minus this to plus this
    rotated: ClassVar[bool]  # by `hadamard.py`, before the rounding

    @property
    def values_at(self) -> int:
        return _code_bytes(self.head_dim, self.bits[0])

    @property
    def steps_at(self) -> int:
        return self.values_at + _code_bytes(self.value_dim, self.bits[1])

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.steps_at + VECTOR_BYTES,)

    def encode(self, k: Tensor, v: Tensor, k_scale: Tensor | None, v_scale: Tensor | None) -> tuple[Tensor, ...]:
        (k, k_step), (v, v_step) = (_in_steps(self._turn(x), top) for x, top in zip((k, v), self.tops, strict=True))
        parts = *self._pack(k, v), torch.cat([k_step, v_step], -1).view(torch.uint8)
        return (torch.cat([pad(part, (0, -part.shape[-1] % VECTOR_BYTES)) for part in parts], -1),)

    def keys(self, bits: Tensor, scale: Tensor | None) -> Tensor:
        return self._restore(self._key_levels(bits[..., : self.values_at]), self._step(bits, 0))

    def values(self, bits: Tensor, scale: Tensor | None) -> Tensor:
        return self._restore(self._value_levels(bits[..., self.values_at : self.steps_at]), self._step(bits, 1))

    @abstractmethod
    def _pack(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Round heads that are counted in steps, and return the bytes of their codes."""

    @abstractmethod
    def _key_levels(self, codes: Tensor) -> Tensor:
        """float32, from those bytes and their padding."""

    @abstractmethod
    def _value_levels(self, codes: Tensor) -> Tensor:
        """As `_key_levels`."""

    def _turn(self, heads: Tensor) -> Tensor:
        """What is rounded. `_restore` undoes this."""
        return heads.float()

    def _restore(self, levels: Tensor, step: Tensor) -> Tensor:
        return levels.mul_(step)

    def _step(self, rows: Tensor, which: int) -> Tensor:
        return rows.narrow(-1, self.steps_at + 4 * which, 4).view(torch.float32)


def _code_bytes(channels: int, bits: int) -> int:
    return -(-channels * bits // (8 * VECTOR_BYTES)) * VECTOR_BYTES


def _in_steps(heads: Tensor, top: float) -> tuple[Tensor, Tensor]:
    """The heads in units of their steps, and the steps. One that is not finite keeps that in its step alone."""
    step = heads.abs().amax(-1, keepdim=True) / heads.new_full((1,), top)  # by a number, a GPU would only multiply
    return (heads / step).where((step > 0) & step.isfinite(), 0).clamp_(-top, top), step
