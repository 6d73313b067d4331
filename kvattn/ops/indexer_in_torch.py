"""`pick_keys` in plain torch, a block of rows at a time. No shape depends on a value that is on the device."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from kvattn.formats.base import as_bits
from kvattn.planning.step import Lengths, Step
from kvattn.providers.torch import paging, tokens
from kvattn.providers.torch.tokens import TorchWork

Tensor = torch.Tensor

_BLOCK_ELEMENTS = 1 << 22  # in a block's products, in its gathered keys, or in its scores if it has several rows
_LARGEST = torch.finfo(torch.float32).max


class Question(NamedTuple):
    """One call to `pick_keys`, checked."""

    q: Tensor
    weights: Tensor
    keys: Tensor
    key_scales: Tensor | None
    limits: Tensor | None  # int32
    step: Step
    max_kv_len: int
    out: Tensor


def find_requests(question: Question, work: TorchWork) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each row of q: its request, and that one's first token, new tokens and keys. Some rows have no keys."""
    found = tokens.locate(question.step, work, len(question.q), question.keys.shape[1])
    live = ~(found.padding | found.broken)
    return found.request * live, found.first_token * live, (found.kv_len - found.cached) * live, found.kv_len * live


@torch.no_grad()
def pick(question: Question, work: TorchWork | None, lengths: Lengths | None) -> None:
    """`work` is the plan's, if it is the torch provider's. `lengths` are given if the host can rely on them."""
    step, out = question.step, question.out.fill_(-1)
    if not len(step.kv_lens) and not (work and work.static):
        return
    if work is None:
        work = TorchWork.empty(len(step.kv_lens), out.device, static=False)
        work.fill(step)
    request, first_token, q_len, kv_len = find_requests(question, work)
    own = kv_len - q_len + torch.arange(len(out), device=out.device) - first_token + 1
    ends = (own if question.limits is None else question.limits).minimum(kv_len)

    with torch.autocast(out.device.type, enabled=False):
        for rows, width in _blocks(question, lengths):
            key = torch.arange(width, device=out.device)
            scores = _scores(question, rows, request[rows][: 1 if lengths else None, None], key)
            scores = scores.nan_to_num_(-_LARGEST).add_(0.0)  # a sort may tell the two zeros apart
            scores.masked_fill_(key >= ends[rows, None], -torch.inf)
            best = scores.argsort(descending=True, stable=True)[:, : out.shape[1]].sort().values
            out[rows, : best.shape[1]] = best.where(best < ends[rows, None], -1)


def _blocks(question: Question, lengths: Lengths | None) -> Iterator[tuple[slice, int]]:
    """Rows, and how many keys to score for them. With `lengths`, a block's rows are all of one request."""
    starts = lengths.query_start.tolist() if lengths else [0, len(question.q)]
    for index, width in enumerate(lengths.kv_lens.tolist() if lengths else [question.max_kv_len]):
        if width:
            size = max(_BLOCK_ELEMENTS // max(width, question.q[0].numel()), 1)
            for start in range(starts[index], starts[index + 1], size):
                yield slice(start, min(start + size, starts[index + 1])), width


def _scores(question: Question, rows: slice, requests: Tensor, key: Tensor) -> Tensor:
    """float32 `[rows, keys]`. `requests` is `[rows, 1]`, or `[1, 1]` if they all have the same."""
    q, weights, pages = question.q[rows].float(), question.weights[rows].float(), question.keys
    size = max(_BLOCK_ELEMENTS // max(len(q) * q.shape[1], len(requests) * q.shape[2]), 1)
    scores = q.new_empty(len(q), len(key))
    for some, target in zip(key.split(size), scores.split(size, 1), strict=True):
        slots = paging.slots_of(question.step, requests, some.expand(len(requests), -1), pages.shape[1])
        keys = paging.load_bits(as_bits(pages), slots).view(pages.dtype).float()
        # Not a second matrix product, whose rounding may depend on a key's place: equal keys must tie.
        target.copy_((q @ keys.squeeze(0).mT).relu_().mul_(weights[..., None]).sum(1))
        if question.key_scales is not None:
            target *= paging.load_bits(question.key_scales, slots)
    return scores
