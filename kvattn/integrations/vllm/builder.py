"""Plans each of vLLM's steps, once for all the layers that share a block table."""

import dataclasses

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import AttentionSpec as PageFormat

from kvattn import AttentionBackend, AttentionMetadata
from kvattn.calls import warm_up
from kvattn.integrations.refills import Refills
from kvattn.integrations.vllm import arrivals, images, logs, settings
from kvattn.integrations.vllm.context_parallel import ShardPlanner
from kvattn.integrations.vllm.layer import KvattnImpl
from kvattn.integrations.vllm.steps import KvattnMetadata


class KvattnBuilder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: PageFormat, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        kinds: dict[AttentionBackend, list[KvattnImpl]] = {}
        for layer in layers:
            if layer.is_draft_layer:  # vLLM's drafters do not say which of their rows are a prompt's
                layer.impl.spec = dataclasses.replace(layer.impl.spec, summary=None)
            backend = layer.impl.backend(layer.head_size_v, kv_cache_spec.block_size, device)
            kinds.setdefault(backend, []).append(layer.impl)
        _check_summary_applies(vllm_config)

        first, scheduler = layers[0].impl, vllm_config.scheduler_config
        self._is_encoder, self._max_requests = first.is_encoder, scheduler.max_num_seqs
        self._summarises = any(backend.spec.summary for backend in kinds)
        self._with_spans = {backend for backend in kinds if images.apply_to(backend.spec, vllm_config)}
        loaded = layers if settings.has_connector(vllm_config) else []
        self._loaded = [each for each in loaded if each.impl.spec.summary and not each.kv_sharing_target_layer_name]

        max_kv_len = _max_kv_len(vllm_config, first.attn_type)
        self._shards: ShardPlanner | None = None
        self._refills: dict[AttentionBackend, Refills] = {}
        if first.dcp_world_size > 1:
            self._shards = ShardPlanner(kinds, vllm_config, max_kv_len, get_dcp_group())
        else:
            tokens = scheduler.max_num_batched_tokens + self._max_requests * (vllm_config.num_lookahead_tokens + 1)
            limits = self._max_requests, tokens, max_kv_len
            self._refills = {backend: Refills(backend, backend.static_plan(*limits)) for backend in kinds}
        self.supports_draft_decode_metadata_update = self._shards is None
        for backend, impls in kinds.items():
            _warm_up(
                backend,
                impls,
                backend in self._with_spans,
                bool(vllm_config.compilation_config.pass_config.fuse_attn_quant),
            )

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: PageFormat) -> AttentionCGSupport:
        """In these modes a prompt may launch other kernels than a graph has."""
        sharded = vllm_config.parallel_config.decode_context_parallel_size > 1
        if sharded or vllm_config.model_config.is_mm_prefix_lm:
            return AttentionCGSupport.UNIFORM_BATCH
        return AttentionCGSupport.ALWAYS

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: VllmConfig, kv_cache_spec: PageFormat) -> int | None:
        """Even then, a graph of decodes replays any deal of their drafts."""
        limited = cls.get_cudagraph_support(vllm_config, kv_cache_spec) == AttentionCGSupport.UNIFORM_BATCH
        return max_decode_query_len(vllm_config) if limited else None

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> KvattnMetadata:
        step = common_attn_metadata
        if self._loaded:
            arrivals.summarise(step, self._loaded, self.kv_cache_spec.block_size)
        return self._shards.plan(step) if self._shards else self._plan(step)

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> KvattnMetadata:
        metadata = self.build(0, common_attn_metadata)
        for refills in self._refills.values():
            refills.record()
        return metadata

    def update_draft_decode_metadata(self, metadata: KvattnMetadata) -> None:
        """A drafter has advanced the lengths on the device. Planning again can be part of its graph."""
        for backend, refills in self._refills.items():
            metadata.plans[backend] = refills.plan(metadata.source)

    def _plan(self, step: CommonAttentionMetadata) -> KvattnMetadata:
        spans = images.spans(step) if self._with_spans else None
        static, starts = spans is None and self._takes_static_plans(step), self._query_start(step)
        if len(starts) > step.num_reqs + 1:  # an encoder gets the whole of vLLM's buffer
            starts = starts[: step.num_reqs + 1]
        metadata = AttentionMetadata(
            starts,
            starts.diff() if self._is_encoder else step.seq_lens,
            None if self._is_encoder else step.block_table_tensor,
            max_query_len=self._max_query_len(step),
            max_kv_len=None if static else step.max_seq_len,
            causal=step.causal,
            force_dense=_prefilling(step) if self._summarises else None,
        )
        plans = {}
        for backend, refills in self._refills.items():
            own = dataclasses.replace(metadata, spans=spans) if spans and backend in self._with_spans else metadata
            plans[backend] = refills.plan(own) if static else backend.plan(own)
            if not self._is_encoder:
                logs.savings().add(plans[backend])
        # A graph has no report of the mass missed, and a step of prompts alone misses none.
        sampler = logs.savings()
        sampled = self._summarises and sampler.wants_missed and not static and not _prefilling(step).all()
        return KvattnMetadata(plans, metadata, sampler=sampler if sampled else None)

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
        """Whether attention may be inside a graph."""
        mode = self.vllm_config.compilation_config.cudagraph_mode
        decodes = step.max_query_len <= max_decode_query_len(self.vllm_config)
        return bool((mode.decode_mode() if decodes else mode.mixed_mode()) == CUDAGraphMode.FULL)


