"""kvattn and its peers. Each plans a workload, then returns a function from a layer to its output."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate
from types import ModuleType

import torch

from benchmarks.cases import DTYPE, HEAD_DIM, KV_HEADS, PAGE_SIZE, Q_HEADS, Workload
from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, PagedKVCache

Run = Callable[[int], torch.Tensor]
Contestant = Callable[[Workload], Run | None]  # None where it does not take the case
_SHAPE = (Q_HEADS, KV_HEADS, HEAD_DIM)


def _int32(values: list[int], device: str = "cpu") -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def device_metadata(work: Workload) -> AttentionMetadata:
    """As an engine gives it: lengths on the device, and only their bounds on the host."""
    lengths = _int32(work.query_start, "cuda"), _int32(work.kv_lens, "cuda")
    return AttentionMetadata(*lengths, work.table, max_query_len=max(work.q_lens), max_kv_len=max(work.kv_lens))


def kvattn(work: Workload, provider: str = "auto", **options: object) -> Run:
    spec = AttentionSpec(*_SHAPE, DTYPE, kv_dtype=work.case.kv_dtype, **options)
    backend = AttentionBackend.from_cache(spec, PagedKVCache.wrap(*zip(*work.layers, strict=True)), provider)
    plan = backend.plan(device_metadata(work))
    return lambda layer: backend.attend(layer, work.q, plan)


def flash_attention_3_plan(work: Workload, step: AttentionMetadata) -> torch.Tensor:
    sizes = len(work.kv_lens), step.max_query_len, step.max_kv_len, *_SHAPE
    return _vllm_flash_attn().get_scheduler_metadata(
        *sizes, step.kv_lens, work.case.kv_dtype, page_size=PAGE_SIZE, cu_seqlens_q=step.query_start, causal=True
    )


@cache
def _vllm_flash_attn() -> ModuleType:
    return importlib.import_module("vllm.vllm_flash_attn")


def flash_attention_3(work: Workload) -> Run:
    """As vLLM ships and calls it."""
    step, requests, kv_dtype = device_metadata(work), len(work.kv_lens), work.case.kv_dtype
    attend = partial(
        _vllm_flash_attn().flash_attn_varlen_func,
        cu_seqlens_q=step.query_start,
        max_seqlen_q=step.max_query_len,
        max_seqlen_k=step.max_kv_len,
        seqused_k=step.kv_lens,
        block_table=work.table,
        scheduler_metadata=flash_attention_3_plan(work, step),
        fa_version=3,
        causal=True,
    )
    if kv_dtype != DTYPE:
        ones = torch.ones(requests, KV_HEADS, device="cuda")
        attend = partial(attend, q_descale=ones, k_descale=ones, v_descale=ones)
    q = work.q.to(kv_dtype)
    return lambda layer: attend(q, *work.layers[layer])


def workspace() -> torch.Tensor:
    return torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")


def page_lists(work: Workload) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """FlashInfer's form of a block table: where each request's pages start, the pages, and each last page's fill."""
    fills = [(length - 1) % PAGE_SIZE + 1 for length in work.kv_lens]
    return _int32([0, *accumulate(work.page_counts)]), work.page_ids, _int32(fills)


def flashinfer_decode(work: Workload, tensor_cores: bool) -> Run | None:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    if not work.decodes_only:
        return None
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace(), use_tensor_cores=tensor_cores, backend="fa2")
    wrapper.plan(*page_lists(work), *_SHAPE, PAGE_SIZE, q_data_type=DTYPE, kv_data_type=work.case.kv_dtype)
    return lambda layer: wrapper.run(work.q, work.layers[layer])


def flashinfer_prefill(work: Workload, backend: str) -> Run | None:
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    if work.case.kv_dtype != DTYPE or (backend == "fa2" and work.decodes_only):  # that is fi-decode-tc's kernel
        return None
    wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace(), backend=backend)
    wrapper.plan(_int32(work.query_start), *page_lists(work), *_SHAPE, PAGE_SIZE, causal=True, q_data_type=DTYPE)
    return lambda layer: wrapper.run(work.q, work.layers[layer])


def flashinfer_holistic(work: Workload) -> Run | None:
    from flashinfer import BatchAttention

    if work.case.kv_dtype != DTYPE:
        return None
    wrapper, (page_start, pages, _) = BatchAttention(), page_lists(work)
    wrapper.plan(
        _int32(work.query_start), page_start, pages, _int32(work.kv_lens), *_SHAPE, HEAD_DIM, PAGE_SIZE, causal=True
    )
    return lambda layer: wrapper.run(work.q, work.layers[layer])[0]


def flashinfer_xqa(work: Workload) -> Run | None:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    if not work.decodes_only:
        return None
    table = torch.nn.functional.pad(work.table, (0, -work.table.shape[1] % 16))
    rest = workspace(), table, _int32(work.kv_lens, "cuda"), max(work.kv_lens), HEAD_DIM**-0.5
    return lambda layer: xqa_batch_decode_with_kv_cache(work.q, work.layers[layer], *rest)


OURS: dict[str, Contestant] = {
    "kvattn": kvattn,
    "kvattn-triton": partial(kvattn, provider="triton"),
    "kvattn-invariant": partial(kvattn, batch_invariant=True),
}
PEERS: dict[str, Contestant] = {
    "fa3": flash_attention_3,
    "fi-decode": partial(flashinfer_decode, tensor_cores=False),
    "fi-decode-tc": partial(flashinfer_decode, tensor_cores=True),
    "fi-fa2": partial(flashinfer_prefill, backend="fa2"),
    "fi-fa3": partial(flashinfer_prefill, backend="fa3"),
    "fi-holistic": flashinfer_holistic,
    "fi-xqa": flashinfer_xqa,
}


@cache
def missing(peer: str) -> str | None:
    """Why a peer cannot run here, if it cannot."""
    if peer in ("fa3", "fi-fa3") and torch.cuda.get_device_capability() != (9, 0):
        return "it needs a Hopper GPU"
    try:
        importlib.import_module("vllm.vllm_flash_attn" if peer == "fa3" else "flashinfer")
    except ImportError as error:
        return str(error)
    return None
