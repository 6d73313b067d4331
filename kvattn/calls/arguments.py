"""What a caller asked of attention, before any of it is checked."""

from typing import Any, NamedTuple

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
    return_lse: bool
    selected: Any = None
    return_selection: bool = False
    picked: Any = None


class Ragged(NamedTuple):
    """Those of `attend_ragged`, for `Checker.ragged`."""

    q: Tensor
    k: Tensor
    v: Tensor
    plan: Plan
    sinks: Tensor | None
    slopes: Tensor | None
    out: Tensor | None
    return_lse: bool
