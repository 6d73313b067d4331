"""Compiles and launches kernels, specialised on nothing that changes while serving.

`kernel[grid](...)` recompiles when an integer becomes 1 or a multiple of 16, and spends tens of
microseconds finding out. Here the signature follows from the arguments' types alone:

- A tensor is a pointer, a float is float32, and an int is int32 unless it needs 64 bits.
- A named tuple with a true `aligned` field promises 16-byte alignment of its `data` and `Stride`s.
- Anything else (None, a bool, a frozen dataclass) is a compile-time constant.
"""

from collections.abc import Callable, Hashable
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from kvattn.kernels.runtime.gpu import Gpu

Stride = Annotated[int, "in elements"]
Grid = tuple[int, int, int]
_Path = tuple[int, ...]
_Matcher = Callable[[tuple[Any, ...]], bool]

# For each kernel, GPU and options: what has been compiled, each behind the test of the arguments that it takes.
_COMPILED: dict[Hashable, tuple[tuple[_Matcher, Any], ...]] = {}
_FRONT = 4  # a match this far back moves to the front. The few that a model alternates between then stay put.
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


def launch(kernel: Any, gpu: Gpu, grid: Grid, options: Options, *args: Any) -> None:
    if 0 in grid:
        return
    if gpu.backend == "interpreter":
        from kvattn.kernels.runtime import interpreter

        interpreter.run(kernel, grid, args)
        return
    _start(_find(kernel, gpu, options, args), gpu, grid, args)


def _find(kernel: Any, gpu: Gpu, options: Options, args: tuple[Any, ...]) -> Any:
    key = (kernel.fn, gpu.arch, gpu.index, options)
    known = _COMPILED.get(key, ())
    for index, (matches, compiled) in enumerate(known):
        if matches(args):
            if index >= _FRONT:
                _COMPILED[key] = (known[index], *known[:index], *known[index + 1 :])
            return compiled
    compiled = _compile(kernel, gpu, options, args)
    _COMPILED[key] = ((_matcher(args), compiled), *_COMPILED.get(key, ()))
    return compiled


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


def _flatten(args: tuple[Any, ...]) -> list[Any]:
    """The arguments, then the fields of those that are tuples, and so on."""
    flat = list(args)
    for arg in flat:
        if isinstance(arg, tuple):
            flat += arg
    return flat


def _classify(arg: Any) -> tuple[Hashable, str]:
    """All that `_compile` reads from an argument, and the source of a test that another, `x`, is of that `kind`."""
    if type(arg) is int:
        kind, relation = ("i32", "<") if arg < 2**31 else ("i64", ">=")
        return kind, f"type({{x}}) is int and {{x}} {relation} 2**31"
    if type(arg) is float:
        return "fp32", "type({x}) is float"
    if isinstance(arg, tuple):
        return type(arg), "type({x}) is {kind}"
    if isinstance(arg, torch.Tensor):
        return arg.dtype, "isinstance({x}, Tensor) and {x}.dtype is {kind}"
    if isinstance(arg, Descriptor):
        return arg.kind, "isinstance({x}, Descriptor) and {x}.kind == {kind}"
    return arg, "{x} is {kind} or type({x}) is type({kind}) and {x} == {kind}"


def _matcher(args: tuple[Any, ...]) -> _Matcher:
    """A test of whether other arguments are of the same kinds as these.

    A launch has some fifty fields, and a loop over them would be most of a call's host time. So the test is written
    out, a line for each: `x3` is the fourth of the flattened arguments, and `k3` is the kind that it must have.
    """

    def unpack(source: str, first: int, count: int) -> str:
        return f"[{', '.join(f'x{index}' for index in range(first, first + count))}] = {source}"

    lines, named = [unpack("args", 0, len(args))], len(args)
    scope: dict[str, Any] = {"Tensor": torch.Tensor, "Descriptor": Descriptor}
    for index, arg in enumerate(_flatten(args)):
        scope[f"k{index}"], test = _classify(arg)
        lines.append(f"if not ({test.format(x=f'x{index}', kind=f'k{index}')}): return False")
        if isinstance(arg, tuple):
            lines.append(unpack(f"x{index}", named, len(arg)))
            named += len(arg)
    exec("\n    ".join(["def matches(args):", *lines, "return True"]), scope)
    return scope["matches"]


def _compile(kernel: Any, gpu: Gpu, options: Options, args: tuple[Any, ...]) -> Any:
    constants: dict[_Path, Any] = {}
    divisors: dict[_Path, list[list[Any]]] = {}

    def describe(arg: Any, path: _Path) -> Any:
        if type(arg) in (int, float):
            return _classify(arg)[0]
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
