"""The Triton provider, with Gluon kernels for Hopper: prefill, scoring, compact decode and latent attention."""

import functools
import importlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import triton

from kvattn.cache.layer import Layer
from kvattn.kernels.runtime import gpu, tuning
from kvattn.kernels.runtime.tuning import DecodeSettings, ScoreSettings
from kvattn.kernels.runtime.variant import Tile
from kvattn.kernels.runtime.views import Result
from kvattn.kernels.schedule.lists import Lists
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.picks import Picks
from kvattn.providers.base import Call
from kvattn.providers.gpu.planner import GpuWork
from kvattn.providers.gpu.triton import TritonProvider
from kvattn.spec import AttentionSpec

_UNALIGNED = "its copies need a cache whose rows start on 16-byte boundaries"


def obstacle(spec: AttentionSpec, page_size: int, device: torch.device) -> str | None:
    """Why the Gluon kernels cannot serve these layers, if they cannot."""
    card, sizes = gpu.find(device), f"{spec.head_dim} and {spec.value_dim}"
    if not card.hopper:
        name = {"cuda": f"sm_{card.arch}", "interpreter": "Triton's interpreter"}.get(card.backend, card.arch)
        return f"its kernel is for sm_90, and this is {name}"
    if spec.dtype == torch.float32:
        return "its kernel takes bfloat16 or float16 queries, and these are float32"
    if spec.latent:
        if spec.value_dim not in (256, 512) or spec.head_dim - spec.value_dim not in (0, 64):
            return f"its kernel takes latent values of 256 or 512 channels, in keys with 0 or 64 more, got {sizes}"
        if spec.kv_format and spec.dtype != torch.bfloat16:
            return f"its kernel reads kv_format {spec.kv_format!r} with bfloat16 queries, and these are float16"
        return None
    if any(dim % 16 or not 48 <= dim <= 256 for dim in (spec.head_dim, spec.value_dim)):
        return f"its kernel takes keys and values whose sizes are multiples of 16 from 48 to 256, got {sizes}"
    if page_size % 16:
        return f"its kernel takes pages that are a multiple of 16 tokens, got {page_size}"
    return None


def make(spec: AttentionSpec, page_size: int, device: torch.device, strict: bool) -> TritonProvider:
    return (_Latent if spec.latent else _Compact if spec.kv_format else _Prefill)(spec, page_size, device, strict)


@functools.cache
def _kernel(name: str) -> ModuleType:
    """Imported late, since on an untested Triton even that may fail."""
    return importlib.import_module(f"kvattn.kernels.hopper.{name}")


class _Hopper(TritonProvider):
    """If `strict`, refuses a call that its Gluon kernel cannot serve. If not, passes it to Triton."""

    name = "hopper"
    operations: tuple[str, ...] = ("prefill",)  # that are served in Gluon

    def __init__(self, spec: AttentionSpec, page_size: int, device: torch.device, strict: bool) -> None:
        super().__init__(spec, page_size, device)
        self._strict = self.needs_aligned_cache = strict
        self._failure: str | None = None

    def check(self, call: Call[GpuWork]) -> None:
        if self._strict and not call.layer.aligned:
            raise ValueError(f"provider 'hopper' cannot serve this call, though 'auto' can: {_UNALIGNED}")

    def explain(self, layer: Layer | None) -> dict[str, str]:
        reason = self._failure or (None if layer is None or layer.aligned else _UNALIGNED)
        server = f"{'refused' if self._strict else 'triton'} ({reason})" if reason else "hopper"
        return dict.fromkeys(super().explain(layer), "triton") | dict.fromkeys(self.operations, server)

    def _ran(self, run: Callable[..., None], call: Call[GpuWork], *args: Any) -> bool:
        """Launch the Gluon kernel, if it can serve this call."""
        if self._failure or not call.layer.aligned:
            return False
        try:
            run(call, *args)
        except Exception as error:  # Gluon's API moves between releases, and can fail in any way
            if self._strict or gpu.TRITON_VERSION <= gpu.NEWEST_TESTED_TRITON:
                raise
            self._failure = f"the Gluon kernel does not compile on Triton {triton.__version__}: {type(error).__name__}"
            warnings.warn(f"kvattn is using its slower Triton kernels, because {self._failure}", stacklevel=2)
        return not self._failure

    def _run_prefill(self, call: Call[GpuWork], inputs: Inputs, result: Result, most_pieces: int) -> None:
        if not self._ran(self._prefill_in_gluon, call, inputs, result, most_pieces):
            super()._run_prefill(call, inputs, result, most_pieces)

    def _run_decode(
        self,
        call: Call[GpuWork],
        inputs: Inputs,
        result: Result,
        settings: DecodeSettings,
        picks: Picks | None,
        beside: bool,
    ) -> None:
        if not ("decode" in self.operations and self._ran(self._decode_in_gluon, call, inputs, result, picks, beside)):
            super()._run_decode(call, inputs, result, settings, picks, beside)

    def _decode_in_gluon(
        self, call: Call[GpuWork], inputs: Inputs, result: Result, picks: Picks | None, beside: bool
    ) -> None:
        raise NotImplementedError

    def _prefill_in_gluon(self, call: Call[GpuWork], inputs: Inputs, result: Result, most_pieces: int) -> None:
        raise NotImplementedError

    def _maps(self, kernel: ModuleType, layer: Layer, inputs: Inputs, tile: Tile) -> Any:
        memo: dict[Any, Any] = {} if layer.memo is None else layer.memo
        if (maps := memo.get(key := (tile.rows, tile.keys, self.page_size))) is None:
            maps = memo[key] = kernel.map_cache(inputs.cache, self.variant, tile)
        return maps


