"""Reads one layer's attention from a Hugging Face config, without importing transformers."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from kvattn.common import checks
from kvattn.rotary import Rotary

_Config = Mapping[str, Any]
_SLIDING, _FULL = "sliding_attention", "full_attention"
_KV_HEADS, _ORIGINAL = "num_key_value_heads", "original_max_position_embeddings"

# What each architecture's code assumes where its config.json may be silent. The keys that begin with
# an underscore are ours. `_period` n means that every n-th layer is full, and the others slide.
_GEMMA = {_KV_HEADS: 4, "head_dim": 256, "query_pre_attn_scalar": 256}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096}
_FAMILIES: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("llama", "olmo2", "phi3")},
    "granite": {"attention_multiplier": 1.0},
    "starcoder2": {_KV_HEADS: 2},
    **{name: {_KV_HEADS: 8, "sliding_window": 4096} for name in ("mistral", "ministral")},
    "qwen2": {**_QWEN, _KV_HEADS: 32},
    "qwen3": {**_QWEN, _KV_HEADS: 32, "head_dim": 128},
    "qwen3_moe": {**_QWEN, _KV_HEADS: 4},
    "mixtral": {_KV_HEADS: 8, "rope_theta": 1e6},
    "smollm3": {_KV_HEADS: 4, "use_sliding_window": False, "rope_theta": 2e6, "no_rope_layer_interval": 4},
    "gemma": {_KV_HEADS: 16, "head_dim": 256},
    "gemma2": {**_GEMMA, "_period": 2, "sliding_window": 4096, "attn_logit_softcapping": 50.0},
    "gemma3_text": {
        **_GEMMA,
        "_period": 6,
        "sliding_window": 4096,
        "num_attention_heads": 8,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    "gpt_oss": {
        _KV_HEADS: 8,
        "head_dim": 64,
        "_period": 2,
        "sliding_window": 128,
        "rope_theta": 150000.0,
        "_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
            _ORIGINAL: 4096,
        },
    },
    "cohere": {"_interleaved": True, "rope_theta": 500000.0},
    "cohere2": {"_interleaved": True, "_period": 4, "sliding_window": 4096, "_rotary": _SLIDING},
    "glm4": {_KV_HEADS: 2, "head_dim": 128, "_interleaved": True, "partial_rotary_factor": 0.5},
    "phi": {"partial_rotary_factor": 0.5},
    "gpt_neox": {"partial_rotary_factor": 0.25},
    "stablelm": {_KV_HEADS: 32, "partial_rotary_factor": 0.25},
    "gpt2": {"_rotary": None},
}
_OLD_NAMES = {
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "rotary_pct": "partial_rotary_factor",
    "rotary_emb_base": "rope_theta",
    "torch_dtype": "dtype",
    "sliding_window_pattern": "_period",
}
_UNSUPPORTED = {
    "kv_lora_rank": "latent attention (MLA)",
    "attention_chunk_size": "chunked attention",
    "dual_chunk_attention_config": "dual chunk attention",
    "use_bidirectional_attention": "a bidirectional variant of a causal model",
    "scale_attn_by_inverse_layer_idx": "a scale that depends on the layer",
}


def spec_arguments(given: Any, layer: int, max_positions: int | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments for `AttentionSpec`."""
    config = _read(given)
    checks.integer("layer", layer, 0, config.get("num_hidden_layers", checks.MAX_PAGES) - 1)
    kind = _layer_kind(config, layer)
    heads = _require(config, "num_attention_heads")
    dtype = config.get("dtype") or torch.float32
    scale = config.get("attention_multiplier") if config.get("scale_attn_weights", True) else 1.0
    if config.get("query_pre_attn_scalar"):
        scale = config["query_pre_attn_scalar"] ** -0.5
    arguments = {
        "num_q_heads": heads,
        "num_kv_heads": config.get(_KV_HEADS) or heads,
        "head_dim": config.get("head_dim") or _require(config, "hidden_size") // heads,
        "dtype": getattr(torch, dtype.removeprefix("torch."), dtype) if isinstance(dtype, str) else dtype,
        "scale": scale,
        "window": _require(config, "sliding_window") if kind == _SLIDING else None,
        "soft_cap": config.get("attn_logit_softcapping"),
        **overrides,
    }
    if "rotary" not in overrides:
        arguments["rotary"] = _rotary(config, layer, kind, arguments["head_dim"], max_positions)
    if max_positions is not None and ("rotary" in overrides or arguments["rotary"] is None):
        raise ValueError("max_positions applies to the rotary that the config describes, and none is in use")
    return arguments


