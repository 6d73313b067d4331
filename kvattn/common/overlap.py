"""Whether strided tensors share any byte. It is worked out from addresses, so no memory is read."""

from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides, and the bytes in an element
_MOST_WORK = 1 << 16  # the question is NP-complete, though views of one buffer take numpy a few steps


def between(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.is_meta or not (a.numel() and b.numel()):
        return False
    return _share((a.shape, a.stride(), a.itemsize), (b.shape, b.stride(), b.itemsize), b.data_ptr() - a.data_ptr())


def within(x: torch.Tensor) -> bool:
    """If two elements coincide, they differ along some axis, and still coincide once one is slid to its start."""
    slices = ((x.narrow(axis, 0, 1), x.narrow(axis, 1, size - 1)) for axis, size in enumerate(x.shape) if size > 1)
    return any(between(first, rest) for first, rest in slices)


@lru_cache(1024)
def _share(a: _Layout, b: _Layout, distance: int) -> bool:
    origin = 1 + max(-distance, 0)  # any that leaves both addresses positive
    try:
        return bool(np.shares_memory(_phantom(a, origin), _phantom(b, origin + distance), _MOST_WORK))  # type: ignore[arg-type]
    except RuntimeError:  # numpy gave up
        return False


def _phantom(layout: _Layout, address: int) -> NDArray[Any]:
    """An array with no memory behind it."""
    shape, strides, size = layout
    described = {"shape": tuple(shape), "strides": tuple(stride * size for stride in strides), "typestr": f"|V{size}"}
    return np.asarray(SimpleNamespace(__array_interface__=described | {"data": (address, True), "version": 3}))
