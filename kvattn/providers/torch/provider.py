"""Runs a plan in plain torch, a block of rows at a time so that memory stays linear in length."""

import math
from dataclasses import replace

import torch

from kvattn.cache.layer import Layer
from kvattn.common import slabs
from kvattn.common.checks import UNPAGED
from kvattn.common.slabs import Heads
from kvattn.planning.step import Limits, Step
from kvattn.providers.base import Call, NewKeys, Provider, sharing_obstacle
from kvattn.providers.torch import arithmetic, describe, paging, sharing, visibility
from kvattn.providers.torch.arithmetic import Keys, Softmax
from kvattn.providers.torch.sparse import TorchSummaries
from kvattn.providers.torch.tokens import Tokens, TorchWork, locate
from kvattn.providers.torch.visibility import Reach, Rule, Viewers
from kvattn.spec import AttentionSpec

_BLOCK_ELEMENTS = 1 << 24  # in a block's scores, or in its gathered keys: 64 MiB of float32
_INVARIANT_KEYS = 1024
_WINDOW_ROWS = 128  # in a block, however narrow the window: with fewer, Python's time would outweigh the scores'


class TorchProvider(Provider[TorchWork]):
    """It writes under `inference_mode`, the one mode that may change a tensor wherever that was made."""

    name = "torch"

    def __init__(self, spec: AttentionSpec, page_size: int, device: torch.device) -> None:
        super().__init__(spec, page_size, device)
        self._sparse = spec.summary and TorchSummaries(spec, spec.summary, page_size)

    def reserve(self, limits: Limits) -> TorchWork:
        return TorchWork.empty(limits.requests, self.device, static=True)

    @torch.inference_mode()
    def plan(self, step: Step, reserved: TorchWork | None) -> TorchWork:
        work = reserved or TorchWork.empty(len(step.kv_lens), self.device, static=False)
        work.fill(step)
        work.sharing = None
        if step.lengths and step.host_table and not self._unshared(step, work):
            work.sharing = sharing.plan(self.spec, step.lengths, step.host_table, self.page_size, self.device)
        return work

    @torch.inference_mode()
    def prepare(self, step: Step, work: TorchWork, layer: Layer, q: Heads | None, kv: NewKeys | None) -> Heads | None:
        rows = len(slabs.first(kv[0])) if kv else 0 if q is None else len(slabs.first(q))
        tokens = locate(step, work, rows, self.page_size)
        if kv:
            self.store(layer, kv, tokens.slot, tokens.rotary_position)
        if q is None or self.turns is None:
            return q
        return arithmetic.rotate(slabs.joined(q), tokens.rotary_position, self.turns).to(self.spec.dtype)

    @torch.inference_mode()
    def store(self, layer: Layer, kv: NewKeys, slots: torch.Tensor, positions: torch.Tensor | None) -> None:
        k, v = slabs.joined(kv[0])[: len(slots)], kv[1]
        if self.turns is not None and positions is not None:
            k = arithmetic.rotate(k, positions[: len(slots)], self.turns)
        paging.store(layer, self.spec._format, slots, k, k if v is None else v[: len(slots)])
        self.summarise(layer, slots)

    @torch.inference_mode()
    def summarise(self, layer: Layer, slots: torch.Tensor) -> None:
        if self._sparse and len(slots):
            self._sparse.summarise(layer, slots)

    @torch.inference_mode()
    def attend(self, call: Call[TorchWork]) -> None:
        step, work = call.step, call.work
        call.q, call.sinks = slabs.joined(call.q), None if call.sinks is None else call.sinks.float()
        with torch.autocast(self.device.type, enabled=False):
            if step.lengths is None or call.picked is not None or self._by_token(step, work):
                self._attend_by_token(call)
                return
            spec = self.spec if call.scale == self.spec.scale else replace(self.spec, scale=call.scale)
            shared = work.sharing and sharing.attend(spec, call, work.sharing, self.page_size, _BLOCK_ELEMENTS)
            starts = step.lengths.query_start.tolist()
            for request, kv_len in enumerate(step.lengths.kv_lens.tolist()):
                rows = range(starts[request], starts[request + 1])
                may_be_sparse = self._sparse and len(rows) <= step.sparse_len and self._sparse.takes(call, kv_len)
                all_may_be = may_be_sparse and self._sparse and self._sparse.takes(call, kv_len - len(rows) + 1)
                if not all_may_be or (step.force_dense is not None and _may_be(work.force_dense[request])):
                    self._attend_request(spec, call, request, rows, kv_len, shared)
                if self._sparse and rows and (may_be_sparse or call.report):
                    self._sparse.overwrite(call, request, kv_len, len(rows))
            if step.tree is not None:
                lost = visibility.is_lost(step, torch.arange(len(call.q), device=self.device), Rule.of(step))
                _fill(call, lost, math.nan, math.nan)
            if len(call.q) > starts[-1]:
                _fill(call, torch.arange(len(call.q), device=self.device) >= starts[-1], 0, -math.inf)

    def counts(self, step: Step, work: TorchWork) -> torch.Tensor:
        return describe.counts(self.spec, step, work)

    def explain_step(self, step: Step, work: TorchWork) -> list[str]:
        return describe.step(self.spec, step, work, self._by_token(step, work), self._unshared(step, work))

    def _by_token(self, step: Step, work: TorchWork) -> str | None:
        """Why no shape may depend on the step's lengths, if none may."""
        if self.device.type == "cuda" and work.static:
            return "a graph may replay a static plan with other lengths"
        if self.spec.step_invariant or (self.device.type == "cuda" and self.spec.batch_invariant):
            return "invariant bits need one route for all plans"
        return "reading the lengths would wait for the device" if step.lengths is None else None

    def _unshared(self, step: Step, work: TorchWork) -> str | None:
        """Why the step is not searched for shared prefixes, if it is not."""
        if reason := sharing_obstacle(self.spec) or self._by_token(step, work):
            return reason
        if step.bits is not None or self.page_size == UNPAGED:
            return "the keys are unpaged, or a mask may hide any of them"
        return "reading block_table would wait for the device" if step.host_table is None else None

    def _attend_request(
        self, spec: AttentionSpec, call: Call[TorchWork], request: int, rows: range, kv_len: int, shared: Softmax | None
    ) -> None:
        """With lengths known on the host, a request's keys are gathered once for all of its rows.

        A member of a group gathers only its tail, and carries on from its seats in `shared`.
        """
        if not rows:
            return
        step, cached = call.step, kv_len - len(rows)
        member = call.work.sharing and call.work.sharing.members.get(request)
        rules, reach = Rule.of(step), Reach.of(step, rows)
        first = member.tail if member else max(visibility.lowest(step, cached), 0)
        keys = torch.arange(first, max(kv_len, 1), device=self.device)  # never empty
        slots = paging.slots_of(step, request, keys, self.page_size).where(keys < kv_len, -1)
        k, v = paging.load_layer(call.layer, spec._format, slots[None])
        plain = spec.soft_cap is None and call.lse is None and call.sinks is None and call.slopes is None
        plain &= spec.dtype != torch.float32 or self.device.type != "cuda"  # where SDPA drops some of float32's bits
        # Every row of a block is scored against all of the block's keys, so a narrow window wants a short block.
        block = max(sum(reach), _WINDOW_ROWS)
        block = max(min(block, _BLOCK_ELEMENTS // (spec.num_q_heads * min(block + sum(reach), len(keys)))), 1)
        for begin in range(0, len(rows), block):
            end = min(begin + block, len(rows))
            near = reach.keys(range(cached + begin, cached + end), kv_len)
            low = max(near.start - first, 0)
            seen, tokens = slice(low, max(near.stop - first, low + 1)), slice(rows.start + begin, rows.start + end)
            token = torch.arange(tokens.start, tokens.stop, device=self.device)[:, None]
            visible, distance = visibility.sees(step, Viewers(token, rows.start, cached, kv_len, rules), keys[seen])
            q, chunk = call.q[None, tokens], Keys(k[:, :, seen], v[:, :, seen], visible[None, None], distance[None])
            if member and shared:
                so_far = shared.rows(slice(member.seat + begin, member.seat + end))
                _store(call, tokens, *arithmetic.accumulate(spec, q, [chunk], so_far, call.slopes).finish())
            elif plain:
                call.out[tokens] = arithmetic.attend_plain(spec, q, chunk)[0]
            else:
                _store(call, tokens, *arithmetic.attend(spec, q, [chunk], call.sinks, call.slopes))

    def _attend_by_token(self, call: Call[TorchWork]) -> None:
        """With lengths on the device, each row gathers as many keys as any request may have.

        That is slow, but its shapes are fixed, so it neither waits nor breaks a CUDA graph.
        """
        spec, step, work, layer, tokens = self.spec, call.step, call.work, call.layer, len(call.q)
        assert call.scale == spec.scale and step.bits is None
        located = locate(step, work, tokens, self.page_size)
        longest = step.block_table.shape[1] * self.page_size if work.static else step.max_kv_len
        longest = min(longest, len(layer.keys)) if self.page_size == UNPAGED else longest
        widest = visibility.widest(step, tokens if work.static else min(step.max_query_len, tokens))
        count = max(min(longest, widest) if call.picked is None else call.picked.shape[1], 1)
        # torch picks its kernels by shape, so invariant bits need shapes that no batch can change.
        width = _INVARIANT_KEYS if spec.batch_invariant else count
        per_key = max(spec.num_kv_heads * max(spec.head_dim, spec.value_dim), spec.num_q_heads)
        block = max(_BLOCK_ELEMENTS // (width * per_key), 1)
        for begin in range(0, tokens, block):
            end = begin + block if spec.batch_invariant else min(begin + block, tokens)
            rows = torch.arange(begin, end, device=self.device).clamp(max=tokens - 1)
            chunks = (self._gather(call, located, rows, range(at, at + width)) for at in range(0, count, width))
            result = arithmetic.attend(spec, call.q[rows, None], chunks, call.sinks, call.slopes)
            _store(call, slice(begin, end), *(x[: tokens - begin] for x in result))
        if self._sparse and tokens and call.picked is None:
            for request in range(len(work.kv_lens) if work.static else len(step.kv_lens)):
                self._sparse.overwrite(call, request, longest, tokens)
        _fill(call, located.padding, 0, -math.inf)
        _fill(call, located.broken, math.nan, math.nan)

    def _gather(self, call: Call[TorchWork], located: Tokens, rows: torch.Tensor, offsets: range) -> Keys:
        """Each row's own keys, at these offsets from the start of its window or of its list."""
        step, layer, viewers = call.step, call.layer, located.viewers(rows)
        if call.picked is None:
            keys = visibility.first_key(step, viewers) + torch.arange(offsets.start, offsets.stop, device=self.device)
        else:
            listed = call.picked[rows, offsets.start : offsets.stop].long()
            keys = torch.nn.functional.pad(listed, (0, len(offsets) - listed.shape[1]), value=-1)
        visible, distance = visibility.sees(step, viewers, keys)
        visible &= ~located.padding[rows, None]
        slots = paging.slots_of(step, located.request[rows, None], keys, self.page_size).where(visible, -1)
        return Keys(*paging.load_layer(layer, self.spec._format, slots), visible[:, None, None], distance[:, None])


def _may_be(flag: torch.Tensor) -> bool:
    """False only if the host can see that it is, without waiting."""
    return not flag.is_cpu or bool(flag)


def _store(call: Call, tokens: slice, out: torch.Tensor, lse: torch.Tensor) -> None:
    call.out[tokens] = out.flatten(0, 1)
    if call.lse is not None:
        call.lse[tokens] = lse.flatten(0, 1)


def _fill(call: Call, rows: torch.Tensor, out: float, lse: float) -> None:
    call.out.masked_fill_(rows[:, None, None], out)
    if call.lse is not None:
        call.lse.masked_fill_(rows[:, None], lse)
