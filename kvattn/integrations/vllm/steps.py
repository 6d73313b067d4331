"""What the builder hands to the layers: a planned step, which knows how to run them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata, max_decode_query_len

from kvattn import AttentionBackend, AttentionMetadata, PagedKVCache, Plan
from kvattn.integrations.savings import Savings


class LayerCall(NamedTuple):
    backend: AttentionBackend
    cache: PagedKVCache | None  # an encoder has none
    q: torch.Tensor
    k: torch.Tensor  # the step's own, which the cache already holds
    v: torch.Tensor
    out: torch.Tensor
    sinks: torch.Tensor | None
    slopes: torch.Tensor | None


@dataclass
class KvattnMetadata:
    """vLLM's wrappers add attributes to it, so it can be neither frozen nor slotted."""

    plans: dict[AttentionBackend, Plan]  # one for each kind of layer
    source: AttentionMetadata
    sampler: Savings | None = field(default=None, kw_only=True)  # wants the mass that summaries miss in this step

    def attend(self, call: LayerCall) -> None:
        backend, cache, q, k, v, out, sinks, slopes = call
        plan = self.plans[backend]
        if cache is None:
            backend.attend_ragged(q, k, v, plan, sinks=sinks, alibi_slopes=slopes, out=out)
        elif self.sampler and backend.spec.summary:
            *_, missed = backend.summary_decode(0, q, plan, return_selection=True, sinks=sinks, out=out, cache=cache)
            self.sampler.add_missed(missed)
        else:
            backend.attend(0, q, plan, sinks=sinks, alibi_slopes=slopes, out=out, cache=cache)


class Tokens(NamedTuple):
    """A step's tokens, each as a request of its own. Nothing here waits for the device."""

    request: torch.Tensor  # [tokens]: the row of `table` that each came from
    kv_lens: torch.Tensor  # [tokens]: the keys that it sees, or none if it is padding
    table: torch.Tensor

    @classmethod
    def of(cls, step: CommonAttentionMetadata) -> "Tokens":
        ends = step.query_start_loc[1 : step.num_reqs + 1]
        token = torch.arange(step.num_actual_tokens, dtype=ends.dtype, device=ends.device)
        request = torch.searchsorted(ends, token, right=True).clamp_(max=step.num_reqs - 1)
        later = ends[request] - 1 - token  # the request's tokens after this one
        kv_lens = step.seq_lens[request] - later if step.causal else step.seq_lens[request]
        return cls(request, kv_lens.where(later >= 0, 0), step.block_table_tensor)

    def metadata(self, rows: slice = slice(None)) -> AttentionMetadata:
        kv_lens = self.kv_lens[rows]
        starts = torch.arange(len(kv_lens) + 1, dtype=torch.int32, device=kv_lens.device)
        return AttentionMetadata(starts, kv_lens, self.table[self.request[rows]], max_query_len=1)


def most_decode_tokens(config: VllmConfig) -> int:
    """In a step of decodes and drafts, with any padding."""
    tokens = config.scheduler_config.max_num_seqs * max_decode_query_len(config)
    return int(max(tokens, config.compilation_config.max_cudagraph_capture_size or 0))


def cached_lens(step: CommonAttentionMetadata) -> torch.Tensor:
    """The tokens before each request's new ones, on the host. Exact, but for an upper bound after drafts."""
    return step.seq_lens_cpu_upper_bound[: step.num_reqs] - step.query_start_loc_cpu[: step.num_reqs + 1].diff()
