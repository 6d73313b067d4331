"""Runs a tiny step down every path that serving can take, so that nothing is left to compile."""

from dataclasses import replace
from itertools import product
from typing import Any

import torch

from kvattn.cache.paged import Layer, PagedKVCache, holding
from kvattn.common import checks
from kvattn.metadata import AttentionMetadata
from kvattn.spec import AttentionSpec
from kvattn.summary import longest_dense


def run(backend: Any, like: PagedKVCache | None, selection: bool, **options: bool) -> None:
    """Warm `backend` for caches laid out as `like`, or as anything if that is None."""
    for name, value in {"selection": selection, **options}.items():
        checks.instance(name, value, bool)
    spec, device = backend.spec, backend.device
    shapes = [
        (spec.num_q_heads, spec.head_dim),
        (spec.num_kv_heads, spec.head_dim),
        (spec.num_kv_heads, spec.value_dim),
    ]
    # A plan that is too short for summaries launches the dense kernels.
    bounds = [1, min(longest_dense(spec.summary) + 1, checks.MAX_CONTEXT)] if spec.summary else [1]
    per_head = torch.zeros(spec.num_q_heads, device=device)
    layouts = {True, False} if like is None else {layer.aligned for layer in like._layers}
    if like is None and backend._provider.needs_aligned_cache:
        layouts = {True}

    for aligned, (requests, tokens) in product(layouts, backend._provider.limits_to_warm()):
        cache = _stand_in(spec, backend.page_size, device, aligned)
        q, k, v = (torch.zeros(tokens, *shape, dtype=spec.dtype, device=device) for shape in shapes)
        backend.write(0, k, v, slot_mapping=[0], positions=[0] if spec.rotary else None, cache=cache)
        for chosen in product(*({False, wanted} for wanted in options.values())):
            use = dict(zip(options, chosen, strict=True))
            if use["mask"] and use["parents"]:
                continue
            sight: dict[str, Any] = {"mask": torch.ones(tokens, tokens, dtype=torch.bool)} if use["mask"] else {}
            sight |= {"parents": [-1] * tokens, "causal": True} if use["parents"] else {}
            metadata = AttentionMetadata(
                [0, *[tokens] * requests], [1] * requests, [[0]] * requests, slot_mapping=[-1] * tokens, **sight
            )
            call: dict[str, Any] = {name: per_head for name in ("sinks", "alibi_slopes") if use[name]}
            call |= {"return_lse": use["return_lse"], "cache": cache}
            for max_kv_len in bounds:
                plan = backend.plan(metadata, out=backend.static_plan(requests, tokens, max_kv_len))
                backend.forward(0, q, k, v, plan, **call)
            if selection:
                backend.summary_decode(0, q, plan, selected=[[[0]]] * requests, **call)
                backend.summary_decode(0, q, plan, return_selection=True, **call)
        backend.write(0, k, v, plan, cache=cache)
        backend.attend(0, q, plan, cache=cache)
        # The schedule for a table whose rows lie end to end, which no static plan has.
        rows = torch.zeros_like(plan._step.kv_lens)
        backend._provider.plan(replace(plan._step, table_rows=rows), plan._work)


def _stand_in(spec: AttentionSpec, page_size: int, device: torch.device, aligned: bool) -> PagedKVCache:
    """A cache of one page. Starting its rows one element late makes it unaligned."""
    skip = 0 if aligned else 1
    tensors = [
        torch.zeros(1, page_size, spec.num_kv_heads, -(-dim // 16) * 16 + skip, dtype=spec.kv_dtype, device=device)[
            ..., skip : skip + dim
        ]
        for dim in spec._format.widths
    ]
    return holding(spec, [Layer.of(tensors[0], tensors[-1], compact=spec.kv_format is not None)])
