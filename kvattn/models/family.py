"""What a family's entry holds, and one layer's view of a config through it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvattn.common import checks

SLIDING, FULL, CHUNKED = "sliding_attention", "full_attention", "chunked_attention"
LAYERS, HEADS, KV_HEADS = "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
POSITIONS, ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"
RANK, ROTATED = "kv_lora_rank", "qk_rope_head_dim"  # the two parts of a latent row

Keys = dict[str, Any]
Rule = Callable[["LayerConfig"], Any]


@dataclass(frozen=True)
class Fixed:
    """Stands in place of a default where the model's code goes by this value or rule, whatever the key says."""

    value: Any


UNREAD = Fixed(None)


class Family:
    """The keys that one `model_type`'s code reads, each with its default: a value, or a rule of the layer.

    Every family has the keys of a Llama. `kv` is short for `num_key_value_heads`, and `theta` for `rope_theta`.

    Args:
        names: For a key, the spellings that the family takes for it. The first that is stated wins.
        slides: Whether a layer has the window. By default, as its `layer_types` says; with no such key, all do.
        rope: A layer's rope dict, where the family has its own way to it.
        rotates: Whether a layer has rotary.
        interleaved: Whether rotary pairs neighbouring channels.
    """

    def __init__(
        self,
        layers: Any,
        hidden: Any,
        heads: Any,
        positions: Any,
        *,
        kv: Any = None,
        theta: Any = 1e4,
        names: Mapping[str, str] | None = None,
        slides: Rule | None = None,
        rope: Rule | None = None,
        rotates: Rule | bool = True,
        interleaved: Rule | bool = False,
        **keys: Any,
    ) -> None:
        sizes = {LAYERS: layers, "hidden_size": hidden, HEADS: heads, KV_HEADS: kv, POSITIONS: positions}
        optional = dict.fromkeys(("head_dim", "rope_parameters", "rope_scaling", ORIGINAL, "per_layer_config"))
        self.keys = {**sizes, **optional, "rope_theta": theta, **keys}
        self.names = {key: spellings.split() for key, spellings in (names or {}).items()}
        self.slides, self.rope, self.rotates, self.interleaved = slides, rope, rotates, interleaved


class LayerConfig:
    """`layer[key]` is a key's value for one layer: as stated, else the default, and None if the family ignores it.

    A value is checked when it is read, so damage to a key that does not matter is no error.
    """

    def __init__(self, config: Mapping[str, Any], family: Family, index: int) -> None:
        self.config, self.family = config, family
        self.index = checks.integer("layer", index, 0, (self[LAYERS] or checks.MAX_PAGES) - 1)
        self.config = {**config, **(self["per_layer_config"] or {})}

    def __getitem__(self, key: str) -> Any:
        default = self.family.keys.get(key, UNREAD)
        if isinstance(default, Fixed):
            return self.evaluate(default.value)
        if (value := self.stated(key)) is not None:
            return self.entry(key, value)
        switched_off = self.name(key) in self.config and not callable(default) and key != "rope_parameters"
        return None if switched_off else self.evaluate(default)

    def require(self, key: str) -> Any:
        if not (value := self[key]):
            raise ValueError(f"config must have {self.name(key)}, and " + ("it is 0" if value == 0 else "does not"))
        return value

    def evaluate(self, rule: Any) -> Any:
        return rule(self) if callable(rule) else rule

    def name(self, key: str) -> str:
        """The key as this config spells it."""
        spellings = self.family.names.get(key, [key])
        present = [name for name in spellings if name in self.config]
        return next((name for name in present if self.config[name] is not None), (present or spellings)[0])

    def stated(self, key: str) -> Any:
        """The whole of what the config says, checked, or None."""
        value = self.config.get(name := self.name(key))
        if value is None or (key == "no_rope_layers" and value == []):  # as Llama 4's checkpoints leave it
            return None
        _CHECKS[key](f"config.{name}", value)
        return value

    def entry(self, key: str, value: Any) -> Any:
        """This layer's share of a stated value."""
        if key == "per_layer_config":
            return {int(index): keys for index, keys in value.items()}.get(self.index)
        if key not in _ONE_A_LAYER:
            return value
        if len(value) < (layers := max(self.stated(LAYERS) or 0, self.index + 1)):
            raise ValueError(
                f"config.{self.name(key)} must have an entry for each of {layers} layers, got {len(value)}"
            )
        return value[self.index]


