"""A launch finds the kernel that was compiled for arguments of its kinds, and no other."""

import gc
import weakref
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch

pytest.importorskip("triton")

from kvattn import Rotary, SummaryDecode
from kvattn.kernels.runtime import kinds, launch
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.variant import Tile
from tests.kernels.runtime import moves
from tests.support.forests import shared_batch, tree
from tests.support.harness import E4M3, assert_same_bits, launch_kinds, make_batch, make_spec, per_head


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
        [Pair(1, None), Pair(2, None)],
        [Pair(True, None)],
        [Pair(1.0, None)],
        [Pair(2**31, None)],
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
    for (first, matches), second in product([(args, kinds.matcher(args)) for args in every], every):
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


@pytest.mark.gpu
@pytest.mark.parametrize("move", moves.EVERY)
def test_the_public_launch_serves_where_the_private_api_has_moved(monkeypatch, move):
    """On Hopper that takes in the Gluon kernel and its descriptors."""
    monkeypatch.setattr(launch, "_COMPILED", {})
    monkeypatch.setattr(launch, "_SHELLS", {})
    move(monkeypatch)
    spec = make_spec((8, 2), 128, rotary=Rotary(1e4, 16384))
    batch = make_batch("auto", spec=spec, padding=3)
    with pytest.warns(UserWarning, match="kvattn is using Triton's public launch") as warned:
        out, _ = batch.forward_and_check(sinks=(sinks := per_head(spec)[0]))
        if move is moves.EVERY[0]:  # the shells are the same however the API has moved
            make_batch("auto", spec=make_spec((8, 2), 128, kv_dtype=E4M3), scales=(0.5, 2.0)).forward_and_check()
            shared_batch("auto", *tree((1, 32), (5, 0), own=20), make_spec((8, 2), 128)).forward_and_check()
            sparse = make_batch("auto", [(1, 700)], make_spec(summary=SummaryDecode(1024))).fill_new_tokens()
            sparse.check(
                sparse.backend.summary_decode(
                    0, sparse.q, sparse.backend.plan(sparse.metadata()), return_selection=True
                )[0]
            )
    assert sum("public launch" in str(warning.message) for warning in warned) == 1
    assert launch._SHELLS
    assert not launch._COMPILED

    plan = batch.backend.plan(batch.metadata())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed, _ = batch.backend.forward(0, batch.q, batch.k, batch.v, plan, sinks=sinks, return_lse=True)
    graph.replay()
    assert_same_bits(replayed, out)
