"""Runs a transformers model over a text, with the last tokens decoded densely or from summaries."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, Plan, SummaryDecode

PAGE_SIZE, CHUNK = 16, 2048


class Probe:
    """Attention and the cache are bfloat16. Layers with a sliding window stay dense."""

    def __init__(self, name: str, tokens: int, device: torch.device, dtype: torch.dtype) -> None:
        AttentionInterface.register("kvattn-probe", self._attend)
        self.model = _load_model(name, dtype).to(device).requires_grad_(False)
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


def load_tokenizer(name: str) -> Any:
    with _blaming("tokenizer", name):
        tokenizer = AutoTokenizer.from_pretrained(name)
        if not tokenizer.encode("hello", add_special_tokens=False):
            raise ValueError("it knows no words, as when tokenizer.json is missing")
    return tokenizer


def _load_model(name: str, dtype: torch.dtype) -> Any:
    """transformers would put random weights in place of any that are missing."""
    options = {"attn_implementation": "kvattn-probe", "ignore_mismatched_sizes": True, "output_loading_info": True}
    with _blaming("config or weights", name):
        model, found = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **options)
    if odd := sorted([*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]):
        raise ValueError(f"the weights of {name} do not match its config, starting with {odd[0]}")
    return model


@contextmanager
def _blaming(part: str, name: str) -> Iterator[None]:
    """On a damaged file, transformers and its libraries raise anything at all, and seldom name the file."""
    try:
        yield
    except Exception as error:
        for file in sorted(Path(name).glob("*.json")):
            try:
                {**json.loads(file.read_text(encoding="utf-8"))}
            except (ValueError, TypeError) as cause:
                raise ValueError(f"{file} is not a JSON object in plain UTF-8: {cause}") from None
        raise ValueError(f"the {part} of {name} cannot be used: {type(error).__name__}: {error}") from None


def sparse_spec(spec: AttentionSpec, budget: int) -> AttentionSpec:
    return spec if spec.window else replace(spec, summary=SummaryDecode(budget, dense_below=0))


@cache
def _backend(spec: AttentionSpec, device: torch.device) -> AttentionBackend:
    return AttentionBackend.unbound(spec, page_size=PAGE_SIZE, device=device)
