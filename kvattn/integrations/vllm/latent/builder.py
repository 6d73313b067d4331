"""vLLM's own builders cut a step into absorbed and expanded requests. These add kvattn's plan for the first."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute
from vllm.v1.kv_cache_interface import AttentionSpec as PageFormat

from kvattn import AttentionBackend
from kvattn.integrations.vllm import logs
from kvattn.integrations.vllm.latent.layer import LatentImpl
from kvattn.integrations.vllm.latent.planner import Absorbed, AbsorbedPlanner
from kvattn.integrations.vllm.steps import cached_lens

# At DeepSeek's sizes, expanding a cached key takes the arithmetic that absorbing adds for 170 new tokens. This stays
# well short of that, since the absorbed rows are too wide for the portable prefill kernel to be fast.
_LONGEST_ABSORBED = 64
# Hopper's kernel is fast on them, and there moving the expanded keys takes longer than their arithmetic.
_TOKENS_PER_EXPANSION = {"hopper": 384}


@dataclass
class LatentMetadata(MLACommonMetadata):
    absorbed: Absorbed | None = None


@dataclass(kw_only=True)
class SparseMetadata(SparseMLACommonMetadata):
    absorbed: Absorbed | None = None


class _Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: PageFormat,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
        **options: Any,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, **options)
        impls = [vllm_config.compilation_config.static_forward_context[name].impl for name in layer_names]
        backends = [impl.backend(kv_cache_spec.block_size, device) for impl in impls]
        kinds, first = dict.fromkeys(backends), impls[0]
        self._provider = backends[0]._maker.provider
        self._planner = AbsorbedPlanner(kinds, vllm_config, first.shard, first.is_sparse)
        self._savings = None if first.is_sparse else logs.savings()  # a plan does not know of the picks
        self.reorder_batch_threshold = max(self._longest_absorbed(), max_decode_query_len(vllm_config))
        for backend in kinds:
            _warm_up(backend, first)
            logs.announce(backend, backends.count(backend))

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: VllmConfig, kv_cache_spec: PageFormat) -> int:
        return int(max_decode_query_len(vllm_config))

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Any:
        step = common_attn_metadata
        metadata = super().build(common_prefix_len, step, fast_build)
        if self._expands(metadata):
            step = step.unpadded(metadata.num_decode_tokens, metadata.num_decodes)
        if step.num_reqs:
            metadata.absorbed = self._planner.plan(step)
            if self._savings:
                self._savings.add(next(iter(metadata.absorbed.plans.values())))
        return metadata

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Any:
        metadata = super().build_for_cudagraph_capture(common_attn_metadata)
        self._planner.record()
        return metadata

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """A drafter has advanced the lengths on the device. Planning again can be part of its graph."""
        metadata.absorbed = self._planner.plan(metadata.absorbed.step)

    def _longest_absorbed(self) -> int:
        if envs.VLLM_BATCH_INVARIANT:  # vLLM cuts an expanded context where its neighbours leave room
            return sys.maxsize
        return 1 if self.dcp_world_size > 1 else _LONGEST_ABSORBED  # the ranks exchange every absorbed row

    def _expands(self, metadata: Any) -> bool:
        """Whether the requests after the first `num_decodes` are expanded."""
        return metadata.prefill is not None


class LatentBuilder(_Builder, MLACommonMetadataBuilder):
    query_len_support = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode = True

    def __init__(
        self, kv_cache_spec: PageFormat, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(
            kv_cache_spec, layer_names, vllm_config, device, metadata_cls=LatentMetadata, supports_dcp_with_varlen=True
        )
        self._always_absorbed = self.reorder_batch_threshold
        self._expansion = _TOKENS_PER_EXPANSION.get(self._provider, 0) if self.dcp_world_size == 1 else 0

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Any:
        """vLLM sorts a step's requests by their new tokens, and absorbs those up to the threshold."""
        step, self.reorder_batch_threshold = common_attn_metadata, self._always_absorbed
        if self._expansion and step.max_query_len > self._always_absorbed:
            self.reorder_batch_threshold = max(self._always_absorbed, self._longest_worth_absorbing(step))
        return super().build(common_prefix_len, step, fast_build)

    def _longest_worth_absorbing(self, step: CommonAttentionMetadata) -> int:
        """Absorbing costs more for each key that each new token sees, and expanding for each cached key."""
        chunks = zip(step.query_start_loc_cpu.diff().tolist(), cached_lens(step).tolist(), strict=False)
        return max((new for new, cached in chunks if new * (cached + new // 2) < self._expansion * cached), default=0)


class SparseBuilder(_Builder, SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMetadata

    def _expands(self, metadata: Any) -> bool:
        """Only while the prompts are so short that every key would be picked."""
        return metadata.prefill is not None and metadata.prefill.route is not SparseMLAPrefillRoute.SPARSE_MQA


def _warm_up(backend: AttentionBackend, impl: LatentImpl) -> None:
    """Compile now, so that no request waits for it. vLLM's cache does not exist yet, so one page stands in."""
    page = AttentionBackend(backend.spec, num_layers=1, num_pages=1, page_size=backend.page_size, device=backend.device)
    backend.warm_up(picked=impl.is_sparse, return_lse=impl.dcp_world_size > 1, cache=page.cache)
