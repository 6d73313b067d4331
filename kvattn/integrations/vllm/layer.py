"""One attention layer of a vLLM model. vLLM has already rotated its queries and keys."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, PagedKVCache, Plan
from kvattn.integrations.vllm import formats, pages, settings


@dataclass
class KvattnMetadata:
    """One step, as the builder hands it to the layers."""

    plans: dict[AttentionBackend, Plan]  # one for each kind of layer
    source: AttentionMetadata


class _Binding(NamedTuple):
    kv_cache: torch.Tensor
    backend: AttentionBackend
    cache: PagedKVCache


@functools.cache
def _backend(spec: AttentionSpec, page_size: int, device: torch.device, provider: str) -> AttentionBackend:
    """Like layers share a backend, and so a plan."""
    return AttentionBackend.unbound(spec, page_size=page_size, device=device, provider=provider)


class KvattnImpl(AttentionImpl):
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
        if attn_type != AttentionType.DECODER:
            raise ValueError(f"kvattn serves decoder attention, got {attn_type}")
        if asked := [name for name, value in others.items() if value is not None]:
            raise ValueError(f"kvattn cannot serve this model, whose attention needs {', '.join(asked)}")
        if get_current_vllm_config().diffusion_config is not None:
            raise ValueError("kvattn cannot serve diffusion models, whose steps mix causal requests with others")
        self._provider, summary, share_prefixes = settings.current()
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, float(scale), kv_cache_dtype
        dtype = torch.get_default_dtype()  # the model's, while vLLM builds it
        kv_format = formats.NAMES.get(kv_cache_dtype)
        self.spec = AttentionSpec(
            num_heads,
            self.num_kv_heads,
            head_size,
            dtype,
            kv_dtype=None if kv_format or kv_cache_dtype == "auto" else pages.dtype_of(kv_cache_dtype),
            kv_format=kv_format,
            scale=self.scale,
            window=sliding_window,
            soft_cap=logits_soft_cap or None,
            summary=summary if sliding_window is None else None,
            share_prefixes=share_prefixes,
        )
        self.sinks, self.alibi_slopes = sinks, alibi_slopes
        self._slopes: torch.Tensor | None = None
        self._layers = get_current_vllm_config().compilation_config.static_forward_context
        self._kv_view_cache: _Binding | None = None  # vLLM resets an attribute of this name when it frees a cache
        if summary:
            self._check_summary_fits()

    def backend(self, value_dim: int, page_size: int, device: torch.device) -> AttentionBackend:
        """vLLM settles these after it has built the model."""
        return _backend(dataclasses.replace(self.spec, value_dim=value_dim), page_size, device, self._provider)

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        _, backend, cache = self._bind(layer, kv_cache)
        backend.write(0, key, value, slot_mapping=slot_mapping, cache=cache)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: KvattnMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("kvattn does not quantise its output")
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet
            return output.zero_()
        _, backend, cache = self._bind(layer, kv_cache)
        plan = attn_metadata.plans[backend]
        return backend.attend(0, query, plan, sinks=self.sinks, alibi_slopes=self._slopes, out=output, cache=cache)

    def _bind(self, layer: Any, kv_cache: torch.Tensor) -> _Binding:
        """vLLM passes the cache on every call. It swaps the tensor as it starts, even after capturing graphs."""
        if self._kv_view_cache is None or self._kv_view_cache.kv_cache is not kv_cache:
            backend = self.backend(layer.head_size_v, kv_cache.shape[2], kv_cache.device)
            writer = self._layers.get(layer.kv_sharing_target_layer_name, layer)
            self._kv_view_cache = _Binding(kv_cache, backend, pages.wrap(kv_cache, backend.spec, writer))
            if self.alibi_slopes is not None and self._slopes is None:  # made once, since graphs keep its address
                self._slopes = torch.tensor(self.alibi_slopes, dtype=torch.float32, device=kv_cache.device)
        return self._kv_view_cache

    def _check_summary_fits(self) -> None:
        if self.alibi_slopes is not None:
            raise ValueError("kvattn's summary decode cannot be combined with ALiBi")
        # vLLM evens out unlike pages by giving the smaller more tokens, but not more padding.
        impls = (getattr(layer, "impl", None) for layer in self._layers.values())
        specs = [self.spec, *(impl.spec for impl in impls if isinstance(impl, KvattnImpl))]
        if len({(spec.num_kv_heads, spec.head_dim, spec.kv_dtype, spec.kv_format) for spec in specs}) > 1:
            raise ValueError(
                "kvattn's summary decode needs the same KV heads, head size and cache dtype in every layer"
            )
