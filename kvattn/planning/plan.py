"""A step made ready to run."""

import dataclasses
from typing import Any, NamedTuple

import torch

from kvattn.common import checks
from kvattn.common.handles import Handled
from kvattn.planning import spans, tables
from kvattn.planning.stats import PlanStats
from kvattn.planning.step import Limits, Step
from kvattn.spec import AttentionSpec


class Maker(NamedTuple):
    """What a plan depends on. Backends that agree on these can share plans."""

    spec: AttentionSpec
    page_size: int
    device: torch.device
    provider: str


class Plan(Handled):
    """One step, ready for every layer. Get one from `AttentionBackend.plan` or `static_plan`.

    A plan copies all host metadata, and `query_start` and `kv_lens` wherever they are. It may borrow
    a `block_table`, `slot_mapping`, `positions` or `mask` that is on the device, so leave those
    unchanged while it is in use. A static plan copies everything.

    Each plan has its own scratch, so one plan serves one stream at a time.
    """

    def __init__(
        self, maker: Maker, provider: Any, step: Step, work: Any, buffers: "StaticBuffers | None" = None
    ) -> None:
        super().__init__()
        self._maker = maker
        self._provider = provider
        self._step = step
        self._work = work  # the provider's schedule and scratch
        self._buffers = buffers
        self._used = False  # once it is, a graph may point at its memory

    def stats(self) -> PlanStats:
        """How many keys the step needs, and how many it reads. Waits for the device."""
        return PlanStats(*self._counts().tolist())

    def explain(self) -> str:
        """What the step launches, and why. Waits for the device."""
        return "\n".join(self._provider.explain_step(self._step, self._work))

    def _become(self, other: "Plan") -> None:
        """Keeping its own handle."""
        vars(self).update(vars(other), _handle=self._handle)

    def _counts(self) -> torch.Tensor:
        """`stats` on the device, with no wait. The next refill may overwrite them."""
        return self._provider.counts(self._step, self._work)


class StaticBuffers:
    """Fixed addresses for the tensors that every layer reads, so that a CUDA graph can be replayed."""

    def __init__(self, limits: Limits, page_size: int, device: torch.device) -> None:
        self.limits, self._unpaged = limits, page_size == checks.UNPAGED
        columns = -(-limits.kv_len // page_size)
        self._table = torch.full((limits.requests, columns), -1, dtype=torch.int32, device=device)
        self._slots, self._positions = torch.zeros(2, limits.tokens, dtype=torch.int64, device=device)
        self._mask: torch.Tensor | None = None  # can be large, so it waits for the first mask
        self._tree = torch.zeros(limits.tokens, 3, dtype=torch.int32, device=device)
        entries = 1 + limits.requests * limits.spans
        self._spans = torch.zeros(2, entries, dtype=torch.int32, device=device) if limits.spans else None

    def hold(self, step: Step) -> Step:
        """Copy a step's tensors here, and return the step that refers to the copies."""
        mask = None
        if step.mask is not None:
            if self._mask is None:
                self._mask = step.mask.new_empty(self.limits.tokens, self.limits.query_len)
            mask = _copy(step.mask, self._mask)
        if self._spans is not None:  # every step has them, so that every graph launches the kernels that read them
            self._spans[0, 1:] = spans.UNUSED
            _copy(step.spans, self._spans)
        if self._unpaged:  # rotary searches this column for each key's request
            self._table.fill_(checks.MAX_PAGES)
        if step.table_rows is None:
            _copy(step.block_table, self._table)
        else:
            tables.spread(step.block_table, step.table_rows, self._table)
        return dataclasses.replace(
            step,
            block_table=self._table,
            table_rows=None,
            slots=_copy(step.slots, self._slots),
            positions=_copy(step.positions, self._positions),
            mask=mask,
            spans=self._spans,
            tree=None if step.tree is None else _copy(step.tree, self._tree),
            slot_count=min(step.slot_count, self.limits.tokens),
            position_count=min(step.position_count, self.limits.tokens),
            parent_count=min(step.parent_count, self.limits.tokens),
            mask_shape=(min(step.mask_shape[0], self.limits.tokens), min(step.mask_shape[1], self.limits.query_len)),
        )


def _copy(source: torch.Tensor | None, buffer: torch.Tensor) -> torch.Tensor:
    """Copy into the buffer's leading corner. What lies outside the buffer is outside the limits too."""
    if source is not None:
        corner = tuple(slice(min(sizes)) for sizes in zip(source.shape, buffer.shape, strict=True))
        buffer[corner] = source[corner]
    return buffer
