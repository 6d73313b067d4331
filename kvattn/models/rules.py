"""How families work out what their configs do not state. A rule is a function of one layer's config."""

from kvattn.models.family import FULL, LAYERS, SLIDING, Keys, LayerConfig, Rule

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


# Despite its name, `no_rope_layers` holds 1 for a layer that has rotary.
NO_ROPE: Keys = {
    "no_rope_layer_interval": 4,
    "no_rope_layers": lambda layer: (layer.index + 1) % layer.require("no_rope_layer_interval"),
    "rotates": lambda layer: layer["no_rope_layers"],
}
