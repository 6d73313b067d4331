"""What the kernels need to know about the device that they run on."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton

TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
OLDEST_TRITON, NEWEST_TESTED_TRITON = (3, 6), (3, 9)
INTERPRETING = bool(triton.knobs.runtime.interpret)


@dataclass(frozen=True)
class Gpu:
    backend: str  # "cuda", "hip" or "interpreter"
    arch: int | str  # 90, or "gfx942"
    processors: int
    shared_bytes: int  # the most that one program can have
    index: int = 0
    bytes_per_second: float = 3e12  # that its memory gives a kernel

    @property
    def hopper(self) -> bool:
        return (self.backend, self.arch) == ("cuda", 90)

    def at_least(self, capability: int) -> bool:
        return self.backend == "cuda" and int(self.arch) >= capability


def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, if they cannot."""
    if TRITON_VERSION < OLDEST_TRITON:
        return f"it needs Triton 3.6 or later, and this is {triton.__version__}"
    if device.type == "cpu" and not INTERPRETING:
        return "it needs a GPU, or TRITON_INTERPRET=1 set before Triton is imported"
    gpu = find(device)
    if gpu.backend == "cuda" and not gpu.at_least(80):
        return f"it needs sm_80 or later, and this GPU is sm_{gpu.arch}"
    return None


@functools.cache
def find(device: torch.device) -> Gpu:
    if INTERPRETING:
        return Gpu("interpreter", 0, processors=4, shared_bytes=227 << 10)
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Gpu("hip", card.gcnArchName.split(":")[0], card.multi_processor_count, 64 << 10, device.index)
    capability = card.major * 10 + card.minor
    rate = (
        0.92 * 2e3 * card.memory_clock_rate * card.memory_bus_width / 8 or Gpu.bytes_per_second
    )  # a clock in kHz, or 0
    return Gpu("cuda", capability, card.multi_processor_count, card.shared_memory_per_block_optin, device.index, rate)
