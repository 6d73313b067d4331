"""Decode context parallelism: vLLM deals each request's tokens to the ranks in turn, a run at a time."""

from typing import NamedTuple

import torch

Tensor = torch.Tensor


class Shard(NamedTuple):
    rank: int
    ranks: int
    run: int

    def count(self, tokens: Tensor) -> Tensor:
        """How many of a request's first `tokens` this rank holds."""
        turn = self.ranks * self.run
        return tokens // turn * self.run + (tokens % turn - self.rank * self.run).clamp(0, self.run)

    def places(self, positions: Tensor) -> Tensor:
        """Where this rank holds each position. It is -1 for another rank's, and for -1."""
        runs = positions // self.run
        places = runs // self.ranks * self.run + positions % self.run
        return places.masked_fill_((positions < 0) | (runs % self.ranks != self.rank), -1)

    def by_row(self, query_start: Tensor, kv_lens: Tensor, block_table: Tensor, rows: int) -> tuple[Tensor, ...]:
        """Makes each row a request of its own, over the keys that it may see among this rank's.

        The causal rule cannot say that, since a request's new tokens are spread over the ranks too.
        """
        starts = torch.arange(rows + 1, dtype=torch.int32, device=query_start.device)
        request = torch.searchsorted(query_start[1:], starts[1:]).clamp_(max=len(kv_lens) - 1)
        later = query_start[1:][request] - starts[1:]  # the request's tokens after this one, or negative for padding
        return starts, self.count(kv_lens[request] - later).masked_fill_(later < 0, 0), block_table[request]
