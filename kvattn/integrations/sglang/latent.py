"""Latent models. Each of their layers is two: an absorbed one over the pool, and an expanded one with no cache."""

from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import is_in_breakable_cuda_graph
from sglang.srt.model_executor.runner_backend_utils.tc_piecewise_cuda_graph import is_in_tc_piecewise_cuda_graph
from sglang.srt.runtime_context import get_exec

from kvattn.integrations.sglang import NAMES


def is_expanded(module_name: str) -> bool:
    return module_name.endswith("attn_mha")


def register_choice() -> None:
    """Have DeepSeek's layer, which its kin share, ask `must_absorb` how to run each step."""
    # This imports much of that model, which others need not pay for.
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod

    def choose(attention: Any, batch: ForwardBatch) -> Any:
        if must_absorb(attention, batch):
            return AttnForwardMethod.MLA
        if int(batch.seq_lens_cpu.sum()) <= batch.get_max_chunk_capacity():
            return AttnForwardMethod.MHA_ONE_SHOT
        return AttnForwardMethod.MHA_CHUNKED_KV

    for name in NAMES:
        AttentionBackendRegistry.register(name, choose)


def must_absorb(attention: Any, batch: ForwardBatch) -> bool:
    """Expanding takes less arithmetic for each new token, but has to expand every cached one too."""
    if not batch.forward_mode.is_extend_without_speculative():
        return True
    # A graph holds one of the two ways, and a deterministic answer must not depend on its neighbours' prefixes.
    if is_in_breakable_cuda_graph() or is_in_tc_piecewise_cuda_graph():
        return True
    if get_exec().deterministic.enable_deterministic_inference:
        return True
    if attention.attn_mqa.k_scale_float not in (None, 1.0):  # when it expands, SGLang writes the pool with no scale
        return True
    cached = sum(batch.extend_prefix_lens_cpu)
    return cached > 0 and (attention.disable_chunked_prefix_cache or cached < attention.chunked_prefix_cache_threshold)


def expanded_keys(batch: ForwardBatch) -> tuple[int | None, torch.Tensor | None]:
    """Which chunk of the cached tokens this call is given, and how many keys each request has. None: its new tokens."""
    if batch.attn_attend_prefix_cache:
        return batch.prefix_chunk_idx, batch.prefix_chunk_seq_lens_cpu[batch.prefix_chunk_idx]
    return None, batch.seq_lens_cpu if batch.mha_one_shot else None
