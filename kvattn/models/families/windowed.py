"""Families that mix sliding layers with full ones."""

from kvattn.models import rope
from kvattn.models.family import FULL, KV_HEADS, LAYERS, ORIGINAL, SLIDING, UNREAD, Family, Fixed, Keys, LayerConfig
from kvattn.models.rules import (
    NO_ROPE,
    by_depth,
    cycle,
    every,
    full_if,
    has_window,
    is_last,
    is_sliding,
    sliding_or_windowless,
)


def _qwen2_moe_kind(layer: LayerConfig) -> str:
    shallow = has_window(layer) and layer.index < (layer["max_window_layers"] or 0)
    return SLIDING if shallow and layer.index % 2 == 0 else FULL


def _exaone4_kind(layer: LayerConfig) -> str:
    return str(every("sliding_window_pattern")(layer)) if has_window(layer) else FULL


def _cohere2_moe_kind(layer: LayerConfig) -> str:
    """The dense layers that come first have a pattern of their own."""
    dense = layer["first_k_dense_replace"] or 0
    if layer.index < dense:
        return str(every("prefix_dense_sliding_window_pattern")(layer))
    return SLIDING if (layer.index - dense + 1) % layer.require("sliding_window_pattern") else FULL


def _cohere2_moe_rotates(layer: LayerConfig) -> bool:
    mlp = layer["mlp_layer_types"]
    dense = mlp == "dense" if mlp else layer.index < (layer["first_k_dense_replace"] or 0)
    return is_sliding(layer) or (dense and layer["prefix_dense_sliding_window_pattern"] == 1)


def _gemma4_kind(layer: LayerConfig) -> str:
    kinds = layer.stated("layer_types")
    kind = every(6)(layer) if kinds is None else layer.entry("layer_types", kinds)
    return FULL if is_last(layer) else str(kind)


def _gemma4_heads(layer: LayerConfig) -> dict[str, int]:
    """What `per_layer_config` was spelled as at first."""
    if "per_layer_config" in layer.config or is_sliding(layer):
        return {}
    kv_heads = layer["attention_k_eq_v"] and layer["num_global_key_value_heads"]
    return {"head_dim": layer["global_head_dim"], **({KV_HEADS: kv_heads} if kv_heads else {})}


def _dory_layers(layer: LayerConfig) -> int:
    """Its first configs count each MLP as a layer."""
    return int(layer.stated(LAYERS) or 36) // (2 if "mlp" in (layer.stated("layer_types") or ()) else 1)


def _dory_kind(layer: LayerConfig) -> str:
    if (kinds := layer.stated("layer_types")) is None:
        return str(every(4)(layer))
    kind = layer.entry("layer_types", kinds)
    return str(kinds[::2][layer.index] if "mlp" in kinds else kind)


def _mimo_kv_heads(layer: LayerConfig) -> int:
    return int(layer.stated(KV_HEADS) or 4) * (2 if is_sliding(layer) else 1)


def _mimo_window(layer: LayerConfig) -> int:
    """The older key leaves the row's own token out of the count."""
    return int(before + 1 if (before := layer["sliding_window_size"]) else layer.stated("sliding_window") or 129)


def _smollm3_kind(layer: LayerConfig) -> str:
    return SLIDING if has_window(layer) and not layer["no_rope_layers"] else FULL