_Check = Callable[[str, Any], object]


def _list_of(check: _Check) -> _Check:
    def check_list(name: str, value: Any) -> None:
        if isinstance(value, str) or not isinstance(value, Sequence):
            raise TypeError(f"{name} must be a list, got {value!r}")
        for index, item in enumerate(value):
            check(f"{name}[{index}]", item)

    return check_list


def _flag(name: str, value: Any) -> None:
    if value not in (False, True):
        raise TypeError(f"{name} must be true or false, got {value!r}")


def _overrides(name: str, value: Any) -> None:
    checks.instance(name, value, Mapping)
    for index, keys in value.items():
        if not str(index).isdecimal():
            raise ValueError(f"{name} must be keyed by layer number, got {index!r}")
        checks.instance(f"{name}[{index!r}]", keys, Mapping)


def _attention_types(name: str, value: Any) -> None:
    if not isinstance(value, Sequence) or len(value) != 2:
        raise TypeError(f"{name} must be a list of kinds and a count, got {value!r}")
    _list_of(_text)(name, value[0])
    _count(name, value[1])


def _linear_attn_config(name: str, value: Any) -> None:
    checks.instance(name, value, Mapping)
    _list_of(_count)(f"{name}.full_attn_layers", value.get("full_attn_layers", []))


_count = partial(checks.integer, low=0)
_text = partial(checks.instance, kind=str)
_ONE_A_LAYER: dict[str, _Check] = {
    "layer_types": _text,
    "mlp_layer_types": _text,
    "no_rope_layers": _flag,
    "layer_rope_theta": lambda name, value: value in (0, None) or checks.positive(name, value),
    "num_attention_heads_per_layer": checks.integer,
}
_KEYS: list[tuple[_Check, str]] = [
    (partial(checks.integer, high=checks.MAX_HEADS), f"{HEADS} {KV_HEADS} num_kv_heads num_global_key_value_heads"),
    (partial(checks.integer, high=checks.MAX_HEAD_DIM), "head_dim v_head_dim global_head_dim rotary_dim"),
    (partial(checks.integer, high=checks.MAX_HEAD_DIM), f"{RANK} qk_nope_head_dim"),
    (partial(checks.integer, high=checks.MAX_TAIL), ROTATED),
    (checks.integer, f"{LAYERS} hidden_size {POSITIONS} {ORIGINAL} sliding_window_size"),
    (checks.integer, "sliding_window_pattern prefix_dense_sliding_window_pattern no_rope_layer_interval"),
    (checks.integer, "full_attention_interval global_attn_every_n_layers attn_layer_period"),
    (checks.integer, "num_layers_per_stack H_cycles L_cycles attention_chunk_size layer_group_size num_layers"),
    (_count, "sliding_window local_attention max_window_layers first_k_dense_replace attn_layer_offset"),
    (checks.positive, "rope_theta rope_local_base_freq partial_rotary_factor"),
    (checks.positive, "attention_multiplier query_pre_attn_scalar attn_logit_softcapping"),
    (_flag, "use_sliding_window scale_attn_weights scale_attn_by_inverse_layer_idx is_decoder alibi rotary_value"),
    (_flag, "multi_query new_decoder_architecture attention_k_eq_v use_mem_rope use_long_context use_qk_norm"),
    (_flag, "rope_interleave"),
    (_text, "position_embedding_type hybrid_override_pattern attention_type"),
    (partial(checks.instance, kind=Mapping), "rope_parameters rope_scaling attn_config sparse_attention_config"),
    (_list_of(_count), "attn_layer_indices cross_attention_layers"),
    (_list_of(_text), "block_types"),
    (_list_of(_attention_types), "attention_types"),
    (_linear_attn_config, "linear_attn_config"),
    (_overrides, "per_layer_config"),
]
_CHECKS = {key: check for check, keys in _KEYS for key in keys.split()}
_CHECKS |= {key: _list_of(check) for key, check in _ONE_A_LAYER.items()}
