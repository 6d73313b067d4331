"""Starts a kernel with `kernel[grid](...)`, for a Triton whose private API has moved.

Given our named tuples, that call would make a constant of every 1 in them, which a kernel cannot convert or assign to.
It would make a run-time value of every bool, and know nothing of a stride's alignment. So each kind of arguments gets a
shell: a kernel that takes plain pointers, numbers and constants, rebuilds the tuples, and calls the real one.
"""

import hashlib
import linecache
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from kvattn.kernels.runtime import kinds
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.kinds import Descriptor, Grid


class Shell:
    """A kernel, for arguments of the same kinds as `args`. It keeps none of their tensors."""

    def __init__(self, kernel: Any, settings: dict[str, Any], args: tuple[Any, ...]) -> None:
        self._settings = settings
        self._leaves: list[tuple[tuple[int, ...], Callable[[Any], Any]]] = []  # each one's path, and how it is passed
        parameters, unspecialised = [], []
        scope = {"__name__": __name__, "tl": tl, "kernel": kernel}

        def rebuild(arg: Any, path: tuple[int, ...], divisor: int = 0) -> str:
            """The source of an expression for the argument, from the shell's parameters."""
            name = "x" + "_".join(map(str, path))
            if isinstance(arg, tuple):
                scope[maker := f"{type(arg).__name__}_{name}"] = type(arg)
                divisors = kinds.divisors(arg)
                fields = (rebuild(field, (*path, index), divisors.get(index, 0)) for index, field in enumerate(arg))
                return f"{maker}({', '.join(fields)})"
            is_constant = not (type(arg) in (int, float) or isinstance(arg, (torch.Tensor, Descriptor)))
            parameters.append(f"{name}: tl.constexpr" if is_constant else name)
            if type(arg) is int or (isinstance(arg, torch.Tensor) and not divisor):
                unspecialised.append(name)
            if type(arg) is int and divisor:  # the product tells the compiler what divides a stride
                self._leaves.append((path, lambda stride: stride // divisor))
                return f"{name}{'.to(tl.int64)' if kinds.classify(arg)[0] == 'i64' else ''} * {divisor}"
            self._leaves.append((path, type(arg).typed if isinstance(arg, Descriptor) else _itself))
            return name

        call = ", ".join(rebuild(arg, (index,)) for index, arg in enumerate(args))
        name = kernel.fn.__name__
        function = _define(name, f"def {name}({', '.join(parameters)}):\n    kernel({call})\n", scope)
        self._kernel = _decorator_of(kernel)(function, do_not_specialize=unspecialised)

    def start(self, gpu: Gpu, grid: Grid, args: tuple[Any, ...]) -> None:
        with torch.cuda.device(gpu.index):
            self._kernel[grid](*self.spread(args), **self._settings)

    def spread(self, args: tuple[Any, ...]) -> list[Any]:
        """The shell's own arguments."""
        spread = []
        for path, convert in self._leaves:
            leaf: Any = args
            for index in path:
                leaf = leaf[index]
            spread.append(convert(leaf))
        return spread


def _itself(leaf: Any) -> Any:
    return leaf


def _define(name: str, source: str, scope: dict[str, Any]) -> Any:
    """Triton reads a kernel's source with `inspect`, which looks in `linecache` for what no file has."""
    filename = f"<kvattn {name} {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), scope)
    return scope[name]


def _decorator_of(kernel: Any) -> Any:
    if "gluon" not in type(kernel).__module__:
        return triton.jit
    from triton.experimental import gluon

    return gluon.jit
