"""Runs a plan with the portable Triton kernels."""

from typing import Any

import torch

from kvattn.cache.layer import Layer
from kvattn.common import checks, slabs
from kvattn.common.slabs import Heads, Slabs
from kvattn.kernels.decode import decode
from kvattn.kernels.merge import merge
from kvattn.kernels.picked import attend_picked, merge_picked
from kvattn.kernels.prefill import prefill
from kvattn.kernels.runtime import gpu, tuning
from kvattn.kernels.runtime.tuning import DecodeSettings, ScoreSettings
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Cache, Matrix, Pages, Result, Rows, Sinks
from kvattn.kernels.schedule.lists import Lists
from kvattn.kernels.summary.score import score
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.picks import Picks
from kvattn.kernels.tiles.rotary import Pairing, Rotation
from kvattn.kernels.tiles.scores import Scoring
from kvattn.kernels.tiles.slabs import SlabRows
from kvattn.kernels.tiles.visibility import Bits, Masks, Spans
from kvattn.kernels.write import Entries, Places, Queries, write
from kvattn.planning.step import Limits, Step
from kvattn.providers.base import Call, NewKeys, Provider
from kvattn.providers.gpu import describe
from kvattn.providers.gpu.planner import GpuWork, Planner, rule_kind
from kvattn.spec import AttentionSpec

_NO_MASKS = Masks(None, None, None, None)


