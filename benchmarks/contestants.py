"""kvattn and its peers. Each plans a workload, then returns a function from a layer to its output."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch

from benchmarks.cases import DEVICE, EqualRequests, Shape, Workload
from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, PagedKVCache, Plan

Run = Callable[[int], torch.Tensor]
Contestant = Callable[[Workload], Run | None]  # None where it does not take the case


def _int32(values: list[int], device: str = "cpu") -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def device_metadata(work: Workload | EqualRequests, **more: object) -> AttentionMetadata:
    """As an engine gives it: lengths on the device, and only their bounds on the host."""
    lengths = _int32(work.query_start, DEVICE), _int32(work.kv_lens, DEVICE)
    bounds = {"max_query_len": max(work.q_lens), "max_kv_len": max(work.kv_lens)}
    return AttentionMetadata(*lengths, work.table, **bounds, **more)


def kvattn_backend(work: Workload, provider: str = "auto", **options: object) -> AttentionBackend:
    shape = work.shape
    options |= {"value_dim": shape.value_dim, "window": shape.window, "soft_cap": shape.soft_cap}
    spec = AttentionSpec(*shape.heads, shape.dtype, kv_dtype=shape.kv_dtype, **options)
    return AttentionBackend.from_cache(spec, PagedKVCache.wrap(*zip(*work.layers, strict=True)), provider)


def compact_backend(work: Workload, kv_format: str, **options: object) -> AttentionBackend:
    """With a cache of its own, into which the workload's keys and values are written."""
    pages, page_size = work.layers[0][0].shape[:2]
    spec = AttentionSpec(*work.shape.heads, work.shape.dtype, kv_format=kv_format, **options)
    backend = AttentionBackend(spec, num_layers=len(work.layers), num_pages=pages, page_size=page_size, device=DEVICE)
    slots = torch.arange(pages * page_size, device=DEVICE)
    for layer, (k, v) in enumerate(work.layers):
        backend.write(layer, k.flatten(0, 1), v.flatten(0, 1), slot_mapping=slots)
    return backend


def static_plan(backend: AttentionBackend, work: Any, **more: int) -> Plan:
    """As vLLM sizes its own by default, with room for seven drafts, or larger if the case needs that."""
    requests = max(len(work.kv_lens), 256)
    return backend.static_plan(requests, max(len(work.q), 8192) + 8 * requests, max(*work.kv_lens, 131072), **more)


def kvattn(work: Workload, provider: str = "auto", static: bool = True, **options: object) -> Run:
    backend = kvattn_backend(work, provider, **options)
    plan = backend.plan(device_metadata(work), out=static_plan(backend, work) if static else None)
    return lambda layer: backend.attend(layer, work.q, plan, sinks=work.sinks)


def _window_left(shape: Shape) -> int:
    return -1 if shape.window is None else shape.window - 1


def _window_size(shape: Shape) -> tuple[int, int]:
    return (-1, -1) if shape.window is None else (shape.window - 1, 0)


def flash_attention_3_plan(work: Workload, step: AttentionMetadata) -> torch.Tensor:
    shape = work.shape
    return vllm_flash_attn().get_scheduler_metadata(
        *(len(work.kv_lens), step.max_query_len, step.max_kv_len, *shape.heads, step.kv_lens, shape.kv_dtype),
        headdim_v=shape.dims[1],
        page_size=shape.page_size,
        cu_seqlens_q=step.query_start,
        causal=True,
        window_size=_window_size(shape),
        has_softcap=shape.soft_cap is not None,
    )


@cache
def vllm_flash_attn() -> ModuleType:
    return importlib.import_module("vllm.vllm_flash_attn")


def flash_attention_3(work: Workload) -> Run:
    """As vLLM ships and calls it."""
    step, shape = device_metadata(work), work.shape
    attend = partial(
        vllm_flash_attn().flash_attn_varlen_func,
        cu_seqlens_q=step.query_start,
        max_seqlen_q=step.max_query_len,
        max_seqlen_k=step.max_kv_len,
        seqused_k=step.kv_lens,
        block_table=work.table,
        scheduler_metadata=flash_attention_3_plan(work, step),
        fa_version=3,
        causal=True,
        window_size=_window_size(shape),
        softcap=shape.soft_cap or 0.0,
        s_aux=None if work.sinks is None else work.sinks.to(shape.dtype),
    )
    if shape.fp8:
        ones = torch.ones(len(work.kv_lens), shape.heads[1], device=DEVICE)
        attend = partial(attend, q_descale=ones, k_descale=ones, v_descale=ones)
    q = work.q.to(shape.kv_dtype)
    return lambda layer: attend(q, *work.layers[layer])


def vllm_triton(work: Workload) -> Run | None:
    """For the heads that are too wide for FlashAttention-3."""
    return unified_attention(work) if work.shape.heads[2] > 256 else None


