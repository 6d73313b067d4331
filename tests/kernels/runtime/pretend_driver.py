"""A CUDA driver that reads a launch's memory as the real one does, and only notes it."""

import ctypes
from types import SimpleNamespace
from unittest import mock

from kvattn.kernels.runtime import driver
from kvattn.kernels.runtime.gpu import NEWEST_TESTED_TRITON


class Attribute(ctypes.Structure):
    _fields_ = [("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_int)]


class Config(ctypes.Structure):
    _fields_ = [
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(Attribute)),
        ("count", ctypes.c_uint),
    ]


class Driver:
    def __init__(self, sizes=()):
        self.sizes, self.launches, self.status, self.context = sizes, [], 0, 1
        self.meanwhile = lambda: None  # runs between the packing and the reading

    def cuLaunchKernelEx(self, config, function, pointers, extra):
        self.meanwhile()
        if not self.status:
            config = ctypes.cast(config, ctypes.POINTER(Config)).contents
            pointers = ctypes.cast(pointers, ctypes.POINTER(ctypes.c_void_p))
            attributes = {each.id: each.value for each in config.attributes[: config.count]}
            shape = (function.value, tuple(config.grid), tuple(config.block), config.shared, config.stream, attributes)
            self.launches.append((shape, [ctypes.string_at(pointers[at], size) for at, size in enumerate(self.sizes)]))
        return self.status

    def cuCtxGetCurrent(self, context):
        context._obj.value = self.context
        return 0

    def cuGetErrorString(self, status, text):
        text._obj.value = b"an illegal memory access"


class CudaLauncher(list):
    """Stands for Triton's launcher, and notes the grids that are not empty."""

    def __call__(self, x, y, z, *_):
        self.extend([(x, y, z)] if x * y * z else [])


def suits_the_driver(compiled, args):
    """Whether a kernel that was compiled ahead of time would go straight to the driver, on a tested Triton."""
    loaded = SimpleNamespace(run=CudaLauncher(), function=1, metadata=compiled.metadata, asm=compiled.asm)
    with mock.patch.multiple(driver, _cuda=Driver, TRITON_VERSION=NEWEST_TESTED_TRITON):
        return driver.launcher(loaded, args) is not None
