"""The attention layers of an SGLang model: what each computes, and SGLang's pool as its cache."""

from typing import Any

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

from kvattn import AttentionSpec, PagedKVCache
from kvattn.integrations.sglang.settings import Settings, refuse


def check_model(model: torch.nn.Module) -> None:
    """Raises ValueError for a model whose layers do not say all that it computes."""
    if hasattr(model, "attention_instances"):
        raise ValueError(
            "kvattn cannot serve SGLang's transformers fallback, which hides a model's soft caps, sinks and scale "
            "from the backend. It needs a model that SGLang implements itself."
        )


def has_image_spans(model: torch.nn.Module, config: Any) -> bool:
    """Whether an image's tokens attend both ways. Such a model says so only to SGLang's own backends."""
    if not (config.is_multimodal and hasattr(model, "prepare_attn_masks")):
        return False
    if config.hf_config.model_type != "gemma3":
        raise ValueError(f"kvattn does not know which tokens of {type(model).__name__}'s images attend both ways")
    return True


def has_sinks(model: torch.nn.Module) -> bool:
    """A model passes its sinks with each call, so this is a guess. A wrong one costs a late compile."""
    return any("sink" in name for name, _ in model.named_parameters())


def is_causal(layer: RadixAttention) -> bool:
    return layer.attn_type == AttentionType.DECODER


def sees_every_key(spec: AttentionSpec) -> bool:
    return spec.window is None and spec.chunk is None


def spec_of(layer: RadixAttention, settings: Settings, *, paged: bool = True, latent: bool = False) -> AttentionSpec:
    """Raises ValueError for a layer that kvattn cannot serve. SGLang rotates queries and keys itself."""
    dtype, kv_dtype = settings.dtype, settings.kv_dtype if paged else settings.dtype
    refuse(
        f"kvattn cannot serve {{}}, which layer {layer.layer_id} has",
        {
            "cross attention": layer.is_cross_attention,
            "a window anchored at the start": layer.window_anchor_at_start,
            "a cap on scores other than tanh": layer.logit_cap and layer.logit_capping_method != "tanh",
            "a temperature that depends on length": layer.xai_temperature_len > 0,
            "a position encoding inside attention": layer.pos_encoding_mode != "NONE",
            "an output of another dtype": layer.out_dtype not in (None, dtype),
            f"a cache in {kv_dtype}": kv_dtype not in (dtype, torch.float8_e4m3fn, torch.float8_e5m2),
        },
    )
    window = layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else None  # SGLang omits the row's own key
    chunk = settings.chunk if layer.use_irope else None
    return AttentionSpec(
        layer.tp_q_head_num,
        layer.tp_k_head_num,
        layer.qk_head_dim,
        dtype,
        value_dim=layer.v_head_dim,
        kv_dtype=kv_dtype,
        latent=latent,
        scale=layer.scaling,
        causal=is_causal(layer),
        window=window,
        chunk=chunk,
        soft_cap=layer.logit_cap or None,
        summary=settings.summary if paged and window is None and chunk is None else None,
        step_invariant=settings.deterministic,  # since a request's neighbours decide where its prompt is cut
        share_prefixes=settings.share_prefixes,
    )


def wrap(stored: Any, layer: RadixAttention, page_size: int, summaries: torch.Tensor | None) -> PagedKVCache:
    """`stored` is the layer's part of the pool, whose rows are slots. Nothing is copied."""
    buffers = stored.key(), stored.value()
    if buffers[0].ndim != 3 or getattr(stored.view, "is_quantized_kv_cache", False):
        raise ValueError("kvattn needs SGLang's default layout of the KV cache, in the model's dtype or fp8")
    keys, values = (rows[: len(rows) - len(rows) % page_size].unflatten(0, (-1, page_size)) for rows in buffers)
    scaled, latent = keys.element_size() == 1 and layer.k_scale is not None, keys.data_ptr() == values.data_ptr()
    return PagedKVCache.wrap(
        [keys],
        [keys[..., : layer.v_head_dim] if latent else values],
        k_scales=[layer.k_scale] if scaled else None,
        v_scales=[layer.v_scale] if scaled and not latent else None,
        summaries=None if summaries is None else [summaries],
    )
