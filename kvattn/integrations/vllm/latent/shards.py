"""Decode context parallelism: vLLM deals each request's tokens to the ranks in turn, a run at a time."""

from typing import NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

from kvattn import AttentionMetadata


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

    def by_token(self, step: CommonAttentionMetadata) -> AttentionMetadata:
        """Each token as a request of its own, over the keys up to itself that this rank holds."""
        ends = step.query_start_loc[1 : step.num_reqs + 1]
        starts = torch.arange(step.num_actual_tokens + 1, dtype=ends.dtype, device=ends.device)
        request = torch.searchsorted(ends, starts[1:]).clamp_(max=step.num_reqs - 1)
        later = ends[request] - starts[1:]  # the request's tokens after this one, or negative for padding
        seen = (step.seq_lens[request] - later).where(later >= 0, 0)
        return AttentionMetadata(starts, self.held(seen), step.block_table_tensor[request], max_query_len=1)
