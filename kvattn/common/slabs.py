"""Latent heads, whose channels may come in two tensors."""

from typing import NamedTuple

import torch
from torch import Tensor


class Slabs(NamedTuple):
    """`[tokens, heads, channels]` twice. A key's main slab is its value. The tail may have no channels."""

    main: Tensor
    tail: Tensor


Heads = Tensor | tuple[Tensor, Tensor]


def split(heads: Heads, value_dim: int) -> Slabs:
    """As views."""
    return Slabs(heads[..., :value_dim], heads[..., value_dim:]) if isinstance(heads, Tensor) else Slabs(*heads)


def joined(heads: Heads) -> Tensor:
    return heads if isinstance(heads, Tensor) else torch.cat(heads, -1)


def first(heads: Heads) -> Tensor:
    """A tensor with the heads' tokens, dtype and device."""
    return heads if isinstance(heads, Tensor) else heads[0]
