"""One latent layer of a vLLM model. vLLM rotates, absorbs and expands: kvattn stores and attends."""

import dataclasses
from typing import Any, NamedTuple, cast

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer

from kvattn import AttentionBackend, AttentionSpec, PagedKVCache
from kvattn.common import checks
from kvattn.integrations.vllm import pages, settings
from kvattn.integrations.vllm.latent import prefill
from kvattn.integrations.vllm.layer import shared_backend
from kvattn.integrations.vllm.shards import Shard

Tensor = torch.Tensor
PACKED = "fp8_ds_mla"
_UNSERVED = ("alibi_slopes", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name")


class _Binding(NamedTuple):
    place: tuple[int, torch.Size]
    backend: AttentionBackend
    cache: PagedKVCache


class LatentImpl(MLACommonImpl):
    """`forward_mha` runs expanded prompts, on whichever prefill backend is set."""

    can_return_lse_for_decode = True
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    supports_pcp = False

    def __init__(self, *, sinks: Tensor | None = None, **layer: Any) -> None:
        if asked := [name for name in _UNSERVED if layer[name] is not None] + ["sinks"] * (sinks is not None):
            raise ValueError(f"kvattn cannot serve this model, whose latent attention needs {', '.join(asked)}")
        super().__init__(**layer)
        config, user = get_current_vllm_config(), settings.current()
        if user.summary:
            raise ValueError("kvattn's summary decode cannot be combined with latent attention")
        if envs.VLLM_BATCH_INVARIANT and self.dcp_world_size > 1:
            raise ValueError("kvattn cannot combine VLLM_BATCH_INVARIANT with context parallelism in a latent model")
        self.supports_quant_query_input = False
        packed = self.kv_cache_dtype == PACKED
        self.spec = AttentionSpec(
            self.num_heads,
            1,
            self.head_size,
            torch.get_default_dtype(),  # the model's, while vLLM builds it
            value_dim=self.kv_lora_rank,
            latent=True,
            kv_dtype=None if packed or self.kv_cache_dtype == "auto" else pages.dtype_of(self.kv_cache_dtype),
            kv_format=PACKED if packed else None,
            scale=self.scale,
            step_invariant=bool(envs.VLLM_BATCH_INVARIANT),
            share_prefixes=user.share_prefixes,
        )
        self._provider, self._config = user.provider, config
        self._kv_view_cache: _Binding | None = None  # vLLM resets an attribute of this name when it frees a cache
        prefill.choose_unless_chosen(config)

    @property
    def shard(self) -> Shard:
        return Shard(self.dcp_rank, self.dcp_world_size, self._config.parallel_config.cp_kv_cache_interleave_size)

    def backend(self, page_size: int, device: torch.device) -> AttentionBackend:
        """Under context parallelism, vLLM gathers the query heads of every rank."""
        spec = dataclasses.replace(self.spec, num_q_heads=self.num_heads * self.dcp_world_size)
        return shared_backend(spec, page_size, device, self._provider)

    def reserve_workspace(self) -> None:
        """vLLM measures memory without running attention, and allows only for expanded prompts."""
        if self.is_sparse or self.spec.step_invariant:
            tokens, heads = self._config.scheduler_config.max_num_batched_tokens, self.num_heads * self.dcp_world_size
            width = self.head_size + self.kv_lora_rank  # an absorbed query, and its output
            torch.empty(tokens, heads, width, dtype=self.spec.dtype, device=self._config.device_config.device)

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():
            _, backend, cache = self._bind(kv_cache, k_scale)
            k = kv_c_normed.unsqueeze(1), k_pe.flatten(1).unsqueeze(1)
            backend.write(0, k, None, slot_mapping=slot_mapping.flatten(), cache=cache)

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        """Prompts with no context go straight into `output`, where vLLM would copy them there."""
        prompts = attn_metadata.prefill
        if prompts.chunked_context or not isinstance(prompts.prefill_backend, prefill.ExpandedPrefill):
            super().forward_mha(q, kv_c_normed, k_pe, kv_c_and_k_pe_cache, attn_metadata, k_scale, output, output_scale)
            return
        heads = self.kv_b_proj(kv_c_normed)[0].view(len(q), self.num_heads, -1)
        k_nope, v = heads.split([self.qk_nope_head_dim, self.v_head_dim], dim=-1)
        k, out = self._concat_k_nope_k_pe(k_nope, k_pe), output.view(v.shape)
        prompts.prefill_backend.run_prefill_new_tokens(q, k, v, False, out, output_scale)

    def _concat_k_nope_k_pe(self, k_nope: Tensor, k_pe: Tensor) -> Tensor:
        """torch copies a strided tensor an element at a time, so it is given wider elements."""
        parts = k_nope, k_pe
        if self._use_flashinfer_concat_mla_k or k_pe.dtype != k_nope.dtype or not all(map(_in_whole_words, parts)):
            return cast(Tensor, super()._concat_k_nope_k_pe(*parts))
        return cast(Tensor, super()._concat_k_nope_k_pe(*(x.view(torch.int64) for x in parts))).view(k_nope.dtype)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        _, backend, cache = self._bind(kv_c_and_k_pe_cache, layer._k_scale)
        plan = attn_metadata.absorbed.plans[backend]
        picked = self._picked(len(q[0] if isinstance(q, tuple) else q))
        if self.dcp_world_size > 1:
            return backend.attend(0, q, plan, picked=picked, cache=cache, return_lse=True)
        return backend.attend(0, q, plan, picked=picked, cache=cache), None

    def _picked(self, tokens: int) -> Tensor | None:
        return None

    def _bind(self, kv_cache: Tensor, scale: Tensor) -> _Binding:
        """`kv_cache` is `[pages, page_size, row]`. vLLM swaps it as it starts, and views fp8 anew on every call."""
        place = kv_cache.data_ptr(), kv_cache.shape
        if self._kv_view_cache is None or self._kv_view_cache.place != place:
            spec, rows = self.spec, kv_cache.unsqueeze(2)
            if spec.kv_format:
                cache = PagedKVCache.wrap_rows(spec, [rows])
            else:
                scales = [scale] if spec.kv_dtype.itemsize == 1 else None
                cache = PagedKVCache.wrap([rows], [rows[..., : spec.value_dim]], k_scales=scales)
            self._kv_view_cache = _Binding(place, self.backend(kv_cache.shape[1], kv_cache.device), cache)
        return self._kv_view_cache


class SparseImpl(LatentImpl, SharedTopkIndicesBuffer):
    """Each token attends to the keys that vLLM's indexer has picked for it, in a buffer that all layers share."""

    is_sparse = True
    masked_mha_available = False

    def __init__(self, *, topk_indices_buffer: Tensor | None, index_group_builder: object = None, **layer: Any) -> None:
        """An index group shares the turning of positions into slots, which kvattn's kernels do as they read."""
        super().__init__(**layer)
        self.init_topk_indices_buffer(self.indexer, topk_indices_buffer)

    def record_logical_topk_ready(self) -> None:
        """The picks are read on the stream that wrote them, so there is nothing to wait for."""

    def _picked(self, tokens: int) -> Tensor:
        picked: Tensor = self.topk_indices_buffer[:tokens]
        return self.shard.places(picked) if self.dcp_world_size > 1 else picked


def _in_whole_words(x: Tensor) -> bool:
    return x.stride(-1) == 1 and x.shape[-1] > 0 and x.shape[-1] * x.itemsize % 8 == 0 and checks.is_aligned(x)
