"""Hands a kernel that Triton has loaded straight to the CUDA driver.

Triton's launcher walks the arguments, asks the driver about each pointer, and encodes each TMA descriptor anew, which
takes longer than the launch. Here one `pack_into` fills the memory that `cuLaunchKernelEx` reads. Only a plain launch
is made this way, and only if the kernel's PTX declares parameters of the very sizes that would be packed.

No pointer is checked here: the callers have checked each tensor's device.
"""

import ctypes
import functools
import inspect
import re
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kvattn.kernels.runtime import kinds
from kvattn.kernels.runtime.gpu import NEWEST_TESTED_TRITON, TRITON_VERSION
from kvattn.kernels.runtime.kinds import Descriptor, Grid

# Takes a grid, a stream and the arguments. False means that the thread has no CUDA context yet, and nothing has run.
Launcher = Callable[[Grid, int, tuple[Any, ...]], bool]

_CONFIG = "7IPPI"  # CUlaunchConfig: grid, block, shared bytes, stream, attributes, and their count
_OVERLAP = (ctypes.c_uint64 * 9)(6, 1)  # a CUlaunchAttribute that turns programmatic stream serialisation on
_MOST_SHARED = 228 << 10  # more takes another attribute
_MAP_BYTES = 128  # of a CUtensorMap
_CODES: dict[Any, str] = {"i32": "i", "i64": "q", "fp32": "f"}

_SOURCE = """
def launch(grid, stream, args):
    [x, y, z] = grid
    {unpacking}
    memory, config, pointers = scratch.parts
    pack_into(memory, 0, x, y, z, {threads}, 1, 1, {shared}, stream, {attributes}, {values})
    status = launch_kernel(config, function, pointers, None)
    return not status or failed(status)
"""


def launcher(compiled: Any, args: tuple[Any, ...]) -> Launcher | None:
    """For arguments of the same kinds as `args`. None if the kernel needs Triton's launcher."""
    if not _is_plain(compiled):
        return None
    metadata, lines = compiled.metadata, []
    encodings = list(getattr(metadata, "tensordesc_meta", None) or ())
    if len(encodings) != sum(isinstance(arg, Descriptor) for arg in kinds.flatten(args)):
        return None
    scope: dict[str, Any] = {"encoded": _encoded, "failed": _failed}

    def parameters(arg: Any, name: str) -> Iterator[tuple[str, list[str]]]:
        """In the kernel's order: the source of some values, and a `struct` code for each."""
        if isinstance(arg, tuple):
            names = [f"{name}_{index}" for index in range(len(arg))]
            lines.append(f"[{', '.join(names)}] = {name}")
            for pair in zip(arg, names, strict=True):
                yield from parameters(*pair)
        elif isinstance(arg, torch.Tensor):
            yield f"{name}.data_ptr()", ["Q"]
        elif isinstance(arg, Descriptor):
            scope[f"{name}_encoding"], rank = encodings.pop(0), len(arg.shape)
            yield f"*encoded({name}, {name}_encoding)", [f"{_MAP_BYTES}s", *"i" * rank, *"q" * rank]
        elif type(arg) in (int, float):
            yield name, [_CODES[kinds.classify(arg)[0]]]

    fields = [*parameters(args, "args"), ("0, 0", ["Q", "Q"])]  # the last two point to scratch memory
    codes = [code for _, own in fields for code in own]
    if [struct.calcsize(code) for code in codes] != declared_sizes(compiled.asm.get("ptx", "")):
        return None
    source = _SOURCE.format(
        unpacking="\n    ".join(lines),
        threads=32 * metadata.num_warps,
        shared=metadata.shared,
        attributes=f"{ctypes.addressof(_OVERLAP)}, {int(metadata.launch_pdl)}",
        values=", ".join(values for values, _ in fields),
    )
    scope |= {"scratch": _Scratch(codes), "pack_into": struct.Struct(_CONFIG + "".join(codes)).pack_into}
    scope |= {"launch_kernel": _cuda().cuLaunchKernelEx, "function": ctypes.c_void_p(compiled.function)}
    exec(source, scope)
    return scope["launch"]


def declared_sizes(ptx: str) -> list[int]:
    """The bytes in each of a kernel's parameters."""
    entry = "".join(re.findall(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL))
    declared = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+) [^,\[]*(?:\[(\d+)\])?", entry)
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


def _is_plain(compiled: Any) -> bool:
    """Whether Triton's launcher is one that we know, and would do no more than ours."""
    if TRITON_VERSION > NEWEST_TESTED_TRITON or type(compiled.run).__name__ != "CudaLauncher":
        return False
    metadata = compiled.metadata
    scratch = metadata.global_scratch_size or metadata.profile_scratch_size
    return not (scratch or metadata.launch_cooperative_grid or metadata.num_ctas > 1 or metadata.shared > _MOST_SHARED)


class _Scratch(threading.local):
    """A thread's memory for one kernel's config and parameters. The driver has copied it when a launch returns."""

    def __init__(self, codes: list[str]) -> None:
        ends = [struct.calcsize(_CONFIG + "".join(codes[: count + 1])) for count in range(len(codes))]
        memory = ctypes.create_string_buffer(ends[-1])
        first = ctypes.addressof(memory)
        starts = [first + end - struct.calcsize(code) for end, code in zip(ends, codes, strict=True)]
        self.parts = memoryview(memory), ctypes.byref(memory), ctypes.byref((ctypes.c_void_p * len(codes))(*starts))


def _encoded(descriptor: Descriptor, encoding: dict[str, Any]) -> tuple[Any, ...]:
    """A descriptor's parameters: its tensor map, shape and strides. Triton encodes them once for an address."""
    key, (kept_for, kept) = (descriptor.base.data_ptr(), encoding), descriptor.encoded
    if key != kept_for:
        from triton.backends.nvidia.driver import make_tensordesc_arg as encode

        unused = [None] * (len(inspect.signature(encode).parameters) - 2)  # Triton 3.6 takes just the two
        holder, *sizes = encode(descriptor, encoding, *unused)
        end = id(holder) + type(holder).__basicsize__  # the map is the C object's last field
        kept = (ctypes.string_at(end - _MAP_BYTES, _MAP_BYTES), *sizes)
        descriptor.encoded = key, kept
    return kept


def _failed(status: int) -> bool:
    """Raises, unless the launch failed for want of a context."""
    context, text = ctypes.c_void_p(), ctypes.c_char_p()
    if not _cuda().cuCtxGetCurrent(ctypes.byref(context)) and not context:
        return False
    _cuda().cuGetErrorString(status, ctypes.byref(text))
    raise RuntimeError(f"CUDA error {status} at a kernel's launch: {(text.value or b'unknown').decode()}")


@functools.cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
