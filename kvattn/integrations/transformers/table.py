"""Which pages hold each row of a batch. Every layer uses the same ones."""

from collections import Counter
from itertools import accumulate, chain
from typing import NamedTuple

import torch

from kvattn import AttentionBackend, AttentionMetadata, Plan
from kvattn.integrations.transformers.mask import Spans


class PlannedRows(NamedTuple):
    plan: Plan
    tokens: torch.Tensor | slice  # where the tokens are among the step's `[batch * new]` columns


def places(real: torch.Tensor, device: torch.device) -> torch.Tensor | slice:
    """Where the tokens are among these columns, row after row."""
    return slice(None) if real.all() else real.flatten().nonzero()[:, 0].to(device)


def plan_rows(
    backend: AttentionBackend,
    real: torch.Tensor,
    new: int,
    spans: Spans | None,
    pages: list[list[int]] | None = None,
    dense: bool = False,
) -> PlannedRows:
    """Attention from the last `new` columns of `real`. `dense` turns summary decode off.

    Queries that see every key may be another sequence's, so their padding is not known, and they are all computed.
    """
    spec, lengths = backend.spec, real.sum(1).tolist()
    added = real[:, -new:] if spec.causal or spec.window else real.new_ones(len(real), new)
    metadata = AttentionMetadata(
        [0, *accumulate(added.sum(1).tolist())],
        lengths,
        pages,
        force_dense=[True] * len(real) if dense else None,
        spans=spans and [[(n + a, n + b) for a, b in row] for row, n in zip(spans, lengths, strict=True)],
    )
    return PlannedRows(backend.plan(metadata), places(added, backend.device))


class BatchTable:
    """Padding is not stored, and beams share pages until they write. Unlike `PageAllocator`, it never runs out."""

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.num_pages = 0
        # Shared pages that this step writes, and the pages that take their place. Each layer makes the copies.
        self.copies: tuple[list[int], list[int]] = ([], [])
        self._real = torch.zeros(0, 0, dtype=torch.bool)
        self._rows: list[list[int]] = []
        self._free: list[int] = []
        self._steps: dict[tuple[AttentionBackend, int, Spans | None], PlannedRows] = {}

    def __getstate__(self) -> dict[str, object]:
        """A copy of a cache plans its own steps."""
        return vars(self) | {"_steps": {}}

    @property
    def batch_size(self) -> int:
        return len(self._rows)

    @property
    def real(self) -> torch.Tensor:
        return self._real

    @property
    def columns(self) -> int:
        return self._real.shape[1]

    def step(
        self, backend: AttentionBackend, real: torch.Tensor, new: int, spans: Spans | None, dense: bool
    ) -> PlannedRows:
        """As `plan_rows`. The first layer to ask makes room for the new columns."""
        if not torch.equal(self._real, real):
            self._grow(real)
        if (name := (backend, new, spans)) not in self._steps:
            self._steps[name] = plan_rows(backend, real, new, spans, self._rows, dense)
        return self._steps[name]

    def slots(self) -> torch.Tensor:
        """`[batch, columns]`: where each column is stored, or -1 for padding."""
        width = max(map(len, self._rows)) + 1
        pages = torch.tensor([row + [0] * (width - len(row)) for row in self._rows])
        positions = (self._real.cumsum(1) - 1).clamp(min=0)
        slots = pages.gather(1, positions // self.page_size) * self.page_size + positions % self.page_size
        return slots.masked_fill(~self._real, -1)

    def select(self, rows: list[int]) -> None:
        """Make the batch these rows of itself. They may repeat."""
        self._keep(self._real[rows], [self._rows[row] for row in rows])

    def crop(self, columns: int) -> None:
        if columns < self.columns:
            self._keep(self._real[:, :columns], self._rows)

    def _keep(self, real: torch.Tensor, rows: list[list[int]]) -> None:
        self._real, self._steps = real, {}
        self._rows = [row[: self._pages_for(length)] for row, length in zip(rows, real.sum(1).tolist(), strict=True)]
        self._free = sorted(set(range(self.num_pages)).difference(chain(*self._rows)), reverse=True)

    def _grow(self, real: torch.Tensor) -> None:
        if not (cached := self.columns):
            self._rows = [[] for _ in real]
        elif not torch.equal(real[:, :cached], self._real):
            raise ValueError(
                f"attention_mask must begin with the mask that filled the cache, of shape {list(self._real.shape)}"
            )
        self._real, self._steps, self.copies = real, {}, ([], [])
        counts, lengths = real[:, cached:].sum(1).tolist(), real.sum(1).tolist()
        owners = Counter(row[-1] for row in self._rows if row)
        sources, targets = self.copies
        for row, count, length in zip(self._rows, counts, lengths, strict=True):
            if count and (length - count) % self.page_size and owners[row[-1]] > 1:
                owners[row[-1]] -= 1
                sources.append(row.pop())
                row.append(self._take())
                targets.append(row[-1])
            row += [self._take() for _ in range(self._pages_for(length) - len(row))]

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        self.num_pages += 1
        return self.num_pages - 1

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


Table = BatchTable  # its name in caches that earlier releases saved
