"""Launches the write kernel on tensors that belong to no backend."""

import functools
from typing import Any

import torch

from kvattn.common.checks import is_aligned
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Cache, Pages, Rows
from kvattn.kernels.tiles.rotary import CosSin, Pairing, Rotation
from kvattn.kernels.write import Entries, Places, Queries, write
from kvattn.rotary import Turns

Pair = tuple[torch.Tensor, torch.Tensor]

_variant = functools.cache(Variant.of)


def rotate(
    gpu: Gpu, positions: torch.Tensor, angles: Turns | torch.Tensor, interleaved: bool, q: Pair, k: Pair | None = None
) -> None:
    """`q` and `k` are each a source and a target. To the kernel, k's target is a cache with a page for each token."""
    (tokens, heads, dim), dtype = q[0].shape, q[0].dtype
    v = _variant(gpu, (heads, k[0].shape[1] if k else heads), (dim, dim), (dtype, dtype), 1)
    rotary: tuple[Rotation | CosSin, Pairing]
    if isinstance(angles, Turns):
        rotary = Rotation(angles.steps, float(angles.gain)), Pairing(len(angles.steps), angles.interleaved)
    else:
        rotary = CosSin.of(angles), Pairing(angles.shape[1], interleaved, tabled=True)
    queries = Queries(Rows.of(q[0]), Rows(q[1], q[1].stride(0), q[1].stride(1), tokens, is_aligned(q[1])))
    entries = None
    if k:
        pages = Pages(k[1], k[1].stride(0), 0, k[1].stride(1), tokens, None, 0, is_aligned(k[1]))
        entries = Entries(Rows.of(k[0]), None, Cache(pages, pages))
    write(gpu, v, tokens, Places(None, positions), rotary, queries, entries)


def store(gpu: Gpu, kv: Pair, layer: Any, fp8: torch.dtype | None, tokens: int, places: Places) -> None:
    """Store keys and values in a `Layer`: narrowed to `fp8`, or else bit for bit."""
    k, v = (x.view(torch.uint8) if x.element_size() == 1 else x for x in kv)
    _, page_size, heads, dim = layer.keys.shape
    variant = _variant(gpu, (heads, heads), (dim, v.shape[2]), (k.dtype, fp8 or k.dtype), page_size)
    cache = Cache(
        Pages.of(layer.keys, layer.k_scale, layer.aligned), Pages.of(layer.values, layer.v_scale, layer.aligned)
    )
    write(gpu, variant, tokens, places, None, None, Entries(Rows.of(k), Rows.of(v), cache))
