"""The attention backend: has each call checked, then hands it to a provider."""

import functools
import math
from typing import Any, Literal, overload

import torch

from kvattn.cache import paged
from kvattn.cache.paged import PagedKVCache
from kvattn.calls import compiled, unpaged, warm_up
from kvattn.calls.arguments import Arguments, Ragged
from kvattn.calls.checker import Checker
from kvattn.common import checks, ranges
from kvattn.common.handles import Handled
from kvattn.common.slabs import Heads
from kvattn.metadata import AttentionMetadata, Cube, Matrix, Vector
from kvattn.planning import arrays
from kvattn.planning import step as steps
from kvattn.planning.plan import Maker, Plan, StaticBuffers
from kvattn.planning.step import Limits, make_step
from kvattn.providers.base import Call
from kvattn.providers.choose import choose
from kvattn.spec import AttentionSpec
from kvattn.summary import SummaryDecode

Tensor = torch.Tensor
Result = Tensor | tuple[Tensor, ...]


class AttentionBackend(Handled):
    """Attention over a paged KV cache, for a group of like layers.

    Call `plan` once per step and `forward` once per layer. `provider` is `auto`, `hopper`, `triton`,
    `torch` or `flashinfer`. A bad argument raises `ValueError` or `TypeError` before anything is written.
    """

    def __init__(
        self,
        spec: AttentionSpec,
        *,
        num_layers: int,
        num_pages: int,
        page_size: int = 16,
        device: torch.device | str,
        provider: str = "auto",
    ) -> None:
        self._set_up(spec, page_size, device, provider)
        self._cache: PagedKVCache | None = paged.allocate(spec, num_layers, num_pages, self.page_size, self.device)

    @classmethod
    def from_cache(cls, spec: AttentionSpec, cache: PagedKVCache, provider: str = "auto") -> "AttentionBackend":
        """A backend that holds a cache which already exists.

        If `spec.summary` is set and the cache has no summaries, it gets empty ones: see `refresh_summaries`.
        """
        checks.instance("cache", cache, PagedKVCache)
        backend = cls.unbound(spec, page_size=cache.page_size, device=cache.device, provider=provider)
        backend._check.cache(cache)
        paged.add_summaries(cache, spec)
        paged.learn(cache, spec)
        backend._cache = cache
        return backend

    @classmethod
    def unbound(
        cls, spec: AttentionSpec, *, page_size: int, device: torch.device | str, provider: str = "auto"
    ) -> "AttentionBackend":
        """A backend that holds no cache, for an engine that passes `cache=` on every call."""
        backend = cls.__new__(cls)
        backend._set_up(spec, page_size, device, provider)
        backend._cache = None
        return backend

    def _set_up(self, spec: AttentionSpec, page_size: int, device: torch.device | str, provider: str) -> None:
        checks.instance("spec", spec, AttentionSpec)
        page_size = checks.integer("page_size", page_size, 1, checks.MAX_CONTEXT)
        spec.summary_bytes(page_size)  # raises unless a page is whole blocks
        self._choose(spec, page_size, checks.device(device), provider)

    def _choose(self, spec: AttentionSpec, page_size: int, device: torch.device, provider: str) -> None:
        super().__init__()
        self.spec, self.page_size, self.device, self._asked_for = spec, page_size, device, provider
        self._provider, self._passed_over = choose(provider, spec, page_size, device)
        self._maker = Maker(spec, page_size, device, self._provider.name)
        self._check = Checker(self._maker)

    @functools.cached_property
    def _unpaged(self) -> "AttentionBackend":
        """The twin that serves steps with no block table. To it, a request's keys are one long page."""
        twin = AttentionBackend.__new__(AttentionBackend)
        twin._choose(unpaged.spec_for(self.spec), checks.UNPAGED, self.device, self._asked_for)
        twin._cache = None
        return twin

    @property
    def cache(self) -> PagedKVCache:
        if self._cache is None:
            raise ValueError("this backend is unbound, so it holds no cache: pass cache= to the call")
        return self._cache

    def plan(self, metadata: AttentionMetadata, *, out: Plan | None = None) -> Plan:
        """Prepare one step for every layer, without waiting for the device. `out` is a static plan to refill."""
        checks.instance("metadata", metadata, AttentionMetadata)
        with ranges.named("kvattn.plan"):
            if metadata.block_table is not None:
                return self._plan(metadata, out)
            self._unpage(out)
            plan = self._unpaged._plan(metadata, out)
            if self.spec.rotary and out is None and (keys := plan._step.pages_needed):
                plan._step.key_places = unpaged.key_places(plan._step, keys)
            return plan

    def _unpage(self, plan: Plan | None) -> None:
        """Hand a static plan that nothing has used to the twin."""
        if isinstance(plan, Plan) and plan._buffers and not plan._used and plan._maker == self._maker:
            plan._become(self._unpaged._static_plan(plan._buffers.limits))

    def _plan(self, metadata: AttentionMetadata, out: Plan | None) -> Plan:
        buffers = None
        if out is not None:
            self._check.plan("out", out)
            if (buffers := out._buffers) is None:
                raise ValueError("out must come from static_plan, got a plan from plan")
        limits = buffers.limits if buffers else None
        step = make_step(metadata, self.spec, self.page_size, self.device, limits)
        if self._cache is not None:
            self._check.pages(step.pages_needed, self._cache)
        if out is None or buffers is None:
            return Plan(self._maker, self._provider, step, self._provider.plan(step, None))
        with torch.inference_mode():  # in which the buffers can be written, wherever they were made
            out._step, out._used = buffers.hold(step), True
            self._provider.plan(out._step, out._work)
        return out

    def static_plan(
        self,
        max_requests: int,
        max_tokens: int,
        max_kv_len: int,
        *,
        max_query_len: int | None = None,
        max_spans: int = 0,
    ) -> Plan:
        """An empty plan at fixed addresses, for CUDA graphs. Refill it with `plan(metadata, out=static)`.

        A graph launches the kernels that `max_query_len` allowed at its capture: the smaller of this
        one and the metadata's. Replayed on a longer query, it gives NaN, not a wrong number.

        `max_spans` is for each request. A plan serves either `attend_ragged` or the other calls, by its first use.
        """
        requests = checks.integer("max_requests", max_requests, 1, steps.max_requests(self.spec))
        tokens = checks.integer("max_tokens", max_tokens, 1, checks.MAX_TOKENS)
        kv_len = checks.integer("max_kv_len", max_kv_len, 1, checks.MAX_CONTEXT)
        query_len = tokens if max_query_len is None else min(checks.integer("max_query_len", max_query_len), tokens)
        spans = checks.integer("max_spans", max_spans, 0, checks.MAX_SPANS // requests)
        return self._static_plan(Limits(requests, tokens, kv_len, query_len, spans))

    def _static_plan(self, limits: Limits) -> Plan:
        buffers = StaticBuffers(limits, self.page_size, self.device)
        step = buffers.hold(make_step(AttentionMetadata([0], [], []), self.spec, self.page_size, self.device, limits))
        return Plan(
            self._maker, self._provider, step, self._provider.plan(step, self._provider.reserve(limits)), buffers
        )

    @overload
    def forward(
        self, layer: int, q: Heads, k: Heads, v: Tensor | None, plan: Plan, *, return_lse: Literal[False] = False,
        sinks: Tensor | None = None, alibi_slopes: Tensor | None = None, out: Tensor | None = None,
        cache: PagedKVCache | None = None, picked: Matrix | None = None, out_scale: Tensor | None = None,
    ) -> Tensor: ...  # fmt: skip

    @overload
    def forward(
        self, layer: int, q: Heads, k: Heads, v: Tensor | None, plan: Plan, *, return_lse: Literal[True],
        sinks: Tensor | None = None, alibi_slopes: Tensor | None = None, out: Tensor | None = None,
        cache: PagedKVCache | None = None, picked: Matrix | None = None, out_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]: ...  # fmt: skip

    def forward(
        self,
        layer: int,
        q: Heads,
        k: Heads,
        v: Tensor | None,
        plan: Plan,
        *,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        out: Tensor | None = None,
        out_scale: Tensor | None = None,
        return_lse: bool = False,
        cache: PagedKVCache | None = None,
        picked: Matrix | None = None,
    ) -> Result:
        """Rotate, store and attend. `q`, `k` and `v` are `[tokens, heads, dim]`, and are left unchanged.

        For a latent spec, `v` is None, and `q` and `k` may each be a pair, split after `value_dim` channels.

        `sinks` and `alibi_slopes` are `[q_heads]`, in any float dtype. `picked` is integers `[tokens, count]`: each
        token attends to just those positions of its request that are listed and that it may see. -1 lists none.
        With `out_scale`, one float32 on the device, the output is divided by that and is e4m3, saturating.

        Returns the output, or `(output, lse)` with the natural log of each row's softmax denominator.
        """
        cache = self._cache_for(cache)
        return self._run(
            Arguments(layer, q, (k, v), plan, cache, sinks, alibi_slopes, out, out_scale, return_lse, picked)
        )

    @overload
    def attend(
        self, layer: int, q: Heads, plan: Plan, *, return_lse: Literal[False] = False, sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None, out: Tensor | None = None, cache: PagedKVCache | None = None,
        picked: Matrix | None = None, out_scale: Tensor | None = None,
    ) -> Tensor: ...  # fmt: skip

    @overload
    def attend(
        self, layer: int, q: Heads, plan: Plan, *, return_lse: Literal[True], sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None, out: Tensor | None = None, cache: PagedKVCache | None = None,
        picked: Matrix | None = None, out_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]: ...  # fmt: skip

    def attend(
        self,
        layer: int,
        q: Heads,
        plan: Plan,
        *,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        out: Tensor | None = None,
        out_scale: Tensor | None = None,
        return_lse: bool = False,
        cache: PagedKVCache | None = None,
        picked: Matrix | None = None,
    ) -> Result:
        """The second half of `forward`: rotate `q`, and attend to what the cache holds."""
        cache = self._cache_for(cache)
        return self._run(
            Arguments(layer, q, None, plan, cache, sinks, alibi_slopes, out, out_scale, return_lse, picked)
        )

    def attend_ragged(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        plan: Plan,
        *,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        out: Tensor | None = None,
        out_scale: Tensor | None = None,
        return_lse: bool = False,
    ) -> Any:
        """`forward` for a step with no block table. `k` and `v` hold every request's `kv_lens` rows, end to end.

        Nothing is stored, so `kv_dtype`, `kv_format` and `summary` do not apply.
        """
        given = Ragged(q, k, v, plan, sinks, alibi_slopes, out, out_scale, return_lse)
        return compiled.attend_ragged(self, given) if torch.compiler.is_compiling() else self._run_ragged(given)

    def summary_decode(
        self,
        layer: int,
        q: Tensor,
        plan: Plan,
        *,
        selected: Cube | None = None,
        return_selection: bool = False,
        sinks: Tensor | None = None,
        out: Tensor | None = None,
        out_scale: Tensor | None = None,
        return_lse: bool = False,
        cache: PagedKVCache | None = None,
    ) -> Any:
        """`attend` for a spec with `summary`, where the caller may choose the blocks or see which were chosen.

        `selected` is integers `[requests, 1 or kv_heads, count]`: blocks, numbered within their request, or -1
        for none. A one-token request of any length then attends to just those and its local window.

        `return_selection` adds two results after the output and any LSE: the blocks attended, int32
        `[requests, kv_heads, budget]`, and an estimate of the attention mass missed, `[tokens, q_heads]`.
        With drafts, the blocks are those of a request's last token.
        """
        if self._need_summary("summary_decode").max_drafts and selected is not None:
            raise ValueError("selected has one list for each request, so it cannot be combined with max_drafts")
        checks.instance("return_selection", return_selection, bool)
        if selected is not None and return_selection:
            raise ValueError("return_selection needs summaries to be read, and with selected none are: pass only one")
        cache = self._cache_for(cache)
        return self._run(
            Arguments(
                layer, q, None, plan, cache, sinks, None, out, out_scale, return_lse, None, selected, return_selection
            )
        )

    def refresh_summaries(self, layer: int, pages: Vector, *, cache: PagedKVCache | None = None) -> None:
        """Rebuild the summaries of pages whose keys came from anywhere but `write` and `forward`."""
        block_size = self._need_summary("refresh_summaries").block_size
        cache = self._cache_for(cache)
        stored, ids = self._check.layer(cache, layer), arrays.read("pages", pages, ["pages"], self.device)
        if ids.host is not None and ids.host.size:
            for page in (ids.host.min(), ids.host.max()):
                checks.integer("a page id", page, 0, cache.num_pages - 1)
        firsts = torch.arange(0, self.page_size, block_size, device=self.device)
        slots = ids.on(self.device, torch.int32).long()[:, None] * self.page_size + firsts
        with ranges.named("kvattn.refresh_summaries"):
            self._provider.summarise(stored, slots.flatten())

    def write(
        self,
        layer: int,
        k: Heads,
        v: Tensor | None,
        plan: Plan | None = None,
        *,
        slot_mapping: Vector | None = None,
        positions: Vector | None = None,
        cache: PagedKVCache | None = None,
    ) -> None:
        """The first half of `forward`: rotate `k`, and store it with `v`.

        Give either a plan, or `slot_mapping` with (for rotary) `positions`. Rows beyond
        `slot_mapping`, and rows whose slot is negative, are not stored.
        """
        cache = self._cache_for(cache)
        if torch.compiler.is_compiling():
            return compiled.write(self, cache, layer, k, v, plan, slot_mapping, positions)
        stored = self._check.layer(cache, layer)
        rows = self._check.kv(stored, k, v, None)
        if plan is not None:
            if slot_mapping is not None or positions is not None:
                raise ValueError("write takes a plan or slot_mapping and positions, got both")
            step = self._check.step(plan, cache, "k", rows, writes=True)
            with ranges.named("kvattn.write"):
                self._provider.prepare(step, plan._work, stored, None, (k, v))
            return None
        slots, places = self._check.slots(slot_mapping, positions, cache, rows)
        on_device = arrays.upload(self.device, (slots, torch.int64), (places, torch.int64))
        with ranges.named("kvattn.write"):
            return self._provider.store(stored, (k, v), *on_device)

    def warm_up(
        self,
        *,
        sinks: bool = False,
        alibi_slopes: bool = False,
        return_lse: bool = False,
        out_scale: bool = False,
        mask: bool = False,
        parents: bool = False,
        spans: bool = False,
        picked: bool = False,
        ragged: bool = False,
        selection: bool = False,
        cache: PagedKVCache | None = None,
    ) -> None:
        """Compile every kernel that serving can reach, with each named option both on and off.

        `ragged` stands for `attend_ragged`, and `selection` for `summary_decode`'s `selected` and `return_selection`.
        No page is touched. An unbound backend that is not shown a `cache` compiles for every layout.
        """
        like = self._cache if cache is None else self._cache_for(cache)
        options = {"sinks": sinks, "alibi_slopes": alibi_slopes, "return_lse": return_lse, "out_scale": out_scale}
        calls = {"picked": picked, "ragged": ragged, "selection": selection}
        warm_up.run(self, like, calls, mask=mask, parents=parents, spans=spans, **options)

    def explain(self) -> str:
        """Which provider serves each operation, and why better ones were passed over."""
        served = self._provider.explain(self._cache._layer(0) if self._cache else None)
        lines = [f"{operation}: {provider}" for operation, provider in served.items()]
        lines += [f"not {name}: {reason}" for name, reason in self._passed_over.items()]
        return "\n".join(lines)

    def _run(self, given: Arguments) -> Result:
        if torch.compiler.is_compiling():
            return compiled.attend(self, given)
        call, provider, rotates = self._check.call(given), self._provider, self.spec.rotary is not None
        provider.check(call)
        if rotates or given.kv is not None:
            with ranges.named("kvattn.write"):
                rotated = provider.prepare(call.step, call.work, call.layer, call.q if rotates else None, given.kv)
            call.q = call.q if rotated is None else rotated
        self._attend(call)

        out, lse, report = call.out, call.lse, call.report
        if lse is None:
            return out
        if report is None:
            return out, lse
        missed = (report.skipped - lse).sigmoid_().masked_fill_(report.skipped == -math.inf, 0)
        return (out, lse, report.blocks, missed) if given.return_lse else (out, report.blocks, missed)

    def _run_ragged(self, given: Ragged) -> Result:
        twin = self._unpaged
        self._unpage(given.plan)
        twin._provider.check(call := twin._check.ragged(given))
        if self.spec.rotary:
            with ranges.named("kvattn.rotate"):
                unpaged.rotate(twin._provider, call)
        twin._attend(call)
        return call.out if call.lse is None else (call.out, call.lse)

    def _attend(self, call: Call[Any]) -> None:
        with ranges.named("kvattn.attend"):
            if torch.is_inference_mode_enabled() or not call.out.is_inference():
                self._provider.attend(call)
            else:
                with torch.inference_mode():  # where the caller made `out`, and where alone torch may write to it
                    self._provider.attend(call)

    def _need_summary(self, method: str) -> SummaryDecode:
        if self.spec.summary is None:
            raise ValueError(f"{method} needs a spec with summary=SummaryDecode(...), and spec.summary is None")
        return self.spec.summary

    def _cache_for(self, cache: PagedKVCache | None) -> PagedKVCache:
        if cache is None:
            return self.cache
        if not torch.compiler.is_compiling():
            self._check.cache(cache)
        return cache
