"""Runs a plan with the portable Triton kernels."""

from typing import NamedTuple

import torch

from kvattn.cache.paged import Layer
from kvattn.common import checks
from kvattn.kernels.decode import decode
from kvattn.kernels.merge import merge
from kvattn.kernels.prefill import prefill
from kvattn.kernels.runtime import gpu, tuning
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Bits, Cache, Matrix, Pages, Result, Rows, Scoring
from kvattn.kernels.schedule import fill as schedule
from kvattn.kernels.schedule.batch import Batch
from kvattn.kernels.schedule.records import Schedule
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.parts import Parts
from kvattn.kernels.tiles.rotary import Pairing, Rotation
from kvattn.kernels.write import Entries, Places, Queries, write
from kvattn.planning import arrays
from kvattn.planning.step import DERIVED, Limits, Step
from kvattn.providers.base import Call, Provider
from kvattn.providers.gpu import sparse
from kvattn.spec import AttentionSpec


class Work(NamedTuple):
    crew: tuning.Crew
    schedule: Schedule
    parts: Parts
    spare_items: int  # see `Batch`
    # The shortest and the longest query, and the longest that the decode kernel takes. None if the
    # lengths are on the device, or if a graph may replay this plan with others.
    exact: tuple[int, int, int] | None = None
    scoring: sparse.Work | None = None


