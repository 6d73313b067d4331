"""The checks that a backend makes of each call, before anything is written."""

import math
from typing import Any

import torch

from kvattn.cache import aliasing, paged
from kvattn.cache.layer import Layer
from kvattn.cache.paged import PagedKVCache
from kvattn.calls import lists
from kvattn.calls.arguments import Arguments, Ragged, out_dtype
from kvattn.common import checks, overlap, slabs
from kvattn.common.slabs import Heads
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
        plan, cache, selected, picked = given.plan, given.cache, given.selected, given.picked
        stored = self.layer(cache, given.layer) if selected is None else cache._layer(given.layer)
        tokens = self._heads("q", given.q, None, self._spec.num_q_heads)
        if given.kv is not None:
            self.kv(stored, *given.kv, tokens)
        step = self.step(plan, cache, "q", tokens, given.kv is not None)
        call = self._call(given, step, stored, tokens, given.return_selection)
        if selected is not None:
            call.selected = lists.selected(selected, plan)
        if picked is not None:
            call.picked = lists.picked(picked, plan, tokens)
        if given.return_selection:
            call.report = self._empty_selection(plan, tokens)
        return call

    def ragged(self, given: Ragged) -> Call[Any]:
        """As `call`, for a backend of unpaged keys."""
        spec, plan = self._spec, given.plan
        tokens = self._heads("q", given.q, None, spec.num_q_heads)
        keys = self._heads("k", given.k, None, spec.num_kv_heads)
        checks.token_rows("v", given.v, keys, spec.num_kv_heads, spec.value_dim, spec.dtype, self._device)
        self.plan("plan", plan)
        step = plan._step
        if step.lengths is not None:
            _check_rows("q", tokens, step.lengths.query_start.item(-1))
        _check_rows("k", keys, step.pages_needed)
        return self._call(given, step, Layer.unpaged(given.k.detach(), given.v.detach()), tokens, False)

    def _call(self, given: Arguments | Ragged, step: Step, stored: Layer, tokens: int, needs_lse: bool) -> Call[Any]:
        spec, q, out, lse = self._spec, given.q, given.out, None
        like = slabs.first(q)
        if (scale := given.out_scale) is not None:
            checks.instance("out_scale", scale, Tensor)
            checks.tensor("out_scale", scale, [1] * scale.ndim, (torch.float32,), self._device)
        dtype = out_dtype(spec.dtype, scale)
        if out is None:
            out = like.new_empty(tokens, spec.num_q_heads, spec.value_dim, dtype=dtype)
        else:
            self._out(out, dtype, (q,) if like is q else q, stored)
        checks.instance("return_lse", given.return_lse, bool)
        if given.return_lse or needs_lse:
            lse = like.new_empty(tokens, spec.num_q_heads, dtype=torch.float32)
        sinks = None if given.sinks is None else self._per_head("sinks", given.sinks, checks.FLOATS)
        slopes = None if given.slopes is None else self._slopes(given.slopes)
        return Call(step, given.plan._work, stored, self._scale, q, out, lse, sinks, slopes, out_scale=scale)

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

    def kv(self, stored: Layer, k: Heads, v: Tensor | None, tokens: int | None) -> int:
        """Returns the number of rows, which may be any if `tokens` is None."""
        spec = self._spec
        tokens = self._heads("k", k, tokens, spec.num_kv_heads)
        if not spec.latent:
            checks.token_rows("v", v, tokens, spec.num_kv_heads, spec.value_dim, spec.dtype, self._device)
        elif v is not None:
            raise ValueError("v must be None for a latent spec, whose values are the first channels of k")
        aliasing.check_write(stored, k, v, self._rotated)
        return tokens

    def _heads(self, name: str, heads: Heads, tokens: int | None, count: int) -> int:
        """Queries or keys. Returns their number of rows."""
        spec = self._spec
        if not (spec.latent and isinstance(heads, (tuple, list))):
            return checks.token_rows(name, heads, tokens, count, spec.head_dim, spec.dtype, self._device)
        if len(heads) != 2:
            raise ValueError(f"{name} must be a tensor or a pair of them, got {len(heads)}")
        tokens = checks.token_rows(f"{name}[0]", heads[0], tokens, count, spec.value_dim, spec.dtype, self._device)
        tail = spec.head_dim - spec.value_dim
        return checks.token_rows(f"{name}[1]", heads[1], tokens, count, tail, spec.dtype, self._device)

    def _out(self, out: Tensor, dtype: torch.dtype, queries: Any, stored: Layer) -> None:
        spec, q = self._spec, queries[0]
        checks.token_rows("out", out, q.shape[0], spec.num_q_heads, spec.value_dim, dtype, self._device)
        checks.writable("out", out)
        storage = out.untyped_storage()  # every layer's call comes here, so only a likely overlap is looked into
        for read in (*queries, stored.keys, stored.values):
            likely = read.untyped_storage() is storage or (read is q and q.data_ptr() == out.data_ptr())
            if likely and overlap.between(out, read):
                keys = "k or v" if self._page_size == checks.UNPAGED else "the cache"
                name = keys if read is stored.keys or read is stored.values else "q"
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
            if (unpaged := plan._maker.page_size == checks.UNPAGED) != (self._page_size == checks.UNPAGED):
                serves = "no block_table, so it serves only" if unpaged else "a block_table, so it does not serve"
                raise ValueError(f"{name} was planned with {serves} attend_ragged")
            raise ValueError(f"{name} must come from a backend like this one, {self._maker}, got {plan._maker}")

    def step(self, plan: Plan, cache: PagedKVCache, name: str, rows: int, writes: bool) -> Step:
        """The plan's step, once it is known to fit this cache and the `rows` rows of the tensor called `name`."""
        self.plan("plan", plan)
        step, plan._used = plan._step, True
        self.pages(step.pages_needed, cache)
        if (lengths := step.lengths) is not None:
            _check_rows(name, rows, lengths.query_start.item(-1))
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


def _check_rows(name: str, rows: int, needed: int) -> None:
    if rows < needed:
        raise ValueError(f"{name} must have the plan's {needed} rows or more, got {rows}")
