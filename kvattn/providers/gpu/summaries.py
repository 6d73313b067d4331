"""The Triton provider's side of summary decode: which of its kernels a step needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kvattn.cache.layer import Layer
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.tuning import ScoreSettings
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Matrix, Pages, Result
from kvattn.kernels.schedule import policy, space
from kvattn.kernels.schedule.batch import Batch, Budget, Drafts
from kvattn.kernels.schedule.deal import deal
from kvattn.kernels.schedule.policy import Policy
from kvattn.kernels.schedule.records import Schedule
from kvattn.kernels.schedule.space import Bounds, Space
from kvattn.kernels.summary.build import build
from kvattn.kernels.summary.select import Given, Report, select
from kvattn.kernels.summary.views import Scores, Summaries, turn_rows
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.picks import Picks, allocate_picks
from kvattn.planning.step import Step
from kvattn.providers.base import Call
from kvattn.spec import AttentionSpec
from kvattn.summary import budget_blocks, longest_dense, window_blocks

_MOST_ROUNDS = 16


class ScoringWork(NamedTuple):
    space: Space  # for the scoring kernel
    max_kv_len: int
    needed: bool  # some request may be sparse


class GpuSummaries:
    def __init__(
        self,
        spec: AttentionSpec,
        gpu: Gpu,
        variant: Variant,
        settings: ScoreSettings,
        attention: Policy,
        device: torch.device,
    ) -> None:
        summary = spec.summary
        assert summary is not None
        self._gpu, self._variant, self._device = gpu, variant, device
        self._shares = spec.share_prefixes and not spec.batch_invariant
        self._budget = Budget(budget_blocks(summary), summary.block_size, summary.local_window, longest_dense(summary))
        self._window_blocks = window_blocks(summary)
        self._settings = settings
        self._policy = policy.for_scoring(attention, variant, self._settings)
        self._none_forced = torch.zeros(1, dtype=torch.bool, device=device)

    def reserve(self, bounds: Bounds, needed: bool = True) -> ScoringWork:
        needed &= bounds.kv_len > self._budget.longest_dense
        dealing, shares = self._policy_for(bounds.requests, bounds.kv_len), self._shares and needed
        return ScoringWork(
            space.allocate(bounds._replace(query_len=1), dealing, shares, self._device), bounds.kv_len, needed
        )

    def reserve_for(self, step: Step, bounds: Bounds) -> ScoringWork:
        if (lengths := step.lengths) is None:
            return self.reserve(bounds)
        decodes = (lengths.q_lens > 0) & (lengths.q_lens <= step.sparse_len)
        return self.reserve(bounds, bool((decodes & (lengths.kv_lens > self._budget.longest_dense)).any()))

    def plan(self, step: Step, work: ScoringWork, batch: Batch, table: Matrix) -> Batch:
        """Deal out the scoring. Returns the batch for attention's schedule."""
        forced = self._none_forced if step.force_dense is None else step.force_dense
        batch = batch._replace(
            budget=self._budget, force_dense=forced, has_force_dense=int(step.force_dense is not None)
        )
        if (places := self._variant.sparse_len) > 1:
            batch = batch._replace(drafts=Drafts(places, step.sparse_len))
        dealing = self._policy_for(batch.requests, work.max_kv_len)
        shares = work.space.room.members > 0 and batch.requests > places
        deal(self._gpu, work.space, batch, dealing, table, self._variant.page_size, shares)
        return batch

    def summarise(self, layer: Layer, keys: Pages, slots: torch.Tensor, written_by: Schedule | None) -> None:
        build(self._gpu, self._variant, slots, keys, _summaries(layer), written_by)

    def pick(
        self, work: ScoringWork, call: Call[Any], inputs: Inputs, result: Result, score: Callable[..., None]
    ) -> Picks | None:
        """The blocks for the decode kernel to attend, or None if it is to attend to everything.

        `score` takes the call, and then the arguments of a scoring kernel.
        """
        if not (work.needed or call.report or call.selected is not None):
            return None
        gpu, v, requests = self._gpu, self._variant, work.space.schedule.capacity
        # This scratch grows with the context, so it is sized for the call, which a graph's batch size bounds.
        turns = Scores.for_turns(min(requests, inputs.q.tokens), work.max_kv_len, v, self._device)
        given, count, schedule = None, self._budget.blocks, work.space.schedule
        if (blocks := call.selected) is not None:
            strides = blocks.stride(0), blocks.stride(1) if blocks.shape[1] > 1 else 0
            given, count = Given(blocks, *strides, len(blocks), blocks.shape[2]), blocks.shape[2] + self._window_blocks
        picks = allocate_picks(requests, count, given is not None, v, self._device)
        report = call.report and Report(*call.report, inputs.q.tokens, count)
        sinks = result.sinks if given is None else None
        for scores in turns:
            if given is None:
                score(call, gpu, v, self._settings, inputs, schedule, _summaries(call.layer), scores)
            select(gpu, v, schedule, inputs.table, self._budget, scores, picks, sinks, given, report)
        return picks

    def _policy_for(self, requests: int, max_kv_len: int) -> Policy:
        """Programs take chains in rotation, so with a round of chains for each turn, every turn keeps them all busy."""
        rounds = min(-(-requests // turn_rows(max_kv_len, self._variant)), _MOST_ROUNDS)
        return self._policy if rounds <= 1 else self._policy._replace(workers=rounds * self._policy.workers)


def _summaries(layer: Layer) -> Summaries:
    assert layer.summaries is not None
    return Summaries.of(layer.summaries, layer.aligned)
