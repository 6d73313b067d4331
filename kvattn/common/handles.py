"""Tensors that stand for Python objects, since an operator under `torch.compile` takes nothing else."""

import weakref
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

_OBJECTS: "weakref.WeakValueDictionary[int, Handled]" = weakref.WeakValueDictionary()


class Handled:
    """An object with a `_handle`: a host tensor that `resolve` turns back into the object.

    The compiler guards on a tensor's shape and not on its value, so a new plan costs no recompile.
    """

    def __init__(self) -> None:
        _OBJECTS[id(self)] = self
        # Operators count as changing a handle, which an inference tensor would refuse outside that mode.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            self._handle = torch.from_numpy(np.array([id(self)], np.int64))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Give a copy a handle of its own."""
        vars(self).update(state)
        Handled.__init__(self)


def resolve(handle: torch.Tensor | None) -> Any:
    return None if handle is None else _OBJECTS[int(handle)]
