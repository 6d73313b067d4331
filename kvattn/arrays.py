"""Metadata arrays: read from whatever the caller gave, and brought to the device without a wait."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvattn import checks

_NUMPY = {torch.int32: np.int32, torch.int64: np.int64, torch.bool: np.bool_}
_INT32 = np.iinfo(np.int32)


class Array(NamedTuple):
    """An array on the host, on the device, or (under `KVATTN_CHECK=1`) on both."""

    host: NDArray[Any] | None
    resident: torch.Tensor | None
    shape: tuple[int, ...]

    def on(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        """Host values are copied. A device tensor is borrowed if it has `dtype` and dense rows."""
        if (tensor := self.resident) is not None:
            if tensor.dtype != dtype:
                # Saturating keeps a wild int64 value out of range, where wrapping might not.
                tensor = (tensor.clamp(_INT32.min, _INT32.max) if dtype == torch.int32 else tensor).to(dtype)
            return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)
        assert self.host is not None
        values = self.host
        if dtype == torch.int32 and values.dtype != np.int32:
            values = np.maximum(np.minimum(values, _INT32.max), _INT32.min)
        if device.type != "cuda":
            return torch.from_numpy(np.array(values, _NUMPY[dtype], order="C")).to(device)
        if torch.cuda.is_current_stream_capturing():
            raise ValueError("metadata that a CUDA graph captures must be on the device, got some on the host")
        # torch keeps a pinned buffer out of reuse until the copy from it has run.
        staged = torch.empty(self.shape, dtype=dtype, device="cpu", pin_memory=True)
        staged.numpy()[...] = values
        return staged.to(device, non_blocking=True)


def read(name: str, given: object, shape: Sequence[int | str], device: torch.device, *, boolean: bool = False) -> Array:
    """Check the type and shape of a list or tensor. A string in `shape` allows any size."""
    if not isinstance(given, torch.Tensor):
        given = torch.from_numpy(_from_lists(name, given, shape, boolean))
    on_host = _on_host(given)
    checks.tensor(name, given, shape, (torch.bool,) if boolean else checks.INTEGERS, None if on_host else device)
    if on_host:
        return Array(given.numpy(), None, given.shape)
    checked = os.environ.get("KVATTN_CHECK", "0") not in ("", "0") and not capturing(device)
    return Array(given.cpu().numpy() if checked else None, given, given.shape)


def _on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _from_lists(name: str, given: object, shape: Sequence[int | str], boolean: bool) -> NDArray[Any]:
    if not isinstance(given, (list, tuple, range, np.ndarray)):
        raise TypeError(f"{name} must be a list or a tensor, got {type(given).__name__}")
    if len(shape) == 2 and not isinstance(given, np.ndarray) and all(hasattr(row, "__len__") for row in given):
        rows = [_from_lists(name, row, ["columns"], boolean) for row in given]
        if any(row.ndim != 1 for row in rows):
            raise ValueError(f"{name} must be a list of flat lists, got deeper nesting")
        width = max(map(len, rows), default=0)
        if boolean and any(len(row) != width for row in rows):
            raise ValueError(f"{name} must have rows of one length, got lengths {sorted(set(map(len, rows)))}")
        table: NDArray[Any] = np.full((len(rows), width), -1, np.bool_ if boolean else np.int64)
        for target, row in zip(table, rows, strict=True):
            target[: len(row)] = row
        return table
    try:
        values = np.array(given)
    except ValueError:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got uneven nesting") from None
    if values.size and values.dtype.kind not in ("b" if boolean else "iu"):
        raise TypeError(f"{name} must hold {'booleans' if boolean else 'integers'}, got {values.dtype}")
    return values.astype(np.bool_ if boolean else np.int64, copy=False)
