"""How a token is stored. docs/formats.md gives the bytes, and `kernels/tiles/formats` is the kernels' twin."""

import functools

import torch

from kvattn.common import checks
from kvattn.formats.base import Format
from kvattn.formats.compact import Compact
from kvattn.formats.ds_mla import DsMla
from kvattn.formats.floats import Floats, Fp8, LatentFloats, LatentFp8
from kvattn.formats.int8 import Int8
from kvattn.formats.k6v4 import K6V4

COMPACT: dict[str, type[Compact]] = {"int8": Int8, "k6v4": K6V4}
_NAMED: dict[str, type[Format]] = {**COMPACT, "fp8_ds_mla": DsMla}


def check_name(kv_format: object) -> None:
    if kv_format is not None:
        checks.instance("kv_format", kv_format, str)
        if kv_format not in _NAMED:
            raise ValueError(f"kv_format must be {' or '.join(map(repr, _NAMED))} or None, got {kv_format!r}")


@functools.cache
def find(kv_format: str | None, kv_dtype: torch.dtype, head_dim: int, value_dim: int, latent: bool = False) -> Format:
    """The format that these fields of a spec describe. Raises if it cannot hold such heads."""
    if kv_format is not None:
        if _NAMED[kv_format].latent != latent:
            holds = "cannot be combined with latent=True: use fp8 or 'fp8_ds_mla'" if latent else "needs latent=True"
            raise ValueError(f"kv_format {kv_format!r} {holds}")
        return _NAMED[kv_format](kv_format, torch.uint8, head_dim, value_dim)
    name, is_fp8 = str(kv_dtype).removeprefix("torch."), kv_dtype in checks.FP8
    if latent:
        return (LatentFp8 if is_fp8 else LatentFloats)(f"latent {name}", kv_dtype, head_dim, value_dim)
    return (Fp8 if is_fp8 else Floats)(name, kv_dtype, head_dim, value_dim)
