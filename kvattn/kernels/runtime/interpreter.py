"""Runs a kernel under `TRITON_INTERPRET=1`, with the interpreter's faults mended for that one launch.

Left alone, it multiplies bfloat16 matrices as integers, truncates where a GPU rounds, types bool and
float arguments unlike the compiler, and (in Triton 3.6 with numpy 2.4) cannot loop to a tensor's value.
"""

import contextlib
import warnings
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_Builder = interpreter.InterpreterBuilder
_cast, _dot, _splat = _Builder.cast_impl, _Builder.create_dot, _Builder.create_splat
_patch_tensor, _patch_language = interpreter._patch_lang_tensor, interpreter._patch_lang
_convert_argument = interpreter._implicit_cvt


def run(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...]) -> None:
    patched: dict[tuple[bool, bool], Any] = {}

    def patch_language_once(function: Any) -> Any:
        """Triton repeats this at every call of a helper, which takes most of its time."""
        names = function.__globals__
        seen = (names.get("tl") is tl, names.get("core") is tl.core)
        if seen not in patched:
            patched[seen] = _patch_language(function)
        return patched[seen]

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", RuntimeWarning)  # numpy's, on -inf and NaN, which are in order here
        stack.enter_context(
            mock.patch.multiple(
                _Builder, cast_impl=_rounding_cast, create_dot=_widening_dot, create_splat=_keeping_bools
            )
        )
        patches: dict[str, Any] = {
            "_patch_lang": patch_language_once,
            "_patch_lang_tensor": _patch_index,
            "_implicit_cvt": _argument,
        }
        stack.enter_context(mock.patch.multiple(interpreter, **patches))
        builder = interpreter.interpreter_builder  # it would compute overflow checks, only to drop them
        stack.enter_context(mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)))
        kernel[grid](*args)


def _argument(value: Any) -> Any:
    if type(value) is float:
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return value if type(value) is bool else _convert_argument(value)


def _patch_index(tensor: Any, scope: Any) -> None:
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _keeping_bools(builder: Any, to: Any, x: Any) -> Any:
    """A comparison's result is labelled with its operands' type, and broadcasting would convert it to that."""
    return _splat(builder, to, interpreter.TensorHandle(x.data, tl.int1) if x.data.dtype == np.bool_ else x)


def _widen(x: Any) -> Any:
    if x.dtype.scalar != tl.bfloat16:
        return x
    return interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _widening_dot(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    return _dot(builder, _widen(a), _widen(b), *rest)


def _rounding_cast(builder: Any, x: Any, to: Any) -> Any:
    if to.scalar != tl.bfloat16:
        return _cast(builder, _widen(x), to)
    return interpreter.TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
