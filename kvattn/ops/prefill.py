"""Attention for one request whose keys are not paged."""

import numpy as np
import torch

from kvattn.cache.layer import Layer
from kvattn.common import checks
from kvattn.ops import arguments, attention, masks, route
from kvattn.ops.attention import LOG2_E, Attention, Conventions, Form, Requests
from kvattn.ops.dtypes import Dtypes, HeadScales
from kvattn.planning.step import Lengths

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
    If `q` is fp8 too, `scale_q`, `scale_k` and `scale_v` may say what each head was divided by.
    Row `i` is at position `p = kv_len - qo_len + i`. It sees keys from `p - window_left` on, and up to `p` if
    `causal`. `custom_mask`, bool `[qo_len, kv_len]`, replaces `causal`. Under `ROPE_LLAMA`, q and k come unrotated.
    The two `fp16_qk_reduction` options only permit a lower precision, which is never taken.

    Returns the output, or with `return_lse` also the **base-2** log of each row's softmax denominator.
    """
    arguments.refuse(kv_cache_sf=kv_cache_sf)
    attention.check_backend(backend)
    rules = Conventions.read(causal, pos_encoding_mode, window_left, logits_soft_cap, rope_scale, rope_theta)
    k, v = attention.read_unpaged(k, v, kv_layout)
    arguments.rows("q", q, ("qo_len", "heads", k.shape[2]), checks.FLOATS + checks.FP8, k.device)
    dtypes, heads = Dtypes.of(q.dtype, k.dtype, o_dtype or q.dtype), (q.shape[1], k.shape[1])
    checks.dtype("k.dtype", k.dtype, (dtypes.working, *checks.FP8))
    scale = attention.read_scale(q.shape[2], sm_scale, k_scale=k_scale)
    gain, head_scales = attention.read_factor("v_scale", v_scale), None
    if not (scale_q is scale_k is scale_v is None):
        head_scales = HeadScales.read((scale_q, scale_k, scale_v), dtypes, heads, q.device)
    batch = _one_request(q.shape[0], k.shape[0], custom_mask, packed_custom_mask, q.device)

    planned = Attention(Form(*heads, q.shape[2], v.shape[2], dtypes, checks.UNPAGED), rules, q.device)
    out = q.new_empty(*q.shape[:2], v.shape[2], dtype=dtypes.out)
    planned.plan(batch)
    lse = planned.attend(q, Layer.unpaged(k, v), out, scale, gain, lse=bool(return_lse), head_scales=head_scales)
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
