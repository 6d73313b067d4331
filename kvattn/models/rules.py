"""How families work out what their configs do not state. A rule is a function of one layer's config."""

from collections.abc import Callable
from typing import Any, NoReturn

from kvattn.models.family import FULL, HEADS, KV_HEADS, LAYERS, POSITIONS, SLIDING, LayerConfig, Rule

LINEAR, INDEXED = "linear_attention", "indexed_attention"


def full_if(test: Rule, others: str = SLIDING) -> Rule:
    return lambda layer: FULL if test(layer) else others


def every(period: int | str, others: str = SLIDING, first: bool = False) -> Rule:
    """The last layer of each `period` is full, or the first. A string names the key that holds the period."""

    def is_full(layer: LayerConfig) -> bool:
        return (layer.index + (not first)) % (layer.require(period) if isinstance(period, str) else period) == 0

    return full_if(is_full, others)


def cycle(*kinds: str) -> Rule:
    return lambda layer: kinds[layer.index % len(kinds)]


def is_last(layer: LayerConfig) -> bool:
    return layer.index == layer.require(LAYERS) - 1


def is_sliding(layer: LayerConfig) -> bool:
    return bool(layer["layer_types"] == SLIDING)


def has_window(layer: LayerConfig) -> bool:
    switched_on = "use_sliding_window" not in layer.family.keys or layer["use_sliding_window"]
    return bool(switched_on and layer["sliding_window"])


def sliding_or_windowless(layer: LayerConfig) -> bool:
    return is_sliding(layer) or not has_window(layer)


def by_depth(layer: LayerConfig) -> str:
    return SLIDING if has_window(layer) and layer.index >= (layer["max_window_layers"] or 0) else FULL


def qwen2_moe_kind(layer: LayerConfig) -> str:
    shallow = has_window(layer) and layer.index < (layer["max_window_layers"] or 0)
    return SLIDING if shallow and layer.index % 2 == 0 else FULL


def exaone4_kind(layer: LayerConfig) -> str:
    return str(every("sliding_window_pattern")(layer)) if has_window(layer) else FULL


def lfm2_kind(layer: LayerConfig) -> str:
    full = layer["attn_layer_indices"]
    return FULL if full is None or layer.index in full else "conv"


def recurrent_gemma_kind(layer: LayerConfig) -> str:
    return LINEAR if cycle(*layer.require("block_types"))(layer) == "recurrent" else SLIDING


def must_be_stated(layer: LayerConfig) -> NoReturn:
    raise ValueError("config must have layer_types, and does not")


def cohere2_moe_kind(layer: LayerConfig) -> str:
    """The dense layers that come first have a pattern of their own."""
    dense = layer["first_k_dense_replace"] or 0
    if layer.index < dense:
        return str(every("prefix_dense_sliding_window_pattern")(layer))
    return SLIDING if (layer.index - dense + 1) % layer.require("sliding_window_pattern") else FULL


def cohere2_moe_rotates(layer: LayerConfig) -> bool:
    mlp = layer["mlp_layer_types"]
    dense = mlp == "dense" if mlp else layer.index < (layer["first_k_dense_replace"] or 0)
    return is_sliding(layer) or (dense and layer["prefix_dense_sliding_window_pattern"] == 1)


def gemma4_kind(layer: LayerConfig) -> str:
    kinds = layer.stated("layer_types")
    kind = every(6)(layer) if kinds is None else layer.entry("layer_types", kinds)
    return FULL if is_last(layer) else str(kind)


def gemma4_heads(layer: LayerConfig) -> dict[str, int]:
    """What `per_layer_config` was spelled as at first."""
    if "per_layer_config" in layer.config or is_sliding(layer):
        return {}
    kv_heads = layer["attention_k_eq_v"] and layer["num_global_key_value_heads"]
    return {"head_dim": layer["global_head_dim"], **({KV_HEADS: kv_heads} if kv_heads else {})}


def dory_layers(layer: LayerConfig) -> int:
    """Its first configs count each MLP as a layer."""
    return int(layer.stated(LAYERS) or 36) // (2 if "mlp" in (layer.stated("layer_types") or ()) else 1)


def dory_kind(layer: LayerConfig) -> str:
    if (kinds := layer.stated("layer_types")) is None:
        return str(every(4)(layer))
    kind = layer.entry("layer_types", kinds)
    return str(kinds[::2][layer.index] if "mlp" in kinds else kind)


def gpt_neo_kind(layer: LayerConfig) -> str:
    index = layer.index
    for kinds, count in layer["attention_types"] or [[["global", "local"], 12]]:
        if index < len(kinds) * count:
            return {"global": FULL, "local": SLIDING}.get(kind := kinds[index % len(kinds)], kind)
        index -= len(kinds) * count
    raise ValueError(f"config.attention_types must cover layer {layer.index}, and does not")


def nemotron_h_kinds(layer: LayerConfig) -> list[str]:
    letters = {"M": LINEAR, "E": "moe", "*": FULL, "-": "mlp"}
    pattern = layer["hybrid_override_pattern"] or "ME*-"
    return layer.stated("layer_types") or [letters.get(letter, letter) for letter in pattern]


def minimax_m3_kind(layer: LayerConfig) -> str:
    sparse = (layer["sparse_attention_config"] or {}).get("sparse_attention_freq")
    return INDEXED if sparse and layer.entry("layer_types", sparse) else FULL


def periodic(layer: LayerConfig, skipped: int = 0) -> bool:
    return bool((layer.index - skipped) % layer.require("attn_layer_period") == layer["attn_layer_offset"])


def hrm_layers(layer: LayerConfig) -> int:
    """A layer has a cache for each time that it runs. A saved config has counted them already."""
    runs = 1 if layer["num_layers_per_stack"] else layer.require("H_cycles") * (layer.require("L_cycles") + 1)
    return int((layer.stated(LAYERS) or 16) * runs)


def falcon_kv_heads(layer: LayerConfig) -> int | None:
    return layer["num_kv_heads"] if layer["new_decoder_architecture"] or not layer["multi_query"] else 1


def mimo_kv_heads(layer: LayerConfig) -> int:
    return int(layer.stated(KV_HEADS) or 4) * (2 if is_sliding(layer) else 1)


def mimo_window(layer: LayerConfig) -> int:
    """The older key leaves the row's own token out of the count."""
    return int(before + 1 if (before := layer["sliding_window_size"]) else layer.stated("sliding_window") or 129)


def zamba2_positions(layer: LayerConfig) -> int:
    return 16384 if layer["use_long_context"] else int(layer.stated(POSITIONS) or 4096)


def zamba_head_dim(layer: LayerConfig) -> int:
    return int(2 * layer.require("hidden_size") // layer.require(HEADS))


def in_attn_config(key: str, check: Callable[[str, Any], Any], default: Any = None) -> Rule:
    def read(layer: LayerConfig) -> Any:
        value = (layer["attn_config"] or {}).get(key)
        return default if value is None else check(f"config.attn_config.{key}", value)

    return read


def guessed_kind(layer: LayerConfig) -> str:
    if not has_window(layer):
        return FULL
    return str(every("sliding_window_pattern")(layer)) if layer["sliding_window_pattern"] else SLIDING


def guessed_rotates(layer: LayerConfig) -> bool:
    if layer.stated("no_rope_layers"):  # despite its name, 1 marks a layer that has rotary
        return bool(layer["no_rope_layers"])
    interval = layer["no_rope_layer_interval"]
    return not (layer["alibi"] or (interval and (layer.index + 1) % interval == 0))
