"""A launch finds the kernel that was compiled for arguments of its kinds, and no other."""

import gc
import weakref
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch

pytest.importorskip("triton")

from kvattn.kernels.runtime import launch
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.variant import Tile
from tests.support.harness import launch_kinds


class Pair(NamedTuple):
    first: Any
    second: Any


class Twin(NamedTuple):
    first: Any
    second: Any


class Map(launch.Descriptor):
    def __init__(self, *kind):
        self.kind = kind


def groups():
    """Arguments share a kernel just when they are in one group."""
    x = torch.zeros(2)
    return [
        [0, 1, 16, -5, 2**31 - 1],
        [2**31, 2**40],
        [0.0, 1.0],
        [True],
        [False],
        [None],
        [x, torch.ones(3, 3), torch.nn.Parameter(x)],
        [x.half()],
        [Tile(16, 4, 64), Tile(16, 4, 64)],
        [Tile(64, 4, 64)],
        [Map(torch.half, 64), Map(torch.half, 64)],
        [Map(torch.half, 128)],
        [Pair(x, 1), Pair(x + 1, 7)],
        [Twin(x, 1)],
        [Pair(1, x)],
        [Pair(x, 2**31)],
        [Pair(Pair(x, None), Pair(1, True))],
        [Pair(Pair(x, x), Pair(1, True))],
        [Pair(Pair(x, None), Pair(1, False))],
    ]


@pytest.fixture
def run(monkeypatch):
    """Launches some arguments, and returns the number of the compilation that served them."""
    compiled, started = iter(range(1000)), []
    monkeypatch.setattr(launch, "_COMPILED", {})
    monkeypatch.setattr(launch, "_compile", lambda *_: next(compiled))
    monkeypatch.setattr(launch, "_start", lambda kernel, *_: started.append(kernel))

    def run(*args, name="kernel", index=0, warps=4):
        gpu = Gpu("cuda", 90, 132, 227 << 10, index)
        launch.launch(SimpleNamespace(fn=name), gpu, (1, 1, 1), launch.Options(warps), *args)
        return started.pop()

    return run


def test_arguments_share_a_kernel_just_when_their_kinds_agree(run):
    for _ in range(2):
        for number, group in enumerate(groups()):
            assert [run(3, arg, Pair(None, 2.0)) for arg in group] == [number] * len(group)


def test_the_written_out_test_agrees_with_kinds():
    every = [(arg, Pair(arg, 1)) for group in groups() for arg in group]
    for (first, matches), second in product([(args, launch._matcher(args)) for args in every], every):
        assert matches(second) == (launch_kinds(first) == launch_kinds(second))


def test_each_kernel_device_and_options_compile_apart(run):
    assert [run(1), run(1, name="other"), run(1, index=1), run(1, warps=8), run(1)] == [0, 1, 2, 3, 0]


def test_a_launch_keeps_no_tensor_alive(run):
    x = torch.zeros(2)
    reference = weakref.ref(x)
    run(Pair(x, 1))
    del x
    gc.collect()
    assert reference() is None
