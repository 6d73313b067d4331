"""Launches the kernels of `kvattn.ops` in each of their forms, for `compile_kernels.py` and `memcheck.py`.

Indices that are on the device are hostile, and no tensor has room to spare.
"""

from unittest import mock

import torch

import kvattn.compat.flashinfer as flashinfer
from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, ops
from kvattn.ops import route

KERNELS = {"_carry", "_gather", "_survey_tokens", "_score_keys", "_select_keys"}  # besides the backend's


def launch_ops(device):
    """On a CPU, the caller has replaced the launcher, and the kernels are chosen as they would be on a GPU."""
    with (
        mock.patch("kvattn.providers.choose.triton_obstacle", lambda *_, **__: None),
        mock.patch.multiple(route, _PROVIDERS={}, gpu_for=route.gpu_for.__wrapped__),
    ):
        _launch(device)


def _launch(device):
    def randn(*shape, dtype=torch.bfloat16):
        return torch.randn(shape).to(device, dtype)

    def indices(sound, hostile):
        return torch.tensor(sound if device == "cpu" else hostile, dtype=torch.int32, device=device)

    q, k, v = randn(3, 4, 64), randn(3, 2, 64), randn(3, 2, 64)
    positions = indices([0, 1, 6], [-1, 7, 6])
    ops.rotary_embedding_neox(*(flat := (q.flatten(1), k.flatten(1))), positions, *flat, randn(7, 64))
    flashinfer.apply_rope_pos_ids(q, k, positions, rotary_dim=20, interleave=True)
    slots = indices([-1, 0, 9], [10, 2**31 - 1, 9])
    ops.reshape_and_cache_flash(k, v, *randn(2, 2, 5, 2, 64, dtype=torch.float8_e4m3fn), slots, "fp8", 1.0, 2.0)
    lists = indices([1, 0], [1, 9]), indices([0, 2], [0, 99]), indices([5], [5])
    flashinfer.append_paged_kv_cache(k, v, indices([0, 0, 0], [0, 1, 0]), slots.abs(), randn(2, 2, 5, 2, 64), *lists)

    sizes = {"raw_block_size": 4, "local_window_tokens": 5, "local_alignment_tokens": None}
    selected = torch.tensor([[[2, -1, 2**62]]], device=device)
    ops.fused_summary_decode_gather(randn(1, 2, 9, 24), randn(1, 2, 24, 9).mT, selected, **sizes, workspace={})
    for k_dtype, w_dtype, dim in ((torch.bfloat16,) * 2 + (128,), (torch.float16, torch.float32, 40)):
        w = randn(1, 70, 1, dim, dtype=w_dtype)
        ops.prepare_k_cache_fn(w.to(k_dtype), w, w, indices([0, 3, 70], [-5, 3, 999]), 64, True)
    w = randn(2, 70, 1, 128, dtype=torch.float32)
    ops.prepare_k_cache_fn(w, w, w, None, 64, True)

    q, k = randn(131, 4, 64), randn(133, 2, 64)
    ops.single_prefill_with_kv_cache(q, k, k, causal=True)
    ops.single_prefill_with_kv_cache(q, k, k, custom_mask=randn(131, 133) > 0)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(torch.empty(0, device=device))
    mask = randn(2 * 7) > 0
    wrapper.plan([0, 2], [0, 2], lists[0], [2], 4, 2, 64, 5, custom_mask=mask, q_data_type=q.dtype)
    wrapper.run(q[:2], randn(2, 2, 5, 2, 64))

    # The indexer: DeepSeek's shapes for decode and for prefill, then odd ones on a plan that has no schedule.
    for provider, rows, heads, dim, page_size, dtype in (
        ("triton", 1, 64, 128, 64, torch.float8_e4m3fn),
        ("triton", 5, 64, 128, 64, torch.float8_e4m3fn),
        ("torch", 5, 3, 24, 5, torch.bfloat16),
    ):
        spec, kv_len = AttentionSpec(4, 2, 64, torch.bfloat16), 260 * 64  # two rounds of selection
        backend = AttentionBackend.unbound(spec, page_size=page_size, device=device, provider=provider)
        table = indices([[0, 1, 1, 0]] * 2, [[1, -1, 2, 2**31 - 1]] * 2).repeat(1, kv_len // page_size // 4)
        lengths = indices([0, rows, 2 * rows], [0, rows, 2 * rows]), indices([kv_len, 99], [kv_len, kv_len + 1])
        plan = backend.plan(AttentionMetadata(*lengths, table, max_query_len=rows))
        q, keys = randn(2 * rows, heads, dim, dtype=dtype), randn(2, page_size, dim, dtype=dtype)
        options = {"key_scales": randn(2, page_size, dtype=torch.float32)}
        if provider == "torch":
            options = {"limits": indices([7, 99] * rows, [-9, 2**31 - 1] * rows)}
        ops.pick_keys(q, randn(2 * rows, heads, dtype=torch.float32), keys, plan, 33, **options)