def _max_kv_len(config: VllmConfig, attn_type: str) -> int:
    longest = config.model_config.max_model_len + config.num_lookahead_tokens + 1
    if attn_type == AttentionType.ENCODER_DECODER:  # the keys are the encoder's
        sources = getattr(config.model_config.hf_config, "max_source_positions", 0)
        longest = max(longest, sources, config.scheduler_config.max_num_encoder_input_tokens)
    return int(longest)


def _check_summary_applies(config: VllmConfig) -> None:
    """Windowed layers stay dense. One stage of a pipeline may well have no others."""
    if settings.read(config).summary and config.parallel_config.pipeline_parallel_size == 1:
        impls = (getattr(layer, "impl", None) for layer in config.compilation_config.static_forward_context.values())
        if not any(isinstance(impl, KvattnImpl) and impl.spec.summary for impl in impls):
            raise ValueError("kvattn's summary decode needs a decoder layer without a sliding window, and found none")


def _prefilling(step: CommonAttentionMetadata) -> torch.Tensor:
    """A prompt's chunk of one token looks like a decode. It stays dense, as what it computes may be shared."""
    if step.is_prefilling is None:
        return torch.ones(step.num_reqs, dtype=torch.bool, device="cpu")
    flags = step.is_prefilling[: step.num_reqs]
    return torch.nn.functional.pad(flags, (0, step.num_reqs - len(flags)))  # for a graph's padding requests


def _warm_up(backend: AttentionBackend, impls: list[KvattnImpl], spans: bool, out_scale: bool) -> None:
    """Compile now, so that no request waits for it. vLLM's cache does not exist yet, so one page stands in."""
    spec = backend.spec
    options = {
        "sinks": any(impl.sinks is not None for impl in impls),
        "alibi_slopes": any(impl.alibi_slopes is not None for impl in impls),
        "return_lse": impls[0].dcp_world_size > 1,
        "out_scale": out_scale,
        "spans": spans,
    }
    if impls[0].is_encoder:
        warm_up.run_ragged(backend, **options)
    else:
        stand_in = AttentionBackend(spec, num_layers=1, num_pages=1, page_size=backend.page_size, device=backend.device)
        backend.warm_up(selection=spec.summary is not None, cache=stand_in.cache, **options)
    logs.announce(backend, len(impls))
