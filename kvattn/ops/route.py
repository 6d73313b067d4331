"""Decides where a standalone function runs: on the kernels where Triton can, and in torch elsewhere."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import torch

from kvattn.planning.arrays import capturing
from kvattn.providers import choose
from kvattn.providers.base import Provider
from kvattn.spec import AttentionSpec

if TYPE_CHECKING:
    from kvattn.kernels.runtime.gpu import Gpu

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_PROVIDERS: dict[tuple[AttentionSpec, int, torch.device], Provider[Any]] = {}


@functools.cache
def gpu_for(device: torch.device) -> "Gpu | None":
    """None where the kernels cannot run. Callers import a kernel only after this, since that imports Triton."""
    if choose.triton_obstacle(device, allow_interpreter=False):
        return None
    from kvattn.kernels.runtime import gpu

    return gpu.find(device)


def provider_for(spec: AttentionSpec, page_size: int, device: torch.device) -> Provider[Any]:
    """Providers are kept for good, because a CUDA graph may point at their constants."""
    key = (spec, page_size, device)
    if (provider := _PROVIDERS.get(key)) is None:
        provider, _ = choose.choose("auto", *key)
        if not capturing(device):  # constants made during a capture hold nothing until it is replayed
            _PROVIDERS[key] = provider
    return provider


def eager(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keep `torch.compile` out of a function. Unlike `torch.compiler.disable`, this imports no compiler."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call
