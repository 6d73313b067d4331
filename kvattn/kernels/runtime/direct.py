"""Compiles and starts a kernel through Triton's private API. Only this module and `driver.py` may lean on that."""

from typing import Any

import torch
import triton

from kvattn.kernels.runtime import driver, kinds
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.kinds import Descriptor, Grid

NOWHERE = (0, 0, 0)  # a start on this grid does all of the host's part, and leaves the GPU alone
_RUNTIME = triton.knobs.runtime
_Path = tuple[int, ...]


def compile_kernel(kernel: Any, gpu: Gpu, settings: dict[str, Any], args: tuple[Any, ...]) -> Any:
    # Imported here, so that a name which has moved fails a call and not the package.
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    constants: dict[_Path, Any] = {}
    divisors: dict[_Path, list[list[Any]]] = {}

    def describe(arg: Any, path: _Path) -> Any:
        if type(arg) in (int, float):
            return kinds.classify(arg)[0]
        if isinstance(arg, (torch.Tensor, Descriptor)):
            return mangle_type(arg.typed() if isinstance(arg, Descriptor) else arg)
        if not isinstance(arg, tuple):
            constants[path] = arg
            return "constexpr"
        for index, divisor in kinds.divisors(arg).items():
            divisors[(*path, index)] = [["tt.divisibility", divisor]]
        return type(arg)(*(describe(field, (*path, index)) for index, field in enumerate(arg)))

    signature = {
        name: describe(arg, (index,)) for index, (name, arg) in enumerate(zip(kernel.arg_names, args, strict=True))
    }
    source = ASTSource
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as source  # type: ignore[no-redef]
    lanes = 64 if str(gpu.arch).startswith("gfx9") else 32
    return triton.compile(
        source(kernel, signature, constants, divisors), GPUTarget(gpu.backend, gpu.arch, lanes), settings
    )


def start(compiled: Any, gpu: Gpu, grid: Grid, args: tuple[Any, ...]) -> None:
    if torch._C._cuda_getDevice() != gpu.index:
        with torch.cuda.device(gpu.index):
            return start(compiled, gpu, grid, args)
    stream, hook = torch._C._cuda_getCurrentRawStream(gpu.index), _RUNTIME.launch_enter_hook
    if not hasattr(compiled, "kvattn_launcher"):
        _run(compiled, NOWHERE, stream, args)  # loads the kernel
        compiled.kvattn_launcher = driver.launcher(compiled, args)
    if grid == NOWHERE:
        return None
    if getattr(hook, "calls", hook):  # a profiler asks Triton to be told of each launch
        compiled[grid](*args)
    elif not ((launcher := compiled.kvattn_launcher) and launcher(grid, stream, args)):
        _run(compiled, grid, stream, args)
    return None


def _run(compiled: Any, grid: Grid, stream: int, args: tuple[Any, ...]) -> None:
    """Triton's launcher, as torch's own compiler calls it."""
    compiled.run(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *args)
