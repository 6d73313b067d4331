"""Plans a step's absorbed requests, once for all the layers that share a block table."""

from collections.abc import Iterable

from vllm.config import VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata, max_decode_query_len

from kvattn import AttentionBackend, AttentionMetadata
from kvattn.integrations.vllm.latent.shards import Shard
from kvattn.integrations.vllm.steps import KvattnMetadata, Tokens, most_decode_tokens


class AbsorbedPlanner:
    def __init__(
        self, backends: Iterable[AttentionBackend], config: VllmConfig, max_kv_len: int, shard: Shard, picks: bool
    ) -> None:
        self._shard, self._speculation, self._decode_len = (
            shard,
            config.speculative_config,
            max_decode_query_len(config),
        )
        # A rank holds only some of the new tokens, so the causal rule does not count its keys. Picks need no rule.
        self._by_token = shard.ranks > 1 and not picks
        tokens = most_decode_tokens(config)
        limits = tokens if self._by_token else config.scheduler_config.max_num_seqs, tokens, max_kv_len
        self._plans = {each: each.static_plan(*limits, max_query_len=self._decode_len) for each in backends}

    def plan(self, step: CommonAttentionMetadata) -> KvattnMetadata:
        """vLLM does not say which steps replay a graph, so every step that might takes the static plans."""
        static = self._by_token or step.max_query_len <= self._decode_len
        metadata = self._tokens(step) if self._by_token else self._requests(step, static)
        plans = {each: each.plan(metadata, out=plan if static else None) for each, plan in self._plans.items()}
        return KvattnMetadata(plans, metadata)

    def _tokens(self, step: CommonAttentionMetadata) -> AttentionMetadata:
        tokens = Tokens.of(step)
        return tokens._replace(kv_lens=self._shard.held(tokens.kv_lens)).metadata()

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
