"""What the builder hands to the layers: a planned step, which knows how to run them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from vllm.v1.attention.backend import CommonAttentionMetadata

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


def cached_lens(step: CommonAttentionMetadata) -> torch.Tensor:
    """The tokens before each request's new ones, on the host. Exact, but for an upper bound after drafts."""
    return step.seq_lens_cpu_upper_bound[: step.num_reqs] - step.query_start_loc_cpu[: step.num_reqs + 1].diff()
