"""Families that mix attention with other layers: recurrences, convolutions, or attention that kvattn does not serve."""

from typing import NoReturn

from kvattn.common import checks
from kvattn.models import rope
from kvattn.models.family import CHUNKED, FULL, HEADS, POSITIONS, SLIDING, UNREAD, Family, Fixed, Keys, LayerConfig
from kvattn.models.rules import INDEXED, LINEAR, NO_ROPE, cycle, every, full_if, has_window, is_last, is_sliding


def _bamba_kind(layer: LayerConfig) -> str:
    return FULL if layer.index in (layer["attn_layer_indices"] or ()) else LINEAR


def _lfm2_kind(layer: LayerConfig) -> str:
    full = layer["attn_layer_indices"]
    return FULL if full is None or layer.index in full else "conv"


def _must_be_stated(layer: LayerConfig) -> NoReturn:
    raise ValueError("config must have layer_types, and does not")


def _lfm3_kind(layer: LayerConfig) -> str:
    return str(cycle(SLIDING, "conv", FULL, "conv")(layer)) if layer.index else "conv"


def _llama4_kind(layer: LayerConfig) -> str:
    return CHUNKED if layer["no_rope_layers"] and layer["attention_chunk_size"] else FULL


def _minimax_m3_kind(layer: LayerConfig) -> str:
    sparse = (layer["sparse_attention_config"] or {}).get("sparse_attention_freq")
    return INDEXED if sparse and layer.entry("layer_types", sparse) else FULL


def _mllama_kind(layer: LayerConfig) -> str:
    return "cross_attention" if layer.index in layer["cross_attention_layers"] else FULL


def _nemotron_h_kinds(layer: LayerConfig) -> list[str]:
    letters = {"M": LINEAR, "E": "moe", "*": FULL, "-": "mlp"}
    pattern = layer["hybrid_override_pattern"] or "ME*-"
    return layer.stated("layer_types") or [letters.get(letter, letter) for letter in pattern]


def _olmo_hybrid_kind(layer: LayerConfig) -> str:
    return FULL if layer.index % 4 == 3 or (layer.index < 3 and is_last(layer)) else LINEAR


def _recurrent_gemma_kind(layer: LayerConfig) -> str:
    return LINEAR if cycle(*layer.require("block_types"))(layer) == "recurrent" else SLIDING


def _periodic(layer: LayerConfig, skipped: int = 0) -> bool:
    return bool((layer.index - skipped) % layer.require("attn_layer_period") == layer["attn_layer_offset"])


def _zamba_kind(layer: LayerConfig) -> str:
    return FULL if layer.index == 2 or (layer.index > 2 and _periodic(layer, 3)) else LINEAR