class TritonProvider(Provider[Work]):
    name = "triton"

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
        )
        self._general, self._small = tuning.crews(self.variant, self.gpu, spec.batch_invariant)
        self._prefill = tuning.prefill(self.variant, self.gpu)
        self._sparse = spec.summary and sparse.Sparse(
            spec.summary, self.gpu, self.variant, self._general.policy, device
        )
        turns = self.turns
        self._rotary = turns and (
            Rotation(turns.steps, float(turns.gain)),
            Pairing(len(turns.steps), turns.interleaved),
        )
        # Stand-ins for tensors that are absent and will not be read, so that they need no kernel of their own.
        self._no_places = torch.zeros(1, dtype=torch.int64, device=device)
        self._unit_scale = torch.ones(1, dtype=torch.float32, device=device) if spec.kv_dtype in checks.FP8 else None

    def reserve(self, limits: Limits) -> Work:
        crew = self._crew_for(limits.requests, limits.query_len)
        work = self._allocate(crew, limits.requests, limits.query_len, limits.kv_len)
        return work._replace(scoring=self._sparse.reserve(limits.requests, limits.kv_len)) if self._sparse else work

    def plan(self, step: Step, reserved: Work | None) -> Work:
        work = reserved
        if work is None:
            work = self._allocate_for(step)
            if self._sparse:
                work = work._replace(scoring=self._sparse.reserve_for(step))
        batch = Batch(
            step.query_start,
            step.kv_lens,
            step.kv_lens.shape[0],
            step.max_tokens,
            step.max_query_len,
            step.max_kv_len,
            step.left,
            step.right,
            int(step.mask is not None),
            int(step.slot_count != DERIVED),
            int(step.position_count != DERIVED),
            work.spare_items,
            work.parts.first_spare,
            step.table_rows,
        )
        if self._sparse and work.scoring:
            batch = self._sparse.plan(step, work.scoring, batch)
        schedule.fill(self.gpu, work.schedule, batch, work.crew.policy)
        return work

    def prepare(
        self,
        step: Step,
        work: Work,
        layer: Layer,
        q: torch.Tensor | None,
        kv: tuple[torch.Tensor, torch.Tensor] | None,
    ) -> torch.Tensor | None:
        queries = None if q is None else Queries(Rows.of(q), Rows.of(q.new_empty(q.shape)))
        entries = self._entries(layer, kv) if kv else None
        tokens = entries.k.tokens if entries else queries.source.tokens if queries else 0
        found = torch.empty(tokens, dtype=torch.int64, device=self.device) if self._sparse and kv else None
        given = self._given(step.slots), self._given(step.positions)
        places = Places(*given, work.schedule, Matrix.of(step.block_table), found=found)
        write(self.gpu, self.variant, tokens, places, self._rotary, queries, entries)
        if self._sparse and entries and found is not None:
            self._sparse.summarise(layer, entries.cache.k, found, work.schedule)
        return queries.rotated.data if queries else None

    def store(
        self, layer: Layer, kv: tuple[torch.Tensor, torch.Tensor], slots: torch.Tensor, positions: torch.Tensor | None
    ) -> None:
        places, entries = Places(slots, self._given(positions)), self._entries(layer, kv)
        write(self.gpu, self.variant, slots.shape[0], places, self._rotary, None, entries)
        if self._sparse:
            self._sparse.summarise(layer, entries.cache.k, slots, None)

    def summarise(self, layer: Layer, slots: torch.Tensor) -> None:
        if self._sparse:
            self._sparse.summarise(layer, self._cache(layer).k, slots, None)

    def attend(self, call: Call[Work]) -> None:
        step, work, layer = call.step, call.work, call.layer
        tokens, short_len, policy = call.q.shape[0], work.crew.policy.short_len, work.crew.policy
        if not tokens:
            return
        mask = None if step.mask is None else Matrix.of(step.mask)
        scoring = Scoring(call.scale, call.slopes, mask, step.bits and Bits(*step.bits))
        inputs = Inputs(Rows.of(call.q), self._cache(layer), Matrix.of(step.block_table), scoring, work.schedule)
        result = Result(Rows.of(call.out), call.lse, call.sinks)
        bound = min(step.max_query_len, tokens)
        shortest, longest, longest_short = work.exact or (1, bound, min(bound, short_len))

        if longest > short_len:
            # Each long request can add one partly filled tile.
            tiles = tokens // policy.item_tokens + min(work.schedule.capacity, tokens // (short_len + 1))
            self._run_prefill(tiles * policy.item_packs + work.spare_items, inputs, result, work.parts)
        picks = None
        if self._sparse and work.scoring:
            picks = self._sparse.pick(work.scoring, layer, inputs, call)
        if shortest <= short_len:
            crew, low_len, rest = work.crew, work.crew.low_len, (inputs, result, work.parts, picks)
            beside = longest > short_len and picks is None
            if longest_short <= low_len or work.exact is None:
                decode(self.gpu, self.variant, crew.low, policy.workers, 0, beside, *rest)
                beside = picks is None
            if longest_short > low_len:
                decode(self.gpu, self.variant, crew.tall, policy.workers, low_len, beside, *rest)
        if shortest <= short_len or work.spare_items or step.lengths is None or tokens > step.lengths.query_start[-1]:
            merge(self.gpu, self.variant, work.schedule, work.parts, result, longest, step.mask is not None)
        if result.out.data is not call.out:
            call.out.copy_(result.out.data)

    def limits_to_warm(self) -> list[tuple[int, int]]:
        return [(1, 1), (self._general.policy.workers + 1, 1), (1, self._general.policy.short_len + 1)]

    def _run_prefill(self, most_items: int, inputs: Inputs, result: Result, parts: Parts) -> None:
        prefill(self.gpu, self.variant, self._prefill, most_items, inputs, result, parts)

    def _crew_beside_prefill(self, longest: int, keys: int) -> tuning.Crew | None:
        """None if the two kernels take turns. No query is over `longest` tokens, and there are `keys` in all."""
        return None

    def _crew_for(self, requests: int, longest: int) -> tuning.Crew:
        """For a decode kernel that has the whole GPU, and no query over `longest` tokens."""
        small = self._small
        if small and requests <= small.policy.workers and min(longest, small.policy.short_len) <= small.low_len:
            return small
        return self._general

    def _allocate_for(self, step: Step) -> Work:
        requests = step.kv_lens.shape[0]
        if (lengths := step.lengths) is None:
            longest, prefix = step.max_query_len, step.max_kv_len
            crew = self._crew_beside_prefill(longest, requests * prefix) or self._crew_for(requests, longest)
            return self._allocate(crew, requests, longest, prefix)
        q_lens, prefix = set(lengths.q_lens.tolist()) - {0} or {1}, arrays.extent(lengths.kv_lens - lengths.q_lens)[1]
        beside = self._crew_beside_prefill(max(q_lens), requests * prefix)
        short_len = (beside or self._general).policy.short_len
        longest_short = max((length for length in q_lens if length <= short_len), default=0)
        crew = beside or self._crew_for(requests, longest_short)
        return self._allocate(crew, requests, max(q_lens), prefix, (min(q_lens), max(q_lens), longest_short))

    def _allocate(
        self, crew: tuning.Crew, requests: int, longest: int, prefix: int, exact: tuple[int, int, int] | None = None
    ) -> Work:
        """No request has over `longest` new tokens, or over `prefix` keys before them."""
        short_len = exact[2] if exact else min(longest, crew.policy.short_len)
        may_split = longest > crew.policy.short_len and prefix >= 2 * tuning.SPLIT_KEYS and not crew.policy.invariant
        spare_items, most_parts = 2 * self.gpu.processors * may_split, schedule.most_parts(requests, crew.policy)
        parts = Parts.allocate(most_parts, short_len, spare_items * tuning.ITEM_ROWS, self.variant, self.device)
        return Work(crew, schedule.allocate(requests, crew.policy, self.device), parts, spare_items, exact)

    def _cache(self, layer: Layer) -> Cache:
        memo = {} if layer.memo is None else layer.memo
        if (cache := memo.get("views")) is None:
            cache = memo["views"] = Cache(
                Pages.of(layer.keys, self._unit_scale if layer.k_scale is None else layer.k_scale, layer.aligned),
                Pages.of(layer.values, self._unit_scale if layer.v_scale is None else layer.v_scale, layer.aligned),
            )
        return cache

    def _entries(self, layer: Layer, kv: tuple[torch.Tensor, torch.Tensor]) -> Entries:
        return Entries(Rows.of(kv[0]), Rows.of(kv[1]), self._cache(layer))

    def _given(self, values: torch.Tensor | None) -> torch.Tensor:
        return self._no_places if values is None else values
