"""The compact formats, as values of vLLM's `--kv-cache-dtype`."""

import torch
from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype
from vllm.v1.kv_cache_interface import AttentionSpec as PageFormat
from vllm.v1.kv_cache_interface import KVQuantMode

NAMES = {"int8": "int8", "int8_per_token_head": "int8", "k6v4": "k6v4"}  # vLLM's, and the `kv_format` of each
# vLLM describes a page without its format's name, so the type of its bytes has to tell ours apart.
_BYTES = {"int8": torch.int8, "k6v4": torch.uint8}


class _Handler:
    name: str

    def torch_dtype(self) -> torch.dtype:
        return _BYTES[self.name]

    def quant_mode(self) -> KVQuantMode:
        return KVQuantMode.CUSTOM


def register() -> None:
    for name in _BYTES:
        if not is_known_kv_cache_dtype(name):
            register_kv_cache_dtype(name)(type("Handler", (_Handler,), {"name": name}))


def of_page(page: PageFormat) -> str | None:
    if page.kv_quant_mode not in (KVQuantMode.CUSTOM, KVQuantMode.INT8_PER_TOKEN_HEAD):
        return None
    return next((name for name, dtype in _BYTES.items() if dtype == page.dtype), None)
