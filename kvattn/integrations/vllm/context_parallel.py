"""Decode context parallelism: the ranks that share a KV head each hold some of its tokens.

Each rank attends to its own keys for all of their query heads, and vLLM's collectives join the parts by their LSEs.
"""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata, max_decode_query_len
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce

from kvattn import AttentionBackend, AttentionMetadata, Plan, merge_states
from kvattn.calls import warm_up
from kvattn.integrations.vllm import settings
from kvattn.integrations.vllm.shards import Shard
from kvattn.integrations.vllm.steps import KvattnMetadata, LayerCall, cached_lens


class ShardPlanner:
    """`backends` have the query heads of every rank in `group`."""

    def __init__(self, backends: Iterable[AttentionBackend], config: VllmConfig, max_kv_len: int, group: Any) -> None:
        parallel, self._decode_len = config.parallel_config, max_decode_query_len(config)
        padded = config.compilation_config.max_cudagraph_capture_size or 0
        tokens = max(config.scheduler_config.max_num_seqs * self._decode_len, padded)
        self._ranks = _Ranks(group, parallel.dcp_comm_backend == "a2a")
        self._shard = Shard(group.rank_in_group, group.world_size, parallel.cp_kv_cache_interleave_size)
        self._plans = {each: each.static_plan(tokens, tokens, max_kv_len, max_query_len=1) for each in backends}
        provider = settings.read(config).provider
        self._unpaged = {each: _for_new_tokens(each, group.world_size, provider) for each in self._plans}

    def plan(self, step: CommonAttentionMetadata) -> KvattnMetadata:
        """A rank holds only some of the new tokens, so the causal rule does not count its keys."""
        if step.max_query_len <= self._decode_len:
            own = self._shard.by_token(step)
            return _Decodes({each: each.plan(own, out=plan) for each, plan in self._plans.items()}, own, self._ranks)

        starts, longest = step.query_start_loc, step.max_query_len
        q_lens = starts.diff()
        new = AttentionMetadata(starts, q_lens, None, max_query_len=longest, max_kv_len=longest, causal=step.causal)
        cached = dataclasses.replace(
            new,
            kv_lens=self._shard.held(step.seq_lens - q_lens),
            block_table=step.block_table_tensor,
            max_kv_len=step.max_seq_len,
            causal=False,
        )
        # Every rank sees the same lengths here, so all of them skip the collectives or none does.
        plans = {each: each.plan(cached) for each in self._plans} if cached_lens(step).any() else {}
        unpaged = {each: (backend, backend.plan(new)) for each, backend in self._unpaged.items()}
        return _Prompts(plans, cached, self._ranks, unpaged)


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
    warm_up.run_ragged(backend, return_lse=True)
    part = torch.zeros(2, 1, spec.num_q_heads, spec.value_dim, dtype=spec.dtype, device=device)
    merge_states(part, part[..., 0].float())  # which compiles it
    return backend
