"""Plans the absorbed part of a step, which is its first requests, once for the layers that share a block table."""

import logging
from typing import NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata, max_decode_query_len

from kvattn import AttentionBackend, AttentionMetadata, Plan
from kvattn.integrations.savings import Savings
from kvattn.integrations.vllm.latent.layer import LatentImpl

_log = logging.getLogger("vllm.kvattn")


class Absorbed(NamedTuple):
    plans: dict[AttentionBackend, Plan]  # one for each kind of layer
    step: CommonAttentionMetadata


class Planner:
    def __init__(self, config: VllmConfig, layer_names: list[str], page_size: int, device: torch.device) -> None:
        layers = config.compilation_config.static_forward_context
        impls: list[LatentImpl] = [layers[name].impl for name in layer_names]
        backends = [impl.backend(page_size, device) for impl in impls]
        self._shard, self._picks = impls[0].shard, impls[0].is_sparse
        self._speculation, self._savings = config.speculative_config, Savings(_log)
        self._longest_decode = longest = max_decode_query_len(config)
        # Picks are already causal, and a lone token sees everything.
        self._by_row = self._shard.ranks > 1 and not self._picks and longest > 1

        requests = config.scheduler_config.max_num_seqs
        tokens = requests * longest
        limits = tokens if self._by_row else requests, tokens, config.model_config.max_model_len + longest
        self._static = {backend: backend.static_plan(*limits, max_query_len=longest) for backend in set(backends)}
        for backend in self._static:
            self._warm_up(backend)
            _log.info("kvattn serves %d layers of %s\n%s", backends.count(backend), backend.spec, backend.explain())

    def plan(self, step: CommonAttentionMetadata, requests: int) -> Absorbed:
        """vLLM does not say which steps replay a graph, so every step that might takes the static plans."""
        static = step.max_query_len <= self._longest_decode
        metadata = self._metadata(step, requests, static)
        plans = {each: each.plan(metadata, out=plan if static else None) for each, plan in self._static.items()}
        if not self._picks:  # a plan does not know how few keys will be picked
            self._savings.add(next(iter(plans.values())))
        return Absorbed(plans, step)

    def _metadata(self, step: CommonAttentionMetadata, requests: int, static: bool) -> AttentionMetadata:
        query_start, kv_lens = step.query_start_loc[: requests + 1], step.seq_lens[:requests]
        block_table, longest = step.block_table_tensor[:requests], step.max_query_len
        if not static:
            on_host = step.query_start_loc_cpu[: requests + 1]
            longest = int(on_host.diff().max())
            if self._speculation is None:  # which lets the two copies differ
                query_start = on_host
        if step.max_query_len > 1 and self._speculation and self._speculation.enable_adaptive_verification:
            longest = max(longest, self._longest_decode)  # the host is told of an even deal of drafts

        bound = None if static else step.max_seq_len
        if self._by_row:
            # A graph has rows of padding, and only ever whole steps.
            rows = step.num_actual_tokens if requests == step.num_reqs else int(step.query_start_loc_cpu[requests])
            by_row = self._shard.by_row(query_start, kv_lens, block_table, min(rows, requests * longest))
            return AttentionMetadata(*by_row, max_query_len=1, max_kv_len=bound)
        causal = step.causal
        if self._shard.ranks > 1:
            kv_lens, causal = self._shard.count(kv_lens), False
        return AttentionMetadata(
            query_start, kv_lens, block_table, max_query_len=longest, max_kv_len=bound, causal=causal
        )

    def _warm_up(self, backend: AttentionBackend) -> None:
        """Compile now, so that no request waits for it. vLLM's cache does not exist yet, so one page stands in."""
        page = AttentionBackend(
            backend.spec, num_layers=1, num_pages=1, page_size=backend.page_size, device=backend.device
        )
        backend.warm_up(picked=self._picks, return_lse=self._shard.ranks > 1, cache=page.cache)
