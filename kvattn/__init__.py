"""Paged attention for LLM serving engines. docs/api.md says what is public."""

from kvattn.backend import AttentionBackend
from kvattn.cache.allocator import OutOfPagesError, PageAllocator
from kvattn.cache.paged import PagedKVCache
from kvattn.metadata import AttentionMetadata
from kvattn.planning.plan import Plan
from kvattn.planning.stats import PlanStats
from kvattn.rotary import Rotary
from kvattn.spec import AttentionSpec
from kvattn.states import merge_states
from kvattn.summary import SummaryDecode

__version__ = "0.2.0"

__all__ = [
    "AttentionBackend",
    "AttentionMetadata",
    "AttentionSpec",
    "OutOfPagesError",
    "PageAllocator",
    "PagedKVCache",
    "Plan",
    "PlanStats",
    "Rotary",
    "SummaryDecode",
    "merge_states",
]
