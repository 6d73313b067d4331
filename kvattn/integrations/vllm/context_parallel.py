"""Decode context parallelism: the ranks that share a KV head each hold some of its tokens.

Each rank attends to its own keys for all of their query heads, and vLLM's collectives join the parts by their LSEs.
"""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata, max_decode_query_len
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce

from kvattn import AttentionBackend, AttentionMetadata, Plan, merge_states
from kvattn.integrations.vllm import settings
from kvattn.integrations.vllm.steps import KvattnMetadata, LayerCall, cached_lens


class ShardPlanner:
    """`backends` have the query heads of every rank in `group`."""

    def __init__(self, backends: Iterable[AttentionBackend], config: VllmConfig, max_kv_len: int, group: Any) -> None:
        parallel, self._decode_len = config.parallel_config, max_decode_query_len(config)
        padded = config.compilation_config.max_cudagraph_capture_size or 0
        tokens = max(config.scheduler_config.max_num_seqs * self._decode_len, padded)
        self._ranks = _Ranks(group, parallel.dcp_comm_backend == "a2a")
        self._held = functools.partial(
            get_dcp_local_seq_lens,
            dcp_size=group.world_size,
            dcp_rank=group.rank_in_group,
            cp_kv_cache_interleave_size=parallel.cp_kv_cache_interleave_size,
        )
        self._plans = {each: each.static_plan(tokens, tokens, max_kv_len, max_query_len=1) for each in backends}
        provider = settings.read(config).provider
        self._unpaged = {each: _for_new_tokens(each, group.world_size, provider) for each in self._plans}

    def plan(self, step: CommonAttentionMetadata) -> KvattnMetadata:
        """A rank holds only some of the new tokens, so the causal rule does not count its keys."""
        if step.max_query_len <= self._decode_len:
            own = self._by_token(step)
            return _Decodes({each: each.plan(own, out=plan) for each, plan in self._plans.items()}, own, self._ranks)

        starts, longest = step.query_start_loc, step.max_query_len
        q_lens = starts.diff()
        new = AttentionMetadata(starts, q_lens, None, max_query_len=longest, max_kv_len=longest, causal=step.causal)
        cached = dataclasses.replace(
            new,
            kv_lens=self._held(step.seq_lens - q_lens),
            block_table=step.block_table_tensor,
            max_kv_len=step.max_seq_len,
            causal=False,
        )
        # Every rank sees the same lengths here, so all of them skip the collectives or none does.
        plans = {each: each.plan(cached) for each in self._plans} if cached_lens(step).any() else {}
        unpaged = {each: (backend, backend.plan(new)) for each, backend in self._unpaged.items()}
        return _Prompts(plans, cached, self._ranks, unpaged)

    def _by_token(self, step: CommonAttentionMetadata) -> AttentionMetadata:
        """Each token as a request of its own. A padding token has no keys."""
        ends = step.query_start_loc[1:]
        starts = torch.arange(step.num_actual_tokens + 1, dtype=ends.dtype, device=ends.device)
        request = torch.searchsorted(ends, starts[:-1], right=True).clamp_(max=step.num_reqs - 1)
        later = ends[request] - starts[1:]  # the request's tokens after this one
        seen = step.seq_lens[request] - later if step.causal else step.seq_lens[request]
        held = self._held(seen.where(later >= 0, 0))
        return AttentionMetadata(starts, held, step.block_table_tensor[request], max_query_len=1)


@dataclass
class _Ranks:
    group: Any
    all_to_all: bool

    def attend(self, call: LayerCall, plan: Plan) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's heads, over the keys of every rank."""
        q = self.group.all_gather(call.q.contiguous(), dim=1)
        out, lse = call.backend.attend(0, q, plan, return_lse=True, cache=call.cache)
        join = dcp_a2a_lse_reduce if self.all_to_all else cp_lse_ag_out_rs
        return join(out, lse, self.group, return_lse=True)


@dataclass
class _Decodes(KvattnMetadata):
    """Each token is a request, over those of its keys that this rank holds."""

    ranks: _Ranks

    def attend(self, call: LayerCall) -> None:
        call.out.copy_(self.ranks.attend(call, self.plans[call.backend])[0])


@dataclass
class _Prompts(KvattnMetadata):
    """Every row sees all of the cached keys. Each rank has all of the new ones at hand, unpaged."""

    ranks: _Ranks
    unpaged: dict[AttentionBackend, tuple[AttentionBackend, Plan]]

    def attend(self, call: LayerCall) -> None:
        backend, plan = self.unpaged[call.backend]
        out, lse = backend.attend_ragged(call.q, call.k, call.v, plan, out=call.out, return_lse=True)
        if self.plans:
            cached, cached_lse = self.ranks.attend(call, self.plans[call.backend])
            out.copy_(merge_states([out, cached], [lse, cached_lse])[0])


def _for_new_tokens(gathered: AttentionBackend, ranks: int, provider: str) -> AttentionBackend:
    spec, device = gathered.spec, gathered.device
    spec = dataclasses.replace(spec, num_q_heads=spec.num_q_heads // ranks)
    backend = AttentionBackend.unbound(spec, page_size=gathered.page_size, device=device, provider=provider)
    backend.warm_up(return_lse=True, ragged=True)
    part = torch.zeros(2, 1, spec.num_q_heads, spec.value_dim, dtype=spec.dtype, device=device)
    merge_states(part, part[..., 0].float())  # which compiles it
    return backend
