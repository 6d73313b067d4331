"""Runs a transformers model over a text, with the last tokens decoded densely or from summaries."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM

from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, Plan, SummaryDecode

PAGE_SIZE, CHUNK = 16, 2048


class Probe:
    """Attention and the cache are bfloat16. Layers with a sliding window stay dense."""

    def __init__(self, name: str, tokens: int, device: torch.device, dtype: torch.dtype) -> None:
        AttentionInterface.register("kvattn-probe", self._attend)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="kvattn-probe")
        self.model.to(device).requires_grad_(False)
        self.device, config = device, self.model.config.get_text_config()
        self.specs = [
            AttentionSpec.from_hf_config(config, layer, dtype=torch.bfloat16, rotary=None)
            for layer in range(config.num_hidden_layers)
        ]
        self._pages = torch.arange(-(-tokens // PAGE_SIZE), dtype=torch.int32)
        self._caches = [
            AttentionBackend(sparse_spec(spec, tokens), num_layers=1, num_pages=len(self._pages), device=device).cache
            for spec in self.specs
        ]
        self._tokens, self._cached = tokens, list[int]()
        self._step: dict[AttentionSpec, tuple[AttentionBackend, Plan]] = {}

    def log_probabilities(self, ids: list[int], last: int, budget: int | None) -> torch.Tensor:
        """After each of the `last` tokens. Those before them are prefilled densely, unless they are cached."""
        first, budget = len(ids) - last, budget or self._tokens
        same = [a == b for a, b in zip(self._cached, ids[:first], strict=False)]
        for begin in range([*same, False].index(False), first, CHUNK):
            end = min(begin + CHUNK, first)
            self._run(ids, begin, end, AttentionMetadata([0, end - begin], [end], self._pages[None]), self._tokens, 1)
        self._cached = ids[:first]
        # Each token is a request of its own over the same pages. A layer stores them all before any attends, so
        # one pass gives just what decoding them in turn would.
        steps = AttentionMetadata(range(last + 1), range(first + 1, len(ids) + 1), self._pages.expand(last, -1))
        return self._run(ids, first, len(ids), steps, budget, last).float().log_softmax(-1)

    def _run(
        self, ids: list[int], begin: int, end: int, metadata: AttentionMetadata, budget: int, logits: int
    ) -> torch.Tensor:
        backends = {spec: _backend(sparse_spec(spec, budget), self.device) for spec in self.specs}
        self._step = {spec: (backend, backend.plan(metadata)) for spec, backend in backends.items()}
        tokens, positions = (torch.tensor([row], device=self.device) for row in (ids[begin:end], range(begin, end)))
        return self.model(tokens, position_ids=positions, use_cache=False, logits_to_keep=logits).logits[0]

    def _attend(
        self, module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **options: Any
    ) -> tuple[torch.Tensor, None]:
        backend, plan = self._step[self.specs[module.layer_idx]]
        qkv = (x[0].transpose(0, 1).bfloat16() for x in (q, k, v))
        out = backend.forward(0, *qkv, plan, sinks=options.get("s_aux"), cache=self._caches[module.layer_idx])
        return out[None].to(q.dtype), None


def sparse_spec(spec: AttentionSpec, budget: int) -> AttentionSpec:
    return spec if spec.window else replace(spec, summary=SummaryDecode(budget, dense_below=0))


@cache
def _backend(spec: AttentionSpec, device: torch.device) -> AttentionBackend:
    return AttentionBackend.unbound(spec, page_size=PAGE_SIZE, device=device)
