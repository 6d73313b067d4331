"""`ROPE_LLAMA`: q and the keys come unrotated. The kernels read stored keys as they are, so they get a rotated copy.

No shape here depends on a length, so a CUDA graph follows each new plan.
"""

import torch

from kvattn.cache.paged import Layer
from kvattn.ops import dtypes, rotary
from kvattn.rotary import Turns

Tensor = torch.Tensor


def queries(q: Tensor, query_start: Tensor, kv_lens: Tensor, turns: Turns) -> Tensor:
    """A request's rows are its last positions."""
    row = torch.arange(len(q), device=q.device)
    request = torch.searchsorted(query_start[1:-1], row, right=True)
    return rotary.rotated(q, row + (kv_lens - query_start[1:])[request], turns)


def paged(layer: Layer, pages: Tensor, page_start: Tensor, turns: Turns, dtype: torch.dtype) -> Layer:
    """A cache whose page `n` is `pages[n]`, since one page may serve at two positions. One outside `layer` is zeros."""
    pages = pages if len(pages) else pages.new_zeros(1)  # never read, but a cache cannot be empty
    ids = pages.clamp(0, len(layer.keys) - 1)
    outside = (ids != pages)[:, None, None, None]
    keys, values = (
        dtypes.widened(_select(x, ids), scale, dtype).masked_fill_(outside, 0)
        for x, scale in ((layer.keys, layer.k_scale), (layer.values, layer.v_scale))
    )
    return Layer.of(_rotated(keys, page_start, turns), values)


def unpaged(layer: Layer, starts: Tensor, turns: Turns, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Keys and values, `[tokens, heads, dim]`. `starts` has each request's first token."""
    keys, values = dtypes.widened(layer.keys, layer.k_scale, dtype), dtypes.widened(layer.values, layer.v_scale, dtype)
    return _rotated(keys, starts, turns)[:, 0], values[:, 0]


def _select(pages: Tensor, ids: Tensor) -> Tensor:
    bits = pages.view(torch.uint8) if pages.element_size() == 1 else pages  # fp8 cannot be indexed everywhere
    return bits.index_select(0, ids).view(pages.dtype)


def _rotated(pages: Tensor, starts: Tensor, turns: Turns) -> Tensor:
    """`starts` has each request's first page."""
    page, page_size = torch.arange(len(pages), device=pages.device), pages.shape[1]
    first = starts[torch.searchsorted(starts[1:], page, right=True)]
    positions = (page - first)[:, None] * page_size + torch.arange(page_size, device=pages.device)
    return rotary.rotated(pages.flatten(0, 1), positions.flatten(), turns).view(pages.shape)
