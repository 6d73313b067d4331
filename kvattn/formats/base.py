"""What every format knows: its bytes, how a token is written, and how it is read."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def as_bits(stored: Tensor) -> Tensor:
    """How tokens are moved: fp8 has no indexed copy, and integers keep every bit."""
    return stored.view(_BITS[stored.itemsize])


@dataclass(frozen=True)
class Format(ABC):
    """For heads of one size. Tensors have any leading axes, and a `scale` is the layer's, which broadcasts to them.

    Bits that are all zero read as zeros.
    """

    name: str
    dtype: torch.dtype  # of the cache's tensors
    head_dim: int
    value_dim: int

    latent: ClassVar[bool] = False  # a value is the first channels of its key, and `encode` does not read `v`

    @property
    def alignment(self) -> int:
        """The bytes of which a row's address must be a multiple."""
        return self.dtype.itemsize

    @property
    @abstractmethod
    def widths(self) -> tuple[int, ...]:
        """The last axis of each tensor that a layer has: keys and values, or one that holds both."""

    @property
    def row_bytes(self) -> int:
        return sum(self.widths) * self.dtype.itemsize

    @abstractmethod
    def encode(self, k: Tensor, v: Tensor, k_scale: Tensor | None, v_scale: Tensor | None) -> tuple[Tensor, ...]:
        """The bits for each of those tensors."""

    @abstractmethod
    def keys(self, bits: Tensor, scale: Tensor | None) -> Tensor:
        """float32 keys, from the bits of the tensor that holds them. Those may be overwritten."""

    @abstractmethod
    def values(self, bits: Tensor, scale: Tensor | None) -> Tensor:
        """As `keys`."""
