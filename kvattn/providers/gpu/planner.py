"""The host's side of a plan for the kernels: its memory, the launches that fill it, and those that it will need."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kvattn.common import checks, prefixes
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.tuning import PIECE_ROWS, DecodeSettings, ScoreSettings
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Matrix
from kvattn.kernels.schedule import policy as policies
from kvattn.kernels.schedule import space
from kvattn.kernels.schedule.batch import Batch
from kvattn.kernels.schedule.deal import deal
from kvattn.kernels.schedule.policy import Policy
from kvattn.kernels.schedule.space import Bounds, Space
from kvattn.kernels.tiles import visibility
from kvattn.kernels.tiles.parts import Parts
from kvattn.kernels.tiles.visibility import ChunkedRule, Rule
from kvattn.planning import arrays
from kvattn.planning.step import DERIVED, Limits, Step
from kvattn.providers.base import sharing_obstacle
from kvattn.providers.gpu.summaries import GpuSummaries, ScoringWork
from kvattn.spec import AttentionSpec

_PLAIN, _MASK, _TREE = visibility.PLAIN.value, visibility.MASK.value, visibility.TREE.value


class Mode(NamedTuple):
    """Settings for the decode kernel, and the policy that suits them. Either mode's schedule is right for both."""

    settings: DecodeSettings
    policy: Policy


class Queried(NamedTuple):
    """What the host knows of a step's new tokens."""

    shortest: int  # of the requests that have any, as the schedule may take them
    longest: int
    tokens: int


@dataclass(slots=True)
class GpuWork:
    space: Space
    parts: Parts
    scoring: ScoringWork | None
    static: bool
    mode: Mode  # from here on, set by each `plan`
    table: Matrix
    queried: Queried | None = None


class Launches(NamedTuple):
    """What one call needs."""

    long_pieces: int  # the most that prefill may have
    decode: DecodeSettings | None
    merge: bool
    longest: int  # the query that these serve


def rule_kind(step: Step) -> int:
    return _MASK if step.mask is not None else _PLAIN if step.tree is None else _TREE


class Planner:
    def __init__(
        self,
        spec: AttentionSpec,
        v: Variant,
        gpu: Gpu,
        device: torch.device,
        decode: tuple[DecodeSettings, DecodeSettings | None],
        score: ScoreSettings | None,
        side_by_side: bool,
    ) -> None:
        """`decode` is as `tuning.decode` gives it. `score` is for a spec with summaries."""
        self.spec, self.variant, self.gpu, self._device = spec, v, gpu, device
        self._shares = sharing_obstacle(spec) is None and v.page_size != checks.UNPAGED
        general, small = decode
        keys = general.low.keys

        def mode(settings: DecodeSettings, tile: int) -> Mode:
            together = side_by_side and not spec.summary  # summary decode's kernels come between the two
            policy = policies.for_attention(v, gpu, settings, keys, tile, together, spec.batch_invariant)
            # Unsplit, the prefill kernel adds a row's keys up in tiles that only their positions decide.
            return Mode(settings, policy._replace(short_len=0) if spec.step_invariant else policy)

        # Ranges start where `attend_range` allows, whichever settings they are read with.
        self.general = mode(general, max(keys, math.gcd(v.page_size, small.low.keys)) if small else keys)
        self._small = small and mode(small, small.low.keys)
        self.summaries = score and GpuSummaries(spec, gpu, v, score, self.general.policy, device)

    def reserve(self, limits: Limits) -> GpuWork:
        bounds = Bounds(limits.requests * self.variant.sparse_len, limits.tokens, limits.query_len, limits.kv_len)
        scoring = self.summaries.reserve(bounds) if self.summaries else None
        no_table = Matrix(None, 0)
        return GpuWork(*self._allocate(bounds, self.general, self._shares), scoring, True, self.general, no_table)

    def plan(self, step: Step, work: GpuWork | None) -> GpuWork:
        requests = step.kv_lens.shape[0] * self.variant.sparse_len  # see `Drafts`
        table, queried = Matrix.of(step.block_table), _queried(step)
        mode = self._mode(requests, queried.longest if queried else step.max_query_len)
        kv_len = step.max_kv_len if step.lengths is None else arrays.extent(step.lengths.kv_lens)[1]
        shares = self._shares and requests > 1 and step.bits is None
        if work is None:
            shares = (
                shares and kv_len > prefixes.MIN_KEYS and not (queried and queried.shortest > mode.policy.short_len)
            )
            tokens, longest = (queried.tokens, queried.longest) if queried else (step.max_tokens, step.max_query_len)
            bounds = Bounds(requests, tokens, longest, kv_len)
            scoring = self.summaries.reserve_for(step, bounds) if self.summaries else None
            work = GpuWork(*self._allocate(bounds, mode, shares), scoring, False, mode, table)
        work.mode, work.table, work.queried = mode, table, queried

        band = step.left, step.right, rule_kind(step)
        rule: Any = ChunkedRule(*band, step.chunk) if step.chunk else Rule(*band)
        given = int(step.slot_count != DERIVED), int(step.position_count != DERIVED)
        limits = step.max_tokens, step.max_query_len, step.max_kv_len
        batch = Batch(step.query_start, step.kv_lens, requests, *limits, rule, *given, step.table_rows)
        if self.summaries and work.scoring:
            batch = self.summaries.plan(step, work.scoring, batch, table)
        deal(self.gpu, work.space, batch, mode.policy, table, self.variant.page_size, shares)
        return work

    def launches(self, step: Step, work: GpuWork, tokens: int) -> Launches:
        """For a q of `tokens` rows. A graph may replay a static plan with any step in its bounds."""
        settings, policy = work.mode
        queried = None if work.static and work.queried and arrays.capturing(self._device) else work.queried
        shortest, longest, live = queried or (1, min(step.max_query_len, tokens), 0)
        long_pieces, split_pieces = 0, work.space.room.split_pieces
        if longest > policy.short_len:  # each long request can add one partly filled tile
            longs = min(work.space.schedule.capacity, tokens // (policy.short_len + 1))
            long_pieces = (tokens * self.variant.group // PIECE_ROWS + longs) * policy.kv_heads + split_pieces
        if shortest > policy.short_len:
            # A request's lengths can be broken only if the host has not checked them.
            return Launches(long_pieces, None, split_pieces > 0 or tokens > live or step.lengths is None, longest)
        if work.static and not queried and tokens > settings.workers * max(longest, 1):  # q has room for many requests
            settings = self.general.settings
        return Launches(long_pieces, settings, True, longest)

    def _mode(self, requests: int, longest: int) -> Mode:
        """A tall tile, or a step with prefill in it, needs two programs to keep a processor busy."""
        small = self._small
        return small if small and requests <= small.policy.workers and longest <= small.policy.low_len else self.general

    def _allocate(self, bounds: Bounds, mode: Mode, shares: bool) -> tuple[Space, Parts]:
        made = space.allocate(bounds, mode.policy, shares, self._device)
        return made, Parts.allocate(made.room.parts, self.variant, self._device)


def _queried(step: Step) -> Queried | None:
    if (q_lens := step.q_lens) is None:
        return None
    lengths = set(q_lens.tolist()) - {0} or {1}
    shortest = min(lengths)
    return Queried(1 if shortest <= step.sparse_len else shortest, max(lengths), int(q_lens.sum()))
