"""Rotary position embedding: its description, and the frequencies that follow from it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch

from kvattn.common import checks

_ORIGINAL = "original_max_position_embeddings"
RADIANS_PER_STEP = 2 * math.pi / 2**64


@dataclass(frozen=True)
class Rotary:
    """Rotary position embedding for positions below `max_positions`.

    `dim` rotates only that many channels: the first, or in a latent spec the last. Channel `c` pairs
    with `c + dim / 2`, or with its neighbour if `interleaved`. `scaling` is a Hugging Face rope dict:
    linear, llama3, yarn, longrope or proportional. LongRoPE picks its factors once, from
    `max_positions`, so cached keys stay valid.
    """

    theta: float
    max_positions: int
    _: KW_ONLY
    dim: int | None = None
    interleaved: bool = False
    scaling: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        checks.positive("theta", self.theta)
        checks.integer("max_positions", self.max_positions, 1, checks.MAX_CONTEXT)
        checks.instance("interleaved", self.interleaved, bool)
        if self.dim is not None and checks.integer("dim", self.dim, 2, checks.MAX_HEAD_DIM) % 2:
            raise ValueError(f"dim must be even, got {self.dim}")
        if self.scaling is not None:
            object.__setattr__(self, "scaling", _read_scaling(self.scaling, self.theta))


class Turns(NamedTuple):
    """A rotary embedding as the providers apply it, for one head size.

    Channel `c` becomes `gain * (x[c] * cos(a) + x[partner of c] * sin(a))`, where the angle `a` is
    `position * steps[c]` in units of 2^-64 turns. That product wraps around in int64 just as an
    angle does, so it is as exact at position ten million as at ten, and needs no table.
    """

    steps: torch.Tensor  # int64 [dim]; negative for the first channel of a pair
    gain: float
    interleaved: bool
    first: int = 0  # the channel of a head from which `c` counts

    @classmethod
    def of(cls, rotary: Rotary, head_dim: int, device: torch.device, last: bool = False) -> "Turns":
        """For the head's first channels, or its `last`."""
        radians, gain = frequencies(rotary, head_dim)
        exact = [round(angle / RADIANS_PER_STEP) for angle in radians.tolist()]
        pairs = torch.tensor(
            [[(sign * step + 2**63) % 2**64 - 2**63 for step in exact] for sign in (-1, 1)], device=device
        )
        steps = (pairs.T if rotary.interleaved else pairs).flatten()
        return cls(steps, gain, rotary.interleaved, head_dim - len(steps) if last else 0)


def frequencies(rotary: Rotary, head_dim: int) -> tuple[torch.Tensor, float]:
    """Radians per position for each pair of channels, in float64, and the factor on cos and sin."""
    scaling = rotary.scaling or {"rope_type": "default"}
    narrows = "partial_rotary_factor" in scaling and scaling["rope_type"] != "proportional"
    fraction = int(head_dim * scaling["partial_rotary_factor"]) if narrows else head_dim
    dim = rotary.dim or fraction
    if narrows and dim != fraction:
        raise ValueError(f"rotary.dim is {dim}, but its partial_rotary_factor gives {fraction}")
    if dim % 2 or not 0 < dim <= head_dim:
        raise ValueError(f"rotary.dim must be even and at most head_dim ({head_dim}), got {dim}")
    radians = rotary.theta ** -(torch.arange(0, dim, 2, dtype=torch.float64, device="cpu") / dim)
    return _KINDS[scaling["rope_type"]].apply(radians, scaling, rotary)


_Scaled = tuple[torch.Tensor, float]


def _default(radians: torch.Tensor, scaling: Mapping[str, Any], rotary: Rotary) -> _Scaled:
    return radians, 1.0


def _linear(radians: torch.Tensor, scaling: Mapping[str, Any], rotary: Rotary) -> _Scaled:
    return radians / scaling["factor"], 1.0


def _proportional(radians: torch.Tensor, scaling: Mapping[str, Any], rotary: Rotary) -> _Scaled:
    """The pairs and speeds of the whole head, of which only the fastest `partial_rotary_factor` turn."""
    if (fraction := scaling.get("partial_rotary_factor", 1)) > 1:
        raise ValueError(f"scaling['partial_rotary_factor'] must be at most 1, got {fraction}")
    turning = torch.arange(len(radians), device="cpu") < int(fraction * len(radians))
    return radians * turning / scaling.get("factor", 1), 1.0


