"""What a caller asked of attention, before any of it is checked."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvattn.cache.paged import PagedKVCache
from kvattn.common.slabs import Heads
from kvattn.planning.plan import Plan
from kvattn.providers.base import NewKeys


class Arguments(NamedTuple):
    """Those of `forward`, `attend` or `summary_decode`. `Checker.call` turns them into a provider's `Call`."""

    layer: int
    q: Heads
    kv: NewKeys | None  # None if there is nothing to store
    plan: Plan
    cache: PagedKVCache
    sinks: Tensor | None
    slopes: Tensor | None
    out: Tensor | None
    out_scale: Tensor | None
    return_lse: bool
    picked: Any = None
    selected: Any = None
    return_selection: bool = False


class Ragged(NamedTuple):
    """Those of `attend_ragged`, for `Checker.ragged`."""

    q: Tensor
    k: Tensor
    v: Tensor
    plan: Plan
    sinks: Tensor | None
    slopes: Tensor | None
    out: Tensor | None
    out_scale: Tensor | None
    return_lse: bool


def out_dtype(dtype: torch.dtype, out_scale: Tensor | None) -> torch.dtype:
    return dtype if out_scale is None else torch.float8_e4m3fn
