"""The Triton provider, with prefill on the Gluon kernel for Hopper."""

import warnings

import torch
import triton

from kvattn.cache.paged import Layer
from kvattn.common import checks
from kvattn.kernels.runtime import gpu, tuning
from kvattn.kernels.runtime.views import Result
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.parts import Parts
from kvattn.providers.base import Call
from kvattn.providers.gpu.triton import TritonProvider, Work
from kvattn.spec import AttentionSpec

_HEAD_SIZES = (64, 128, 256)


def obstacle(spec: AttentionSpec, page_size: int, device: torch.device) -> str | None:
    """Why the Gluon kernel cannot serve these layers, if it cannot."""
    card = gpu.find(device)
    if not card.hopper:
        name = {"cuda": f"sm_{card.arch}", "interpreter": "Triton's interpreter"}.get(card.backend, card.arch)
        return f"its kernel is for sm_90, and this is {name}"
    if spec.dtype == torch.float32:
        return "its kernel takes bfloat16 or float16 queries, and these are float32"
    if spec.head_dim not in _HEAD_SIZES or spec.value_dim != spec.head_dim:
        return f"its kernel takes keys and values both of size 64, 128 or 256, got {spec.head_dim} and {spec.value_dim}"
    if spec.kv_dtype in checks.FP8 and (spec.head_dim > 128 or spec.soft_cap is not None):
        return "its kernel takes an fp8 cache only with heads of 64 or 128 and no soft cap"
    if page_size % 16:
        return f"its kernel takes pages that are a multiple of 16 tokens, got {page_size}"
    return None


def _declines(aligned: bool, alibi: bool, mask: bool) -> str | None:
    """Why the Gluon kernel cannot serve one call, if it cannot."""
    if not aligned:
        return "TMA needs a cache whose rows start on 16-byte boundaries"
    if alibi:
        return "the Gluon kernel has no ALiBi"
    return "the Gluon kernel has no tree masks" if mask else None


class HopperProvider(TritonProvider):
    """If `strict`, refuses a call that the Gluon kernel cannot serve. If not, passes it to Triton."""

    name = "hopper"

    def __init__(self, spec: AttentionSpec, page_size: int, device: torch.device, strict: bool) -> None:
        super().__init__(spec, page_size, device)
        self._strict = self.needs_aligned_cache = strict
        self._failure: str | None = None
        self._tile = tuning.hopper_tile(self.variant, spec.window)

    def check(self, call: Call[Work]) -> None:
        layer, alibi, mask = call.layer, call.slopes is not None, call.step.mask is not None
        if self._strict and (reason := _declines(layer.aligned, alibi, mask)):
            raise ValueError(f"provider 'hopper' cannot serve this call, though 'auto' can: {reason}")

    def explain(self, layer: Layer | None) -> dict[str, str]:
        served = dict.fromkeys(super().explain(layer), "triton")
        aligned = layer is None or layer.aligned
        for operation, alibi, mask in (("", False, False), (" with ALiBi", True, False), (" with a mask", False, True)):
            reason = self._failure or _declines(aligned, alibi, mask)
            served[f"prefill{operation}"] = (
                f"{'refused' if self._strict else 'triton'} ({reason})" if reason else "hopper"
            )
        return served

    def _crew_beside_prefill(self, longest: int, keys: int) -> tuning.Crew | None:
        general = self._general
        has_long = general.policy.short_len < longest < checks.MAX_TOKENS  # with no bound, the step may be all decodes
        if has_long and not (self._sparse or general.policy.invariant):
            return tuning.beside_prefill(general, self.variant, self.gpu, keys)
        return None

    def _run_prefill(self, most_items: int, inputs: Inputs, result: Result, parts: Parts) -> None:
        scoring = inputs.scoring
        masked = scoring.mask is not None or scoring.bits is not None
        if not (self._failure or _declines(inputs.cache.k.aligned, scoring.slopes is not None, masked)):
            try:
                from kvattn.kernels.hopper.prefill import prefill

                return prefill(self.gpu, self.variant, self._tile, most_items, inputs, result, parts)
            except Exception as error:  # Gluon's API moves between releases, and can fail in any way
                if self._strict or gpu.TRITON_VERSION <= gpu.NEWEST_TESTED_TRITON:
                    raise
                self._failure = (
                    f"the Gluon kernel does not compile on Triton {triton.__version__}: {type(error).__name__}"
                )
                warnings.warn(f"kvattn is using its slower Triton prefill, because {self._failure}", stacklevel=2)
        return super()._run_prefill(most_items, inputs, result, parts)
