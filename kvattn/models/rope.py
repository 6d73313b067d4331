"""One layer's rotary embedding, from each way that a config can state it."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

from kvattn.common import checks
from kvattn.models.family import FULL, ORIGINAL, POSITIONS, ROTATED, SLIDING, UNREAD, LayerConfig, Rule
from kvattn.rotary import Rotary, frequencies

_Rope = dict[str, Any]
_FRACTION = "partial_rotary_factor"
_STRETCHED = ("yarn", "longrope", "llama3")  # these need the length that the model was first trained to
_KINDS = {SLIDING, FULL, "hybrid", "hybrid_sliding"}

# Parts of the rope dicts that families have by default.
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}
YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}


def thetas(sliding: float, full: float, **in_full: Any) -> _Rope:
    return {SLIDING: {"rope_theta": sliding}, FULL: {"rope_theta": full, **in_full}}


def read_rotary(layer: LayerConfig, head_dim: int, max_positions: int | None) -> Rotary | None:
    if not layer.evaluate(layer.family.rotates) or (rope := (layer.family.rope or stated)(layer)) is None:
        return None
    source = _source(layer)
    theta = rope.pop("rope_theta", None)
    theta = layer.require("rope_theta") if theta is None else checks.positive(f"{source}.rope_theta", theta)
    for key in ("factor", _FRACTION, ORIGINAL):
        if rope.get(key) is not None:
            checks.positive(f"{source}.{key}", rope[key])

    if "long_factor" in rope:  # the first Phi-3 checkpoints call LongRoPE "yarn"
        rope["rope_type"] = rope["type"] = "longrope"
    name, dim = _type(rope), layer[ROTATED] or head_dim
    if name == "proportional":
        rope.setdefault(_FRACTION, layer.stated(_FRACTION))
    else:
        dim = _width(layer, rope.pop(_FRACTION, None), dim)
    longest = layer.require(POSITIONS)
    if name in _STRETCHED:
        original = rope[ORIGINAL] = rope.get(ORIGINAL) or longest
        rope["factor"] = rope.get("factor") or longest / original
        if name == "yarn":
            longest = max(longest, int(original * rope["factor"]))
    plain = name == rope.get("type", name) == "default" and rope.keys() <= {"rope_type", "type", ORIGINAL}
    if max_positions is None:
        max_positions = checks.integer(f"config.{layer.name(POSITIONS)}", longest, 1, checks.MAX_CONTEXT)
    checks.integer("max_positions", max_positions, 1, checks.MAX_CONTEXT)
    try:
        rotary = Rotary(
            theta,
            max_positions,
            dim=None if dim == head_dim else dim,
            interleaved=bool(layer.evaluate(layer.family.interleaved)),
            scaling=None if plain else rope,
        )
        frequencies(rotary, head_dim)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{source}: {error}") from None
    return rotary


def score_gain(layer: LayerConfig) -> float:
    """What DeepSeek's YaRN multiplies a whole score by. Only the rest of its gain is on cos and sin."""
    rope = (layer.family.rope or stated)(layer) or {}
    if _type(rope) == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    factor, mscale = (checks.positive(f"{_source(layer)}.{key}", rope.get(key)) for key in ("factor", "mscale_all_dim"))
    return (1 + 0.1 * mscale * math.log(max(factor, 1))) ** 2


def _source(layer: LayerConfig) -> str:
    return "config.rope_scaling" if layer["rope_scaling"] else "config.rope_parameters"


def _width(layer: LayerConfig, fraction: float | None, head_dim: int) -> int:
    """How many channels turn."""
    key, dim = ROTATED if layer[ROTATED] else "head_dim", head_dim
    if _FRACTION in layer.family.keys:
        if layer.family.keys["head_dim"] is UNREAD and (other := layer.stated("head_dim")) not in (None, head_dim):
            raise ValueError(f"config.head_dim is {other}, but the heads of this family then have {head_dim} channels")
        key, dim = _FRACTION, int(head_dim * (fraction or layer[_FRACTION] or 1))
    elif layer["rotary_dim"]:
        key, dim = "rotary_dim", layer["rotary_dim"]
    if dim % 2 or not 0 < dim <= head_dim:
        raise ValueError(f"config.{layer.name(key)} must rotate an even number of {head_dim} channels, got {dim}")
    return dim


def stated(layer: LayerConfig) -> _Rope | None:
    """The usual way: `rope_scaling`, the older key, wins whole. Either may hold a dict for each kind of layer."""
    rope = dict(layer["rope_scaling"] or layer["rope_parameters"] or {})
    if rope.keys() & _KINDS:
        return _of_kind(layer, rope)
    return rope | ({ORIGINAL: layer[ORIGINAL]} if layer[ORIGINAL] and _type(rope) in (*_STRETCHED, "su") else {})


def _type(rope: _Rope) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def _of_kind(layer: LayerConfig, ropes: Mapping[str, Any]) -> _Rope | None:
    if (kind := layer["layer_types"] or FULL) not in ropes:
        raise ValueError(f"config.rope_parameters must have an entry for {kind}, got {sorted(ropes)}")
    if ropes[kind] is None:
        return None
    checks.instance(f"config.rope_parameters.{kind}", ropes[kind], Mapping)
    return dict(ropes[kind])


