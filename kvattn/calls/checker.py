"""The checks that a backend makes of each call, before anything is written."""

import math
from typing import Any

import numpy as np
import torch

from kvattn.cache import aliasing, paged
from kvattn.cache.paged import Layer, PagedKVCache
from kvattn.calls.arguments import Arguments
from kvattn.common import checks, overlap
from kvattn.planning import arrays
from kvattn.planning.arrays import Array
from kvattn.planning.plan import Maker, Plan
from kvattn.planning.step import DERIVED, Step, pages_for_slots, read_tokens
from kvattn.providers.base import Call, Selection
from kvattn.summary import budget_blocks

Tensor = torch.Tensor

_ANY_FLOAT = (*checks.FLOATS, torch.float64, *checks.FP8)


class Checker:
    """Each method raises unless its argument suits the backend that `maker` describes."""

    def __init__(self, maker: Maker) -> None:
        self._maker = maker
        self._spec, self._page_size, self._device = maker.spec, maker.page_size, maker.device
        self._scale = float(maker.spec.scale)
        self._rotated = (maker.spec.rotary.dim or maker.spec.head_dim) if maker.spec.rotary else 0
        self._fitting_form: object = None

    def call(self, given: Arguments) -> Call[Any]:
        """Check all but the cache's form, and allocate the results."""
        layer, q, kv, plan, cache, sinks, slopes, out, return_lse, selected, return_selection = given
        spec = self._spec
        stored = self.layer(cache, layer) if selected is None else cache._layer(layer)
        tokens = checks.token_rows("q", q, None, spec.num_q_heads, spec.head_dim, spec.dtype, self._device)
        if kv is not None:
            self.kv(stored, *kv, tokens)
        step = self.step(plan, cache, "q", tokens, kv is not None)
        if out is None:
            out = q.new_empty(tokens, spec.num_q_heads, spec.value_dim)
        else:
            self._out(out, q, stored)
        checks.instance("return_lse", return_lse, bool)
        lse = q.new_empty(tokens, spec.num_q_heads, dtype=torch.float32) if return_lse or return_selection else None
        sinks = None if sinks is None else self._per_head("sinks", sinks, checks.FLOATS)
        slopes = None if slopes is None else self._slopes(slopes)
        selected = None if selected is None else self._selected(selected, plan)
        report = self._empty_selection(plan, tokens) if return_selection else None
        return Call(step, plan._work, stored, self._scale, q, out, lse, sinks, slopes, selected, report)

    def cache(self, cache: PagedKVCache) -> None:
        """An engine's caches are alike, so the last one that fitted answers for any other of its form."""
        if not isinstance(cache, PagedKVCache) or cache._form != self._fitting_form:
            paged.check_fits(cache, self._spec, self._page_size, self._device)
            self._fitting_form = cache._form
        paged.learn(cache, self._spec)

    def layer(self, cache: PagedKVCache, layer: int) -> Layer:
        """The layer's storage, with summaries if the spec needs them."""
        stored = cache._layer(layer)
        if stored.summaries is None and self._spec.summary:
            raise ValueError(
                "spec.summary is set, so the cache needs summaries: give PagedKVCache.wrap a uint8 tensor "
                f"[{cache.num_pages}, {self._spec.summary_bytes(self._page_size)}] for each layer"
            )
        return stored

    def kv(self, stored: Layer, k: Tensor, v: Tensor, tokens: int | None) -> int:
        """Returns the number of rows, which may be any if `tokens` is None."""
        spec = self._spec
        tokens = checks.token_rows("k", k, tokens, spec.num_kv_heads, spec.head_dim, spec.dtype, self._device)
        checks.token_rows("v", v, tokens, spec.num_kv_heads, spec.value_dim, spec.dtype, self._device)
        aliasing.check_write(stored, k, v, self._rotated)
        return tokens

    def _out(self, out: Tensor, q: Tensor, stored: Layer) -> None:
        spec = self._spec
        checks.token_rows("out", out, q.shape[0], spec.num_q_heads, spec.value_dim, spec.dtype, self._device)
        checks.writable("out", out)
        storage = out.untyped_storage()  # every layer's call comes here, so only a likely overlap is looked into
        for read in (q, stored.keys, stored.values):
            likely = read.untyped_storage() is storage or (read is q and q.data_ptr() == out.data_ptr())
            if likely and overlap.between(out, read):
                name = "q" if read is q else "the cache"
                raise ValueError(f"out must not share memory with {name}, which may be read after out is first written")

    def _slopes(self, slopes: Tensor) -> Tensor:
        """Returns them as the providers take them."""
        slopes = self._per_head("alibi_slopes", slopes, (torch.float32,))
        if self._spec.summary:
            raise ValueError("alibi_slopes cannot be combined with spec.summary: summaries rank blocks without a bias")
        return slopes

    def plan(self, name: str, plan: Plan) -> None:
        checks.instance(name, plan, Plan)
        if plan._maker is not self._maker and plan._maker != self._maker:
            raise ValueError(f"{name} must come from a backend like this one, {self._maker}, got {plan._maker}")

    def step(self, plan: Plan, cache: PagedKVCache, name: str, rows: int, writes: bool) -> Step:
        """The plan's step, once it is known to fit this cache and the `rows` rows of the tensor called `name`."""
        self.plan("plan", plan)
        step = plan._step
        self.pages(step.pages_needed, cache)
        if (lengths := step.lengths) is not None:
            if rows < (tokens := lengths.query_start.item(-1)):
                raise ValueError(f"{name} must have the plan's {tokens} rows or more, got {rows}")
            if writes and step.slot_count == DERIVED and (request := lengths.overfull) is not None:
                raise ValueError(
                    f"kv_lens[{request}] must count the request's {lengths.q_lens[request]} new tokens, "
                    f"got {lengths.kv_lens[request]}"
                )
        return step

    def slots(
        self, slot_mapping: object, positions: object, cache: PagedKVCache, rows: int
    ) -> tuple[Array, Array | None]:
        """The slots and positions of a write of `rows` rows that has no plan."""
        slots, places = read_tokens(slot_mapping, positions, self._spec, self._device)
        if slots is None:
            raise ValueError("write needs a plan or slot_mapping, got neither")
        if (count := slots.shape[0]) > rows:
            raise ValueError(f"slot_mapping must have at most k's {rows} rows, got {count}")
        if self._spec.rotary and (places is None or places.shape[0] < count):
            raise ValueError(f"rotary needs positions for {count} tokens, got {places and places.shape[0]}")
        self.pages(pages_for_slots(slots, self._page_size), cache)
        return slots, places

    def _selected(self, selected: object, plan: Plan) -> Tensor:
        """The caller's own blocks, as int32 `[requests, 1 or kv_heads, count]`. A static plan allows spare rows."""
        spec, step = self._spec, plan._step
        assert spec.summary is not None
        blocks = arrays.read("selected", selected, ["requests", "1 or kv_heads", "count"], self._device)
        requests = len(step.kv_lens)
        rows, heads, _ = blocks.shape
        if rows < requests or (plan._buffers is None and rows > requests) or heads not in (1, spec.num_kv_heads):
            raise ValueError(
                f"selected must have shape [{requests}, 1 or {spec.num_kv_heads}, count], got {list(blocks.shape)}"
            )
        if blocks.host is not None:
            ends = checks.MAX_CONTEXT if step.lengths is None else -(-step.lengths.kv_lens // spec.summary.block_size)
            given, ends = blocks.host[:requests], np.broadcast_to(ends, requests)
            if (outside := (given < -1) | (given >= ends[:, None, None])).any():
                request = int(np.argwhere(outside)[0, 0])
                raise ValueError(
                    f"selected[{request}] must hold -1 or blocks of its request, which are below {ends[request]}, "
                    f"got {given[outside][0]}"
                )
        return blocks.on(self._device, torch.int32)

    def pages(self, needed: int, cache: PagedKVCache) -> None:
        if needed > cache.num_pages:
            raise ValueError(
                f"block_table and slot_mapping must stay within the cache's {cache.num_pages} pages, "
                f"got page {needed - 1}"
            )

    def _empty_selection(self, plan: Plan, tokens: int) -> Selection:
        spec, requests = self._spec, plan._buffers.limits.requests if plan._buffers else len(plan._step.kv_lens)
        assert spec.summary is not None
        shape = (requests, spec.num_kv_heads, budget_blocks(spec.summary))
        return Selection(
            torch.full(shape, -1, dtype=torch.int32, device=self._device),
            torch.full((tokens, spec.num_q_heads), -math.inf, dtype=torch.float32, device=self._device),
        )

    def _per_head(self, name: str, values: Tensor, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        """As providers take them: in one of `dtypes`."""
        checks.tensor(name, values, (self._spec.num_q_heads,), _ANY_FLOAT, self._device)
        return (values if values.dtype in dtypes else values.float()).detach().contiguous()
