"""Queries and outputs in dtypes that the kernels lack. They are converted on the way in and on the way out."""

from typing import NamedTuple

import torch

from kvattn.common import checks
from kvattn.ops import arguments

Tensor = torch.Tensor


class Dtypes(NamedTuple):
    q: torch.dtype
    kv: torch.dtype
    out: torch.dtype
    working: torch.dtype  # of the kernels' queries and outputs

    @classmethod
    def of(cls, q: torch.dtype, kv: torch.dtype, out: torch.dtype) -> "Dtypes":
        """An fp8 q is widened, which is exact, to the dtype of the keys or else of the output."""
        checks.dtype("the dtype of q", q, checks.FLOATS + checks.FP8)
        checks.dtype("the dtype of the output", out, checks.FLOATS + checks.FP8)
        return cls(q, kv, out, next(each for each in (q, kv, out, torch.bfloat16) if each in checks.FLOATS))


class HeadScales(NamedTuple):
    """What the fp8 q, keys and values of each head were divided by: float32, one value or one for each head."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None

    @classmethod
    def read(
        cls, given: tuple[float | Tensor | None, ...], dtypes: Dtypes, heads: tuple[int, int], device: torch.device
    ) -> "HeadScales":
        if dtypes.q not in checks.FP8 or dtypes.kv not in checks.FP8 or len(given) != 3:
            raise NotImplementedError(
                "kvattn does not support args after the keys and values, but for scale_q, scale_k and scale_v "
                "when q, the keys and the values are all fp8"
            )
        named = zip(("scale_q", "scale_k", "scale_v"), given, (*heads, heads[1]), strict=True)
        return cls(*(None if x is None else arguments.scale(name, x, count, device) for name, x, count in named))


def widened(x: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`[..., heads, dim]`, with each head times its scale."""
    return x.to(dtype) if scale is None else (x.float() * scale.reshape(-1, 1)).to(dtype)


def store(out: Tensor, result: Tensor, gain: float) -> None:
    """Write `gain * result` to an output of another dtype. fp8 saturates, as a cache does."""
    scaled, largest = result.float() * gain, torch.finfo(out.dtype).max
    out.copy_(scaled.clamp_(-largest, largest) if out.dtype in checks.FP8 else scaled)
