"""SGLang's attention backend interface, over kvattn."""

import functools
import logging
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend as Interface
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.model_executor.forward_batch_info import ForwardBatch

from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, PagedKVCache, Plan
from kvattn.calls import warm_up
from kvattn.integrations.savings import Savings
from kvattn.integrations.sglang import batch as step
from kvattn.integrations.sglang import latent, settings, summaries
from kvattn.integrations.sglang.layer import (
    check_model,
    has_image_spans,
    has_sinks,
    is_causal,
    sees_every_key,
    spec_of,
    wrap,
)

logger = logging.getLogger(__name__)


class _LikeLayers(NamedTuple):
    """Layers that share a plan."""

    backend: AttentionBackend
    pool: IdSpaceKind  # windowed layers may have a pool, and so slots, of their own


class KvattnBackend(Interface):
    requires_eager_metadata = True  # a step's block table is as wide as its longest request, which the host knows

    def __init__(self, runner: Any, share_prefixes: bool = True) -> None:
        super().__init__()
        asked = settings.read(runner, share_prefixes)
        check_model(runner.model)
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids, self._page_size = runner.runner_ids, runner.page_size
        self.forward_metadata: dict[_LikeLayers, Plan] = {}
        self._static: dict[_LikeLayers, Plan] = {}
        self._unpaged_plans: dict[tuple[AttentionBackend, int | None], Plan] = {}
        self._query_lens: list[int] = []
        self._paged: dict[RadixAttention, _LikeLayers] = {}
        self._unpaged: dict[RadixAttention, AttentionBackend] = {}  # encoders, and latent layers when expanded
        self._caches: dict[RadixAttention, tuple[tuple[int, int], PagedKVCache]] = {}
        self._savings = Savings(logger)

        self._trees, self._spans = settings.drafts_may_branch(), has_image_spans(runner.model, runner.model_config)
        if self._spans:
            settings.need_whole_images()
        if runner.use_mla_backend:
            latent.register_choice()
        self._add_layers(runner, asked)

        # One layer speaks for all in the log line. Nothing is saved where a row sees only recent keys.
        far = [layer for layer, group in self._paged.items() if sees_every_key(group.backend.spec)]
        self._counted: RadixAttention = far[len(far) // 2] if far else None
        self._probe: summaries.Probe | None = None
        if asked.summary:
            self._make_probe(len(self.req_to_token_pool.req_to_token) * (1 + asked.summary.max_drafts))

    def _add_layers(self, runner: Any, asked: settings.Settings) -> None:
        backends: dict[tuple[AttentionSpec, bool], AttentionBackend] = {}
        sinks, mla = has_sinks(runner.model), runner.use_mla_backend
        for name, layer in runner.model.named_modules():
            if not isinstance(layer, RadixAttention):
                continue
            paged = is_causal(layer) and not (mla and latent.is_expanded(name))
            spec = spec_of(layer, asked, paged=paged, latent=mla and paged)
            if not spec.causal:
                settings.need_encoder(runner)
            if new := (spec, paged) not in backends:
                backends[spec, paged] = AttentionBackend.unbound(spec, page_size=self._page_size, device=runner.device)
            backend = backends[spec, paged]
            if paged:
                windowed = self.kv_layers.plays(layer.layer_id, IdSpaceKind.SLIDING_WINDOW)
                self._paged[layer] = _LikeLayers(backend, IdSpaceKind.SLIDING_WINDOW if windowed else IdSpaceKind.FULL)
                cache, sparse = self._cache(layer), spec.summary is not None
                if new:
                    backend.warm_up(sinks=sinks, parents=self._trees, spans=self._spans, selection=sparse, cache=cache)
            else:
                self._unpaged[layer] = backend
                if new:
                    warm_up.run_ragged(backend, sinks=sinks, return_lse=mla)

    def _make_probe(self, tokens: int) -> None:
        if self._counted is None:
            raise ValueError("kvattn's summary decode needs a layer that has a cache, and neither a window nor chunks")
        layer = self._counted
        self._probe = summaries.Probe(self._paged[layer].backend, functools.partial(self._cache, layer), tokens)

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        self._plan(forward_batch, {})

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        longest, width = self.req_to_token_pool.req_to_token.shape[1], -(-max_num_tokens // max_bs)
        for group in self._paged.values():
            if group not in self._static:
                self._static[group] = group.backend.static_plan(max_bs, max_num_tokens, longest, max_query_len=width)
        if self._probe and self._probe.max_tokens < max_num_tokens:
            self._make_probe(max_num_tokens)

    def init_forward_metadata_out_graph(self, forward_batch: ForwardBatch, in_capture: bool = False) -> None:
        """Ahead of each capture and each replay of a graph that decodes, or that verifies drafts."""
        self._plan(forward_batch, self._static, served=not in_capture)

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """SGLang plans only once the drafts' tree is complete, so nothing is out of date."""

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
    ) -> torch.Tensor | tuple[torch.Tensor, ...]:
        if asked := [name for name, value in others.items() if value is not None and value is not False]:
            raise ValueError(f"kvattn cannot serve this model, whose attention needs {', '.join(asked)}")
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        if layer in self._unpaged:
            return self._attend_unpaged(self._unpaged[layer], q, k, v, forward_batch, sinks)

        group, cache = self._paged[layer], self._cache(layer)
        backend = group.backend
        if save_kv_cache and k is not None:
            slots = self.runner_ids.ids_in(group.pool, forward_batch.out_cache_loc)
            backend.write(0, k, None if backend.spec.latent else v, slot_mapping=slots, cache=cache)
        elif backend.spec.summary:  # the model's rotary kernel may have stored the keys
            slots = self.runner_ids.ids_in(group.pool, forward_batch.out_cache_loc)
            backend.refresh_summaries(0, slots // self._page_size, cache=cache)
        if self._probe and layer is self._counted and step.generates(forward_batch):
            self._probe.keep(q)
        return backend.attend(0, q, self.forward_metadata[group], sinks=sinks, cache=cache).flatten(1)

    forward_decode = forward_extend

    def _attend_unpaged(
        self,
        backend: AttentionBackend,
        q: torch.Tensor,
        k: Any,
        v: Any,
        batch: ForwardBatch,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """The first layer to ask makes the plan, since a latent model decides only then how it will attend."""
        chunk, kv_lens = latent.expanded_keys(batch)
        if (plan := self._unpaged_plans.get((backend, chunk))) is None:
            lens, causal = self._query_lens, backend.spec.causal and chunk is None
            metadata = AttentionMetadata(step.starts(lens), lens if kv_lens is None else kv_lens, None, causal=causal)
            plan = self._unpaged_plans[backend, chunk] = backend.plan(metadata)
        if batch.mha_return_lse:
            return backend.attend_ragged(q, k, v, plan, sinks=sinks, return_lse=True)
        return backend.attend_ragged(q, k, v, plan, sinks=sinks).flatten(1)

    def _plan(self, batch: ForwardBatch, static: dict[_LikeLayers, Plan], served: bool = True) -> None:
        """`served` is False for a batch that SGLang has made up."""
        if self._probe and self._savings.wants_missed and (missed := self._probe.missed()) is not None:
            self._savings.add_missed(missed)
        self._unpaged_plans = {}
        mode, requests = batch.forward_mode, len(batch.seq_lens)
        if mode.is_idle() or not requests:
            return
        self._query_lens = lens = step.query_lens(batch)
        if not self._paged:
            return
        kv_lens, longest = step.kv_lens(batch)
        options: dict[str, Any] = {"max_query_len": max(lens)}
        if self._trees and mode.is_target_verify():
            options["parents"] = step.draft_parents(batch)
        if self._spans:
            options["spans"] = step.image_spans(batch)
        if self._probe and not step.generates(batch):  # where a prompt's short chunk would pass for a decode
            options["force_dense"] = [True] * requests
        first_slots = self.req_to_token_pool.req_to_token[batch.req_pool_indices, : longest : self._page_size]
        self.forward_metadata = {}
        for group in set(self._paged.values()):
            table = self.runner_ids.ids_in(group.pool, first_slots) // self._page_size
            metadata = AttentionMetadata(step.starts(lens), kv_lens, table, **options)
            self.forward_metadata[group] = group.backend.plan(metadata, out=static.get(group))
        if served and self._counted:
            self._savings.add(self.forward_metadata[self._paged[self._counted]])
        if self._probe:
            tokens = sum(lens) if served and step.generates(batch) else 0
            self._probe.planned(self.forward_metadata[self._paged[self._counted]], tokens)

    def _cache(self, layer: RadixAttention) -> PagedKVCache:
        stored = self.kv_layers.read(layer.layer_id)  # waits, if the layer is being loaded from a slower tier
        place = (keys := stored.key()).data_ptr(), len(keys)
        if layer not in self._caches or self._caches[layer][0] != place:
            memory = summaries.memory(self.token_to_kv_pool, layer.layer_id, self._paged[layer].backend)
            self._caches[layer] = place, wrap(stored, layer, self._page_size, memory)
        return self._caches[layer][1]
