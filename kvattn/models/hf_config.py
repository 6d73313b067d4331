"""Reads one layer's attention from a Hugging Face config, without importing transformers."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from kvattn.common import checks
from kvattn.models import rules
from kvattn.models.families import FAMILIES
from kvattn.models.families.others import ALIASES, REFUSED, TEXT_DEFAULTS, WRAPPERS
from kvattn.models.families.unknown import UNKNOWN
from kvattn.models.family import CHUNKED, FULL, HEADS, KV_HEADS, RANK, SLIDING, Family, LayerConfig
from kvattn.models.rope import read_rotary

# "attention" is an older spelling, and a hybrid layer has attention beside a recurrence.
_WHOLE, _WINDOWED = (FULL, "attention", "hybrid"), (SLIDING, "hybrid_sliding")
# Refused in a family that does not read them. Where transformers ignores one, the checkpoint's own code does not.
_UNSUPPORTED = {
    RANK: "latent attention (MLA) in a family that is not known to have it",
    "attention_chunk_size": "chunked attention in a family that is not known to have it",
    "dual_chunk_attention_config": "dual chunk attention",
    "use_bidirectional_attention": "a bidirectional variant of a causal model",
}


def spec_arguments(given: Any, index: int, max_positions: int | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments for `AttentionSpec`."""
    config = _language_model(given)
    layer = LayerConfig(config, _family(config), index)
    _refuse_unsupported(layer)
    heads, kv_heads, head_dim = _heads(layer)
    dtype = config.get("dtype") or config.get("torch_dtype") or torch.float32
    arguments = {
        "num_q_heads": heads,
        "num_kv_heads": kv_heads,
        "head_dim": head_dim,
        "value_dim": layer["v_head_dim"],
        "dtype": getattr(torch, dtype.removeprefix("torch."), dtype) if isinstance(dtype, str) else dtype,
        "scale": _scale(layer, head_dim),
        "causal": "is_decoder" not in layer.family.keys or bool(layer["is_decoder"]),
        "window": layer.require("sliding_window") if _slides(layer) else None,
        "chunk": layer.require("attention_chunk_size") if layer["layer_types"] == CHUNKED else None,
        "latent": RANK in layer.family.keys,
        "soft_cap": layer["attn_logit_softcapping"],
        **overrides,
    }
    if "rotary" not in overrides:
        arguments["rotary"] = read_rotary(layer, checks.integer("head_dim", arguments["head_dim"]), max_positions)
    if max_positions is not None and ("rotary" in overrides or arguments["rotary"] is None):
        raise ValueError("max_positions applies to the rotary that the config describes, and none is in use")
    return arguments


def _language_model(given: Any) -> Mapping[str, Any]:
    """The keys of the language model, which a multimodal model keeps under `text_config`."""
    config = _keys("config", given)
    name = _model_type(config)
    if name == "mistral" and "layer_types" in config and not hasattr(given, "to_dict"):
        return {**config, "model_type": "ministral"}  # as AutoConfig loads such a file
    if config.get("text_config") is None:
        return _flat(config, name) if name in WRAPPERS else config
    text = {**TEXT_DEFAULTS.get(name, {}), **_keys("config.text_config", config["text_config"])}
    name = _model_type(text) or name
    dtype = next(filter(None, (keys.get(key) for keys in (text, config) for key in ("dtype", "torch_dtype"))), None)
    return {**text, "model_type": WRAPPERS.get(name, name), "dtype": dtype}


def _flat(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """The first checkpoints of some multimodal models have the language model's keys at the top."""
    text = {**config, "model_type": WRAPPERS[name]}
    family = _model_type(text)
    if HEADS not in config:
        raise ValueError(f"config must have text_config for model_type {name!r}, and does not")
    if name != "fuyu":  # the only one whose keys transformers looks for there
        warnings.warn(f"config has no text_config, so it is read as {family!r}: check the spec", stacklevel=5)
    return text


def _keys(name: str, given: Any) -> Mapping[str, Any]:
    keys = given.to_dict() if hasattr(given, "to_dict") else given
    keys = keys if isinstance(keys, Mapping) else getattr(keys, "__dict__", None)
    if keys is None:
        raise TypeError(f"{name} must be a transformers config or a dict, got {type(given).__name__}")
    return keys


def _model_type(config: Mapping[str, Any]) -> str:
    """Empty if there is none. Raises for a family that we refuse."""
    checks.instance("config.model_type", name := config.get("model_type") or "", str)
    if name in REFUSED:
        raise ValueError(f"model_type {name!r} has {REFUSED[name]}, which kvattn does not serve")
    return ALIASES.get(name, name)


def _family(config: Mapping[str, Any]) -> Family:
    if (name := _model_type(config)) in FAMILIES:
        return FAMILIES[name]
    if name:
        warnings.warn(f"model_type {name!r} is new to kvattn, so it is read as a Llama: check the spec", stacklevel=4)
    elif foreign := [key for key in UNKNOWN.keys if key not in FAMILIES["llama"].keys and config.get(key) is not None]:
        warnings.warn(
            f"config has no model_type, so it is read as a Llama with {foreign}: check the spec", stacklevel=4
        )
    return UNKNOWN


def _refuse_unsupported(layer: LayerConfig) -> None:
    for key, feature in _UNSUPPORTED.items():
        # With "vision", text stays causal, and only images do not.
        if key not in layer.family.keys and layer.config.get(key) and layer.config[key] != "vision":
            raise ValueError(f"config.{key} asks for {feature}, which kvattn does not serve")
    if layer.config.get("is_causal") is False:
        raise ValueError("config.is_causal asks for a bidirectional variant of a causal model: build its spec yourself")
    if layer.config.get("skip"):
        raise ValueError(f"config.per_layer_config skips {layer.config['skip']} in layer {layer.index}")
    chunked = [CHUNKED] if "attention_chunk_size" in layer.family.keys else []
    if (kind := layer["layer_types"]) not in (None, *_WHOLE, *_WINDOWED, *chunked):
        raise ValueError(f"layer {layer.index} must be {FULL} or {SLIDING} in config.layer_types, got {kind}")


def _heads(layer: LayerConfig) -> tuple[int, int, int]:
    heads = layer["num_attention_heads_per_layer"] or layer.require(HEADS)
    if heads % (kv_heads := layer[KV_HEADS] or heads):
        raise ValueError(f"config.{layer.name(KV_HEADS)} must divide {layer.name(HEADS)} ({heads}), got {kv_heads}")
    if head_dim := layer["head_dim"]:
        return heads, kv_heads, head_dim
    head_dim = layer.require("hidden_size") // layer.require(HEADS)
    name = f"config.{layer.name('hidden_size')} / {layer.name(HEADS)}"
    return heads, kv_heads, checks.integer(name, head_dim, 1, checks.MAX_HEAD_DIM)


def _scale(layer: LayerConfig, head_dim: int) -> float | None:
    scale = layer["attention_multiplier"]
    if scalar := layer["query_pre_attn_scalar"]:
        scale = scalar**-0.5
    if "scale_attn_weights" in layer.family.keys and not layer["scale_attn_weights"]:
        scale = 1.0
    if layer["scale_attn_by_inverse_layer_idx"]:
        scale = (scale or head_dim**-0.5) / (layer.index + 1)
    return scale


def _slides(layer: LayerConfig) -> bool:
    if layer.family.slides:
        return bool(layer.family.slides(layer))
    return layer["layer_types"] in _WINDOWED if "layer_types" in layer.family.keys else rules.has_window(layer)
