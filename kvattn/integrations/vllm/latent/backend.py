"""What kvattn tells vLLM about latent layers. vLLM refuses, as it starts, whatever is not declared here."""

from typing import Any, ClassVar

from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.v1.attention.backend import MultipleOf

from kvattn.integrations.vllm.backend import KvattnBackend
from kvattn.integrations.vllm.latent.builder import LatentBuilder, SparseBuilder
from kvattn.integrations.vllm.latent.layer import PACKED, LatentImpl, SparseImpl


class _Backend(MLACommonBackend):
    supported_dtypes = KvattnBackend.supported_dtypes
    # vLLM takes any fp8 cache of a latent layer for e4m3.
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "bfloat16", "float16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return KvattnBackend.supports_compute_capability(capability)


class LatentBackend(_Backend):
    @staticmethod
    def get_impl_cls() -> type[LatentImpl]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type[LatentBuilder]:
        return LatentBuilder

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """A page is then one tile of the Hopper kernel, and one copy. vLLM also has fewer pages to keep track of."""
        return 64

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class SparseBackend(_Backend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*_Backend.supported_kv_cache_dtypes, PACKED]

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type[SparseBuilder]:
        return SparseBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True
