"""`k6v4`: six bits for a key's channel and four for a value's, after a rotation.

A key is three planes of bytes. Byte `j` of plane `i` holds channel `4j + i`, and above it two bits of channel `4j + 3`.
Three codes in four then need only a mask. A value's codes are nibbles, in order, the low one first.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvattn.formats import hadamard
from kvattn.formats.compact import Compact

_SIZES = (64, 128, 256)  # the rotation needs a power of two, and a plane must fill a vector


@dataclass(frozen=True)
class K6V4(Compact):
    bits, tops, rotated = (6, 4), (31.5, 7.5), True

    def __post_init__(self) -> None:
        if self.head_dim not in _SIZES or self.value_dim not in _SIZES:
            raise ValueError(
                f"kv_format 'k6v4' takes a head_dim and a value_dim of 64, 128 or 256, got {self.head_dim} and "
                f"{self.value_dim}: 'int8' takes any"
            )

    def _pack(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        k, v = ((x + top).round().to(torch.uint8) for x, top in zip((k, v), self.tops, strict=True))
        planes = [k[..., i::4] | (k[..., 3::4] >> 2 * i << 6) for i in range(3)]
        return torch.cat(planes, -1), v[..., ::2] | (v[..., 1::2] << 4)

    def _key_levels(self, codes: Tensor) -> Tensor:
        a, b, c = codes.chunk(3, -1)
        fourth = (a >> 6) | (b >> 6 << 2) | (c >> 6 << 4)
        return torch.stack([a & 63, b & 63, c & 63, fourth], -1).flatten(-2).float().sub_(self.tops[0])

    def _value_levels(self, codes: Tensor) -> Tensor:
        return torch.stack([codes & 15, codes >> 4], -1).flatten(-2).float().sub_(self.tops[1])

    def _turn(self, heads: Tensor) -> Tensor:
        return hadamard.rotate(heads.float())

    def _restore(self, levels: Tensor, step: Tensor) -> Tensor:
        return hadamard.restore(levels, step)
