"""The limits, and argument checks whose errors name what came and what was expected."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch

MAX_HEAD_DIM = 512
MAX_TAIL = 64  # the channels of a latent key that are not its value
MAX_HEADS = 1024
MAX_REQUESTS = 1 << 15
MAX_TOKENS = 1 << 24  # new tokens in one step
MAX_SPANS = 1 << 24  # in one step
MAX_PICKED = 1 << 20  # keys for one token
MAX_CONTEXT = 1 << 28  # a sum of a few positions then fits the kernels' 32-bit counters
MAX_PAGES = (1 << 31) - 1
# The page size of keys that are not paged. They come as `[tokens, 1, heads, dim]`, with the first two strides equal,
# and a request's one "page" is the token at which its keys begin. No caller can ask for this size.
UNPAGED = 2 * MAX_CONTEXT

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INTEGERS = (torch.int32, torch.int64)


def integer(name: str, value: object, low: int = 1, high: int = MAX_PAGES) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        value = int(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return value


def integers(name: str, values: object, low: int, high: int) -> list[int]:
    """A list or a tensor of them, as a list. A tensor on the device costs a wait."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, Sequence):
        raise TypeError(f"{name} must be a list of integers, got {type(listed).__name__}")
    return [integer(f"{name}[{index}]", value, low, high) for index, value in enumerate(listed)]


def positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be of type {kind.__name__}, got {type(value).__name__}")


def dtype(name: str, value: object, allowed: Sequence[torch.dtype]) -> None:
    if value not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {value!r}")


def tensor(
    name: str,
    value: torch.Tensor,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None,
) -> None:
    """Check a tensor. A string in `shape` names an axis that may have any size."""
    instance(name, value, torch.Tensor)
    sizes = value.shape
    if fits := len(sizes) == len(shape):
        for axis, want in enumerate(shape):
            if type(want) is not str and sizes[axis] != want:
                fits = False
    if not fits:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(sizes)}")
    if value.dtype not in dtypes:
        dtype(f"{name}.dtype", value.dtype, dtypes)
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device}, got {value.device}")


def token_rows(
    name: str, value: Any, tokens: int | None, heads: int, dim: int, dtype: torch.dtype, device: torch.device
) -> int:
    """Check `[tokens, heads, dim]` with a dense last axis, and return its tokens. Every layer's call comes here."""
    if isinstance(value, torch.Tensor) and value.dtype is dtype and value.device == device:
        shape = value.shape
        if shape and shape == (shape[0] if tokens is None else tokens, heads, dim) and value.stride()[2] == 1:
            return shape[0]
    tensor(name, value, ("tokens" if tokens is None else tokens, heads, dim), (dtype,), device)
    dense(name, value)
    return value.shape[0]


def dense(name: str, value: torch.Tensor) -> None:
    if value.stride()[-1] != 1 and value.shape[-1] > 1 and value.numel():
        raise ValueError(f"{name} must have a dense last axis, got strides {value.stride()}")


def writable(name: str, value: torch.Tensor) -> None:
    """Refuse a broadcast tensor, whose elements would overwrite one another."""
    strides = value.stride()
    if 0 in strides and value.numel():
        for size, stride in zip(value.shape, strides, strict=True):
            if size > 1 and stride == 0:
                raise ValueError(f"{name} is written to, so it cannot be broadcast, got strides {strides}")


def is_aligned(value: torch.Tensor) -> bool:
    """Whether every row starts on a 16-byte boundary, as vector loads and TMA need."""
    spacing = math.gcd(*value.stride()[:-1]) * value.element_size()
    return (value.data_ptr() | spacing) % 16 == 0


def device(value: torch.device | str | int) -> torch.device:
    """Spell a device as its tensors will: `cuda` becomes `cuda:0`."""
    try:
        return torch.empty(0, device=torch.device(value)).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {value!r} is not available: {str(error).splitlines()[0]}") from None
