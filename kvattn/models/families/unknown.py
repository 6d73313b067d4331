"""A family that we have never heard of: a Llama with no sizes of its own, and the keys that many families share."""

from kvattn.models import rope
from kvattn.models.families.early import GPT2_NAMES, NEOX_NAMES
from kvattn.models.family import FULL, SLIDING, Family, LayerConfig
from kvattn.models.rules import every, has_window


def _kind(layer: LayerConfig) -> str:
    if not has_window(layer):
        return FULL
    return str(every("sliding_window_pattern")(layer)) if layer["sliding_window_pattern"] else SLIDING


def _rotates(layer: LayerConfig) -> bool:
    if layer.stated("no_rope_layers"):  # despite its name, 1 marks a layer that has rotary
        return bool(layer["no_rope_layers"])
    interval = layer["no_rope_layer_interval"]
    return not (layer["alibi"] or (interval and (layer.index + 1) % interval == 0))


UNKNOWN = Family(None, None, None, None,
    sliding_window=None, sliding_window_pattern=None, use_sliding_window=True, layer_types=_kind,
    attention_multiplier=None, query_pre_attn_scalar=None, attn_logit_softcapping=None,
    scale_attn_weights=True, scale_attn_by_inverse_layer_idx=None,
    no_rope_layers=None, no_rope_layer_interval=None, alibi=None, rotates=_rotates,
    partial_rotary_factor=None, rope_local_base_freq=None, rope=rope.guessed,
    names=GPT2_NAMES | {key: f"{key} {old}" for key, old in NEOX_NAMES.items()})  # fmt: skip
