"""Rotary embedding of `q` and `k`, each `[tokens, heads, dim]`.

Positions come from `pos_ids`, or count up from `offsets[r]` through the tokens `indptr[r]:indptr[r + 1]`.
`rotary_dim` rotates only the leading channels. They pair as halves, or as neighbours with `interleave`.
"""

from typing import Any

import torch

from kvattn.common import checks
from kvattn.compat.flashinfer.page import number_tokens
from kvattn.ops import arguments, rotary, route
from kvattn.rotary import Rotary

Tensor = torch.Tensor


def apply_rope(
    q: Tensor, k: Tensor, indptr: Tensor, offsets: Tensor, rotary_dim: int | None = None, interleave: bool = False,
    rope_scale: float = 1, rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Rotate into new tensors. Frequencies are divided by `rope_scale`."""
    return _apply(q, k, _positions(q, indptr, offsets), rotary_dim, interleave, rope_theta, _linear(rope_scale))


def apply_rope_inplace(
    q: Tensor, k: Tensor, indptr: Tensor, offsets: Tensor, rotary_dim: int | None = None, interleave: bool = False,
    rope_scale: float = 1, rope_theta: float = 1e4,
) -> None:  # fmt: skip
    """Rotate in place. Frequencies are divided by `rope_scale`."""
    _apply(q, k, _positions(q, indptr, offsets), rotary_dim, interleave, rope_theta, _linear(rope_scale), in_place=True)


def apply_rope_pos_ids(
    q: Tensor, k: Tensor, pos_ids: Tensor, rotary_dim: int | None = None, interleave: bool = False,
    rope_scale: float = 1, rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Rotate into new tensors. Frequencies are divided by `rope_scale`."""
    return _apply(q, k, pos_ids, rotary_dim, interleave, rope_theta, _linear(rope_scale))


def apply_rope_pos_ids_inplace(
    q: Tensor, k: Tensor, pos_ids: Tensor, rotary_dim: int | None = None, interleave: bool = False,
    rope_scale: float = 1, rope_theta: float = 1e4,
) -> None:  # fmt: skip
    """Rotate in place. Frequencies are divided by `rope_scale`."""
    _apply(q, k, pos_ids, rotary_dim, interleave, rope_theta, _linear(rope_scale), in_place=True)


def apply_llama31_rope(
    q: Tensor, k: Tensor, indptr: Tensor, offsets: Tensor, rotary_dim: int | None = None, interleave: bool = False,
    rope_scale: float = 8, rope_theta: float = 5e5, low_freq_factor: float = 1, high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Rotate into new tensors, with Llama 3.1's frequencies."""
    scaling = _llama3(rope_scale, low_freq_factor, high_freq_factor, old_context_len)
    return _apply(q, k, _positions(q, indptr, offsets), rotary_dim, interleave, rope_theta, scaling)


def apply_llama31_rope_inplace(
    q: Tensor, k: Tensor, indptr: Tensor, offsets: Tensor, rotary_dim: int | None = None, interleave: bool = False,
    rope_scale: float = 8, rope_theta: float = 5e5, low_freq_factor: float = 1, high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:  # fmt: skip
    """Rotate in place, with Llama 3.1's frequencies."""
    scaling = _llama3(rope_scale, low_freq_factor, high_freq_factor, old_context_len)
    _apply(q, k, _positions(q, indptr, offsets), rotary_dim, interleave, rope_theta, scaling, in_place=True)


def apply_llama31_rope_pos_ids(
    q: Tensor, k: Tensor, pos_ids: Tensor, rotary_dim: int | None = None, interleave: bool = False,
    rope_scale: float = 8, rope_theta: float = 5e5, low_freq_factor: float = 1, high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Rotate into new tensors, with Llama 3.1's frequencies."""
    scaling = _llama3(rope_scale, low_freq_factor, high_freq_factor, old_context_len)
    return _apply(q, k, pos_ids, rotary_dim, interleave, rope_theta, scaling)


def apply_llama31_rope_pos_ids_inplace(
    q: Tensor, k: Tensor, pos_ids: Tensor, rotary_dim: int | None = None, interleave: bool = False,
    rope_scale: float = 8, rope_theta: float = 5e5, low_freq_factor: float = 1, high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:  # fmt: skip
    """Rotate in place, with Llama 3.1's frequencies."""
    scaling = _llama3(rope_scale, low_freq_factor, high_freq_factor, old_context_len)
    _apply(q, k, pos_ids, rotary_dim, interleave, rope_theta, scaling, in_place=True)


def apply_rope_with_cos_sin_cache(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> tuple[Tensor, Tensor]:
    """Rotate `[tokens, heads * head_size]` into new tensors, by a table `[max_positions, rotary_dim]`."""
    q, k = _apply_table(positions, query, key, head_size, cos_sin_cache, is_neox, in_place=False)
    return q.view(query.shape), k.view(key.shape)


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> None:
    """Rotate `[tokens, heads * head_size]` in place, by a table `[max_positions, rotary_dim]`."""
    _apply_table(positions, query, key, head_size, cos_sin_cache, is_neox, in_place=True)


@route.eager
def _apply(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    dim: int | None,
    interleave: bool,
    theta: float,
    scaling: dict[str, Any],
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:
    rotary.check_heads(("q", "k"), q, k)
    embedding = Rotary(theta, checks.MAX_CONTEXT, dim=dim, interleaved=bool(interleave), scaling=scaling)
    turns = route.turns_for(embedding, q.shape[2], q.device)
    q_out, k_out = (q, k) if in_place else (q.new_empty(q.shape), k.new_empty(k.shape))
    rotary.rotate({"q": q, "k": k, "the rotated q": q_out, "the rotated k": k_out}, positions, turns)
    return q_out, k_out


@route.eager
def _apply_table(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, table: Tensor, is_neox: bool, in_place: bool
) -> tuple[Tensor, Tensor]:
    rotary.check_table(table)
    size = checks.integer("head_size", head_size)
    q, k = (
        x if isinstance(x, Tensor) and x.shape[2:] == (size,) else rotary.as_heads(name, x, size)
        for name, x in (("query", query), ("key", key))
    )
    q_out, k_out = (q, k) if in_place else (q.new_empty(q.shape), k.new_empty(k.shape))
    named = {"query": q, "key": k, "the rotated query": q_out, "the rotated key": k_out}
    rotary.rotate(named, positions, table, interleaved=not is_neox)
    return q_out, k_out


def _positions(q: Tensor, indptr: Tensor, offsets: Tensor) -> Tensor:
    """A token that is in no request gets position 0, which leaves it as it is."""
    checks.tensor("q", q, ("tokens", "heads", "head_dim"), checks.FLOATS, None)
    first = arguments.integers("offsets", offsets, ("requests",), q.device)
    starts = arguments.integers("indptr", indptr, (len(first) + 1,), q.device, 0, len(q))
    if starts.is_cpu:
        arguments.boundaries("indptr", starts.numpy(), len(q), from_zero=False)
    return number_tokens(starts, first, len(q))[1]


def _linear(scale: float) -> dict[str, Any]:
    return {"rope_type": "linear", "factor": checks.positive("rope_scale", scale)}


def _llama3(scale: float, low: float, high: float, old_context_len: int) -> dict[str, Any]:
    bands = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": old_context_len}
    return _linear(scale) | {"rope_type": "llama3"} | bands
