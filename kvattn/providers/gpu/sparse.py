"""The Triton provider's side of summary decode: which of its kernels a step needs."""

from typing import NamedTuple

import torch

from kvattn.cache.paged import Layer
from kvattn.kernels.runtime import tuning
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Pages
from kvattn.kernels.schedule import fill as schedule
from kvattn.kernels.schedule.batch import Batch
from kvattn.kernels.schedule.records import Budget, Schedule
from kvattn.kernels.summary.build import build
from kvattn.kernels.summary.score import score
from kvattn.kernels.summary.select import Given, Report, select
from kvattn.kernels.summary.views import Scores, Summaries
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.picks import Picks
from kvattn.planning.step import Step
from kvattn.providers.base import Call
from kvattn.summary import SummaryDecode, budget_blocks, longest_dense, window_blocks


class Work(NamedTuple):
    schedule: Schedule  # for the scoring kernel
    max_kv_len: int
    needed: bool  # some request may be sparse


class Sparse:
    def __init__(
        self, summary: SummaryDecode, gpu: Gpu, variant: Variant, decoding: tuning.Policy, device: torch.device
    ) -> None:
        self._gpu, self._variant, self._device = gpu, variant, device
        self._budget = Budget(budget_blocks(summary), summary.block_size, summary.local_window, longest_dense(summary))
        self._window_blocks = window_blocks(summary)
        self._scorer = tuning.scorer(variant, gpu, decoding)
        self._none_forced = torch.zeros(1, dtype=torch.bool, device=device)

    def reserve(self, requests: int, max_kv_len: int, needed: bool = True) -> Work:
        work = schedule.allocate(requests, self._scorer.policy, self._device)
        return Work(work, max_kv_len, needed and max_kv_len > self._budget.longest_dense)

    def reserve_for(self, step: Step) -> Work:
        if (lengths := step.lengths) is None:
            return self.reserve(len(step.kv_lens), step.max_kv_len)
        needed = ((lengths.q_lens == 1) & (lengths.kv_lens > self._budget.longest_dense)).any()
        return self.reserve(len(step.kv_lens), int(lengths.kv_lens.max(initial=0)), bool(needed))

    def plan(self, step: Step, work: Work, batch: Batch) -> Batch:
        """Deal out the scoring. Returns the batch for attention's schedule, which the kernels count on coming next."""
        forced = self._none_forced if step.force_dense is None else step.force_dense
        batch = batch._replace(
            budget=self._budget, force_dense=forced, has_force_dense=int(step.force_dense is not None)
        )
        schedule.fill(self._gpu, work.schedule, batch, self._scorer.policy)
        return batch

    def summarise(self, layer: Layer, keys: Pages, slots: torch.Tensor, written_by: Schedule | None) -> None:
        build(self._gpu, self._variant, slots, keys, _summaries(layer), written_by)

    def pick(self, work: Work, layer: Layer, inputs: Inputs, call: Call) -> Picks | None:
        """The blocks for the decode kernel to attend, or None if it is to attend to everything."""
        if not (work.needed or call.report or call.selected is not None):
            return None
        gpu, v, requests = self._gpu, self._variant, inputs.schedule.capacity
        # This scratch grows with the context, so it is sized for the call, which a graph's batch size bounds.
        rows, parts = min(requests, inputs.q.tokens), schedule.most_parts(requests, self._scorer.policy)
        scores = Scores.allocate(rows, work.max_kv_len, parts, v, self._device)
        if (blocks := call.selected) is None:
            given, count = None, self._budget.blocks
            score(gpu, v, self._scorer, inputs, work.schedule, _summaries(layer), scores)
        else:
            strides = blocks.stride(0), blocks.stride(1) if blocks.shape[1] > 1 else 0
            given, count = Given(blocks, *strides, len(blocks), blocks.shape[2]), blocks.shape[2] + self._window_blocks
        picks = Picks.allocate(requests, count, v, self._device)
        report = call.report and Report(*call.report, inputs.q.tokens, count)
        sinks = call.sinks if given is None else None
        select(gpu, v, work.schedule, inputs.table, self._budget, scores, picks, sinks, given, report)
        return picks


def _summaries(layer: Layer) -> Summaries:
    assert layer.summaries is not None
    return Summaries.of(layer.summaries, layer.aligned)
