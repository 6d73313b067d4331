"""Carries PaTH's keys through the Householder transforms of the tokens after them (arXiv 2505.16381)."""

import math
from itertools import pairwise

import torch

from kvattn.common import checks
from kvattn.ops import arguments, route
from kvattn.planning import arrays

Tensor = torch.Tensor


@route.eager
def prepare_k_cache_fn(
    k: Tensor,
    w1: Tensor,
    w2: Tensor,
    cu_seqlens: Tensor | None,
    BS: int,
    use_cache: bool = False,
    chunk_indices: Tensor | None = None,
) -> Tensor | None:
    """PaTH's keys as the end of their sequence sees them. The arguments are flash-linear-attention's.

    All three tensors are `[batch, tokens, heads, dim]`. With a batch of 1, `cu_seqlens` may cut the tokens
    into sequences. Each sequence is cut into chunks of `BS` tokens, and a chunk's keys go through every later
    chunk in order: `k -= (k @ w2_chunk.T) @ w1_chunk`. That takes linear time, as one float32 matrix is built
    from the last chunk backwards. `chunk_indices` only lists what follows from `cu_seqlens`, and is not needed.

    Returns the keys in `k`'s dtype, or None without `use_cache`.
    """
    arguments.rows("k", k, ("batch", "tokens", "heads", "dim"), checks.FLOATS)
    arguments.rows("w1", w1, k.shape, checks.FLOATS, k.device)
    arguments.rows("w2", w2, k.shape, checks.FLOATS, k.device)
    chunk, (batch, tokens, _, _) = checks.integer("BS", BS), k.shape
    bounds = None if cu_seqlens is None else _read_bounds(cu_seqlens, k)
    if not use_cache:
        return None

    # Tokens that unchecked bounds leave out stay NaN.
    out = k.new_empty(k.shape) if bounds is None else k.new_full(k.shape, math.nan)
    flat = [x.flatten(0, 1) for x in (k, w1, w2, out)]
    if not k.numel():
        return out
    if gpu := route.gpu_for(k.device):
        from kvattn.kernels.standalone import householder

        if settings := householder.settings(gpu, k.shape[3], chunk, (k.dtype, w1.dtype, w2.dtype)):
            householder.carry(gpu, settings, flat, bounds, batch)
            return out
    for begin, end in pairwise(range(0, batch * tokens + 1, tokens) if bounds is None else bounds.tolist()):
        _carry(*(x[max(begin, 0) : max(end, 0)].transpose(0, 1) for x in flat), chunk=chunk)
    return out


def _read_bounds(cu_seqlens: Tensor, k: Tensor) -> Tensor:
    batch, tokens = k.shape[:2]
    if batch != 1:
        raise ValueError(f"k must have a batch of 1 when cu_seqlens is given, got shape {list(k.shape)}")
    bounds = arrays.read("cu_seqlens", cu_seqlens, ("sequences + 1",), k.device)
    checks.integer("the length of cu_seqlens", bounds.shape[0])
    if bounds.host is not None and arguments.boundaries("cu_seqlens", bounds.host, tokens).sum() != tokens:
        raise ValueError(f"cu_seqlens must end with k's {tokens} tokens, got {bounds.host[-1]}")
    return bounds.on(k.device, torch.int32)


@torch.no_grad()
def _carry(k: Tensor, w1: Tensor, w2: Tensor, out: Tensor, *, chunk: int) -> None:
    """One sequence, as `[heads, tokens, dim]`."""
    later = torch.eye(k.shape[2], dtype=torch.float32, device=k.device)  # the product of the chunks after this one
    with torch.autocast(k.device.type, enabled=False):
        for start in reversed(range(0, k.shape[1], chunk)):
            rows = slice(start, start + chunk)
            out[:, rows] = k[:, rows].float() @ later
            later = later - w2[:, rows].float().mT @ (w1[:, rows].float() @ later)
