"""Which pages hold each row of a batch. Every layer uses the same ones."""

from collections import Counter
from itertools import accumulate, chain
from typing import NamedTuple

import torch

from kvattn import AttentionBackend, AttentionMetadata, Plan


class PlannedRows(NamedTuple):
    plan: Plan
    tokens: torch.Tensor | slice  # where the tokens are among the step's `[batch * new]` columns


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
        self._steps: dict[tuple[AttentionBackend, int], PlannedRows] = {}

    def __getstate__(self) -> dict[str, object]:
        """A copy of a cache plans its own steps."""
        return vars(self) | {"_steps": {}}

    @property
    def batch_size(self) -> int:
        return len(self._rows)

    @property
    def columns(self) -> int:
        return self._real.shape[1]

    def step(self, backend: AttentionBackend, real: torch.Tensor, new: int, dense: bool) -> PlannedRows:
        """Attention from the last `new` columns of `real`. The first layer to ask makes room for them.

        `dense` turns summary decode off. Where attention is not causal, the `new` queries are no part of `real`.
        """
        if self._real.shape != real.shape:
            self._grow(real)
        if (backend, new) not in self._steps:
            added = real[:, -new:] if backend.spec.causal else real.new_ones(len(real), new)
            lengths = [0, *accumulate(added.sum(1).tolist())], real.sum(1).tolist()
            metadata = AttentionMetadata(*lengths, self._rows, force_dense=[True] * len(real) if dense else None)
            tokens = slice(None) if added.all() else added.flatten().nonzero()[:, 0].to(backend.device)
            self._steps[backend, new] = PlannedRows(backend.plan(metadata), tokens)
        return self._steps[backend, new]

    def slots(self) -> torch.Tensor:
        """`[batch, columns]`: where each column is stored, or -1 for padding."""
        width = max(map(len, self._rows)) + 1
        pages = torch.tensor([row + [0] * (width - len(row)) for row in self._rows])
        places = (self._real.cumsum(1) - 1).clamp(min=0)
        slots = pages.gather(1, places // self.page_size) * self.page_size + places % self.page_size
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
