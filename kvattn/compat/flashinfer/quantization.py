"""Packs masks into bits."""

import numpy as np
import torch

from kvattn.common import checks
from kvattn.ops import arguments, masks

Tensor = torch.Tensor


def packbits(x: Tensor, bitorder: str = "big") -> Tensor:
    """Pack a flat tensor eight entries to a byte, as `numpy.packbits` does."""
    return masks.pack(_flags(x, bitorder), little=bitorder == "little")


def segment_packbits(x: Tensor, indptr: Tensor, bitorder: str = "big") -> tuple[Tensor, Tensor]:
    """Pack each `x[indptr[i]:indptr[i + 1]]` from a byte of its own. Returns the bytes, and where each run starts."""
    flags, starts = _flags(x, bitorder), arguments.on_host("indptr", indptr, ("segments + 1",))
    lengths = arguments.boundaries("indptr", starts, len(flags), from_zero=False)
    packed = masks.pack_each(flags[starts[0] : starts[-1]], lengths, little=bitorder == "little")
    return packed, torch.tensor(np.cumsum([0, *((lengths + 7) // 8)]), dtype=torch.int32, device=x.device)


def _flags(x: Tensor, bitorder: str) -> Tensor:
    arguments.one_of("bitorder", bitorder, ("big", "little"))
    checks.tensor("x", x, ("entries",), (torch.bool, torch.uint8, *checks.INTEGERS), None)
    return x.bool()
