"""Summary decode in plain torch, one request at a time, in shapes that depend on no length on the device."""

import math
from typing import Any, NamedTuple

import torch

from kvattn.cache import summaries
from kvattn.cache.layer import Layer
from kvattn.planning.step import Step
from kvattn.providers.base import Call
from kvattn.providers.torch import arithmetic, paging, visibility
from kvattn.providers.torch.tokens import TorchWork
from kvattn.providers.torch.visibility import Viewers
from kvattn.spec import AttentionSpec
from kvattn.summary import SummaryDecode, budget_blocks, longest_dense, summary_shape, window_blocks

_BLOCKS_AT_ONCE = 256  # bounds the memory of summarising a long prompt


class _Decode(NamedTuple):
    """A new token, as the last of its request."""

    number: int
    q: torch.Tensor  # [1, q_heads, head_dim]
    kv_len: torch.Tensor  # [1]
    row: Viewers
    block: torch.Tensor  # the number of every block that it may have


class TorchSummaries:
    def __init__(self, spec: AttentionSpec, summary: SummaryDecode, page_size: int) -> None:
        self.spec, self.summary, self.page_size, self.size = spec, summary, page_size, summary.block_size

    def summarise(self, layer: Layer, slots: torch.Tensor) -> None:
        """Rebuild the summary of every block that has one of these slots."""
        blocks = slots // self.size
        for some in (blocks.unique() if blocks.is_cpu else blocks).split(_BLOCKS_AT_ONCE):
            keys = paging.load_keys(layer, self.spec._format, self._keys_of(some))
            paging.store_bits(self._stored(layer), some, summaries.encode(keys))

    def takes(self, call: Call, kv_len: Any) -> Any:
        """Whether a request of this length, an int or a tensor, is long enough."""
        return kv_len > (longest_dense(self.summary) if call.selected is None else -1)

    def overwrite(self, call: Call[TorchWork], number: int, most_keys: int, most_tokens: int) -> None:
        """Replace each of a request's rows with the sparse one, if the device finds that it is due one."""
        for back in range(min(1 + self.summary.max_drafts, most_tokens)):
            self._overwrite_row(call, number, most_keys, back)

    def _overwrite_row(self, call: Call[TorchWork], number: int, most_keys: int, back: int) -> None:
        """That of the token which has `back` more after it."""
        step, work, layer, own = call.step, call.work, call.layer, slice(number, number + 1)
        q_len, kv_len = work.query_start[number : number + 2].diff(), work.kv_lens[own] - back
        token = (work.query_start[own] + q_len - 1 - back).clamp(0, len(call.q) - 1)
        due = (back < q_len) & (q_len <= work.sparse_len) & (work.force_dense[own] == 0) & self.takes(call, kv_len)
        if call.selected is not None and number >= len(call.selected):  # a graph that has outgrown it
            call.out[token] = call.out[token].masked_fill(due, math.nan)
            return
        block = torch.arange(max(-(-most_keys // self.size), 1), device=call.q.device)
        row = Viewers(token[:, None], token[:, None], kv_len[:, None] - 1, kv_len[:, None], work.rules)
        request = _Decode(number, call.q[token], kv_len, row, block)

        if call.selected is not None:
            blocks = self._given_blocks(request, call.selected[number])
        else:
            blocks, skipped = self._best_blocks(step, layer, request, call.sinks)
            if call.report:
                fits = (q_len > 0) & (kv_len <= blocks.shape[1] * self.size)  # then those are all of its blocks
                if not back:
                    call.report.blocks[number] = blocks.where(due | fits, -1)
                call.report.skipped[token] = skipped.where(due, call.report.skipped[token])
        out, lse = self._attend(step, layer, request, blocks, call.sinks)
        call.out[token] = out.to(call.out.dtype).where(due, call.out[token])
        if call.lse is not None:
            call.lse[token] = lse.where(due, call.lse[token])

    def _best_blocks(
        self, step: Step, layer: Layer, request: _Decode, sinks: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each KV head's blocks, and for each query head the log of the mass that the others may hold."""
        masses, (owned, window) = self._estimate(step, layer, request), self._owned_and_window(request)
        priority = _shares(masses, sinks).where(owned, -1).masked_fill(window | (request.block == 0), math.inf)
        best = priority.argsort(descending=True, stable=True)[:, : budget_blocks(self.summary)]
        kept = torch.zeros_like(priority, dtype=torch.bool).scatter_(1, best, True) & owned
        skipped = masses.masked_fill(kept[:, None], -math.inf).logsumexp(-1).view(1, -1)
        return _listed(kept, budget_blocks(self.summary)), skipped

    def _given_blocks(self, request: _Decode, given: torch.Tensor) -> torch.Tensor:
        given, count = given.expand(self.spec.num_kv_heads, -1).long(), len(request.block)
        marks = given.new_zeros(len(given), count + 1, dtype=torch.bool)
        marks.scatter_(1, given.where((given >= 0) & (given < count), count), True)
        owned, window = self._owned_and_window(request)
        return _listed((marks[:, :-1] & owned) | window, given.shape[1] + window_blocks(self.summary))

    def _owned_and_window(self, request: _Decode) -> tuple[torch.Tensor, torch.Tensor]:
        owned = request.block * self.size < request.kv_len
        return owned, owned & (request.block >= (request.kv_len - self.summary.local_window) // self.size)

    def _attend(
        self, step: Step, layer: Layer, request: _Decode, blocks: torch.Tensor, sinks: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        spec, keys = self.spec, self._keys_of(blocks).flatten(1)
        visible, _ = visibility.sees(step, request.row, keys)
        slots = paging.slots_of(step, request.number, keys, self.page_size).where(visible, -1)
        k, v = paging.load_by_head(layer, spec._format, slots)
        chunk = arithmetic.Keys(k[None], v[None], visible[None, :, None], None)
        out, lse = arithmetic.attend(spec, request.q[None], [chunk], sinks, None)
        return out[0], lse[0]

    def _estimate(self, step: Step, layer: Layer, request: _Decode) -> torch.Tensor:
        """Each block's log-sum-exp, `[kv_heads, group, blocks]`. The last block may be unfinished, so it has none."""
        spec, q, scored = self.spec, request.q, (request.block + 1) * self.size < request.kv_len
        slots = paging.slots_of(step, request.number, request.block * self.size, self.page_size)
        stored = paging.load_bits(self._stored(layer), (slots // self.size).where(scored, -1)).transpose(0, 1)
        scores = summaries.products(stored, q.float().reshape(spec.num_kv_heads, -1, spec.head_dim), self.size)
        scores *= spec.scale
        if spec.soft_cap:
            scores.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)
        return scores.logsumexp(-1).where(scored, -math.inf)

    def _keys_of(self, blocks: torch.Tensor) -> torch.Tensor:
        return blocks[..., None] * self.size + torch.arange(self.size, device=blocks.device)

    def _stored(self, layer: Layer) -> torch.Tensor:
        assert layer.summaries is not None
        shape = summary_shape(self.size, self.spec.head_dim)
        return layer.summaries.unflatten(1, (-1, self.spec.num_kv_heads, *shape))


def _shares(masses: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
    """Each block's share of a query head's attention, added up over the heads that read the same keys."""
    total = masses.double().logsumexp(-1, keepdim=True).float()
    if sinks is not None:
        total = total.logaddexp(sinks.view_as(total))
    return (masses - total).exp().sum(1).nan_to_num(0)


def _listed(kept: torch.Tensor, count: int) -> torch.Tensor:
    """The indices of each row's true values, in order, filled up to `count` with -1."""
    order = kept.byte().argsort(descending=True, stable=True)[:, :count]
    return torch.nn.functional.pad(order.where(kept.gather(1, order), -1), (0, count - order.shape[1]), value=-1)
