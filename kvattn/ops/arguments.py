"""Checks that the standalone functions share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvattn.common import checks
from kvattn.planning import arrays


def rows(
    name: str,
    value: torch.Tensor,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
    *,
    written: bool = False,
) -> None:
    """Check a tensor whose last axis a kernel will read or write as one run."""
    checks.tensor(name, value, shape, dtypes, device)
    checks.dense(name, value)
    if written:
        checks.writable(name, value)


def integers(
    name: str,
    given: object,
    shape: Sequence[int | str],
    device: torch.device,
    low: int | None = None,
    high: int | None = None,
) -> torch.Tensor:
    """An int32 or int64 tensor on the device. Its values are checked only if the host can see them."""
    array = arrays.read(name, given, shape, device)
    if array.host is not None:
        within(name, array.host, low, high)
    return array.on(device, torch.int64 if array.resident is None else array.resident.dtype)


def scale(name: str, given: float | torch.Tensor | None, heads: int, device: torch.device) -> torch.Tensor:
    """One value or one for each head, as float32 on the device. It is checked by value only if the host can see it."""
    if not isinstance(given, torch.Tensor):
        return torch.full((1,), checks.positive(name, given), dtype=torch.float32, device=device)
    shape = (1,) * given.ndim if given.numel() == 1 else (heads,)
    checks.tensor(name, given, shape, (*checks.FLOATS, torch.float64), None if given.is_cpu else device)
    if given.is_cpu:
        for value in given.flatten().tolist():
            checks.positive(name, value)
    return given.detach().to(device, torch.float32)


def on_host(name: str, given: object, shape: Sequence[int | str]) -> NDArray[np.int64]:
    """A copy of some integers, waiting for the device if they are there."""
    array = arrays.read(name, given.cpu() if isinstance(given, torch.Tensor) else given, shape, torch.device("cpu"))
    assert array.host is not None
    return array.host.astype(np.int64)


def within(name: str, values: NDArray[Any], low: int | None, high: int | None) -> None:
    if values.size and low is not None and values.min() < low:
        raise ValueError(f"{name} must be at least {low}, got {values.min()}")
    if values.size and high is not None and values.max() > high:
        raise ValueError(f"{name} must be at most {high}, got {values.max()}")


def boundaries(name: str, values: NDArray[Any], high: int, *, from_zero: bool = True) -> NDArray[Any]:
    """Check where consecutive runs start and end, and return their lengths."""
    if not len(values) or (from_zero and values[0] != 0):
        raise ValueError(f"{name} must begin with 0, got {values[0] if len(values) else 'no entries'}")
    within(name, values, 0, high)
    lengths: NDArray[Any] = values[1:] - values[:-1]
    if lengths.min(initial=0) < 0:
        index = int(lengths.argmin())
        raise ValueError(f"{name} must not decrease, got {values[index]} then {values[index + 1]}")
    return lengths


def one_of(name: str, value: object, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(allowed)}, got {value!r}")


def refuse(**options: object) -> None:
    """Raise for the first option that is in use: one that is neither None nor False."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"kvattn does not support {name}")