def local_and_global(scales_both: bool = False) -> Rule:
    """Gemma 3's way: sliding layers have their own theta, and `rope_scaling` adds to the full layers' dict."""

    def read(layer: LayerConfig) -> _Rope:
        ropes, full = layer["rope_parameters"] or {}, layer["layer_types"] == FULL
        if ropes and not ropes.keys() & _KINDS:
            raise ValueError(f"config.rope_parameters must have entries for {SLIDING} and {FULL}, got {sorted(ropes)}")
        rope = _of_kind(layer, {SLIDING: None, FULL: None, **ropes}) or {"rope_type": "default"}
        if full or scales_both:
            rope |= layer["rope_scaling"] or {}
        return {"rope_theta": layer["rope_theta" if full else "rope_local_base_freq"], **rope}

    return read


def sliding_only(layer: LayerConfig) -> _Rope | None:
    """One dict, unless there is one for each kind, is for the sliding layers alone."""
    by_kind = (layer["rope_scaling"] or layer["rope_parameters"] or {}).keys() & _KINDS
    return stated(layer) if by_kind or layer["layer_types"] == SLIDING else None


def fraction_by_kind(layer: LayerConfig) -> _Rope | None:
    """The config's own `partial_rotary_factor` counts only where a kind's dict is scaled, and has none."""
    if (rope := stated(layer)) is not None and _type(rope) != "default":
        rope.setdefault(_FRACTION, layer.stated(_FRACTION) or 1.0)
    return rope


def theta_by_layer(layer: LayerConfig) -> _Rope | None:
    if layer.stated("layer_rope_theta") is None:
        return stated(layer)
    theta = layer["layer_rope_theta"]
    return {**(stated(layer) or {}), "rope_theta": theta} if theta else None


def unless_theta_is_null(layer: LayerConfig) -> _Rope | None:
    rope = stated(layer) or {}
    return None if rope.get("rope_theta", layer["rope_theta"]) is None else rope


def before_a_norm(layer: LayerConfig) -> _Rope:
    rope = stated(layer) or {}
    if layer["use_qk_norm"] and _type(rope) in ("yarn", "longrope"):
        _refuse(f"config asks for {_type(rope)} in a model that undoes its gain with a norm")
    return rope


def ntk_alpha(layer: LayerConfig) -> _Rope | None:
    """What Hunyuan calls dynamic, given `alpha`, is only a larger theta."""
    rope = before_a_norm(layer)
    if _type(rope) != "dynamic" or not rope.get("alpha"):
        return rope
    theta = checks.positive("config.rope_parameters.rope_theta", rope.get("rope_theta") or layer["rope_theta"])
    alpha, dim = checks.positive("config.rope_parameters.alpha", rope["alpha"]), layer.require("head_dim")
    return {"rope_theta": theta * alpha ** (dim / max(dim - 2, 1))}


def without_query_scale(layer: LayerConfig) -> _Rope:
    """Ministral 3 keeps here what its code scales the queries by, which is no part of the rotation."""
    return {
        key: value for key, value in (stated(layer) or {}).items() if key not in ("llama_4_scaling_beta", POSITIONS)
    }


def deepseek_yarn(layer: LayerConfig) -> _Rope:
    """Sarvam's checkpoint has a name of its own for YaRN."""
    rope = stated(layer) or {}
    return rope | {"rope_type": "yarn", "type": "yarn"} if _type(rope) == "deepseek_yarn" else rope


def dbrx(layer: LayerConfig) -> _Rope:
    """Its checkpoints state theta in `attn_config`, where transformers does not look for it."""
    rope = stated(layer) or {}
    theta = rope.get("rope_theta") or layer["rope_theta"]
    if (inner := (layer["attn_config"] or {}).get("rope_theta", theta)) != theta:
        raise ValueError(f"config.attn_config.rope_theta is {inner}, but transformers rotates by {theta}: pass rotary=")
    return rope


def sinusoids(layer: LayerConfig) -> _Rope:
    """A table built into the model's code."""
    if layer["rotary_value"]:
        _refuse("config.rotary_value asks to rotate the values too")
    return {"rope_theta": 1e4}


def backwards(layer: LayerConfig) -> NoReturn:
    _refuse(f"model_type {layer.config['model_type']!r} rotates the opposite way")


def guessed(layer: LayerConfig) -> _Rope | None:
    """For a family that we do not know. It is only taken to have rotary if it states a theta."""
    rope = stated(layer)
    if layer["rope_local_base_freq"] and layer["layer_types"] == SLIDING and not layer["rope_parameters"]:
        return {"rope_theta": layer["rope_local_base_freq"]}
    family = layer.config.get("model_type")
    if family and rope is not None and rope.get("rope_theta") is None and layer.stated("rope_theta") is None:
        raise ValueError(f"config has no rope_theta: pass rotary= for model_type {family!r}, or rotary=None")
    return rope


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"{reason}, which kvattn's rotary cannot: rotate in the model, and pass rotary=None")
