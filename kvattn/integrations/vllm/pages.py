"""vLLM's cache as kvattn sees it. Nothing is copied.

A layer's cache is `[pages, kv_heads, page_size, head_dim + value_dim]`, with strides of vLLM's choosing.
In a compact format, its last axis is a row's bytes.
With summary decode, each page is followed by padding that vLLM allocates and leaves out of that tensor.
"""

from dataclasses import dataclass, fields
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import AttentionSpec as PageFormat

from kvattn import AttentionSpec, PagedKVCache, SummaryDecode

DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def dtype_of(name: str) -> torch.dtype:
    """vLLM types an fp8 cache as bytes, so only the platform can say which e4m3 they are."""
    if DTYPES[name] == torch.float8_e4m3fn and current_platform.is_fp8_fnuz():
        raise ValueError(f"kvattn cannot serve --kv-cache-dtype {name} on this GPU, where it means float8_e4m3fnuz")
    return DTYPES[name]


def row_bytes(page: PageFormat, kv_format: str) -> int:
    return AttentionSpec(
        1, 1, page.head_size, torch.bfloat16, value_dim=page.head_size_v, kv_format=kv_format
    ).row_bytes


@dataclass(frozen=True, kw_only=True)
class SummarisedPage(PageFormat):
    """Its padding grows with it, when vLLM evens out unlike layers by giving the smaller pages more tokens."""

    summary_bytes_per_token: int

    def __post_init__(self) -> None:
        super().__post_init__()
        needed = self.unpadded_page_size_bytes + self.block_size * self.summary_bytes_per_token
        object.__setattr__(self, "page_size_padded", max(needed, self.page_size_padded or 0))


def with_summaries(page: PageFormat, summary: SummaryDecode) -> PageFormat:
    """The size is linear in tokens, since vLLM fits a Mamba layer's page to ours from one of a single token."""
    given = {field.name: getattr(page, field.name) for field in fields(PageFormat) if field.init}
    return SummarisedPage(**given, summary_bytes_per_token=summary_bytes(page, summary) // page.block_size)


def summary_bytes(page: PageFormat, summary: SummaryDecode) -> int:
    """The padding that one page needs."""
    spec = AttentionSpec(page.num_kv_heads, page.num_kv_heads, page.head_size, torch.bfloat16, summary=summary)
    return int(page.block_size * -(-spec.summary_bytes(summary.block_size) // summary.block_size))


def check_copied_whole(kv_cache: torch.Tensor) -> None:
    """vLLM copies a page's padding with it only if the allocation is nothing but pages."""
    if kv_cache.untyped_storage().nbytes() != len(kv_cache) * kv_cache.stride(0) * kv_cache.itemsize:
        raise ValueError("vLLM would copy this model's pages without their summaries: pass --no-enable-prefix-caching")


def wrap(kv_cache: torch.Tensor, spec: AttentionSpec, writer: torch.nn.Module) -> PagedKVCache:
    """`writer` is the layer that fills this cache, and so has its fp8 scales."""
    rows = kv_cache.transpose(1, 2)
    extras: dict[str, Any] = {}
    if spec.summary:
        extras.update(summaries=[_padding(kv_cache, spec.summary_bytes(rows.shape[1]))])
    if spec.kv_format:
        return PagedKVCache.wrap_rows(spec, [rows.view(torch.uint8)], **extras)
    if spec.kv_dtype.itemsize == 1:
        extras.update(k_scales=[writer._k_scale], v_scales=[writer._v_scale])
    keys, values = rows.split([spec.head_dim, spec.value_dim], dim=-1)
    return PagedKVCache.wrap([keys], [values], **extras)


def _padding(kv_cache: torch.Tensor, size: int) -> torch.Tensor:
    """uint8 `[pages, size]`: the bytes that follow each page."""
    raw = kv_cache.view(torch.uint8)
    used, stride = raw[0].numel(), raw.stride(0)
    if used + size > stride or max(raw.stride()[1:]) > used:
        raise RuntimeError(f"vLLM left no room for {size} bytes of summaries after pages with strides {raw.stride()}")
    return raw.as_strided((len(raw), size), (stride, 1), raw.storage_offset() + used)
