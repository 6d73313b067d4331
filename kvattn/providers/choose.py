"""Picks a provider, and keeps the reasons for passing over the others."""

import importlib.util
import warnings
from typing import Any

import torch

from kvattn.providers import flashinfer
from kvattn.providers.base import Provider
from kvattn.providers.torch import TorchProvider
from kvattn.spec import AttentionSpec

PROVIDERS = ("hopper", "triton", "torch")  # best first
BY_NAME_ONLY = ("flashinfer",)


def choose(
    name: str, spec: AttentionSpec, page_size: int, device: torch.device
) -> tuple[Provider[Any], dict[str, str]]:
    """The provider, and why each better one was passed over."""
    if name != "auto":
        if name not in (names := PROVIDERS + BY_NAME_ONLY):
            raise ValueError(f"provider must be one of auto, {', '.join(names)}, got {name!r}")
        made = _make(name, spec, page_size, device, by_name=True)
        if isinstance(made, str):
            raise ValueError(f"provider {name!r} cannot serve this: {made}")
        return made, dict.fromkeys(PROVIDERS[: names.index(name)], f"{name} was asked for by name")

    reasons: dict[str, str] = {}
    for candidate in PROVIDERS:
        made = _make(candidate, spec, page_size, device, by_name=False)
        if not isinstance(made, str):
            break
        reasons[candidate] = made
    assert not isinstance(made, str), "torch serves everything"
    if made.name == "torch" and device.type == "cuda":
        warnings.warn(f"kvattn is using its slow torch provider on {device}: {reasons['triton']}", stacklevel=5)
    return made, reasons


def triton_obstacle(device: torch.device, *, allow_interpreter: bool) -> str | None:
    """Why Triton's kernels cannot run on this device, if they cannot. Imports Triton only if they might."""
    if device.type != "cuda" and not (allow_interpreter and device.type == "cpu"):
        return f"it needs a GPU that Triton supports, and the device is {device}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton, on Linux)"
    from kvattn.kernels.runtime import gpu

    return gpu.obstacle(device)


def _make(name: str, spec: AttentionSpec, page_size: int, device: torch.device, by_name: bool) -> Provider[Any] | str:
    """The provider, or the reason that it cannot serve."""
    if name == "torch":
        return TorchProvider(spec, page_size, device)
    if name == "flashinfer":
        return flashinfer.obstacle(spec, device) or flashinfer.FlashInferProvider(_writer(spec, page_size, device))
    if reason := triton_obstacle(device, allow_interpreter=by_name):
        return reason
    if name == "triton":
        from kvattn.providers.gpu.triton import TritonProvider

        return TritonProvider(spec, page_size, device)
    from kvattn.providers.gpu import hopper

    return hopper.obstacle(spec, page_size, device) or hopper.make(spec, page_size, device, strict=by_name)


def _writer(spec: AttentionSpec, page_size: int, device: torch.device) -> Provider[Any]:
    made = _make("triton", spec, page_size, device, by_name=False)
    return TorchProvider(spec, page_size, device) if isinstance(made, str) else made
