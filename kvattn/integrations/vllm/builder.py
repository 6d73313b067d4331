"""Plans each of vLLM's steps, once for all the layers that share a block table."""

import logging

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import AttentionSpec as PageFormat

from kvattn import AttentionBackend, AttentionMetadata
from kvattn.integrations.vllm import settings
from kvattn.integrations.vllm.layer import KvattnImpl, KvattnMetadata

_log = logging.getLogger("vllm.kvattn")


class KvattnBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: PageFormat, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers, scheduler = vllm_config.compilation_config.static_forward_context, vllm_config.scheduler_config
        kinds: dict[AttentionBackend, list[KvattnImpl]] = {}
        for impl in (layers[name].impl for name in layer_names):
            backend = impl.backend(kv_cache_spec.head_size_v, kv_cache_spec.block_size, device)
            kinds.setdefault(backend, []).append(impl)

        _check_summary_applies(vllm_config)
        drafts = vllm_config.num_lookahead_tokens
        self._max_requests = scheduler.max_num_seqs
        max_tokens = scheduler.max_num_batched_tokens + self._max_requests * (drafts + 1)
        max_kv_len = vllm_config.model_config.max_model_len + drafts + 1
        self._plans = {backend: backend.static_plan(self._max_requests, max_tokens, max_kv_len) for backend in kinds}
        self._summarises = any(backend.spec.summary for backend in kinds)
        for backend, impls in kinds.items():
            _warm_up(backend, impls)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> KvattnMetadata:
        step = common_attn_metadata
        static = self._takes_static_plans(step)
        metadata = AttentionMetadata(
            self._query_start(step),
            step.seq_lens,
            step.block_table_tensor,
            max_query_len=self._max_query_len(step),
            max_kv_len=None if static else step.max_seq_len,
            causal=step.causal,
            force_dense=_prefilling(step) if self._summarises else None,
        )
        plans = {backend: backend.plan(metadata, out=plan if static else None) for backend, plan in self._plans.items()}
        return KvattnMetadata(plans, metadata)

    def update_draft_decode_metadata(self, metadata: KvattnMetadata) -> None:
        """A drafter has advanced the lengths on the device. Planning again can be part of its graph."""
        for backend, plan in self._plans.items():
            metadata.plans[backend] = backend.plan(metadata.source, out=plan)

    def _query_start(self, step: CommonAttentionMetadata) -> torch.Tensor:
        """The host's copy lets an eager step of prompts alone skip the decode kernel.

        With speculation that copy can differ from the device's, and a drafter's graph could not plan from it.
        """
        config = self.vllm_config
        if step.max_query_len == 1 or config.speculative_config is not None or self._may_replay(step):
            return step.query_start_loc
        return step.query_start_loc_cpu

    def _max_query_len(self, step: CommonAttentionMetadata) -> int:
        """Adaptive verification deals drafts unevenly on the device, and a drafter is told of an even deal."""
        speculation = self.vllm_config.speculative_config
        if step.max_query_len > 1 and speculation is not None and speculation.enable_adaptive_verification:
            return max(step.max_query_len, max_decode_query_len(self.vllm_config))
        return step.max_query_len

    def _takes_static_plans(self, step: CommonAttentionMetadata) -> bool:
        """vLLM does not say which steps replay a graph, so every step that might does."""
        if step.num_reqs > self._max_requests:  # chunked local attention, never captured, makes each chunk a request
            return False
        # A static plan's scores need room for the longest context that the model allows.
        return not self._summarises or self._may_replay(step)

    def _may_replay(self, step: CommonAttentionMetadata) -> bool:
        """Whether attention may be inside a graph. This holds only without speculation, whose decodes are longer."""
        mode = self.vllm_config.compilation_config.cudagraph_mode
        return bool((mode.decode_mode() if step.max_query_len == 1 else mode.mixed_mode()) == CUDAGraphMode.FULL)


def _check_summary_applies(config: VllmConfig) -> None:
    """Windowed layers stay dense. One stage of a pipeline may well have no others."""
    if settings.read(config).summary and config.parallel_config.pipeline_parallel_size == 1:
        impls = (getattr(layer, "impl", None) for layer in config.compilation_config.static_forward_context.values())
        if not any(isinstance(impl, KvattnImpl) and impl.spec.summary for impl in impls):
            raise ValueError("kvattn's summary decode is for layers without a sliding window, and this model has none")


def _prefilling(step: CommonAttentionMetadata) -> torch.Tensor:
    """A prompt's chunk of one token looks like a decode. It stays dense, as what it computes may be shared."""
    if step.is_prefilling is None:
        return torch.ones(step.num_reqs, dtype=torch.bool, device="cpu")
    flags = step.is_prefilling[: step.num_reqs]
    return torch.nn.functional.pad(flags, (0, step.num_reqs - len(flags)))  # for a graph's padding requests


def _warm_up(backend: AttentionBackend, impls: list[KvattnImpl]) -> None:
    """Compile now, so that no request waits for it. vLLM's cache does not exist yet, so one page stands in."""
    spec = backend.spec
    stand_in = AttentionBackend(spec, num_layers=1, num_pages=1, page_size=backend.page_size, device=backend.device)
    backend.warm_up(
        sinks=any(impl.sinks is not None for impl in impls),
        alibi_slopes=any(impl.alibi_slopes is not None for impl in impls),
        cache=stand_in.cache,
    )
    _log.info("kvattn serves %d layers of %s\n%s", len(impls), spec, backend.explain())
