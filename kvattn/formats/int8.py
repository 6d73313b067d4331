"""`int8`: a signed byte for each channel."""

import torch
from torch import Tensor

from kvattn.formats.compact import Compact


class Int8(Compact):
    bits, tops, rotated = (8, 8), (127.0, 127.0), False

    def _pack(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return k.round().to(torch.int8).view(torch.uint8), v.round().to(torch.int8).view(torch.uint8)

    def _key_levels(self, codes: Tensor) -> Tensor:
        return codes[..., : self.head_dim].view(torch.int8).float()

    def _value_levels(self, codes: Tensor) -> Tensor:
        return codes[..., : self.value_dim].view(torch.int8).float()
