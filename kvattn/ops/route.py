"""Decides where a standalone function runs: on the kernels where Triton can, and in torch elsewhere."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import torch

from kvattn.planning.arrays import capturing
from kvattn.providers import choose
from kvattn.providers.base import Provider
from kvattn.rotary import Rotary, Turns
from kvattn.spec import AttentionSpec

if TYPE_CHECKING:
    from kvattn.kernels.runtime.gpu import Gpu

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_PROVIDERS: dict[tuple[AttentionSpec, int, torch.device], Provider[Any]] = {}
_TURNS: dict[tuple[Rotary, int, torch.device], Turns] = {}


@functools.cache
def gpu_for(device: torch.device) -> "Gpu | None":
    """None where the kernels cannot run. Callers import a kernel only after this, since that imports Triton."""
    if choose.triton_obstacle(device, allow_interpreter=False):
        return None
    from kvattn.kernels.runtime import gpu

    return gpu.find(device)


def provider_for(spec: AttentionSpec, page_size: int, device: torch.device) -> Provider[Any]:
    key = (spec, page_size, device)
    return _PROVIDERS.get(key) or _keep(_PROVIDERS, key, lambda: choose.choose("auto", *key)[0], device)


def turns_for(rotary: Rotary, head_dim: int, device: torch.device) -> Turns:
    key = (rotary, head_dim, device)
    return _TURNS.get(key) or _keep(_TURNS, key, lambda: Turns.of(*key), device)


def lasting(make: Callable[[], _Result], device: torch.device) -> _Result:
    """Make what will outlive this call. Every tensor that a standalone function keeps must come from here.

    Before it captures a graph, `torch.compile(mode="reduce-overhead")` runs the code once with this thread's
    allocations sent to the graph's pool, and hands out again all that the code does not return. Nothing tells us so.
    Another thread is outside that pool, and outside `inference_mode` too.
    """
    if capturing(device):  # no other thread may allocate now, and a captured graph's pool spares what is alive
        return make()
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def on_this_stream() -> _Result:
        if stream is not None:
            torch.cuda.set_device(device)
            torch.cuda.set_stream(stream)
        return make()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(on_this_stream).result()


def _keep(kept: dict[Any, _Result], key: object, make: Callable[[], _Result], device: torch.device) -> _Result:
    """For good, because a CUDA graph may point at its constants."""
    made = lasting(make, device)
    if not capturing(device):  # constants made during a capture hold nothing until it is replayed
        kept[key] = made
    return made


def eager(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keep `torch.compile` out of a function. Unlike `torch.compiler.disable`, this imports no compiler."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call
