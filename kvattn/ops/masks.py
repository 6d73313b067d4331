"""Masks packed eight entries to a byte."""

from typing import Any

import torch
from numpy.typing import NDArray

from kvattn.common import checks

Tensor = torch.Tensor

_FLAGS = (torch.bool, torch.uint8)  # not floats: an additive mask of 0 and -inf would be read as its opposite


def pack(flags: Tensor, *, little: bool = True) -> Tensor:
    """Flat bools as bytes, the last one padded with zeros."""
    shifts = torch.arange(8, dtype=torch.uint8, device=flags.device)
    padded = torch.nn.functional.pad(flags, (0, -len(flags) % 8)).contiguous().view(torch.uint8).view(-1, 8)
    return (padded << (shifts if little else 7 - shifts)).sum(1, dtype=torch.uint8)


def pack_each(flags: Tensor, lengths: NDArray[Any], *, little: bool = True) -> Tensor:
    """As `pack`, with each run of these lengths starting on a byte."""
    zeros, sizes = flags.new_zeros(7), lengths.tolist()
    pieces = [piece for run in flags.split(sizes) for piece in (run, zeros[: -len(run) % 8])] if sizes else [flags]
    return pack(torch.cat(pieces), little=little)


def read(
    mask: Tensor | None, packed: Tensor | None, q_lens: NDArray[Any], kv_lens: NDArray[Any], device: torch.device
) -> Tensor | None:
    """FlashInfer's `custom_mask` or `packed_custom_mask` as bytes on the device, each request starting on one."""
    if mask is None and packed is None:
        return None
    if mask is not None and packed is not None:
        raise ValueError("pass custom_mask or packed_custom_mask, got both")
    sizes = q_lens * kv_lens
    if packed is not None:
        checks.tensor("packed_custom_mask", packed, (int(((sizes + 7) // 8).sum()),), (torch.uint8,), None)
        return packed.to(device).contiguous()
    checks.instance("custom_mask", mask, Tensor)
    assert mask is not None
    one_matrix = len(sizes) == 1 and mask.ndim != 1
    shape = (int(q_lens[0]), int(kv_lens[0])) if one_matrix else (int(sizes.sum()),)
    checks.tensor("custom_mask", mask, shape, _FLAGS, None)
    return pack_each(mask.to(device).bool().flatten(), sizes)
