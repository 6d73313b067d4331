"""The attention layers of an SGLang model: what each computes, and SGLang's pool as its cache."""

from typing import Any

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

from kvattn import AttentionSpec, PagedKVCache


def check_model(model: torch.nn.Module, config: Any) -> None:
    """Raises ValueError for a model whose layers do not say all that it computes."""
    if hasattr(model, "attention_instances"):
        raise ValueError(
            "kvattn cannot serve SGLang's transformers fallback, which hides a model's soft caps, sinks and scale "
            "from the backend. It needs a model that SGLang implements itself."
        )
    if config.is_multimodal and hasattr(model, "prepare_attn_masks"):  # which tells only SGLang's own backends
        raise ValueError(
            f"kvattn cannot serve the images of {type(model).__name__}, whose tokens attend both ways. "
            "Leave out --enable-multimodal to serve its text."
        )


def spec_of(
    layer: RadixAttention, dtype: torch.dtype, kv_dtype: torch.dtype, share_prefixes: bool = True
) -> AttentionSpec:
    """Raises ValueError for a layer that kvattn cannot serve. SGLang rotates queries and keys itself."""
    unserved = {
        "cross attention": layer.is_cross_attention,
        "attention that is not causal": layer.attn_type != AttentionType.DECODER,
        "chunked attention": layer.use_irope,
        "a window anchored at the start": layer.window_anchor_at_start,
        "a cap on scores other than tanh": layer.logit_cap and layer.logit_capping_method != "tanh",
        "a temperature that depends on length": layer.xai_temperature_len > 0,
        "a position encoding inside attention": layer.pos_encoding_mode != "NONE",
        "an output of another dtype": layer.out_dtype not in (None, dtype),
        f"a cache in {kv_dtype}": kv_dtype not in (dtype, torch.float8_e4m3fn, torch.float8_e5m2),
    }
    for feature, needed in unserved.items():
        if needed:
            raise ValueError(f"kvattn cannot serve {feature}, which layer {layer.layer_id} has")
    return AttentionSpec(
        layer.tp_q_head_num,
        layer.tp_k_head_num,
        layer.qk_head_dim,
        dtype,
        value_dim=layer.v_head_dim,
        kv_dtype=kv_dtype,
        scale=layer.scaling,
        # SGLang's count omits the row's own key.
        window=layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else None,
        soft_cap=layer.logit_cap or None,
        share_prefixes=share_prefixes,
    )


def wrap(stored: Any, layer: RadixAttention, page_size: int) -> PagedKVCache:
    """`stored` is the layer's part of the pool, whose rows are slots. Nothing is copied."""
    buffers = stored.key(), stored.value()
    if buffers[0].ndim != 3 or getattr(stored.view, "is_quantized_kv_cache", False):
        raise ValueError("kvattn needs SGLang's default layout of the KV cache, in the model's dtype or fp8")
    keys, values = (rows[: len(rows) - len(rows) % page_size].unflatten(0, (-1, page_size)) for rows in buffers)
    if keys.element_size() > 1 or layer.k_scale is None:
        return PagedKVCache.wrap([keys], [values])
    return PagedKVCache.wrap([keys], [values], k_scales=[layer.k_scale], v_scales=[layer.v_scale])