class _Prefill(_Hopper):
    persistent = True

    def __init__(self, spec: AttentionSpec, page_size: int, device: torch.device, strict: bool) -> None:
        super().__init__(spec, page_size, device, strict)
        self._tiles = [tuning.hopper_tile(self.variant, spec.window or spec.chunk, masked) for masked in (False, True)]
        if spec.summary and tuning.hopper_score(self.variant, self.gpu):
            self.operations += ("summary decode",)

    def _tune_score(self) -> ScoreSettings:
        return tuning.hopper_score(self.variant, self.gpu) or super()._tune_score()

    def _run_score(self, call: Call[GpuWork], *arguments: Any) -> None:
        if not ("summary decode" in self.operations and self._ran(self._score_in_gluon, call, *arguments)):
            super()._run_score(call, *arguments)

    def _score_in_gluon(self, call: Call[GpuWork], *arguments: Any) -> None:
        _kernel("score").score(*arguments)

    def _prefill_in_gluon(self, call: Call[GpuWork], inputs: Inputs, result: Result, most_pieces: int) -> None:
        kernel, work, (mask, tree, bits, _) = _kernel("prefill"), call.work, inputs.masks
        tile = self._tiles[not (call.slopes is None and mask is None and tree is None and bits is None)]
        maps = self._maps(kernel, call.layer, inputs, tile)
        kernel.prefill(self.gpu, self.variant, tile, maps, work.space.schedule, inputs, result, work.parts, most_pieces)


class _Compact(_Prefill):
    def __init__(self, spec: AttentionSpec, page_size: int, device: torch.device, strict: bool) -> None:
        super().__init__(spec, page_size, device, strict)
        if tuning.hopper_compact(self.variant, self.gpu):
            self.operations += ("decode",)

    def _tune_decode(self) -> tuple[DecodeSettings, DecodeSettings | None]:
        settings = tuning.hopper_compact(self.variant, self.gpu)
        return (settings, None) if settings else super()._tune_decode()

    def _decode_in_gluon(
        self, call: Call[GpuWork], inputs: Inputs, result: Result, picks: Picks | None, beside: bool
    ) -> None:
        kernel, work, settings = _kernel("compact.kernel"), call.work, self._planner.general.settings
        arguments = work.space.schedule, inputs, result, work.parts, picks, beside
        kernel.decode(self.gpu, self.variant, settings, *arguments)


class _Latent(_Hopper):
    operations = ("decode", "prefill")

    def _tune_decode(self) -> tuple[DecodeSettings, DecodeSettings | None]:
        return tuning.hopper_latent(self.variant, self.gpu), None

    def _decode_in_gluon(
        self, call: Call[GpuWork], inputs: Inputs, result: Result, picks: Picks | None, beside: bool
    ) -> None:
        self._attend_in_gluon(call, inputs, result, None)

    def _run_picked(self, call: Call[GpuWork], inputs: Inputs, result: Result, lists: Lists) -> None:
        if not self._ran(self._attend_in_gluon, call, inputs, result, lists):
            super()._run_picked(call, inputs, result, lists)

    def _attend_in_gluon(self, call: Call[GpuWork], inputs: Inputs, result: Result, lists: Lists | None) -> None:
        kernel, work, settings = _kernel("latent.kernel"), call.work, self._planner.general.settings
        maps = kernel.NO_MAPS if lists else self._maps(kernel, call.layer, inputs, settings.low)
        kernel.attend(self.gpu, self.variant, settings, maps, work.space.schedule, inputs, lists, result, work.parts)

    def _prefill_in_gluon(self, call: Call[GpuWork], inputs: Inputs, result: Result, most_pieces: int) -> None:
        kernel, work = _kernel("latent.kernel"), call.work
        tile = Tile(tuning.LATENT_TILE, self.variant.group, tuning.LATENT_TILE)
        maps = self._maps(kernel, call.layer, inputs, tile)
        kernel.prefill(self.gpu, self.variant, tile, maps, work.space.schedule, inputs, result, work.parts, most_pieces)