def _llama3(radians: torch.Tensor, scaling: Mapping[str, Any], rotary: Rotary) -> _Scaled:
    """Slow down the pairs that made few turns within the original context."""
    turns = radians * scaling[_ORIGINAL] / (2 * math.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    if high < low:
        raise ValueError(f"scaling needs high_freq_factor >= low_freq_factor, got {high} and {low}")
    kept = ((turns - low) / max(high - low, 1e-12)).clamp(0, 1)
    return torch.lerp(radians / scaling["factor"], radians, kept), 1.0


def _yarn(radians: torch.Tensor, scaling: Mapping[str, Any], rotary: Rotary) -> _Scaled:
    """YaRN (arXiv 2309.00071): as llama3, but the blend is linear in the pair's index."""
    pairs, original = len(radians), scaling.get(_ORIGINAL, rotary.max_positions)
    factor = scaling.get("factor", rotary.max_positions / original)
    first, last = (
        pairs * math.log(original / (2 * math.pi * turns), rotary.theta)
        for turns in (scaling.get("beta_fast", 32), scaling.get("beta_slow", 1))
    )
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((torch.arange(pairs, device="cpu").double() - first) / (last - first or 1e-3)).clamp(0, 1)

    growth = 0.1 * math.log(max(factor, 1))
    gain = 1 + growth
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        gain = (1 + growth * scaling["mscale"]) / (1 + growth * scaling["mscale_all_dim"])
    return torch.lerp(radians, radians / factor, slowed), scaling.get("attention_factor", gain)


def _longrope(radians: torch.Tensor, scaling: Mapping[str, Any], rotary: Rotary) -> _Scaled:
    """LongRoPE (arXiv 2402.13753): a searched factor for each pair."""
    for key in ("short_factor", "long_factor"):
        if len(scaling[key]) != len(radians):
            raise ValueError(f"scaling[{key!r}] must have {len(radians)} entries, got {len(scaling[key])}")
    original = scaling[_ORIGINAL]
    span = "long" if rotary.max_positions > original else "short"
    factor = scaling.get("factor", rotary.max_positions / original)
    gain = math.sqrt(1 + math.log(factor, original)) if factor > 1 else 1.0
    gain = scaling.get(f"{span}_mscale", scaling.get("attention_factor", gain))
    return radians / radians.new_tensor(scaling[f"{span}_factor"]), gain


class _Kind(NamedTuple):
    apply: Callable[[torch.Tensor, Mapping[str, Any], Rotary], _Scaled]
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


_KINDS = {
    "default": _Kind(_default),
    "linear": _Kind(_linear, ("factor",)),
    "proportional": _Kind(_proportional, optional=("factor",)),
    "llama3": _Kind(_llama3, ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL)),
    "yarn": _Kind(
        _yarn,
        optional=("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
    "longrope": _Kind(
        _longrope,
        ("short_factor", "long_factor", _ORIGINAL),
        ("factor", "attention_factor", "short_mscale", "long_mscale"),
    ),
}
# Checkpoints carry these beside any kind. The last only records how the model was trained.
_COMMON_KEYS = ("rope_theta", "partial_rotary_factor", _ORIGINAL, "finetuned")


class _FrozenMapping(Mapping[str, Any]):
    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def _read_scaling(given: Mapping[str, Any], theta: float) -> Mapping[str, Any]:
    """Check a rope dict, and return it hashable and in today's spelling."""
    checks.instance("scaling", given, Mapping)
    items = {key: value for key, value in given.items() if value is not None}
    names = {str(items.pop(key)) for key in ("rope_type", "type") if key in items}
    names = {"longrope" if name == "su" else name for name in names} or {"default"}
    if len(names) > 1 or not names <= _KINDS.keys():
        got = f"{given['rope_type']!r} beside a type of {given['type']!r}" if len(names) > 1 else repr(names.pop())
        raise ValueError(f"scaling's rope_type must be one of {', '.join(_KINDS)}, got {got}")
    name = names.pop()
    kind = _KINDS[name]
    if missing := [key for key in kind.required if key not in items]:
        raise ValueError(f"{name} scaling needs {missing}, got {sorted(given)}")
    known = (*kind.required, *kind.optional, *_COMMON_KEYS)
    if unknown := sorted(items.keys() - known):
        raise ValueError(f"{name} scaling does not take {unknown}; it takes {sorted(set(known))}")
    if items.pop("rope_theta", theta) != theta:
        raise ValueError(f"scaling's rope_theta must equal theta ({theta}), got {given['rope_theta']}")
    for key, value in items.items():
        label = f"scaling[{key!r}]"
        if key in ("short_factor", "long_factor"):
            checks.instance(label, value, Iterable)
            items[key] = tuple(checks.positive(label, factor) for factor in value)
        elif key in ("truncate", "finetuned"):
            checks.instance(label, value, bool)
        elif value != 0 or not key.startswith("mscale"):
            checks.positive(label, value)
    return _FrozenMapping({"rope_type": name, **items})
