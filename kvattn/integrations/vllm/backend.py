"""What kvattn tells vLLM about itself. vLLM refuses, as it starts, whatever is not declared here."""

import dataclasses
import math
from typing import Any, ClassVar

import torch
import vllm

from kvattn.integrations.versions import warn_if_untested

# Ahead of the other imports, which are what an untested release would break.
warn_if_untested("vLLM", vllm.__version__, "0.35")

from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf  # noqa: E402
from vllm.v1.kv_cache_interface import AttentionSpec as PageFormat  # noqa: E402
from vllm.v1.kv_cache_layout import KVCacheLayout  # noqa: E402

from kvattn.integrations.vllm import formats, pages, settings  # noqa: E402
from kvattn.integrations.vllm.builder import KvattnBuilder  # noqa: E402
from kvattn.integrations.vllm.layer import KvattnImpl  # noqa: E402

_MAX_HEAD_SIZE = 512
_COPIED_WHOLE = KVCacheLayout.BLNHC, KVCacheLayout.BLHNC  # vLLM copies a page with its padding
_UNBROKEN = KVCacheLayout.LBNHC, KVCacheLayout.LBHNC, *_COPIED_WHOLE  # a page is one run of bytes
_ANY_LAYOUT = *_UNBROKEN, KVCacheLayout.BHLNC, KVCacheLayout.LHBNC


class KvattnBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", *pages.DTYPES, *formats.NAMES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[KvattnImpl]:
        return KvattnImpl

    @staticmethod
    def get_builder_cls() -> type[KvattnBuilder]:
        return KvattnBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        """Other sizes would work, but not on the Hopper kernel."""
        summary = settings.current().summary
        return [MultipleOf(math.lcm(16, summary.block_size if summary else 1))]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...] | None:
        """vLLM takes the first, unless it is told another. None leaves the choice to it."""
        engine = settings.current()
        layouts: tuple[KVCacheLayout, ...] = _ANY_LAYOUT
        if engine.summary:  # they follow each page
            layouts = _COPIED_WHOLE if engine.copies_pages else _UNBROKEN
        if engine.compact:  # such rows are read faster if a head's lie together
            return tuple(sorted(layouts, key=lambda layout: layout.name.endswith("NHC")))
        return layouts if engine.summary else None

    @classmethod
    def customize_spec(cls, spec: PageFormat) -> PageFormat:
        """Size a compact format's rows, and pad each page to hold its summaries, for vLLM's memory budget."""
        if kv_format := formats.of_page(spec):
            spec = dataclasses.replace(spec, state_content_bytes=pages.row_bytes(spec, kv_format))
        summary = settings.current().summary
        return pages.with_summaries(spec, summary) if summary else spec

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY, AttentionType.ENCODER_DECODER)

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _MAX_HEAD_SIZE

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return max(head_size, head_size_v) <= _MAX_HEAD_SIZE

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)