def _read(given: Any) -> _Config:
    """The language model's settings, in today's names, with its architecture's defaults filled in."""
    config = given.to_dict() if hasattr(given, "to_dict") else getattr(given, "__dict__", given)
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a transformers config or a dict, got {type(given).__name__}")
    if isinstance(text := config.get("text_config"), Mapping):
        outer = {"dtype": config.get("dtype") or config.get("torch_dtype")}
        config = {**outer, **{key: value for key, value in text.items() if value is not None or key not in outer}}
    renamed = {new: config[old] for old, new in _OLD_NAMES.items() if config.get(old) is not None}
    for key, feature in _UNSUPPORTED.items():
        if config.get(key):
            raise ValueError(f"config.{key} asks for {feature}, which kvattn does not serve")
    if config.get("is_causal") is False:
        raise ValueError("config.is_causal asks for a bidirectional variant of a causal model: build its spec yourself")
    family = config.get("model_type") or "llama"
    if family not in _FAMILIES:
        warnings.warn(f"model_type {family!r} is new to kvattn, so it is read as a Llama: check the spec", stacklevel=4)
    return {
        **_FAMILIES.get(family, {}),
        **config,
        **{key: value for key, value in renamed.items() if not config.get(key)},
    }


def _require(config: _Config, key: str) -> Any:
    if config.get(key) is None:
        raise ValueError(f"config must have {key}, and does not")
    return config[key]


def _layer_kind(config: _Config, layer: int) -> str:
    if config.get("layer_types"):
        if (kind := config["layer_types"][layer]) not in (_SLIDING, _FULL):
            raise ValueError(f"layer {layer} must be {_FULL} or {_SLIDING}, got {kind}")
        return str(kind)
    if not config.get("sliding_window") or config.get("use_sliding_window") is False:
        return _FULL
    if config.get("model_type") == "smollm3":
        return _SLIDING if _skips_rotary(config, layer) else _FULL
    if "_period" in config:
        return _SLIDING if (layer + 1) % config["_period"] else _FULL
    by_depth = config.get("model_type") in ("qwen2", "qwen3")
    return _FULL if by_depth and layer < config.get("max_window_layers", 28) else _SLIDING


def _skips_rotary(config: _Config, layer: int) -> bool:
    if flags := config.get("no_rope_layers"):  # despite its name, 1 marks a layer that has rotary
        return not flags[layer]
    interval = config.get("no_rope_layer_interval")
    return bool(interval and (layer + 1) % interval == 0)


def _rotary(config: _Config, layer: int, kind: str, head_dim: int, max_positions: int | None) -> Rotary | None:
    if config.get("_rotary", kind) != kind or _skips_rotary(config, layer) or config.get("alibi"):
        return None
    rope = dict(config.get("rope_parameters") or config.get("rope_scaling") or config.get("_scaling") or {})
    if _SLIDING in rope or _FULL in rope:
        rope = dict(rope[kind])
    elif kind == _SLIDING and "rope_local_base_freq" in config:
        rope = {"rope_theta": config["rope_local_base_freq"]}
    theta = rope.pop("rope_theta", None) or config.get("rope_theta")
    if theta is None and (config.get("model_type") or "llama") not in _FAMILIES:
        raise ValueError(
            f"config has no rope_theta: pass rotary= for model_type {config['model_type']!r}, or rotary=None"
        )
    dim = int(head_dim * (rope.pop("partial_rotary_factor", None) or config.get("partial_rotary_factor") or 1))

    longest = _require(config, "max_position_embeddings")
    name = rope.get("rope_type") or rope.get("type") or "default"
    if "long_factor" in rope:  # the first Phi-3 checkpoints call LongRoPE "yarn"
        name = rope["rope_type"] = rope["type"] = "longrope"
    if name in ("yarn", "longrope", "llama3"):
        original = rope[_ORIGINAL] = config.get(_ORIGINAL) or rope.get(_ORIGINAL) or longest
        rope["factor"] = rope.get("factor") or longest / original
        if name == "yarn":
            longest = max(longest, int(original * rope["factor"]))
    plain = name == "default" and rope.keys() <= {"rope_type", "type", _ORIGINAL}
    return Rotary(
        theta or 10000.0,
        longest if max_positions is None else max_positions,
        dim=None if dim == head_dim else dim,
        interleaved=config.get("_interleaved", False),
        scaling=None if plain else rope,
    )
