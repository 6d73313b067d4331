"""A launch that goes straight to the CUDA driver is the one that Triton would make."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch

pytest.importorskip("triton")

from triton.backends.nvidia import driver as nvidia

from kvattn import Rotary
from kvattn.kernels.runtime import direct, driver, launch
from kvattn.kernels.runtime.gpu import NEWEST_TESTED_TRITON, TRITON_VERSION, Gpu
from tests.kernels.runtime.pretend_driver import CudaLauncher, Driver
from tests.support.harness import E4M3, HOPPER, assert_same_bits, make_batch, make_spec, per_head

CARD, GRID, STREAM, FUNCTION = Gpu("cuda", 90, 132, 227 << 10), (3, 2, 1), 2**46 + 16, 2**45 + 8
POINTER, MAP = ".u64 .ptr .global .align 1 {}", ".align 64 .b8 {}[128]"
PARAMETERS = (".u32 {}", POINTER, ".f32 {}", ".u64 {}", ".b32 {}")
X = torch.zeros(4)
needs_driver = pytest.mark.skipif(
    bool(torch.version.hip) or TRITON_VERSION > NEWEST_TESTED_TRITON, reason="Triton's launcher serves here"
)


class Pair(NamedTuple):
    first: Any
    second: Any


class Map(launch.Descriptor):
    def __init__(self, base):
        self.base, self.shape = base, [4]


def arguments(first=-7, x=X):
    return first, Pair(Pair(None, x), 0.1), True, Pair(2**40, 2**31 - 1)


def kernel(parameters=PARAMETERS, **changes):
    declared = ",\n".join(f"\t.param {each.format(f'k_{at}')}" for at, each in enumerate([*parameters, *[POINTER] * 2]))
    ptx = f".extern .func f(\n\t.param .b64 f_0\n);\n.visible .entry k(\n{declared}\n)\n.reqntid 256\n"
    metadata = {"num_warps": 8, "num_ctas": 1, "shared": 4096, "launch_pdl": True, "launch_cooperative_grid": False}
    metadata |= {"global_scratch_size": 0, "profile_scratch_size": 0} | changes
    return SimpleNamespace(
        run=CudaLauncher(),
        function=FUNCTION,
        packed_metadata=(),
        metadata=SimpleNamespace(**metadata),
        asm={"ptx": ptx},
    )


@pytest.fixture
def cuda(monkeypatch):
    pretended = Driver([4, 8, 4, 8, 4, 8, 8])
    monkeypatch.setattr(driver, "_cuda", lambda: pretended)
    monkeypatch.setattr(driver, "TRITON_VERSION", NEWEST_TESTED_TRITON)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: STREAM, raising=False)
    return pretended


def packed(first, x):
    values = first, x.data_ptr(), 0.1, 2**40, 2**31 - 1, 0, 0
    return [struct.pack(code, value) for code, value in zip("iQfqiQQ", values, strict=True)]


@pytest.mark.parametrize("overlap", [False, True])
def test_the_driver_gets_each_launchs_own_values_in_the_kernels_order(cuda, overlap):
    compiled = kernel(launch_pdl=overlap)
    direct.start(compiled, CARD, direct.NOWHERE, arguments())
    direct.start(compiled, CARD, GRID, arguments())
    direct.start(compiled, CARD, (1, 1, 9), arguments(5, X[1:]))
    rest = (256, 1, 1), 4096, STREAM, {6: 1} if overlap else {}
    assert cuda.launches == [((FUNCTION, GRID, *rest), packed(-7, X)), ((FUNCTION, (1, 1, 9), *rest), packed(5, X[1:]))]
    assert not compiled.run


@pytest.mark.parametrize(
    "unusual",
    [
        {"num_ctas": 2},
        {"launch_cooperative_grid": True},
        {"global_scratch_size": 128},
        {"profile_scratch_size": 128},
        {"shared": 300 << 10},
        {"tensordesc_meta": [{}]},
        {"parameters": PARAMETERS[:-1]},
        {"parameters": (*PARAMETERS, POINTER)},
        {"parameters": (".u64 {}", *PARAMETERS[1:])},
    ],
)
def test_an_unusual_kernel_is_left_to_triton(cuda, unusual):
    direct.start(compiled := kernel(**unusual), CARD, GRID, arguments())
    assert (compiled.run, cuda.launches) == ([GRID], [])


def test_an_untested_triton_or_another_backend_launches_its_own_kernels(cuda, monkeypatch):
    other = kernel()
    other.run = type("HIPLauncher", (CudaLauncher,), {})()
    direct.start(other, CARD, GRID, arguments())
    monkeypatch.setattr(driver, "TRITON_VERSION", (99, 0))
    direct.start(compiled := kernel(), CARD, GRID, arguments())
    assert (other.run, compiled.run, cuda.launches) == ([GRID], [GRID], [])


def test_a_drivers_error_is_raised_unless_the_thread_only_lacks_a_context(cuda):
    compiled, cuda.status = kernel(), 700
    with pytest.raises(RuntimeError, match=r"CUDA error 700 .* an illegal memory access"):
        direct.start(compiled, CARD, GRID, arguments())
    assert not compiled.run
    cuda.status, cuda.context = 201, None
    direct.start(compiled, CARD, GRID, arguments())
    assert compiled.run == [GRID]


def test_another_threads_launch_leaves_the_parameters_alone(cuda):
    def interrupt():
        cuda.meanwhile = lambda: None
        with ThreadPoolExecutor(1) as thread:
            thread.submit(direct.start, compiled, CARD, GRID, arguments(2, X[2:])).result()

    compiled, cuda.meanwhile = kernel(), interrupt
    direct.start(compiled, CARD, GRID, arguments(1))
    assert [parameters for _, parameters in cuda.launches] == [packed(2, X[2:]), packed(1, X)]


def test_a_descriptor_is_encoded_again_only_for_another_address_or_encoding(cuda, monkeypatch):
    def encode(descriptor, encoding):
        seen.append((descriptor.base.data_ptr(), encoding["swizzle"]))
        return [type("Holder", (), {"__slots__": [f"word{at}" for at in range(16)]})(), 4, 1]

    seen, cuda.sizes, descriptor = [], [128, 4, 8], Map(X.clone())
    monkeypatch.setattr(nvidia, "make_tensordesc_arg", encode)
    one, same, other = (kernel((MAP, ".u32 {}", ".u64 {}"), tensordesc_meta=[{"swizzle": n}]) for n in (3, 3, 2))
    first = descriptor.base.data_ptr()
    for compiled in (one, one, same, other):
        direct.start(compiled, CARD, GRID, (descriptor,))
    descriptor.base.set_(X)
    direct.start(other, CARD, GRID, (descriptor,))
    assert seen == [(first, 3), (first, 2), (X.data_ptr(), 2)]
    assert [values for _, values in cuda.launches] == [[bytes(128), struct.pack("i", 4), struct.pack("q", 1)]] * 5


def compiled_kernels():
    return [compiled for known in launch._COMPILED.values() for _, compiled in known]


@pytest.mark.gpu
@needs_driver
@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, E4M3])
def test_a_step_has_the_same_bits_by_either_launcher_in_a_graph_and_in_a_new_thread(monkeypatch, kv_dtype):
    def forward():
        return batch.backend.forward(0, batch.q, batch.k, batch.v, plan, sinks=sinks, out=out.zero_())

    monkeypatch.setattr(launch, "_COMPILED", {})
    spec = make_spec((8, 2), 128, dtype=torch.bfloat16, kv_dtype=kv_dtype, rotary=Rotary(1e4, 16384))
    batch, sinks = make_batch("auto", spec=spec), per_head(spec)[0]
    out, _ = batch.forward_and_check(sinks=sinks)
    plan = batch.backend.plan(batch.metadata())
    ours = forward().clone()
    assert {bool(compiled.kvattn_launcher) for compiled in compiled_kernels()} == {True}

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        forward()
    out.zero_()
    graph.replay()
    assert_same_bits(out, ours)

    with ThreadPoolExecutor(1) as thread:  # whose first use of CUDA may be a launch
        thread.submit(batch.backend.forward, 0, batch.q, batch.k, batch.v, plan, sinks=sinks, out=out.zero_()).result()
    assert_same_bits(out, ours)

    for compiled in compiled_kernels():
        compiled.kvattn_launcher = None
    assert_same_bits(forward(), ours)


@pytest.mark.gpu
@needs_driver
@pytest.mark.skipif(not HOPPER, reason="needs the Gluon kernel")
def test_the_kept_tensor_maps_are_those_that_tritons_launcher_passes(monkeypatch):
    """A graph's node holds the parameters as the driver took them from Triton."""

    class Node(ctypes.Structure):  # CUDA_KERNEL_NODE_PARAMS_v2
        _fields_ = [
            ("config", ctypes.c_uint * 10),
            ("values", ctypes.POINTER(ctypes.c_void_p)),
            ("rest", ctypes.c_void_p * 3),
        ]

    def note(compiled, gpu, grid, args, start=launch._start):
        start(compiled, gpu, grid, args)
        if compiled.name == "_hopper_prefill":
            noted[:] = compiled, gpu, grid, args

    def parameters():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
            direct.start(*noted)
        cuda, handle, count, node = driver._cuda(), ctypes.c_void_p(), ctypes.c_size_t(1), Node()
        assert not cuda.cuGraphGetNodes(ctypes.c_void_p(graph.raw_cuda_graph()), *map(ctypes.byref, (handle, count)))
        assert not cuda.cuGraphKernelNodeGetParams_v2(handle, ctypes.byref(node))
        sizes = driver.declared_sizes(noted[0].asm["ptx"])
        return node.config[:9], [ctypes.string_at(node.values[at], size) for at, size in enumerate(sizes)]

    noted = []
    monkeypatch.setattr(launch, "_start", note)
    make_batch("hopper", [(200, 300)], make_spec((8, 2), 128, dtype=torch.bfloat16)).forward_and_check()
    assert noted[0].kvattn_launcher
    ours = parameters()
    monkeypatch.setattr(noted[0], "kvattn_launcher", None)
    assert ours == parameters()
    assert any(len(value) == 128 and any(value) for value in ours[1])