_PATTERN, _EVERY = "sliding_window_pattern", "global_attn_every_n_layers"
_CWM = {**rope.LLAMA3, "rope_theta": 1e6, "factor": 16.0}
_GPT_OSS = {**rope.YARN, "factor": 32.0, "truncate": False, ORIGINAL: 4096}
_BY_KIND: Keys = {"partial_rotary_factor": Fixed(1.0), "rope": rope.fraction_by_kind}
_COHERE2: Keys = {"sliding_window": 4096, _PATTERN: 4, "interleaved": True}
_EVERY_4TH: Keys = {_EVERY: 4, "layer_types": every(_EVERY)}
_EXAONE4: Keys = {"sliding_window": 4096, _PATTERN: 4, "layer_types": _exaone4_kind, "rotates": sliding_or_windowless}
_GEMMA2: Keys = {
    "sliding_window": 4096,
    "layer_types": every(2),
    "query_pre_attn_scalar": 256,
    "attn_logit_softcapping": 50.0,
}
_GEMMA3: Keys = {"rope_local_base_freq": 1e4, "rope": rope.local_and_global()}
_GEMMA4: Keys = {
    "attention_multiplier": Fixed(1.0),
    "layer_types": Fixed(_gemma4_kind),
    "rope_parameters": rope.thetas(1e4, 1e6, rope_type="proportional", partial_rotary_factor=0.25),
    "per_layer_config": _gemma4_heads,
    "global_head_dim": 512,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
}
_GRANITE_SWA: Keys = {
    "attention_multiplier": 1.0,
    "sliding_window": 128,
    "layer_types": every(4, first=True),
    "layer_rope_theta": None,
    "rope": rope.theta_by_layer,
}
_QWEN: Keys = {"use_sliding_window": False, "sliding_window": 4096}

