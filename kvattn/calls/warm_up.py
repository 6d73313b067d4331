"""Runs a tiny step down every path that serving can take, so that nothing is left to compile."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from kvattn.cache.layer import Layer
from kvattn.cache.paged import PagedKVCache, holding
from kvattn.common import checks
from kvattn.metadata import AttentionMetadata
from kvattn.spec import AttentionSpec
from kvattn.summary import longest_dense

Keywords = dict[str, Any]


def run(backend: Any, like: PagedKVCache | None, calls: dict[str, bool], **options: bool) -> None:
    """Warm `backend` for caches laid out as `like`, or as anything if that is None."""
    for name, value in (calls | options).items():
        checks.instance(name, value, bool)
    layouts = {True, False} if like is None else {layer.aligned for layer in like._layers}
    if like is None and backend._provider.needs_aligned_cache:
        layouts = {True}
    if calls["ragged"]:
        run_ragged(backend, **options)
    for aligned, (requests, tokens) in product(layouts, backend._provider.limits_to_warm()):
        cache = _stand_in(backend.spec, backend.page_size, backend.device, aligned)
        _warm_paged(backend, cache, requests, tokens, calls, options)


def run_ragged(backend: Any, **options: bool) -> None:
    """Warm `attend_ragged` and nothing else, which is all that a layer with no cache needs."""
    if backend.spec.rotary:
        options["parents"] = False
    for requests, tokens in backend._unpaged._provider.limits_to_warm():
        for sight, call, max_spans in _combinations(backend, tokens, options):
            metadata = AttentionMetadata([0, *[tokens] * requests], [1, *[0] * (requests - 1)], None, **sight)
            static = backend._unpaged.static_plan(requests, tokens, 1, max_spans=max_spans)
            backend.attend_ragged(*_inputs(backend, tokens), backend.plan(metadata, out=static), **call)


def _warm_paged(
    backend: Any, cache: PagedKVCache, requests: int, tokens: int, calls: dict[str, bool], options: dict[str, bool]
) -> None:
    spec, (q, k, v) = backend.spec, _inputs(backend, tokens)
    # A plan that is too short for summaries launches the dense kernels.
    bounds = [1, min(longest_dense(spec.summary) + 1, checks.MAX_CONTEXT)] if spec.summary else [1]
    backend.write(0, k, v, slot_mapping=[0], positions=[0] if spec.rotary else None, cache=cache)
    for sight, call, max_spans in _combinations(backend, tokens, options):
        metadata = AttentionMetadata(
            [0, *[tokens] * requests], [1] * requests, [[0]] * requests, slot_mapping=[-1] * tokens, **sight
        )
        for max_kv_len in bounds:
            plan = backend.plan(metadata, out=backend.static_plan(requests, tokens, max_kv_len, max_spans=max_spans))
            backend.forward(0, q, k, v, plan, cache=cache, **call)
        if calls["picked"]:  # a short list is attended whole, and a long one in parts
            for count in (1, 4096):
                backend.attend(0, q, plan, picked=torch.full((tokens, count), -1), cache=cache, **call)
        if calls["selection"]:
            if not (spec.summary and spec.summary.max_drafts):
                backend.summary_decode(0, q, plan, selected=[[[0]]] * requests, cache=cache, **call)
            backend.summary_decode(0, q, plan, return_selection=True, cache=cache, **call)
    backend.write(0, k, v, plan, cache=cache)
    backend.attend(0, q, plan, cache=cache)
    # The schedule for a table whose rows lie end to end, which no static plan has.
    rows = torch.zeros_like(plan._step.kv_lens)
    backend._provider.plan(replace(plan._step, table_rows=rows), plan._work)


def _combinations(backend: Any, tokens: int, options: dict[str, bool]) -> Iterator[tuple[Keywords, Keywords, int]]:
    """Each wanted option on and off, as arguments for the metadata and for the call, and as `max_spans`."""
    per_head = torch.zeros(backend.spec.num_q_heads, device=backend.device)
    for chosen in product(*({False, wanted} for wanted in options.values())):
        use = defaultdict(bool, zip(options, chosen, strict=True))
        if not (use["mask"] and use["parents"]):
            sight: Keywords = {"mask": torch.ones(tokens, tokens, dtype=torch.bool)} if use["mask"] else {}
            sight |= {"parents": [-1] * tokens, "causal": True} if use["parents"] else {}
            call: Keywords = {name: per_head for name in ("sinks", "alibi_slopes") if use[name]}
            call |= {"out_scale": torch.ones(1, dtype=torch.float32, device=backend.device)} if use["out_scale"] else {}
            yield sight, call | {"return_lse": use["return_lse"]}, int(use["spans"])


def _inputs(backend: Any, tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    spec = backend.spec
    shapes = (spec.num_q_heads, spec.head_dim), (spec.num_kv_heads, spec.head_dim), (spec.num_kv_heads, spec.value_dim)
    q, k, v = (torch.zeros(tokens, *shape, dtype=spec.dtype, device=backend.device) for shape in shapes)
    return q, k, None if spec.latent else v


def _stand_in(spec: AttentionSpec, page_size: int, device: torch.device, aligned: bool) -> PagedKVCache:
    """A cache of one page. Starting its rows a little late makes it unaligned."""
    skip = 0 if aligned else spec._format.alignment // spec.kv_dtype.itemsize
    tensors = [
        torch.zeros(1, page_size, spec.num_kv_heads, -(-dim // 16) * 16 + skip, dtype=spec.kv_dtype, device=device)[
            ..., skip : skip + dim
        ]
        for dim in spec._format.widths
    ]
    return holding(spec, [Layer.made_for(spec, tensors)])
