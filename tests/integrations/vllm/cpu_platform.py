"""Lets vLLM's CUDA wheel run on a CPU with an attention backend of our choice.

Everything else is vLLM's own, but for the kernels in `cpu_latent.py`.
"""

import dataclasses
import importlib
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
        if attn_selector_config.use_mla:
            importlib.import_module(f"{__package__}.cpu_latent")
        return ".".join(backend.full_cls_name())

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        """The stock CPU platform ignores this setting too."""
        from vllm.config import get_current_vllm_config

        if (selected := get_current_vllm_config().attention_config.mla_prefill_backend) is None:
            return super().get_mla_prefill_backend_cls(mla_selector_config)
        if reasons := selected.get_class().validate_configuration(DeviceCapability(9, 0), mla_selector_config):
            raise ValueError(f"Selected MLA prefill backend {selected} is not valid: {reasons}")
        return selected.get_class()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """For a latent model, the stock CPU platform fixes the page size and turns off chunks and prefix caching."""
        from vllm.config import ModelConfig
        from vllm.v1.attention.backends.mla.prefill.selector import _auto_select_mla_prefill_backend

        _auto_select_mla_prefill_backend.cache_clear()  # it has the last engine's answer
        with mock.patch.object(ModelConfig, "use_mla", False):
            super().check_and_update_config(vllm_config)


# The CPU worker binds its memory to a NUMA node with an operator that the CUDA wheel lacks.
torch.ops._C.init_cpu_memory_env = lambda nodes: None

# vLLM's join of the ranks of context parallelism asks its kernel for this, as it would a compiled one.
interpreter.InterpretedFunction.constexprs = property(
    lambda kernel: [name for name, kind in kernel.fn.__annotations__.items() if "constexpr" in str(kind)]
)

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