# Family(layers, hidden size, heads, positions, ...)
FAMILIES = {
    "afmoe": Family(32, 2048, 16, 16384, head_dim=128, sliding_window=1024, **_EVERY_4TH, rotates=is_sliding),
    "beam": Family(52, 5120, 48, 8192, kv=8, head_dim=128, sliding_window=512,
        layer_types=full_if(lambda layer: layer.index % 6 == 5 or is_last(layer)),
        rope_parameters={SLIDING: {"rope_theta": 1e4}, FULL: None}),
    "cohere2": Family(40, 8192, 64, 8192, **_COHERE2, layer_types=every(_PATTERN), rotates=is_sliding),
    "cohere2_moe": Family(40, 8192, 64, 8192, head_dim=128, **_COHERE2, rope_scaling=UNREAD,
        layer_types=_cohere2_moe_kind, first_k_dense_replace=0, prefix_dense_sliding_window_pattern=1,
        mlp_layer_types=None, rotates=_cohere2_moe_rotates),
    "cohere_compass_text": Family(40, 8192, 64, 8192, sliding_window=4096, layer_types=cycle(FULL)),
    "cwm": Family(64, 6144, 48, 131072, kv=8, head_dim=128, theta=1e6, sliding_window=8192,
        layer_types=every(4, first=True), rope_parameters=_CWM),
    "dory": Family(Fixed(_dory_layers), 2560, 16, 8192, kv=4, head_dim=256, sliding_window=1024,
        layer_types=Fixed(_dory_kind), rope_parameters=rope.thetas(1e4, 1e7)),
    "dots1": Family(62, 4608, 32, 2048, kv=32, sliding_window=4096, max_window_layers=62, layer_types=by_depth),
    "ergo": Family(64, 8192, 64, 524288, kv=8, theta=1e6, head_dim=UNREAD, sliding_window=512, **_EVERY_4TH,
        rope=rope.sliding_only, interleaved=True,
        names={"sliding_window": "local_attention_window sliding_window", _EVERY: "global_attention_every_n_layers"}),
    "exaone4": Family(32, 4096, 32, 2048, kv=32, **_EXAONE4),
    "exaone_moe": Family(32, 4096, 32, 2048, kv=32, **_EXAONE4),
    "flint": Family(49, 2048, 32, 262144, kv=4, head_dim=128, sliding_window=513,
        layer_types=full_if(lambda layer: layer.index < 2 or layer.index % 4 == 1 or is_last(layer)),
        rotates=is_sliding),
    "gemma2": Family(26, 2304, 8, 8192, kv=4, head_dim=256, **_GEMMA2),
    "gemma3_text": Family(26, 2304, 8, 131072, kv=4, head_dim=256, theta=1e6, **_GEMMA3, sliding_window=4096,
        query_pre_attn_scalar=256, sliding_window_pattern=6, layer_types=every(_PATTERN)),
    "gemma3n_text": Family(35, 2048, 8, 32768, kv=2, head_dim=256, theta=1e6, **_GEMMA3, sliding_window=512,
        attention_multiplier=Fixed(1.0), layer_types=every(5)),
    "gemma4_text": Family(30, 2304, 8, 131072, kv=4, head_dim=256, **_GEMMA4, sliding_window=512),
    "gemma4_unified_text": Family(30, 2304, 8, 262144, kv=4, head_dim=256, **_GEMMA4, sliding_window=1024),
    "gpt_oss": Family(36, 2880, 64, 131072, kv=8, head_dim=64, theta=1.5e5, sliding_window=128, layer_types=every(2),
        rope_parameters=_GPT_OSS),
    "granite_swa": Family(24, 2560, 20, 8192, kv=4, **_GRANITE_SWA),
    "granitemoe_swa": Family(32, 4096, 32, 2048, **_GRANITE_SWA),
    "kolibri1": Family(50, 2560, 48, 262144, kv=4, head_dim=128, sliding_window=513, layer_types=every(5),
        rotates=sliding_or_windowless),
    "laguna": Family(40, 2048, 48, 131072, kv=8, head_dim=128, **_BY_KIND, layer_types=cycle(FULL), sliding_window=512,
        num_attention_heads_per_layer=None, rope_parameters=rope.thetas(1e4, 5e5, partial_rotary_factor=0.5)),
    "mellum": Family(28, 2304, 32, 131072, kv=4, head_dim=128, **_BY_KIND, layer_types=cycle(FULL), sliding_window=1024,
        rope_parameters=rope.thetas(1e4, 5e5)),
    "mimo_v2_flash": Family(48, 4096, 64, 131072, kv=Fixed(_mimo_kv_heads), head_dim=192, v_head_dim=128,
        sliding_window=Fixed(_mimo_window), sliding_window_size=None,
        layer_types=full_if(lambda layer: layer.index == 0 or layer.index % 6 == 5), partial_rotary_factor=Fixed(0.334),
        rope=rope.fraction_by_kind, rope_parameters=rope.thetas(1e4, 5e6)),
    "ministral": Family(32, 4096, 32, 131072, kv=8, sliding_window=4096, layer_types=by_depth),
    "modernbert-decoder": Family(22, 768, 12, 8192, theta=1.6e5, kv=UNREAD, head_dim=UNREAD, local_attention=128,
        sliding_window=lambda layer: layer.require("local_attention") // 2, global_attn_every_n_layers=3,
        layer_types=every(_EVERY, first=True), rope_local_base_freq=1e4, rope=rope.local_and_global(scales_both=True),
        names={"rope_theta": "global_rope_theta", "rope_local_base_freq": "local_rope_theta"}),
    "olmo3": Family(32, 4096, 32, 2048, theta=5e5, sliding_window=4096, layer_types=every(4),
        rope_local_base_freq=Fixed(5e5), rope=rope.local_and_global()),
    "qwen2": Family(32, 4096, 32, 32768, kv=32, **_QWEN, max_window_layers=28, layer_types=by_depth),
    "qwen2_moe": Family(24, 2048, 16, 32768, kv=16, **_QWEN, max_window_layers=28, layer_types=_qwen2_moe_kind),
    "qwen3": Family(32, 4096, 32, 32768, kv=32, head_dim=128, **_QWEN, max_window_layers=28, layer_types=by_depth),
    "smollm3": Family(36, 2048, 16, 32768, kv=4, theta=2e6, use_sliding_window=False, sliding_window=None, **NO_ROPE,
        layer_types=_smollm3_kind),
    "vaultgemma": Family(26, 2304, 8, 8192, kv=4, head_dim=256, **_GEMMA2),
}  # fmt: skip
