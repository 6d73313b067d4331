"""Plans a step's absorbed requests, once for all the layers that share a block table."""

from collections.abc import Iterable
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata, max_decode_query_len

from kvattn import AttentionBackend, AttentionMetadata, Plan
from kvattn.integrations.refills import Refills
from kvattn.integrations.vllm.shards import Shard


class Absorbed(NamedTuple):
    plans: dict[AttentionBackend, Plan]  # one for each kind of layer
    step: CommonAttentionMetadata


class AbsorbedPlanner:
    def __init__(self, backends: Iterable[AttentionBackend], config: VllmConfig, shard: Shard, picks: bool) -> None:
        self._shard, self._speculation = shard, config.speculative_config
        self._decode_len, requests = max_decode_query_len(config), config.scheduler_config.max_num_seqs
        # A rank holds only some of the new tokens, so the causal rule does not count its keys. Picks need no rule.
        self._by_token = shard.ranks > 1 and not picks
        tokens = max(requests * self._decode_len, config.compilation_config.max_cudagraph_capture_size or 0)
        max_kv_len = config.model_config.max_model_len + config.num_lookahead_tokens + 1
        limits = tokens if self._by_token else requests, tokens, max_kv_len
        self._refills = {
            each: Refills(each, each.static_plan(*limits, max_query_len=self._decode_len)) for each in backends
        }

    def plan(self, step: CommonAttentionMetadata) -> Absorbed:
        """vLLM does not say which steps replay a graph, so every step that might takes the static plans."""
        static = self._by_token or step.max_query_len <= self._decode_len
        metadata = self._shard.by_token(step) if self._by_token else self._requests(step, static)
        plans = {each: (refills if static else each).plan(metadata) for each, refills in self._refills.items()}
        return Absorbed(plans, step)

    def record(self) -> None:
        for refills in self._refills.values():
            refills.record()

    def _requests(self, step: CommonAttentionMetadata, static: bool) -> AttentionMetadata:
        # `max_query_len` covers the expanded prompts too, which would cost the decodes beside them a prefill launch.
        longest = step.max_query_len if static else int(step.query_start_loc_cpu.diff().max())
        if step.max_query_len > 1 and self._speculation and self._speculation.enable_adaptive_verification:
            longest = max(longest, self._decode_len)  # the host is told of an even deal of drafts
        sharded = self._shard.ranks > 1
        return AttentionMetadata(
            step.query_start_loc if static or self._speculation else step.query_start_loc_cpu,
            self._shard.held(step.seq_lens) if sharded else step.seq_lens,
            step.block_table_tensor,
            max_query_len=longest,
            max_kv_len=None if static else step.max_seq_len,
            causal=step.causal and not sharded,
        )
