"""Lets vLLM's CUDA wheel run on a CPU with an attention backend of our choice. Everything else is vLLM's own."""

import dataclasses
from unittest import mock

import torch
import triton.language as tl
from triton.runtime import interpreter
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class Platform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """The stock CPU platform ignores --attention-backend. This vets it as the CUDA platform does."""
        backend = selected_backend.get_class()
        asked = attn_selector_config._asdict()
        if reasons := backend.validate_configuration(device_capability=DeviceCapability(9, 0), **asked):
            raise ValueError(f"Selected backend {selected_backend} is not valid: {reasons}")
        return selected_backend.get_path()


# The CPU worker binds its memory to a NUMA node with an operator that the CUDA wheel lacks.
torch.ops._C.init_cpu_memory_env = lambda nodes: None

_launch = interpreter.GridExecutor.__call__


def _launch_faster(executor, *args, **kwargs):
    """vLLM's own kernels run in Triton's interpreter, which spends most of its time patching itself again and again."""
    patch, patched = interpreter._patch_lang, {}

    def patch_once(function):
        modules = function.__globals__.get("tl") is tl, function.__globals__.get("core") is tl.core
        if modules not in patched:
            patched[modules] = patch(function)
        return patched[modules]

    with mock.patch.object(interpreter, "_patch_lang", patch_once):
        return _launch(executor, *args, **kwargs)


interpreter.GridExecutor.__call__ = _launch_faster
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
