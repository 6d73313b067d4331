"""Decode context parallelism: vLLM deals each request's tokens to the ranks in turn, a run at a time."""

from typing import NamedTuple

from torch import Tensor
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens


class Shard(NamedTuple):
    rank: int
    ranks: int
    run: int

    def held(self, tokens: Tensor) -> Tensor:
        """How many of a request's first `tokens` this rank holds."""
        held: Tensor = get_dcp_local_seq_lens(tokens, self.ranks, self.rank, self.run)
        return held

    def places(self, positions: Tensor) -> Tensor:
        """Where this rank holds each position. It is -1 for another rank's, and for -1."""
        runs = positions // self.run
        places = runs // self.ranks * self.run + positions % self.run
        return places.masked_fill_((positions < 0) | (runs % self.ranks != self.rank), -1)
