"""A cache's tensors as a pickle holds them. Left alone, it would write a whole storage again for each view of it."""

from collections.abc import Iterable
from typing import Any

import torch

from kvattn.cache.moves import indexable


def pack(layers: Iterable[Iterable[Any]]) -> list[list[Any]]:
    """Each tensor becomes a tuple: its storage, as one tensor for all that share it, and where it lies in that."""
    wholes: dict[torch.UntypedStorage, torch.Tensor] = {}

    def describe(view: torch.Tensor) -> tuple[Any, ...]:
        storage = view.untyped_storage()
        whole = wholes.setdefault(storage, indexable(view.new_empty(0)).set_(storage))  # pickle cannot load fp8
        return whole, view.dtype, view.storage_offset(), tuple(view.shape), view.stride()

    return [[describe(field) if isinstance(field, torch.Tensor) else field for field in layer] for layer in layers]


def unpack(layer: Iterable[Any]) -> list[Any]:
    """Undo `pack` for one layer. A field that is a tensor already, as version 0.1 saved them, stays."""
    return [_view(*field) if isinstance(field, tuple) else field for field in layer]


def _view(whole: torch.Tensor, dtype: torch.dtype, *place: Any) -> torch.Tensor:
    return whole.new_empty(0, dtype=dtype).set_(whole.untyped_storage(), *place)
