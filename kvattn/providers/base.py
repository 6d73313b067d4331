"""What the backend asks of a provider. Every argument has been checked by the time it gets here."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch

from kvattn.cache.layer import Layer
from kvattn.common.slabs import Heads
from kvattn.planning.stats import PlanStats
from kvattn.planning.step import Limits, Step
from kvattn.rotary import Turns
from kvattn.spec import AttentionSpec

Work = TypeVar("Work")
NewKeys = tuple[Heads, torch.Tensor | None]  # k and v. Latent keys may be in two slabs, and have no v.


class Selection(NamedTuple):
    """Where summary decode says what it attended."""

    blocks: torch.Tensor  # int32 [requests, kv_heads, budget], full of -1
    skipped: torch.Tensor  # float32 [tokens, q_heads], full of -inf: the log of the mass that the other blocks may hold


@dataclass(slots=True)
class Call(Generic[Work]):
    """One call to attention, whole."""

    step: Step
    work: Work
    layer: Layer
    scale: float
    q: Any  # `Heads` [tokens, q_heads, head_dim], rotated by the time that it reaches `attend`
    out: torch.Tensor  # [tokens, q_heads, value_dim]
    lse: torch.Tensor | None  # float32 [tokens, q_heads]
    sinks: torch.Tensor | None  # [q_heads], in one of `checks.FLOATS`
    slopes: torch.Tensor | None  # float32 [q_heads]
    # Only for a spec with `summary`, and never both.
    selected: torch.Tensor | None = None  # int32 [requests, 1 or kv_heads, count]
    report: Selection | None = None
    picked: torch.Tensor | None = None  # int32 [at least tokens, count], never with those two
    out_scale: torch.Tensor | None = None  # float32, one value: `out` is then e4m3, and holds the result over this


class Provider(ABC, Generic[Work]):
    """Runs plans for one spec on one device. `Work` is whatever it keeps in a plan."""

    name: ClassVar[str]
    needs_aligned_cache = False

    def __init__(self, spec: AttentionSpec, page_size: int, device: torch.device) -> None:
        self.spec, self.page_size, self.device = spec, page_size, device
        self.turns = Turns.of(spec.rotary, spec.head_dim, device, spec.latent) if spec.rotary else None

    @abstractmethod
    def reserve(self, limits: Limits) -> Work:
        """Allocate a static plan's work, for `plan` to fill."""

    @abstractmethod
    def plan(self, step: Step, reserved: Work | None) -> Work:
        """Do what is the same for every layer, in `reserved` if given."""

    @abstractmethod
    def prepare(self, step: Step, work: Work, layer: Layer, q: Heads | None, kv: NewKeys | None) -> Heads | None:
        """Rotate and store the new keys and values, if given. Return `q` rotated, if given."""

    @abstractmethod
    def store(self, layer: Layer, kv: NewKeys, slots: torch.Tensor, positions: torch.Tensor | None) -> None:
        """Rotate and store one token per slot, with no plan."""

    @abstractmethod
    def attend(self, call: Call[Work]) -> None:
        """Fill every row of `call.out` and `call.lse`."""

    @abstractmethod
    def counts(self, step: Step, work: Work) -> torch.Tensor:
        """The fields of `PlanStats` as int64, with no wait for the device."""

    @abstractmethod
    def explain_step(self, step: Step, work: Work) -> list[str]:
        """What a call runs for this step, and why. May wait for the device."""

    def summarise(self, layer: Layer, slots: torch.Tensor) -> None:
        """Rebuild the summary of each block that has one of these slots. `prepare` and `store` do so themselves."""
        raise NotImplementedError

    def check(self, call: Call[Work]) -> None:
        """Raise ValueError, before anything is written, if `attend` would not serve this call."""

    def explain(self, layer: Layer | None) -> dict[str, str]:
        """Who serves each operation."""
        operations = ["write", "decode", *(["summary decode"] if self.spec.summary else []), "prefill"]
        return dict.fromkeys(operations, self.name)

    def limits_to_warm(self) -> list[tuple[int, int]]:
        """Sizes of static plan, as (requests, tokens), that between them reach every kernel."""
        return [(1, 1)]


def sharing_obstacle(spec: AttentionSpec) -> str | None:
    """Why no step of these layers reads a shared prefix once, if none does."""
    if not spec.share_prefixes:
        return "share_prefixes is False"
    if spec.batch_invariant:
        return "under batch_invariant, a request's bits may not depend on its neighbours"
    if spec.window or spec.chunk:
        return f"a {'window' if spec.window else 'chunk'} gives each request its own first key"
    return "summary decode picks each request's own keys, and can share only their summaries" if spec.summary else None


def describe_sharing(spec: AttentionSpec, groups: int, stats: PlanStats) -> str:
    """A line of `Plan.explain`."""
    if reason := sharing_obstacle(spec):
        return f"shared prefixes: off, since {reason}"
    if not groups:
        return "shared prefixes: none among the short queries is long enough to pay"
    who = "1 group, which saves" if groups == 1 else f"{groups} groups, which save"
    return f"shared prefixes: {who} {1 - stats.keys_read / stats.keys_needed:.0%} of the keys"
