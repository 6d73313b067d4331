"""Ways in which the private API of Triton or torch might move. Each leaves Triton's own launch working."""

import sys
import types

import torch
import triton

from kvattn.kernels.runtime import direct


def _replace_module(monkeypatch, name, **changes):
    """Only for whoever imports from it from now on. None removes a name."""
    moved = types.ModuleType(name)
    vars(moved).update({key: value for key, value in (vars(sys.modules[name]) | changes).items() if value is not None})
    monkeypatch.setitem(sys.modules, name, moved)


def a_name_is_gone(monkeypatch):
    _replace_module(monkeypatch, "triton.runtime.jit", mangle_type=None)


def a_source_takes_other_arguments(monkeypatch):
    monkeypatch.setattr(triton, "compile", lambda source, target, options, another: None)


def an_attribute_is_renamed(monkeypatch):
    compile_kernel = triton.compile
    monkeypatch.setattr(triton, "compile", lambda *args: types.SimpleNamespace(run=compile_kernel(*args).run))


def the_launcher_takes_other_arguments(monkeypatch):
    def compile_kernel(*args, real=triton.compile):
        compiled = real(*args)
        compiled._run = lambda *args, run=compiled.run: run(*args[1:])
        return compiled

    monkeypatch.setattr(triton, "compile", compile_kernel)


def torch_hides_its_stream(monkeypatch):
    private = types.SimpleNamespace(_cuda_getDevice=torch._C._cuda_getDevice)
    monkeypatch.setattr(direct, "torch", types.SimpleNamespace(_C=private, Tensor=torch.Tensor, cuda=torch.cuda))


EVERY = [
    a_name_is_gone,
    a_source_takes_other_arguments,
    an_attribute_is_renamed,
    the_launcher_takes_other_arguments,
    torch_hides_its_stream,
]
