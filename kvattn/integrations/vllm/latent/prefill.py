"""Expanded prompts. vLLM hands over unpaged keys: first the new tokens', then the cached ones', a chunk at a time."""

import functools
import itertools
import logging
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, Plan
from kvattn.calls import warm_up
from kvattn.integrations.vllm import PREFILL_BACKEND, settings

Tensor = torch.Tensor
_log = logging.getLogger("vllm.kvattn")


def choose_unless_chosen(config: VllmConfig) -> None:
    """`--attention-backend` does not reach this setting, which a layer reads just after it has built its impl."""
    custom, attention = MLAPrefillBackendEnum.CUSTOM, config.attention_config
    if attention.mla_prefill_backend is None and custom.is_overridden() and custom.get_path() == PREFILL_BACKEND:
        attention.mla_prefill_backend = custom


@functools.cache
def _warm_backend(spec: AttentionSpec, device: torch.device, provider: str) -> AttentionBackend:
    backend = AttentionBackend.unbound(spec, page_size=16, device=device, provider=provider)
    warm_up.run_ragged(backend, return_lse=True)
    _log.info("kvattn serves expanded prompts as %s\n%s", spec, backend.explain())
    return backend


class ExpandedPrefill(MLAPrefillBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @classmethod
    def supports_compute_capability(cls, device_capability: Any) -> bool:
        return device_capability is None or bool(device_capability.major >= 8)

    def supports_out(self) -> bool:
        return True

    def clone(self) -> "ExpandedPrefill":
        """A layer's instance is only a pattern. Each builder runs its own copy, made as vLLM starts."""
        config = self.vllm_config
        spec = AttentionSpec(
            self.num_heads,
            self.num_heads,
            self.qk_nope_head_dim + self.qk_rope_head_dim,
            config.model_config.dtype,
            value_dim=self.v_head_dim,
            scale=self.scale,
            step_invariant=bool(envs.VLLM_BATCH_INVARIANT),
        )
        copy: ExpandedPrefill = super().clone()
        copy._backend = _warm_backend(spec, config.device_config.device, settings.read(config).provider)
        return copy

    def prepare_metadata(self, prefill_metadata: Any) -> None:
        """The host's lengths are exact for prompts."""
        new, context = prefill_metadata.query_lens_cpu.tolist(), prefill_metadata.chunked_context
        self._new_tokens = self._plan(new, new, causal=True)
        chunks = context.chunks if context else []
        self._chunks = [self._plan(new[each.request_slice], each.seq_lens.tolist(), causal=False) for each in chunks]

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if output_scale is not None:
            raise ValueError("kvattn does not quantise an expanded prompt's output")
        if return_softmax_lse:
            return self._with_lse(q, k, v, self._new_tokens, out)
        return self._backend.attend_ragged(q, k, v, self._new_tokens, out=out)

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._with_lse(q, k, v, self._chunks[chunk.index], out)

    def _plan(self, query_lens: list[int], kv_lens: list[int], causal: bool) -> Plan:
        query_start = [0, *itertools.accumulate(query_lens)]
        return self._backend.plan(AttentionMetadata(query_start, kv_lens, None, causal=causal))

    def _with_lse(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, out: Tensor | None) -> tuple[Tensor, Tensor]:
        out, lse = self._backend.attend_ragged(q, k, v, plan, out=out, return_lse=True)
        return out, lse.T.contiguous()  # vLLM merges by [heads, tokens]
