"""A driver for a GPU that is not there. Triton really compiles and binds arguments, and a launch is only noted."""

import contextlib
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget


class Launched(NamedTuple):
    grid: tuple
    metadata: Any
    ptx: str  # or what stands for it on AMD
    values: list  # the arguments that are not constants, flattened


def _run_time_values(types, values):
    for kind, value in zip(types, values, strict=True):
        if isinstance(kind, tuple):
            yield from _run_time_values(kind, value)
        elif kind != "constexpr":
            yield value


@contextlib.contextmanager
def pretend(gpu):
    """Yields the list of launches, without those on an empty grid. Not for a process that has a real GPU."""
    launches, code = [], {}
    compile_source = triton.compiler.CompiledKernel.__init__

    def compiled(self, *args):
        compile_source(self, *args)
        code[self.metadata.hash] = self.asm.get("ptx") or self.asm["amdgcn"]

    def launcher(source, metadata):
        def run(x, y, z, stream, function, packed, launch_metadata, enter_hook, exit_hook, *args):
            values = list(_run_time_values(source.signature.values(), args))
            if x * y * z:
                launches.append(Launched((x, y, z), metadata, code[metadata.hash], values))

        return run

    driver = SimpleNamespace(
        get_current_device=lambda: gpu.index,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget(gpu.backend, gpu.arch, 64 if gpu.backend == "hip" else 32),
        launcher_cls=launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": gpu.shared_bytes},
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda _: None,
        ),
    )
    triton.runtime.driver.set_active(driver)
    private = {"_cuda_getDevice": lambda: gpu.index, "_cuda_getCurrentRawStream": lambda _: 0}
    with (
        mock.patch.object(triton.compiler.CompiledKernel, "__init__", compiled),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
        mock.patch.multiple(torch._C, create=True, **private),
    ):
        yield launches