def _zamba_head_dim(layer: LayerConfig) -> int:
    return int(2 * layer.require("hidden_size") // layer.require(HEADS))


def _zamba2_positions(layer: LayerConfig) -> int:
    return 16384 if layer["use_long_context"] else int(layer.stated(POSITIONS) or 4096)


_BLOCK_TYPES = {"layer_types": "layers_block_type layer_types"}
_QWEN3_NEXT: Keys = {
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "layer_types": every("full_attention_interval", LINEAR),
}
_ZAMBA: Keys = {
    "head_dim": _zamba_head_dim,
    "query_pre_attn_scalar": Fixed(lambda layer: layer["head_dim"] / 2),
    "names": {**_BLOCK_TYPES, "head_dim": "head_dim attention_head_dim"},
}
_ZAYA = {
    "hybrid": {"rope_theta": 5e6, "partial_rotary_factor": 0.5},
    "hybrid_sliding": {"rope_theta": 1e4, "partial_rotary_factor": 0.5},
}

# Family(layers, hidden size, heads, positions, ...)
FAMILIES = {
    "bamba": Family(32, 4096, 32, 262144, kv=8, partial_rotary_factor=Fixed(0.5), attn_layer_indices=None,
        layer_types=Fixed(_bamba_kind)),
    "falcon_h1": Family(32, 4096, 32, 8192, kv=8),
    "granitemoehybrid": Family(32, 4096, 32, 2048, attention_multiplier=1.0, layer_types=cycle(LINEAR),
        position_embedding_type=None, rotates=lambda layer: layer["position_embedding_type"] == "rope",
        names=_BLOCK_TYPES),
    "jamba": Family(32, 4096, 32, 262144, kv=8, attn_layer_period=8, attn_layer_offset=4,
        layer_types=Fixed(full_if(_periodic, LINEAR)), rotates=False),
    "kolibri1_1": Family(50, 2560, 48, 262144, kv=4, head_dim=128, sliding_window=513,
        layer_types=cycle(*[SLIDING] * 4, INDEXED)),
    "lara_mini": Family(34, 1024, 16, 131072, kv=4, head_dim=128, sliding_window=512,
        layer_types=cycle(LINEAR, SLIDING, LINEAR, FULL, SLIDING), rotates=is_sliding),
    "lfm2": Family(32, 2560, 32, 128000, kv=8, theta=1e6, attn_layer_indices=None, layer_types=_lfm2_kind,
        names={"attn_layer_indices": "full_attn_idxs"}),
    "lfm2_moe": Family(32, 2048, 32, 128000, kv=8, theta=1e6, layer_types=_must_be_stated),
    "lfm3": Family(24, 2048, 16, 128000, kv=4, head_dim=128, theta=1e6, sliding_window=256, layer_types=_lfm3_kind,
        rope_parameters=rope.thetas(1e4, 1e6, rope_type="proportional", partial_rotary_factor=0.5)),
    "llama4_text": Family(48, 5120, 40, 131072, kv=8, head_dim=128, theta=5e5, attention_chunk_size=8192, **NO_ROPE,
        layer_types=_llama4_kind, use_qk_norm=True, rope=rope.before_a_norm, interleaved=True),
    "minimax": Family(32, 4096, 32, 131072, kv=8, theta=1e6, sliding_window=None, layer_types=cycle(FULL, LINEAR),
        slides=has_window),
    "minimax_m3_vl_text": Family(60, 6144, 64, 524288, kv=4, head_dim=128, theta=5e6, partial_rotary_factor=1.0,
        sparse_attention_config=None, layer_types=_minimax_m3_kind),
    "mllama_text_model": Family(40, 4096, 32, 131072, kv=8, theta=5e5, head_dim=UNREAD,
        cross_attention_layers=lambda layer: range(3, 39, 5), layer_types=Fixed(_mllama_kind)),
    "nemotron_h": Family(Fixed(lambda layer: len(_nemotron_h_kinds(layer))), 4096, 32, 4096, kv=8, head_dim=128,
        hybrid_override_pattern=None, layer_types=Fixed(lambda layer: _nemotron_h_kinds(layer)[layer.index]),
        rotates=False, names=_BLOCK_TYPES),
    "olmo_hybrid": Family(32, 3840, 30, 65536, layer_types=_olmo_hybrid_kind, rope=rope.unless_theta_is_null),
    "qwen3_5_moe_text": Family(40, 2048, 16, 32768, kv=2, head_dim=256, **_QWEN3_NEXT),
    "qwen3_5_text": Family(32, 4096, 16, 32768, kv=4, head_dim=256, **_QWEN3_NEXT),
    "qwen3_next": Family(48, 2048, 16, 32768, kv=2, head_dim=256, **_QWEN3_NEXT),
    "recurrent_gemma": Family(26, 2560, 10, checks.MAX_CONTEXT, sliding_window=2048, partial_rotary_factor=0.5,
        block_types=("recurrent", "recurrent", "attention"), layer_types=Fixed(_recurrent_gemma_kind),
        names={"sliding_window": "sliding_window attention_window_size"}),
    "zamba": Family(76, 3712, 16, 4096, kv=16, **_ZAMBA, attn_layer_period=6, attn_layer_offset=4,
        layer_types=_zamba_kind, rotates=False),
    "zamba2": Family(54, 2560, 32, Fixed(_zamba2_positions), **_ZAMBA,
        layer_types=full_if(lambda layer: layer.index in (*range(6, 43, 6), 47, 51), LINEAR), use_long_context=False,
        use_mem_rope=False, rotates=lambda layer: layer["use_mem_rope"]),
    "zaya": Family(40, 2048, 8, 131072, kv=2, head_dim=128, sliding_window=None, layer_types=cycle("hybrid"),
        partial_rotary_factor=Fixed(1.0), rope=rope.fraction_by_kind, rope_parameters=_ZAYA),
}  # fmt: skip
