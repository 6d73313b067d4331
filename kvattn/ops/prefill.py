"""Attention for one request whose keys are not paged."""

import numpy as np
import torch

from kvattn.common import checks
from kvattn.ops import arguments, attention, masks, rotary, route
from kvattn.ops.attention import LOG2_E, Attention, Form, Requests, Rules
from kvattn.planning.step import Lengths
from kvattn.rotary import Rotary

Tensor = torch.Tensor


@route.eager
def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    o_dtype: torch.dtype | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: tuple[Tensor, Tensor] | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    *,
    allow_fp16_qk_reduction: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of `q`, `[qo_len, heads, dim]`, to one request's keys. Arguments and conventions are FlashInfer's.

    `k` and `v` are `[kv_len, kv_heads, dim]`, or heads first under `kv_layout="HND"`, and may be fp8.
    Row `i` is at position `p = kv_len - qo_len + i`. It sees keys from `p - window_left` on, and up to `p` if
    `causal`. `custom_mask`, bool `[qo_len, kv_len]`, replaces `causal`. Under `ROPE_LLAMA`, q and k come unrotated.
    The two `fp16_qk_reduction` options only permit a lower precision, which is never taken.

    Returns the output, or with `return_lse` also the **base-2** log of each row's softmax denominator.
    """
    checks.instance("q", q, Tensor)
    unsupported = {"an fp8 q": q.dtype in checks.FP8, "an o_dtype unlike q's": o_dtype not in (None, q.dtype)}
    arguments.refuse(scale_q=scale_q, scale_k=scale_k, scale_v=scale_v, kv_cache_sf=kv_cache_sf, **unsupported)
    attention.check_backend(backend)
    rules = Rules.read(causal, pos_encoding_mode, window_left, logits_soft_cap)
    k, v = attention.read_unpaged(k, v, kv_layout)
    arguments.rows("q", q, ("qo_len", "heads", k.shape[2]), checks.FLOATS, k.device)
    checks.dtype("k.dtype", k.dtype, (q.dtype, *checks.FP8))
    scale = attention.read_scale(q.shape[2], sm_scale, k_scale=k_scale)
    gain = attention.read_factor("v_scale", v_scale)
    batch = _one_request(q.shape[0], k.shape[0], custom_mask, packed_custom_mask, q.device)
    if pos_encoding_mode == "ROPE_LLAMA":
        q, k = _rotated(q, k.to(q.dtype), rope_scale, rope_theta)
        v = v.to(q.dtype)

    form = Form(q.shape[1], k.shape[1], q.shape[2], v.shape[2], q.dtype, k.dtype, checks.UNPAGED)
    planned, out = Attention(form, rules, q.device), q.new_empty(*q.shape[:2], v.shape[2])
    planned.plan(batch)
    lse = planned.attend(q, attention.unpaged(k, v), out, scale, lse=bool(return_lse))
    if gain != 1:
        out *= gain
    return out if lse is None else (out, lse.mul_(LOG2_E))


def _one_request(q_len: int, kv_len: int, mask: Tensor | None, packed: Tensor | None, device: torch.device) -> Requests:
    """Made on the device, with nothing to upload, so that a CUDA graph can capture it."""
    checks.integer("qo_len", q_len, 0, checks.MAX_TOKENS)
    checks.integer("kv_len", kv_len, 0, checks.MAX_CONTEXT)
    lengths = Lengths.of(np.array([0, q_len]), np.array([kv_len]))
    data = masks.read(mask, packed, lengths.q_lens, lengths.kv_lens, device)
    bits = None if data is None else (data, torch.arange(q_len, device=device) * kv_len)
    if q_len:
        query_start = torch.arange(0, 2 * q_len, q_len, dtype=torch.int32, device=device)
    else:
        query_start = torch.zeros(2, dtype=torch.int32, device=device)
    kv_lens = query_start[1:] if kv_len == q_len else query_start.new_full((1,), kv_len)
    return Requests(lengths, query_start, kv_lens, query_start[:1], None, bits)


def _rotated(q: Tensor, k: Tensor, scale: float | None, theta: float | None) -> tuple[Tensor, Tensor]:
    scaling = {"rope_type": "linear", "factor": 1.0 if scale is None else checks.positive("rope_scale", scale)}
    theta = 1e4 if theta is None else checks.positive("rope_theta", theta)
    turns = rotary.turns_for(Rotary(theta, checks.MAX_CONTEXT, scaling=scaling), q.shape[2], q.device)
    q_positions, k_positions = (torch.arange(len(k) - len(x), len(k), device=q.device) for x in (q, k))
    return rotary.rotated(q, q_positions, turns), rotary.rotated(k, k_positions, turns)