class TritonProvider(Provider[GpuWork]):
    name = "triton"
    persistent = False  # whether its prefill kernel can leave some processors to decode

    def __init__(self, spec: AttentionSpec, page_size: int, device: torch.device) -> None:
        super().__init__(spec, page_size, device)
        self.gpu = gpu.find(device)
        self.variant = Variant.of(
            self.gpu,
            (spec.num_q_heads, spec.num_kv_heads),
            (spec.head_dim, spec.value_dim),
            (spec.dtype, spec.kv_dtype),
            page_size,
            spec.soft_cap,
            spec.window is not None,
            spec.summary.block_size if spec.summary else 0,
            spec._format,
            spec.chunk or 0,
            spec.summary.max_drafts if spec.summary else 0,
        )
        tuned = self._tune_decode(), self._tune_score() if spec.summary else None
        self._planner = Planner(spec, self.variant, self.gpu, device, *tuned, self.persistent)
        self._summaries = self._planner.summaries
        self._prefill = tuning.prefill(self.variant, self.gpu)
        turns = self.turns
        self._rotary = turns and (
            Rotation(turns.steps, float(turns.gain)),
            Pairing(len(turns.steps), turns.interleaved),
        )
        # Stand-ins for tensors that are absent and will not be read, so that they need no kernel of their own.
        self._no_places = torch.zeros(1, dtype=torch.int64, device=device)
        self._unit_scale = torch.ones(1, dtype=torch.float32, device=device) if spec.kv_dtype in checks.FP8 else None

    def reserve(self, limits: Limits) -> GpuWork:
        return self._planner.reserve(limits)

    def plan(self, step: Step, reserved: GpuWork | None) -> GpuWork:
        return self._planner.plan(step, reserved)

    def prepare(self, step: Step, work: GpuWork, layer: Layer, q: Heads | None, kv: NewKeys | None) -> Heads | None:
        queries, rotated = (None, None) if q is None else self._queries(q)
        entries = self._entries(layer, kv) if kv else None
        tokens = slabs.first(kv[0]).shape[0] if kv else 0 if q is None else slabs.first(q).shape[0]
        found = torch.empty(tokens, dtype=torch.int64, device=self.device) if self._summaries and kv else None
        given, schedule = (self._given(step.slots), self._given(step.positions)), work.space.schedule
        places = Places(*given, schedule, work.table, found=found)
        write(self.gpu, self.variant, tokens, places, self._rotary, queries, entries)
        if self._summaries and entries and found is not None:
            self._summaries.summarise(layer, entries.cache.k, found, schedule)
        return rotated

    def store(self, layer: Layer, kv: NewKeys, slots: torch.Tensor, positions: torch.Tensor | None) -> None:
        places, entries = Places(slots, self._given(positions)), self._entries(layer, kv)
        write(self.gpu, self.variant, slots.shape[0], places, self._rotary, None, entries)
        if self._summaries:
            self._summaries.summarise(layer, entries.cache.k, slots, None)

    def summarise(self, layer: Layer, slots: torch.Tensor) -> None:
        if self._summaries:
            self._summaries.summarise(layer, self._cache(layer).k, slots, None)

    def attend(self, call: Call[GpuWork]) -> None:
        step, work = call.step, call.work
        q, q_tail = self._slabs(call.q) if self.spec.latent else (Rows.of(call.q), None)
        if not q.tokens:
            return
        inputs = Inputs(q, self._cache(call.layer), work.table, Scoring(call.scale, call.slopes), _masks(step), q_tail)
        out = call.out if call.out_scale is None else call.out.view(torch.uint8)
        result = Result(Rows.of(out), call.lse, Sinks.of(call.sinks), call.out_scale)
        if call.picked is None:
            self._attend_scheduled(call, inputs, result)
        else:
            room = 0 if self.spec.batch_invariant else work.parts.rows // self.spec.num_q_heads
            lists = Lists.of(call.picked, q.tokens, self._planner.general.settings, room, rule_kind(step))
            self._run_picked(call, inputs, result, lists)
            merge_picked(self.gpu, self.variant, work.space.schedule, lists, result, work.parts)
        if result.out.data is not out:
            out.copy_(result.out.data)

    def _attend_scheduled(self, call: Call[GpuWork], inputs: Inputs, result: Result) -> None:
        step, work = call.step, call.work
        schedule, launches = work.space.schedule, self._planner.launches(step, work, inputs.q.tokens)
        if launches.long_pieces:
            self._run_prefill(call, inputs, result, launches.long_pieces)
        picks = None
        if self._summaries and work.scoring:
            picks = self._summaries.pick(work.scoring, call, inputs, result, self._run_score)
        if launches.decode:
            self._run_decode(call, inputs, result, launches.decode, picks, launches.long_pieces > 0 and picks is None)
        if launches.merge:
            merge(self.gpu, self.variant, schedule, work.parts, result, launches.longest, rule_kind(step))

    def counts(self, step: Step, work: GpuWork) -> torch.Tensor:
        return describe.counts(work)

    def explain_step(self, step: Step, work: GpuWork) -> list[str]:
        return describe.step(self._planner, step, work)

    def limits_to_warm(self) -> list[tuple[int, int]]:
        policy = self._planner.general.policy
        return [(1, 1), (policy.workers + 1, 1), (1, policy.short_len + 1)]

    def _tune_decode(self) -> tuple[DecodeSettings, DecodeSettings | None]:
        return tuning.decode(self.variant, self.gpu, self.spec.batch_invariant)

    def _tune_score(self) -> ScoreSettings:
        return tuning.score(self.variant, self.gpu)

    def _run_score(self, call: Call[GpuWork], *arguments: Any) -> None:
        score(*arguments)

    def _run_decode(
        self,
        call: Call[GpuWork],
        inputs: Inputs,
        result: Result,
        settings: DecodeSettings,
        picks: Picks | None,
        beside: bool,
    ) -> None:
        work = call.work
        decode(self.gpu, self.variant, settings, work.space.schedule, inputs, result, work.parts, picks, beside)

    def _run_picked(self, call: Call[GpuWork], inputs: Inputs, result: Result, lists: Lists) -> None:
        work, settings = call.work, self._planner.general.settings
        attend_picked(self.gpu, self.variant, settings, work.space.schedule, inputs, lists, result, work.parts)

    def _run_prefill(self, call: Call[GpuWork], inputs: Inputs, result: Result, most_pieces: int) -> None:
        work = call.work
        prefill(self.gpu, self.variant, self._prefill, work.space.schedule, inputs, result, work.parts, most_pieces)

    def _cache(self, layer: Layer) -> Cache:
        memo: dict[Any, Any] = {} if layer.memo is None else layer.memo
        if (cache := memo.get("views")) is None:
            keys, aligned, tail = layer.keys, layer.aligned, self.variant.tail_dim
            if tail and not layer.compact:
                keys = keys[..., -tail:]
                aligned &= checks.is_aligned(keys)
            cache = memo["views"] = Cache(
                Pages.of(keys, self._unit_scale if layer.k_scale is None else layer.k_scale, aligned),
                Pages.of(layer.values, self._unit_scale if layer.v_scale is None else layer.v_scale, layer.aligned),
            )
        return cache

    def _queries(self, q: Any) -> tuple[Queries, Heads]:
        """And where they will be once rotated."""
        if not self.spec.latent:
            rotated = q.new_empty(q.shape)
            return Queries(Rows.of(q), Rows.of(rotated)), rotated
        main, tail = slabs.split(q, self.spec.value_dim)
        turns_main = self.turns is not None and self.turns.first < self.spec.value_dim
        turned = Slabs(main.new_empty(main.shape) if turns_main else main, tail.new_empty(tail.shape))
        return Queries(self._slabs(q), SlabRows.of(turned)), turned

    def _entries(self, layer: Layer, kv: Any) -> Entries:
        if self.spec.latent:
            return Entries(self._slabs(kv[0]), None, self._cache(layer))
        return Entries(Rows.of(kv[0]), Rows.of(kv[1]), self._cache(layer))

    def _slabs(self, heads: Heads) -> SlabRows:
        return SlabRows.of(slabs.split(heads, self.spec.value_dim))

    def _given(self, values: torch.Tensor | None) -> torch.Tensor:
        return self._no_places if values is None else values


def _masks(step: Step) -> Masks:
    mask, tree, bits, spans = step.mask, step.tree, step.bits, step.spans
    if mask is None and tree is None and bits is None and spans is None:
        return _NO_MASKS
    listed = None if spans is None else Spans(spans, spans.shape[1])
    return Masks(None if mask is None else Matrix.of(mask), tree, bits and Bits(*bits), listed)
