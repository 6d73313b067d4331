"""Metadata arrays: read from whatever the caller gave, and brought to the device without a wait."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvattn.common import checks

_NUMPY = {torch.int32: np.int32, torch.int64: np.int64, torch.bool: np.bool_}
_INT32_MIN, _INT32_MAX = -(2**31), 2**31 - 1
_HOST = torch.device("cpu")


class Array(NamedTuple):
    """An array on the host, on the device, or (under `KVATTN_CHECK=1`) on both."""

    host: NDArray[Any] | None
    resident: torch.Tensor | None
    shape: tuple[int, ...]

    def on(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        """`upload` for one array."""
        return upload(device, (self, dtype))[0]


def upload(device: torch.device, *wanted: tuple[Array | None, torch.dtype]) -> list[Any]:
    """Each array as a tensor of its dtype on the device, or None for None.

    A device tensor is borrowed if it has that dtype and dense rows. Host values are copied, all in one transfer,
    each to a 16-byte boundary. Narrowing to int32 saturates, which keeps a wild value out of range.
    """
    tensors: list[torch.Tensor | None] = [None] * len(wanted)
    staged, size = [], 0
    for index, (array, dtype) in enumerate(wanted):
        if array is None:
            continue
        if array.resident is not None:
            tensors[index] = _borrow(array.resident, dtype)
        elif array.host is not None:
            staged.append((index, array.host, dtype, size))
            size += -(-array.host.size * dtype.itemsize // 16) * 16
    if staged:
        buffer = _staging_buffer(size, device)
        memory = buffer.numpy()
        for _, values, dtype, offset in staged:
            target: NDArray[Any] = np.ndarray(values.shape, _NUMPY[dtype], memory, offset)
            target[...] = _saturate(values) if values.itemsize > dtype.itemsize else values
        buffer = buffer.to(device, non_blocking=True)
        for index, values, dtype, offset in staged:
            typed = buffer if dtype == torch.int32 else buffer.view(dtype)
            tensors[index] = typed.as_strided(values.shape, _dense_strides(values.shape), offset // dtype.itemsize)
    return tensors


def derive(
    compute: Callable[..., Sequence[torch.Tensor]], device: torch.device, dtype: torch.dtype, *given: Array | None
) -> list[Array]:
    """Compute on the host if it has every array, to save the device many small launches. Else as `dtype` there."""
    if all(array is None or array.host is not None for array in given):
        results = compute(*(None if array is None else torch.from_numpy(array.host) for array in given))
        return [Array(x.numpy(), None, x.shape) for x in results]
    return [Array(None, x, x.shape) for x in compute(*upload(device, *((array, dtype) for array in given)))]


def extent(values: NDArray[Any]) -> tuple[int, int]:
    """The lowest and highest of some integers, or (0, -1) of none. `min` and `max` take three times as long on few."""
    return (values.item(values.argmin()), values.item(values.argmax())) if values.size else (0, -1)


def read(name: str, given: object, shape: Sequence[int | str], device: torch.device, *, boolean: bool = False) -> Array:
    """Check the type and shape of a list or tensor. A string in `shape` allows any size."""
    if not isinstance(given, torch.Tensor):
        given = torch.from_numpy(_from_lists(name, given, shape, boolean))
    on_host = _on_host(given)
    checks.tensor(name, given, shape, (torch.bool,) if boolean else checks.INTEGERS, None if on_host else device)
    if on_host:
        values = given.numpy()
        return Array(values, None, values.shape)
    checked = checking() and not capturing(device)
    return Array(given.cpu().numpy() if checked else None, given, given.shape)


def rows_of(name: str, given: object, boolean: bool = False) -> list[NDArray[Any]] | None:
    """Each row of a list of lists, or None for anything else."""
    if not isinstance(given, (list, tuple, range)) or not all(hasattr(row, "__len__") for row in given):
        return None
    if any(isinstance(row, torch.Tensor) for row in given):
        raise TypeError(f"{name} must be one tensor or a list of lists, got a list of tensors")
    rows = [_from_lists(name, row, ["columns"], boolean) for row in given]
    if any(row.ndim != 1 for row in rows):
        raise ValueError(f"{name} must be a list of flat lists, got deeper nesting")
    return rows


def padded(rows: list[NDArray[Any]], boolean: bool = False) -> NDArray[Any]:
    """One array, with -1 after the end of each row."""
    table: NDArray[Any] = np.full((len(rows), max(map(len, rows), default=0)), -1, np.bool_ if boolean else np.int64)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return table


def _on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def checking() -> bool:
    """Whether metadata on the device is to be checked by value."""
    return os.environ.get("KVATTN_CHECK", "0") not in ("", "0")


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _borrow(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype != dtype:
        tensor = (tensor.clamp(_INT32_MIN, _INT32_MAX) if dtype == torch.int32 else tensor).to(dtype)
    return tensor if tensor.stride()[-1] == 1 else tensor.clone(memory_format=torch.contiguous_format)


def _staging_buffer(size: int, device: torch.device) -> torch.Tensor:
    """`size` bytes as int32, the dtype of most arrays. torch reuses no pinned buffer until the copy from it has run."""
    pinned = device.type == "cuda"
    if pinned and torch.cuda.is_current_stream_capturing():
        raise ValueError("metadata that a CUDA graph captures must be on the device, got some on the host")
    return torch.empty(size // 4, dtype=torch.int32, device=_HOST, pin_memory=pinned)


def _saturate(values: NDArray[Any]) -> NDArray[Any]:
    low, high = extent(values)
    return values if low >= _INT32_MIN and high <= _INT32_MAX else values.clip(_INT32_MIN, _INT32_MAX)


def _dense_strides(shape: tuple[int, ...]) -> list[int]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * (size or 1))
    return strides


def _from_lists(name: str, given: object, shape: Sequence[int | str], boolean: bool) -> NDArray[Any]:
    if not isinstance(given, (list, tuple, range, np.ndarray)):
        raise TypeError(f"{name} must be a list or a tensor, got {type(given).__name__}")
    if len(shape) == 2 and (rows := rows_of(name, given, boolean)) is not None:
        if boolean and len(lengths := set(map(len, rows))) > 1:
            raise ValueError(f"{name} must have rows of one length, got lengths {sorted(lengths)}")
        return padded(rows, boolean)
    try:
        values = np.array(given)
    except ValueError:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got uneven nesting") from None
    if values.size and values.dtype.kind not in ("b" if boolean else "iu"):
        raise TypeError(f"{name} must hold {'booleans' if boolean else 'integers'}, got {values.dtype}")
    return values.astype(np.bool_ if boolean else np.int64, copy=False)
