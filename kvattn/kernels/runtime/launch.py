"""Launches kernels, each compiled once for the kinds of its arguments (`kinds.py`).

`kernel[grid](...)` recompiles when an integer becomes 1 or a multiple of 16, and spends tens of microseconds finding
out. So a launch goes through Triton's private API (`direct.py`), or past it to the CUDA driver (`driver.py`), and only
where that API fails through the public one (`public.py`).
"""

import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple

import triton

from kvattn.kernels.runtime import direct, kinds
from kvattn.kernels.runtime.direct import start as _start
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.kinds import Descriptor, Grid, Matcher, Stride
from kvattn.kernels.runtime.public import Shell

__all__ = ["Descriptor", "Options", "Stride", "launch"]

# For each kernel, GPU and options: what has been compiled, each behind the test of the arguments that it takes.
_COMPILED: dict[Hashable, tuple[tuple[Matcher, Any], ...]] = {}
_SHELLS: dict[Hashable, tuple[tuple[Matcher, Shell], ...]] = {}  # the same, for the public launch
_FRONT = 4  # a match this far back moves to the front. The few that a model alternates between then stay put.


class Options(NamedTuple):
    """Triton's compile options."""

    num_warps: int = 4
    num_stages: int = 1
    enable_fp_fusion: bool = True
    maxnreg: int | None = None


def launch(kernel: Any, gpu: Gpu, grid: Grid, options: Options, *args: Any) -> None:
    if 0 in grid:
        return None
    if gpu.backend == "interpreter":
        from kvattn.kernels.runtime import interpreter

        return interpreter.run(kernel, grid, args)
    key = (kernel.fn, gpu.arch, gpu.index, options)
    known = _COMPILED.get(key, ())
    for index, (matches, compiled) in enumerate(known):
        if matches(args):
            if index >= _FRONT:
                _COMPILED[key] = (known[index], *known[:index], *known[index + 1 :])
            return _start(compiled, gpu, grid, args)
    for matches, shell in _SHELLS.get(key, ()):
        if matches(args):
            return shell.start(gpu, grid, args)
    return _launch_first(key, kernel, gpu, grid, options, args)


def _launch_first(key: Hashable, kernel: Any, gpu: Gpu, grid: Grid, options: Options, args: tuple[Any, ...]) -> None:
    """The private API is tried on an empty grid, so nothing has run if it fails, and no later failure is caught.

    An error does not tell whether the API has moved or the kernel is at fault. The public launch does: a real fault
    fails it too, and is raised from there.
    """
    try:
        compiled = _compile(kernel, gpu, options, args)
        _start(compiled, gpu, direct.NOWHERE, args)
    except Exception as error:
        shell, first = Shell(kernel, _settings(gpu, options), args), not _SHELLS
        shell.start(gpu, grid, args)
        _SHELLS[key] = ((kinds.matcher(args), shell), *_SHELLS.get(key, ()))
        if first:
            warnings.warn(
                f"kvattn is using Triton's public launch, which takes more host time, because the private API of "
                f"Triton {triton.__version__} or of torch has moved: {type(error).__name__}: {error}",
                stacklevel=3,
            )
    else:
        _COMPILED[key] = ((kinds.matcher(args), compiled), *_COMPILED.get(key, ()))
        _start(compiled, gpu, grid, args)


def _compile(kernel: Any, gpu: Gpu, options: Options, args: tuple[Any, ...]) -> Any:
    return direct.compile_kernel(kernel, gpu, _settings(gpu, options), args)


def _settings(gpu: Gpu, options: Options) -> dict[str, Any]:
    settings = options._asdict()
    if gpu.backend != "cuda":
        del settings["maxnreg"]
    if gpu.at_least(90):
        settings["launch_pdl"] = True
    return settings
