"""The Triton provider, with prefill on the Gluon kernel for Hopper."""

import functools
import importlib
import warnings
from types import ModuleType
from typing import Any

import torch
import triton

from kvattn.cache.layer import Layer
from kvattn.kernels.runtime import gpu, tuning
from kvattn.kernels.runtime.views import Result
from kvattn.kernels.tiles.attention import Inputs
from kvattn.providers.base import Call
from kvattn.providers.gpu.planner import GpuWork
from kvattn.providers.gpu.triton import TritonProvider
from kvattn.spec import AttentionSpec

_UNALIGNED = "TMA needs a cache whose rows start on 16-byte boundaries"


def obstacle(spec: AttentionSpec, page_size: int, device: torch.device) -> str | None:
    """Why the Gluon kernel cannot serve these layers, if it cannot."""
    card = gpu.find(device)
    if not card.hopper:
        name = {"cuda": f"sm_{card.arch}", "interpreter": "Triton's interpreter"}.get(card.backend, card.arch)
        return f"its kernel is for sm_90, and this is {name}"
    if spec.latent:
        return "its kernel does not read latent keys"
    if spec.kv_format:
        return f"its kernel does not read kv_format {spec.kv_format!r}"
    if spec.dtype == torch.float32:
        return "its kernel takes bfloat16 or float16 queries, and these are float32"
    if any(dim % 16 or not 48 <= dim <= 256 for dim in (spec.head_dim, spec.value_dim)):
        sizes = f"{spec.head_dim} and {spec.value_dim}"
        return f"its kernel takes keys and values whose sizes are multiples of 16 from 48 to 256, got {sizes}"
    if page_size % 16:
        return f"its kernel takes pages that are a multiple of 16 tokens, got {page_size}"
    return None


@functools.cache
def _kernel() -> ModuleType:
    """Imported late, since on an untested Triton even that may fail."""
    return importlib.import_module("kvattn.kernels.hopper.prefill")


class HopperProvider(TritonProvider):
    """If `strict`, refuses a call that the Gluon kernel cannot serve. If not, passes it to Triton."""

    name = "hopper"
    persistent = True

    def __init__(self, spec: AttentionSpec, page_size: int, device: torch.device, strict: bool) -> None:
        super().__init__(spec, page_size, device)
        self._strict = self.needs_aligned_cache = strict
        self._failure: str | None = None
        self._tiles = [tuning.hopper_tile(self.variant, spec.window or spec.chunk, masked) for masked in (False, True)]

    def check(self, call: Call[GpuWork]) -> None:
        if self._strict and not call.layer.aligned:
            raise ValueError(f"provider 'hopper' cannot serve this call, though 'auto' can: {_UNALIGNED}")

    def explain(self, layer: Layer | None) -> dict[str, str]:
        reason = self._failure or (None if layer is None or layer.aligned else _UNALIGNED)
        prefill = f"{'refused' if self._strict else 'triton'} ({reason})" if reason else "hopper"
        return dict.fromkeys(super().explain(layer), "triton") | {"prefill": prefill}

    def _run_prefill(self, call: Call[GpuWork], inputs: Inputs, result: Result, most_pieces: int) -> None:
        if call.layer.aligned and not self._failure:
            try:
                return self._run_gluon(call, inputs, result, most_pieces)
            except Exception as error:  # Gluon's API moves between releases, and can fail in any way
                if self._strict or gpu.TRITON_VERSION <= gpu.NEWEST_TESTED_TRITON:
                    raise
                self._failure = (
                    f"the Gluon kernel does not compile on Triton {triton.__version__}: {type(error).__name__}"
                )
                warnings.warn(f"kvattn is using its slower Triton prefill, because {self._failure}", stacklevel=2)
        return super()._run_prefill(call, inputs, result, most_pieces)

    def _run_gluon(self, call: Call[GpuWork], inputs: Inputs, result: Result, most_pieces: int) -> None:
        kernel, work, (mask, tree, bits, _) = _kernel(), call.work, inputs.masks
        tile = self._tiles[not (call.slopes is None and mask is None and tree is None and bits is None)]
        memo: dict[Any, Any] = {} if call.layer.memo is None else call.layer.memo
        if (maps := memo.get(key := (tile.keys, self.page_size))) is None:
            maps = memo[key] = kernel.CacheMaps.of(inputs.cache, self.variant, tile)
        kernel.prefill(self.gpu, self.variant, tile, maps, work.space.schedule, inputs, result, work.parts, most_pieces)
