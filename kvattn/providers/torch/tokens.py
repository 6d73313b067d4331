"""Works out, on the device and without waiting for it, where each row of a step belongs."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from kvattn.planning.step import DERIVED, Step
from kvattn.providers.torch.paging import slots_of
from kvattn.providers.torch.sharing import Sharing
from kvattn.providers.torch.visibility import Rule, Viewers, is_lost


@dataclass(slots=True)
class TorchWork:
    """What a plan copies. A replayed graph must find all that varies between steps on the device."""

    query_start: torch.Tensor  # int64 [capacity + 1], its last value repeated
    kv_lens: torch.Tensor  # int64 [capacity]
    force_dense: torch.Tensor  # int64 [capacity]
    settings: torch.Tensor  # int64, as listed in `fill`
    static: bool
    # By number of rows; kept only on a CPU, where no graph can be replayed.
    located: dict[int, "Tokens"] = field(default_factory=dict)
    sharing: Sharing | None = None  # never in a plan that a graph may replay with other lengths

    @classmethod
    def empty(cls, requests: int, device: torch.device, static: bool) -> "TorchWork":
        capacity = max(requests, 1)
        sizes = [capacity + 1, capacity, capacity, 9]
        starts, kv_lens, force_dense, settings = torch.zeros(sum(sizes), dtype=torch.int64, device=device).split(sizes)
        return cls(starts, kv_lens, force_dense, settings, static)

    @property
    def rules(self) -> Rule:
        return Rule(self.settings[0], self.settings[1] != 0, self.settings[2] != 0)

    @property
    def sparse_len(self) -> torch.Tensor:
        return self.settings[8]

    def fill(self, step: Step) -> None:
        self.located.clear()
        requests = len(step.kv_lens)
        self.query_start[:requests] = step.query_start[:-1]
        self.query_start[requests:] = step.query_start[-1:]
        self.kv_lens[:requests] = step.kv_lens
        if step.force_dense is None:
            self.force_dense.zero_()
        else:
            self.force_dense[:requests] = step.force_dense
        values = (
            *Rule.of(step),
            step.slot_count != DERIVED,
            step.position_count != DERIVED,
            step.max_tokens,
            step.max_query_len,
            step.max_kv_len,
            step.sparse_len,
        )
        for setting, value in zip(self.settings, values, strict=True):
            setting.fill_(value)


class Tokens(NamedTuple):
    """One entry for each row of q, but for the rules."""

    request: torch.Tensor
    first_token: torch.Tensor
    cached: torch.Tensor
    kv_len: torch.Tensor
    slot: torch.Tensor
    rotary_position: torch.Tensor
    padding: torch.Tensor  # past the last request
    broken: torch.Tensor  # the metadata contradicts itself or its bounds, so the output is NaN
    rules: Rule

    def viewers(self, tokens: torch.Tensor) -> Viewers:
        rows = tokens[:, None]
        return Viewers(rows, self.first_token[rows], self.cached[rows], self.kv_len[rows], self.rules)


def locate(step: Step, work: TorchWork, rows: int, page_size: int) -> Tokens:
    tokens = work.located.get(rows) or _locate(step, work, rows, page_size)
    if work.kv_lens.is_cpu:
        work.located[rows] = tokens
    return tokens


def _locate(step: Step, work: TorchWork, rows: int, page_size: int) -> Tokens:
    rules, (slots_given, positions_given) = work.rules, work.settings[3:5]
    starts, index = work.query_start, torch.arange(rows, device=work.kv_lens.device)
    request = torch.searchsorted(starts[1:], index, right=True).clamp(max=len(work.kv_lens) - 1)
    first_token, q_len, kv_len = starts[request], starts.diff()[request], work.kv_lens[request]
    key = kv_len - q_len + index - first_token
    padding = index >= starts[-1]
    broken = is_disordered(work) | (~padding & is_out_of_bounds(work, q_len, kv_len))

    slot = _given(step.slots, slots_given, slots_of(step, request, key, page_size))
    rotary_position = _given(step.positions, positions_given, key)
    slot = slot.where(~(padding | broken), -1)
    not_captured = (rules.has_mask & (step.mask is None)) | (rules.has_tree & (step.tree is None))
    broken = broken | (starts[-1] > rows) | not_captured | (~padding & is_lost(step, index, rules))
    return Tokens(request, first_token, kv_len - q_len, kv_len, slot, rotary_position, padding, broken, rules)


def is_disordered(work: TorchWork) -> torch.Tensor:
    """Whether `query_start` makes no sense, which breaks every row."""
    starts, max_tokens = work.query_start, work.settings[5]
    return (starts[0] != 0) | (starts.diff() < 0).any() | (starts[-1] > max_tokens)


def is_out_of_bounds(work: TorchWork, q_len: torch.Tensor, kv_len: torch.Tensor) -> torch.Tensor:
    """Whether a request's lengths are past the step's bounds, which breaks its own rows."""
    max_query_len, max_kv_len = work.settings[6:8]
    return (kv_len < 0) | (kv_len > max_kv_len) | (q_len > max_query_len)


def _given(values: torch.Tensor | None, given: torch.Tensor, derived: torch.Tensor) -> torch.Tensor:
    if values is None:
        return derived
    return torch.cat([values[: len(derived)], derived[len(values) :]]).where(given != 0, derived)
