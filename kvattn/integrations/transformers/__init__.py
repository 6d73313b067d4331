"""kvattn as a transformers model's attention: `enable(model)`, then `model.generate` as usual.

Importing this also lets a model choose kvattn by name, with `attn_implementation="kvattn"`.
"""

from typing import Any

import transformers
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from kvattn import SummaryDecode, formats
from kvattn.integrations.transformers import attention, cache, hooks, mask, prompt
from kvattn.integrations.versions import warn_if_untested

__all__ = ["enable"]

warn_if_untested("transformers", transformers.__version__, "5.17", "5.27")
AttentionInterface.register(hooks.NAME, attention.attend)
AttentionMaskInterface.register(hooks.NAME, mask.describe)


def enable(model: PreTrainedModel, summary: SummaryDecode | None = None, *, kv_format: str | None = None) -> None:
    """Run the model's attention on kvattn, over a paged cache that grows as needed.

    `summary` turns on summary decode in the layers that have no window or chunks, and `kv_format` is as in
    `AttentionSpec`. Calling this again replaces both, and `model.set_attn_implementation("sdpa")` turns kvattn off.
    A model that kvattn cannot serve raises `ValueError`, here or in its first step.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers PreTrainedModel, got {type(model).__name__}")
    if summary is not None and not isinstance(summary, SummaryDecode):
        raise TypeError(f"summary must be a SummaryDecode, got {type(summary).__name__}")
    formats.check_name(kv_format)
    name, config, modules = type(model).__name__, model.config.get_text_config(), list(model.modules())
    causal = any(getattr(module, "is_causal", False) is True for module in modules)
    if not (causal or any("Attention" in type(module).__name__ for module in modules)):
        raise ValueError(f"{name} has no attention layers")
    if (summary or kv_format) and not (causal or model.can_generate()):
        raise ValueError(f"summary and kv_format are for a decoder's cache, and {name} has no decoder")
    if summary and _every_layer_has_a_window(config):
        raise ValueError(f"summary is for layers without a sliding window, and this {name} has none")

    # An image encoder beside a decoder keeps its own attention.
    parts = {key: part for key in model.config.sub_configs if (part := getattr(model.config, key)) is config}
    if model.config.is_encoder_decoder and "encoder" in model.config.sub_configs:
        parts["encoder"] = model.config.encoder
    model.set_attn_implementation(dict.fromkeys(parts or [""], hooks.NAME))
    # A model within it may hold a copy of the config, which some releases of transformers leave as it was.
    copies = [
        each.config for each in modules if isinstance(each, PreTrainedModel) and type(each.config) is type(config)
    ]
    if any(each._attn_implementation != hooks.NAME for each in (config, *copies)):
        raise ValueError(f"{name} has attention of its own, which transformers cannot replace")
    for module in modules:
        if hasattr(module, "layer_idx") or hasattr(module, "is_causal"):
            hooks.watch(module, config, cache.Enabled(summary, kv_format))
    if summary and model.can_generate():
        prompt.watch(model)


def _every_layer_has_a_window(config: Any) -> bool:
    if kinds := getattr(config, "layer_types", None):
        return set(kinds) <= {"sliding_attention", "chunked_attention"}
    return getattr(config, "sliding_window", None) is not None
