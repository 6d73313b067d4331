"""Compiles and launches kernels, specialised on nothing that changes while serving.

`kernel[grid](...)` recompiles when an integer becomes 1 or a multiple of 16, and spends tens of
microseconds finding out. Here the signature follows from the arguments' types alone:

- A tensor is a pointer, a float is float32, and an int is int32 unless it needs 64 bits.
- A named tuple with a true `aligned` field promises 16-byte alignment of its `data` and `Stride`s.
- Anything else (None, a bool, a frozen dataclass) is a compile-time constant.
"""

from collections.abc import Hashable
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from kvattn.kernels.gpu import Gpu

Stride = Annotated[int, "in elements"]
Grid = tuple[int, int, int]
_Path = tuple[int, ...]

_COMPILED: dict[Hashable, Any] = {}
_RUNTIME = triton.knobs.runtime


class Options(NamedTuple):
    """Triton's compile options."""

    num_warps: int = 4
    num_stages: int = 1
    enable_fp_fusion: bool = True
    maxnreg: int | None = None


class Descriptor:
    """Marks an argument class as a TMA descriptor. Descriptors with equal `kind`s share a kernel."""

    kind: Hashable


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Wait for the kernel before this one, then let the next one start its own launch.

    From sm_90 on, every launch may begin before its predecessor ends (programmatic dependent
    launch), so every kernel must call this before it touches what its predecessor may have written.
    """
    if OVERLAP:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
        )


def launch(kernel: Any, gpu: Gpu, grid: Grid, options: Options, *args: Any) -> None:
    if 0 in grid:
        return
    if gpu.backend == "interpreter":
        from kvattn.kernels import interpreter

        interpreter.run(kernel, grid, args)
        return
    key = (kernel.fn, gpu.arch, gpu.index, options, _kinds(args))
    if (compiled := _COMPILED.get(key)) is None:
        compiled = _COMPILED[key] = _compile(kernel, gpu, options, args)
    _start(compiled, gpu, grid, args)


def _start(compiled: Any, gpu: Gpu, grid: Grid, args: tuple[Any, ...]) -> None:
    if torch._C._cuda_getDevice() != gpu.index or _profiling():
        with torch.cuda.device(gpu.index):
            compiled[grid](*args)
    else:  # what that comes down to, as torch's own compiler calls it
        stream = torch._C._cuda_getCurrentRawStream(gpu.index)
        compiled.run(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *args)


def _profiling() -> bool:
    """Whether something asks Triton to be told of each launch."""
    hook = _RUNTIME.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def _kinds(args: tuple[Any, ...]) -> tuple[Hashable, ...]:
    """All that `_compile` reads from the arguments. It runs on every launch, so common types come first."""
    kinds: list[Any] = []
    pending = list(args)
    for arg in pending:
        kind = type(arg)
        if kind is int:
            kinds.append("i32" if arg < 2**31 else "i64")
        elif kind is torch.Tensor:
            kinds.append(arg.dtype)
        elif arg is None or kind is bool:
            kinds.append(arg)
        elif isinstance(arg, tuple):
            kinds.append(kind)
            pending += arg
        elif kind is float:
            kinds.append("fp32")
        elif issubclass(kind, torch.Tensor):
            kinds.append(arg.dtype)
        else:
            kinds.append(arg.kind if isinstance(arg, Descriptor) else arg)
    return tuple(kinds)


def _compile(kernel: Any, gpu: Gpu, options: Options, args: tuple[Any, ...]) -> Any:
    constants: dict[_Path, Any] = {}
    divisors: dict[_Path, list[list[Any]]] = {}

    def describe(arg: Any, path: _Path) -> Any:
        if type(arg) in (int, float):
            return _kinds((arg,))[0]
        if isinstance(arg, (torch.Tensor, Descriptor)):
            return mangle_type(arg.typed() if isinstance(arg, Descriptor) else arg)  # type: ignore[attr-defined]
        if not isinstance(arg, tuple):
            constants[path] = arg
            return "constexpr"
        if getattr(arg, "aligned", False):
            for index, (name, hint) in enumerate(get_type_hints(type(arg), include_extras=True).items()):
                if name == "data" or hint == Stride:
                    unit = 1 if name == "data" else arg.data.element_size()  # type: ignore[attr-defined]
                    divisors[(*path, index)] = [["tt.divisibility", 16 // unit]]
        return type(arg)(*(describe(field, (*path, index)) for index, field in enumerate(arg)))

    signature = {
        name: describe(arg, (index,)) for index, (name, arg) in enumerate(zip(kernel.arg_names, args, strict=True))
    }
    source = ASTSource
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as source  # type: ignore[no-redef]
    settings = options._asdict()
    if gpu.backend != "cuda":
        del settings["maxnreg"]
    if gpu.at_least(90):
        settings["launch_pdl"] = True
    lanes = 64 if str(gpu.arch).startswith("gfx9") else 32
    return triton.compile(
        source(kernel, signature, constants, divisors), GPUTarget(gpu.backend, gpu.arch, lanes), settings
    )