def unified_attention(work: Workload, **options: object) -> Run:
    """vLLM's portable kernel."""
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention as attend

    (q_heads, kv_heads, dim), step, out = work.shape.heads, device_metadata(work), torch.empty_like(work.q)
    lengths = step.query_start, step.max_query_len, step.kv_lens, step.max_kv_len
    rules = dim**-0.5, True, _window_size(work.shape), work.table, 0.0, None, None, None
    parts = 128 // kv_heads, q_heads, 16  # as its backend splits the keys of a small batch
    scratch = [torch.empty(size, device=DEVICE) for size in ((*parts, dim), parts, parts)]

    def run(layer: int) -> torch.Tensor:
        attend(work.q, *work.layers[layer], out, *lengths, *rules, parts[0], parts[2], *scratch, **options)
        return out

    return run


def workspace() -> torch.Tensor:
    return torch.zeros(512 << 20, dtype=torch.uint8, device=DEVICE)


def page_lists(work: Workload) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """FlashInfer's form of a block table: where each request's pages start, the pages, and each last page's fill."""
    fills = [(length - 1) % work.shape.page_size + 1 for length in work.kv_lens]
    return _int32([0, *accumulate(work.page_counts)]), work.page_ids, _int32(fills)


def _plan_options(shape: Shape) -> dict[str, object]:
    return {"q_data_type": shape.dtype, "kv_data_type": shape.kv_dtype, "logits_soft_cap": shape.soft_cap}


def flashinfer_decode(work: Workload, tensor_cores: bool) -> Run | None:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    shape = work.shape
    if not work.decodes_only or shape.sinks or shape.value_dim:
        return None
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace(), use_tensor_cores=tensor_cores, backend="fa2")
    options = _plan_options(shape)
    wrapper.plan(*page_lists(work), *shape.heads, shape.page_size, window_left=_window_left(shape), **options)
    return lambda layer: wrapper.run(work.q, work.layers[layer])


def flashinfer_prefill(work: Workload, backend: str) -> Run | None:
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    shape = work.shape
    if (
        shape.fp8 or shape.sinks or shape.value_dim or (backend == "fa2" and work.decodes_only)
    ):  # that is fi-decode-tc's kernel
        return None
    wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace(), backend=backend)
    sizes = _int32(work.query_start), *page_lists(work), *shape.heads, shape.page_size
    wrapper.plan(*sizes, causal=True, window_left=_window_left(shape), **_plan_options(shape))
    return lambda layer: wrapper.run(work.q, work.layers[layer])


def flashinfer_holistic(work: Workload) -> Run | None:
    from flashinfer import BatchAttention

    shape = work.shape
    if shape.fp8 or shape.sinks or shape.value_dim or shape.window:
        return None
    wrapper, (page_start, pages, _) = BatchAttention(), page_lists(work)
    sizes = _int32(work.query_start), page_start, pages, _int32(work.kv_lens), *shape.heads, shape.heads[2]
    wrapper.plan(*sizes, shape.page_size, causal=True, **_plan_options(shape))
    return lambda layer: wrapper.run(work.q, work.layers[layer], logits_soft_cap=shape.soft_cap or 0.0)[0]


def flashinfer_xqa(work: Workload) -> Run | None:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    shape = work.shape
    if not work.decodes_only or shape.soft_cap or shape.value_dim or shape.page_size > 128:
        return None
    table = torch.nn.functional.pad(work.table, (0, -work.table.shape[1] % 16))
    rest = workspace(), table, _int32(work.kv_lens, DEVICE), max(work.kv_lens), shape.heads[2] ** -0.5
    options = {"window_left": _window_left(shape), "sinks": work.sinks}
    return lambda layer: xqa_batch_decode_with_kv_cache(work.q, work.layers[layer], *rest, **options)


def _cascade(work: Workload, streams: bool) -> Run | None:
    from benchmarks.cascade import cascade  # which imports Triton

    return cascade(work, streams)


OURS: dict[str, Contestant] = {
    "kvattn": kvattn,
    "kvattn-plain": partial(kvattn, static=False),
    "kvattn-unshared": partial(kvattn, share_prefixes=False),
    "kvattn-triton": partial(kvattn, provider="triton"),
    "kvattn-invariant": partial(kvattn, batch_invariant=True),
}
PEERS: dict[str, Contestant] = {
    "fa3": flash_attention_3,
    "fa3-cascade": partial(_cascade, streams=False),
    "fa3-cascade-streams": partial(_cascade, streams=True),
    "vllm-triton": vllm_triton,
    "fi-decode": partial(flashinfer_decode, tensor_cores=False),
    "fi-decode-tc": partial(flashinfer_decode, tensor_cores=True),
    "fi-fa2": partial(flashinfer_prefill, backend="fa2"),
    "fi-fa3": partial(flashinfer_prefill, backend="fa3"),
    "fi-holistic": flashinfer_holistic,
    "fi-xqa": flashinfer_xqa,
}


_PACKAGES = {"fa3": "vllm.vllm_flash_attn", "vllm": "vllm.v1.attention.ops", "fi": "flashinfer"}


@cache
def missing(peer: str) -> str | None:
    """Why a peer cannot run here, if it cannot."""
    if "fa3" in peer and (DEVICE != "cuda" or torch.cuda.get_device_capability() != (9, 0)):
        return "it needs a Hopper GPU"
    try:
        importlib.import_module(_PACKAGES[peer.split("-")[0]])
    except ImportError as error:
        return str(error)
    return None
