"""One attention layer of a vLLM model. vLLM has already rotated its queries and keys."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from kvattn import AttentionBackend, AttentionSpec, PagedKVCache
from kvattn.integrations.vllm import formats, pages, settings
from kvattn.integrations.vllm.steps import KvattnMetadata, LayerCall


class _Binding(NamedTuple):
    kv_cache: torch.Tensor
    backend: AttentionBackend
    cache: PagedKVCache


@functools.cache
def shared_backend(spec: AttentionSpec, page_size: int, device: torch.device, provider: str) -> AttentionBackend:
    """Like layers share a backend, and so a plan."""
    return AttentionBackend.unbound(spec, page_size=page_size, device=device, provider=provider)


class KvattnImpl(AttentionImpl):
    supports_dcp = can_return_lse_for_decode = supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        if asked := [name for name, value in others.items() if value is not None]:
            raise ValueError(f"kvattn cannot serve this model, whose attention needs {', '.join(asked)}")
        config = get_current_vllm_config()
        if config.diffusion_config is not None:
            raise ValueError("kvattn cannot serve diffusion models, whose steps mix causal requests with others")
        self._provider, summary, share_prefixes, _, copies_pages = settings.current()
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, float(scale), kv_cache_dtype
        self.attn_type, self.is_encoder = attn_type, attn_type == AttentionType.ENCODER_ONLY
        if self.is_encoder and kv_cache_dtype != "auto":
            raise ValueError(f"--kv-cache-dtype {kv_cache_dtype} cannot apply to an encoder, which has no cache")
        dtype = torch.get_default_dtype()  # the model's, while vLLM builds it
        kv_format = formats.NAMES.get(kv_cache_dtype)
        self.spec = AttentionSpec(
            num_heads * self.dcp_world_size,
            self.num_kv_heads,
            head_size,
            dtype,
            kv_dtype=None if kv_format or kv_cache_dtype == "auto" else pages.dtype_of(kv_cache_dtype),
            kv_format=kv_format,
            scale=self.scale,
            window=sliding_window,
            soft_cap=logits_soft_cap or None,
            summary=summary if sliding_window is None and attn_type == AttentionType.DECODER else None,
            step_invariant=bool(envs.VLLM_BATCH_INVARIANT),  # vLLM cuts a prompt wherever its batch has room
            share_prefixes=share_prefixes,
        )
        self.sinks, self.alibi_slopes = sinks, alibi_slopes
        self._slopes: torch.Tensor | None = None
        self._layers = config.compilation_config.static_forward_context
        self._kv_view_cache: _Binding | None = None  # vLLM resets an attribute of this name when it frees a cache
        self._copied_whole = self.spec.summary is not None and copies_pages
        self.unsummarised: set[int] = set()  # requests, for `arrivals`: vLLM may build a layer's steps in turns
        if alibi_slopes is not None and attn_type != AttentionType.DECODER:
            raise ValueError("kvattn's ALiBi is for decoders: it would favour later keys, where an encoder's must not")
        if summary and alibi_slopes is not None:
            raise ValueError("kvattn's summary decode cannot be combined with ALiBi")
        if self.dcp_world_size > 1:
            self._check_shards(kv_sharing_target_layer_name is not None, config.model_config)

    def backend(self, value_dim: int, page_size: int, device: torch.device) -> AttentionBackend:
        """vLLM settles these after it has built the model."""
        spec = dataclasses.replace(self.spec, value_dim=value_dim)
        self._latest_backend = shared_backend(spec, page_size, device, self._provider)  # an encoder has no cache to ask
        return self._latest_backend

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        """Ranks join their parts after the kernels have ended, and an MI300's fp8 is not theirs."""
        ours = quant_key == kFp8StaticTensorSym and quant_key.dtype == torch.float8_e4m3fn
        return bool(ours and self.dcp_world_size == 1)

    def refresh_summaries(self, layer: Any, ids: torch.Tensor) -> None:
        _, backend, cache = self._bind(layer, layer.kv_cache)
        backend.refresh_summaries(0, ids, cache=cache)

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        _, backend, cache = self._bind(layer, kv_cache)
        backend.write(0, key, value, slot_mapping=slot_mapping, cache=cache)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: KvattnMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_block_scale is not None:
            raise ValueError("kvattn does not quantise its output in blocks")
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet
            return output.zero_()
        if self.is_encoder:
            backend, cache = self._latest_backend, None
        else:
            _, backend, cache = self._bind(layer, kv_cache)
        if self.alibi_slopes is not None and self._slopes is None:  # made once, since graphs keep its address
            self._slopes = torch.tensor(self.alibi_slopes, dtype=torch.float32, device=query.device)
        call = LayerCall(backend, cache, query, key, value, output, output_scale, self.sinks, self._slopes)
        attn_metadata.attend(call)
        return output

    def _bind(self, layer: Any, kv_cache: torch.Tensor) -> _Binding:
        """vLLM passes the cache on every call. It swaps the tensor as it starts, even after capturing graphs."""
        if self._kv_view_cache is None or self._kv_view_cache.kv_cache is not kv_cache:
            backend = self.backend(layer.head_size_v, kv_cache.shape[2], kv_cache.device)
            if self._copied_whole:
                pages.check_copied_whole(kv_cache)
            writer = self._layers.get(layer.kv_sharing_target_layer_name, layer)
            self._kv_view_cache = _Binding(kv_cache, backend, pages.wrap(kv_cache, backend.spec, writer))
        return self._kv_view_cache

    def _check_shards(self, shares_a_cache: bool, model: Any) -> None:
        """A rank's keys have no positions, and its part of a prompt needs the step's own keys."""
        obstacles = {
            "a sliding window": self.spec.window is not None,
            "chunked local attention": model.attention_chunk_size is not None,
            "ALiBi": self.alibi_slopes is not None,
            "sinks": self.sinks is not None,
            "image tokens that attend both ways": model.is_mm_prefix_lm,
            "encoders or cross attention": self.attn_type != AttentionType.DECODER,
            "layers that share a cache": shares_a_cache,
            "several KV heads on a rank": self.num_kv_heads > 1,
            "summary decode": self.spec.summary is not None,
            "VLLM_BATCH_INVARIANT": self.spec.batch_invariant,
        }
        if found := [name for name, present in obstacles.items() if present]:
            raise ValueError(f"kvattn's decode context parallelism cannot be combined with {', '.join(found)}")
