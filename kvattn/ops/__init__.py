"""Standalone functions, most with the arguments and the results of another library's. See docs/ops.md."""

from kvattn.ops.cache import reshape_and_cache_flash
from kvattn.ops.gather import fused_summary_decode_gather
from kvattn.ops.householder import prepare_k_cache_fn
from kvattn.ops.indexer import pick_keys
from kvattn.ops.prefill import single_prefill_with_kv_cache
from kvattn.ops.rotary import rotary_embedding_neox

__all__ = [
    "fused_summary_decode_gather",
    "pick_keys",
    "prepare_k_cache_fn",
    "reshape_and_cache_flash",
    "rotary_embedding_neox",
    "single_prefill_with_kv_cache",
]
