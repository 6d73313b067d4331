"""SGLang's attention backend interface, over kvattn."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend as Interface
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_exec, get_parallel

from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, PagedKVCache, Plan
from kvattn.integrations.sglang.layer import check_model, spec_of, wrap


class _LikeLayers(NamedTuple):
    """Layers that share a plan."""

    backend: AttentionBackend
    pool: IdSpaceKind  # windowed layers may have a pool, and so slots, of their own


class KvattnBackend(Interface):
    requires_eager_metadata = True  # a step's block table is as wide as its longest request, which the host knows

    def __init__(self, runner: Any, share_prefixes: bool = True) -> None:
        super().__init__()
        _check(runner)
        check_model(runner.model, runner.model_config)
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids, self._page_size = runner.runner_ids, runner.page_size
        self.forward_metadata: dict[_LikeLayers, Plan] = {}
        self._static: dict[_LikeLayers, Plan] = {}
        self._groups: dict[RadixAttention, _LikeLayers] = {}
        self._caches: dict[RadixAttention, PagedKVCache] = {}

        backends: dict[AttentionSpec, AttentionBackend] = {}
        for layer in runner.model.modules():
            if isinstance(layer, RadixAttention):
                spec = spec_of(layer, runner.dtype, runner.kv_cache_dtype, share_prefixes)
                if spec not in backends:
                    backends[spec] = AttentionBackend.unbound(spec, page_size=self._page_size, device=runner.device)
                    backends[spec].warm_up(sinks=_has_sinks(runner.model), cache=self._cache(layer))
                windowed = self.kv_layers.plays(layer.layer_id, IdSpaceKind.SLIDING_WINDOW)
                self._groups[layer] = _LikeLayers(
                    backends[spec], IdSpaceKind.SLIDING_WINDOW if windowed else IdSpaceKind.FULL
                )

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        self._plan(forward_batch, {})

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        longest = self.req_to_token_pool.req_to_token.shape[1]
        for group in self._groups.values():
            if group not in self._static:
                self._static[group] = group.backend.static_plan(max_bs, max_num_tokens, longest, max_query_len=1)

    def init_forward_metadata_out_graph(self, forward_batch: ForwardBatch, in_capture: bool = False) -> None:
        """Ahead of each capture and each replay of a decode graph."""
        self._plan(forward_batch, self._static)

    def init_prefill_cuda_graph_state(self, **sizes: int) -> None:
        raise ValueError("kvattn cannot be inside SGLang's full prefill graphs: use breakable ones, or none")

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        save_kv_cache: bool = True,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> torch.Tensor:
        if asked := [name for name, value in others.items() if value is not None and value is not False]:
            raise ValueError(f"kvattn cannot serve this model, whose attention needs {', '.join(asked)}")
        group, cache = self._groups[layer], self._cache(layer)
        if save_kv_cache and k is not None and v is not None:
            slots = self.runner_ids.ids_in(group.pool, forward_batch.out_cache_loc)
            group.backend.write(0, k, v, slot_mapping=slots, cache=cache)
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        return group.backend.attend(0, q, self.forward_metadata[group], sinks=sinks, cache=cache).flatten(1)

    forward_decode = forward_extend

    def _plan(self, batch: ForwardBatch, static: dict[_LikeLayers, Plan]) -> None:
        mode, requests = batch.forward_mode, len(batch.seq_lens)
        if mode.is_idle() or not requests:
            return
        query_lens = [1] * requests if mode.is_decode() else list(batch.extend_seq_lens_cpu)
        query_start = [0, *accumulate(query_lens + [0] * (requests - len(query_lens)))]
        longest = int(batch.seq_lens_cpu.max())
        first_slots = self.req_to_token_pool.req_to_token[batch.req_pool_indices, : longest : self._page_size]
        self.forward_metadata = {}
        for group in set(self._groups.values()):
            table = self.runner_ids.ids_in(group.pool, first_slots) // self._page_size
            metadata = AttentionMetadata(query_start, batch.seq_lens, table, max_query_len=max(query_lens))
            self.forward_metadata[group] = group.backend.plan(metadata, out=static.get(group))

    def _cache(self, layer: RadixAttention) -> PagedKVCache:
        stored = self.kv_layers.read(layer.layer_id)  # waits, if the layer is being loaded from a slower tier
        cache = self._caches.get(layer)
        if cache is None or cache.key(0).data_ptr() != stored.key().data_ptr():
            cache = self._caches[layer] = wrap(stored, layer, self._page_size)
        return cache


def _check(runner: Any) -> None:
    unserved = {
        "latent attention (MLA)": runner.use_mla_backend,
        "speculative decoding": not runner.spec_algorithm.is_none(),
        "diffusion models": get_exec().dllm.dllm_algorithm is not None,
        "deterministic inference": get_exec().deterministic.enable_deterministic_inference,
        "context parallelism": get_parallel().dcp_enabled or get_parallel().attn_cp_size > 1,
        "unified memory": runner.runner_ids.is_translating,
    }
    for feature, asked in unserved.items():
        if asked:
            raise ValueError(f"kvattn cannot serve {feature} in SGLang")


def _has_sinks(model: torch.nn.Module) -> bool:
    """A model passes its sinks with each call, so this is a guess. A wrong one costs a late compile."""
    return any("sink" in name for name, _ in model.named_parameters())
