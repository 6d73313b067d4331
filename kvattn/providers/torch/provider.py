"""Runs a plan in plain torch, a block of rows at a time so that memory stays linear in length."""

import math

import torch

from kvattn.cache.paged import Layer
from kvattn.providers.base import Call, Provider
from kvattn.providers.torch import arithmetic, paging
from kvattn.providers.torch.tokens import Work, locate
from kvattn.step import Limits, Step

_BLOCK_ELEMENTS = 1 << 24  # in a block's scores, or in its gathered keys: 64 MiB of float32


class TorchProvider(Provider[Work]):
    name = "torch"

    def reserve(self, limits: Limits) -> Work:
        return Work.empty(limits.requests, self.device, static=True)

    def plan(self, step: Step, reserved: Work | None) -> Work:
        work = reserved or Work.empty(len(step.kv_lens), self.device, static=False)
        work.fill(step)
        return work

    @torch.no_grad()
    def prepare(
        self,
        step: Step,
        work: Work,
        layer: Layer,
        q: torch.Tensor | None,
        kv: tuple[torch.Tensor, torch.Tensor] | None,
    ) -> torch.Tensor | None:
        rows = len(kv[0]) if kv else 0 if q is None else len(q)
        tokens = locate(step, work, rows, self.page_size)
        if kv:
            self.store(layer, kv, tokens.slot, tokens.rotary_position)
        if q is None or self.turns is None:
            return q
        return arithmetic.rotate(q, tokens.rotary_position, self.turns).to(q.dtype)

    @torch.no_grad()
    def store(
        self, layer: Layer, kv: tuple[torch.Tensor, torch.Tensor], slots: torch.Tensor, positions: torch.Tensor | None
    ) -> None:
        k, v = (x[: len(slots)] for x in kv)
        if self.turns is not None and positions is not None:
            k = arithmetic.rotate(k, positions[: len(slots)], self.turns)
        paging.store(layer.keys, layer.k_scale, self.spec.kv_dtype, slots, k)
        paging.store(layer.values, layer.v_scale, self.spec.kv_dtype, slots, v)

    @torch.no_grad()
    def attend(self, step: Step, work: Work, layer: Layer, call: Call) -> None:
        with torch.autocast(self.device.type, enabled=False):
            if step.lengths is None or (work.static and self.device.type == "cuda"):
                self._attend_by_token(step, work, layer, call)
                return
            starts = step.lengths.query_start.tolist()
            for request, kv_len in enumerate(step.lengths.kv_lens.tolist()):
                self._attend_request(step, layer, call, request, range(starts[request], starts[request + 1]), kv_len)
            _fill(call, slice(starts[-1], None), 0, -math.inf)

    def _attend_request(self, step: Step, layer: Layer, call: Call, request: int, rows: range, kv_len: int) -> None:
        """With lengths known on the host, a request's keys are gathered once for all of its rows."""
        if not rows:
            return
        prefix = kv_len - len(rows)
        first = max(prefix - step.left, 0)
        keys = torch.arange(first, max(kv_len, 1), device=self.device)  # never empty
        slots = paging.slots_of(step.block_table, request, keys, self.page_size).where(keys < kv_len, -1)
        k, v = self._load(layer, slots[None])
        block = max(_BLOCK_ELEMENTS // (self.spec.num_q_heads * len(keys)), 1)
        for begin in range(0, len(rows), block):
            end = min(begin + block, len(rows))
            low = max(prefix + begin - step.left - first, 0)
            seen = slice(low, max(prefix + end + step.right - first, low + 1))
            tokens = slice(rows.start + begin, rows.start + end)
            distance = keys[seen] - torch.arange(prefix + begin, prefix + end, device=self.device)[:, None]
            visible = (distance >= -step.left) & (distance <= step.right) & (keys[seen] < kv_len)
            if step.mask is not None:
                visible &= _tree(step.mask[tokens], (keys[seen] - prefix).expand_as(visible))
            qkv = (call.q[None, tokens], k[:, :, seen], v[:, :, seen])
            self._attend_block(call, tokens, qkv, visible[None], distance[None])

    def _attend_by_token(self, step: Step, work: Work, layer: Layer, call: Call) -> None:
        """With lengths on the device, each row gathers as many keys as the table can hold.

        That is slow, but its shapes are fixed, so it neither waits nor breaks a CUDA graph.
        """
        spec, located = self.spec, locate(step, work, len(call.q), self.page_size)
        longest = step.block_table.shape[1] * self.page_size if work.static else step.max_kv_len
        span = max(min(longest, 2 * step.left + 1), 1)
        per_key = max(spec.num_kv_heads * max(spec.head_dim, spec.value_dim), spec.num_q_heads)
        block = max(_BLOCK_ELEMENTS // (span * per_key), 1)
        for begin in range(0, len(call.q), block):
            tokens = slice(begin, begin + block)
            request, position, prefix, kv_len = (x[tokens, None] for x in located[:4])
            keys = (position - step.left).clamp(min=0) + torch.arange(span, device=self.device)
            distance = keys - position
            visible = (distance <= located.right) & (keys < kv_len) & ~located.padding[tokens, None]
            if step.mask is not None and step.mask.numel():
                mask_rows = torch.arange(begin, begin + len(keys), device=self.device).clamp(max=len(step.mask) - 1)
                visible &= _tree(step.mask[mask_rows], keys - prefix) | ~located.masked
            slots = paging.slots_of(step.block_table, request, keys, self.page_size).where(visible, -1)
            qkv = (call.q[tokens, None], *self._load(layer, slots))
            self._attend_block(call, tokens, qkv, visible[:, None], distance[:, None])
        for result, empty in ((call.out, 0), (call.lse, -math.inf)):
            if result is not None:
                per_row = (-1,) + (1,) * (result.ndim - 1)
                result.masked_fill_(located.padding.view(per_row), empty)
                result.masked_fill_(located.broken.view(per_row), math.nan)

    def _load(self, layer: Layer, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        dtype = self.spec.kv_dtype
        return paging.load(layer.keys, layer.k_scale, dtype, slots), paging.load(layer.values, layer.v_scale, dtype, slots)

    def _attend_block(
        self,
        call: Call,
        tokens: slice,
        qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
        visible: torch.Tensor,
        distance: torch.Tensor,
    ) -> None:
        out, lse = arithmetic.attend(self.spec, qkv, visible, distance, call.sinks, call.slopes, call.lse is not None)
        call.out[tokens] = out.flatten(0, 1)
        if call.lse is not None and lse is not None:
            call.lse[tokens] = lse.flatten(0, 1)


def _tree(mask: torch.Tensor, new_index: torch.Tensor) -> torch.Tensor:
    """What a tree mask lets each row see. `new_index` numbers the keys from the first new token."""
    return (new_index < 0) | mask.gather(1, new_index.clamp(0, mask.shape[1] - 1))


def _fill(call: Call, tokens: slice, out: float, lse: float) -> None:
    call.out[tokens].fill_(out)
    if call.lse is not None:
        call.lse[tokens].fill_(lse)
