"""Rebuilds the summaries of pages that a KV connector has filled, since it moves only keys and values."""

from typing import Any

import torch
from vllm.v1.attention.backend import CommonAttentionMetadata

from kvattn.integrations.vllm.steps import cached_lens


def summarise(step: CommonAttentionMetadata, layers: list[Any], page_size: int) -> None:
    """Before a request's first decode, for layers that share a block table.

    vLLM does not say which pages were loaded. But a request always begins or resumes with a step of its prompt,
    which is dense, and by whose end every load is done.
    """
    if step.is_prefilling is None or step.req_idx is None:  # then the step is dense
        return
    waiting, pages = layers[0].impl.unsummarised, []
    requests = zip(step.req_idx.tolist(), step.is_prefilling.tolist(), cached_lens(step).tolist(), strict=False)
    for row, (request, prefilling, cached) in enumerate(requests):
        if prefilling:
            waiting.add(request)
        elif cached > 0 and request in waiting:  # vLLM's dummy steps have real requests' numbers, and nothing cached
            waiting.remove(request)
            pages.append(step.block_table_tensor[row, : -(-cached // page_size)])
    if pages:
        ids = torch.cat(pages)
        for layer in layers:
            layer.impl.refresh_summaries(layer, ids)
