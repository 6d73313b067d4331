"""How a token is stored. docs/formats.md gives the bytes, and `kernels/tiles/formats` is the kernels' twin."""

import functools

import torch

from kvattn.common import checks
from kvattn.formats.base import Format
from kvattn.formats.compact import Compact
from kvattn.formats.floats import Floats, Fp8
from kvattn.formats.int8 import Int8
from kvattn.formats.k6v4 import K6V4

COMPACT: dict[str, type[Compact]] = {"int8": Int8, "k6v4": K6V4}


def check_name(kv_format: object) -> None:
    if kv_format is not None:
        checks.instance("kv_format", kv_format, str)
        if kv_format not in COMPACT:
            raise ValueError(f"kv_format must be {' or '.join(map(repr, COMPACT))} or None, got {kv_format!r}")


@functools.cache
def find(kv_format: str | None, kv_dtype: torch.dtype, head_dim: int, value_dim: int) -> Format:
    """The format that these fields of a spec describe. Raises if it cannot hold heads of these sizes."""
    if kv_format is not None:
        return COMPACT[kv_format](kv_format, torch.uint8, head_dim, value_dim)
    kind = Fp8 if kv_dtype in checks.FP8 else Floats
    return kind(str(kv_dtype).removeprefix("torch."), kv_dtype, head_dim, value_dim)
