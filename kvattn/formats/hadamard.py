"""A rotation that spreads a head's outliers over all its channels, as in QuaRot (arXiv 2404.00456).

It flips some signs, or a constant head would land in one channel, and multiplies by the orthonormal Hadamard matrix.
A head's bits depend on no other head's, in either direction.
"""

import torch
from torch import Tensor

SIGN_SEED = 0x9E3779B9  # channel c is negated if bit 31 of `c * c * SIGN_SEED` is set


def rotate(heads: Tensor) -> Tensor:
    """float32 `[..., a power of two]`."""
    size = heads.shape[-1]
    return _butterflies(heads * (_signs(size, heads.device) * size**-0.5))


def restore(levels: Tensor, step: Tensor) -> Tensor:
    """Undo `rotate` for `levels * step`. Sums of levels are exact in any order, so one matrix product serves."""
    size = levels.shape[-1]
    matrix = _butterflies(torch.eye(size, dtype=torch.float32, device=levels.device)) * _signs(size, levels.device)
    with torch.autocast(levels.device.type, enabled=False):
        return (levels @ matrix).mul_(step * size**-0.5)


def _signs(size: int, device: torch.device) -> Tensor:
    channel = torch.arange(size, device=device)
    return 1 - 2 * (channel * channel * SIGN_SEED >> 31 & 1).float()


def _butterflies(x: Tensor) -> Tensor:
    for stage in range(x.shape[-1].bit_length() - 1):
        a, b = x.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
    return x
