"""kvattn as a transformers model's attention: `enable(model)`, then `model.generate` as usual."""

from typing import Any

import torch
import transformers
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedModel

from kvattn import SummaryDecode
from kvattn.integrations.transformers import attention, cache, mask, prompt
from kvattn.integrations.versions import warn_if_untested

__all__ = ["enable"]

_NAME = "kvattn"


def enable(model: PreTrainedModel, summary: SummaryDecode | None = None) -> None:
    """Run the decoder's attention on kvattn, over a paged cache that grows as needed.

    `summary` turns on summary decode in the layers that have no sliding window. Calling this again replaces it,
    and `model.set_attn_implementation("sdpa")` turns kvattn off. A model that kvattn cannot serve raises
    `ValueError`, here or in its first step.
    """
    warn_if_untested("transformers", transformers.__version__, "5.17", "5.25")
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers PreTrainedModel, got {type(model).__name__}")
    if summary is not None and not isinstance(summary, SummaryDecode):
        raise TypeError(f"summary must be a SummaryDecode, got {type(summary).__name__}")
    name, config = type(model).__name__, model.config.get_text_config()
    if model.config.is_encoder_decoder or not model.can_generate():
        raise ValueError(f"model must be a decoder that can generate, got {name}")
    if summary and _every_layer_has_a_window(config):
        raise ValueError(f"summary is for layers without a sliding window, and this {name} has none")

    AttentionInterface.register(_NAME, attention.attend)
    AttentionMaskInterface.register(_NAME, mask.describe)
    parts = [key for key in model.config.sub_configs if getattr(model.config, key) is config]
    model.set_attn_implementation(dict.fromkeys(parts or [""], _NAME))  # an image encoder keeps its own
    if config._attn_implementation != _NAME:
        raise ValueError(f"{name} has attention of its own, which transformers cannot replace")
    for module in model.modules():
        if hasattr(module, "layer_idx"):
            if not hasattr(module, "_kvattn"):
                module.register_forward_pre_hook(_use_pages, with_kwargs=True)
            module._kvattn = config, summary
    if summary:
        prompt.watch(model)


def _use_pages(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The cache's argument has had several names, so it is found by its type."""
    config, summary = vars(module)["_kvattn"]
    if config._attn_implementation == _NAME:
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Cache):
                cache.adopt(argument, summary)


def _every_layer_has_a_window(config: Any) -> bool:
    if kinds := getattr(config, "layer_types", None):
        return set(kinds) == {"sliding_attention"}
    return getattr(config, "sliding_window", None) is not None
