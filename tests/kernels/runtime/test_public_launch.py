"""Where Triton's private API has moved, its public launch serves. The compiler is real, and the GPU is pretended."""

import os
import re
import subprocess
import sys
import traceback
import warnings
from typing import Any, NamedTuple

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kvattn import Rotary
from kvattn.kernels.runtime import interpreter, kinds, launch
from kvattn.kernels.runtime.gpu import INTERPRETING, Gpu
from kvattn.kernels.runtime.public import Shell
from kvattn.kernels.runtime.variant import Tile
from kvattn.kernels.runtime.views import Rows
from tests.kernels.runtime import moves
from tests.support.harness import GPU, make_batch, make_spec, per_head
from tests.support.pretend_gpu import pretend

CARD, GRID, OPTIONS = Gpu("cuda", 90, 132, 227 << 10), (3, 1, 1), launch.Options(2, 3, False, 96)
needs_compiler = pytest.mark.skipif(INTERPRETING or GPU, reason="runs in a process of its own, on a pretended GPU")
needs_interpreter = pytest.mark.skipif(not INTERPRETING, reason="needs Triton's interpreter")


class Job(NamedTuple):
    rows: Rows
    gain: float
    count: int
    extra: Any
    tile: Tile


@triton.jit
def scale(job, TWICE: tl.constexpr):
    tl.static_assert(job.rows.aligned and job.extra is None and TWICE)
    at = job.rows.data + job.count.to(tl.int64) * job.rows.token_stride + tl.arange(0, job.tile.keys)
    tl.store(at, tl.load(at) * job.gain)


@triton.jit
def faulty(job, TWICE: tl.constexpr):
    tl.static_assert(not TWICE, "a fault of the kernel's own")


def job(count=1, stride=4):
    return Job(Rows(torch.zeros(8), stride, 4, 1, True), 2.0, count, None, Tile(1, 1, 256))


@pytest.fixture
def launches(monkeypatch):
    monkeypatch.setattr(launch, "_COMPILED", {})
    monkeypatch.setattr(launch, "_SHELLS", {})
    with pretend(CARD) as noted, warnings.catch_warnings():
        warnings.filterwarnings("error", "kvattn")
        yield noted


@needs_interpreter
def test_those_that_need_the_compiler():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
    assert re.search(r"\d+ passed, 2 skipped", done.stdout)


@needs_interpreter
def test_a_step_through_shells_matches_the_oracle(monkeypatch):
    def run(kernel, grid, args, interpret=interpreter.run):
        shell = Shell(kernel, {}, args)
        names.add(kernel.fn.__name__)
        interpret(shell._kernel, grid, shell.spread(args))

    names, spec = set(), make_spec((2, 1), 16, rotary=Rotary(1e4, 512))
    monkeypatch.setattr(interpreter, "run", run)
    make_batch("triton", [(1, 300), (40, 41), (1, 1)], spec, padding=1).forward_and_check(sinks=per_head(spec)[0])
    assert names >= {"_deal", "_write", "_prefill", "_decode", "_merge"}


@needs_compiler
@pytest.mark.parametrize("move", moves.EVERY)
def test_each_launch_runs_once_with_its_options_and_there_is_one_warning(launches, monkeypatch, move):
    launch.launch(scale, CARD, GRID, OPTIONS, job(), True)
    monkeypatch.setattr(launch, "_COMPILED", {})
    move(monkeypatch)
    with pytest.warns(UserWarning, match="kvattn is using Triton's public launch") as warned:
        for count, stride in [(1, 4), (16, 64), (7, 0), (2**31, 2**32)]:
            launch.launch(scale, CARD, GRID, OPTIONS, job(count, stride), True)
    assert len(warned) == 1

    private, *public = launches
    assert [each.values[1:] for each in public] == [  # strides go in units of 16 bytes
        [1, 1, 1, 2.0, 1],
        [16, 1, 1, 2.0, 16],
        [0, 1, 1, 2.0, 7],
        [2**30, 1, 1, 2.0, 2**31],
    ]
    assert len({each.metadata.hash for each in public[:3]}) == 1, "a value caused a compile"
    for each in (private, *public):
        settings = {name: getattr(each.metadata, name) for name in (*OPTIONS._fields, "launch_pdl", "name")}
        assert (each.grid, settings) == (GRID, OPTIONS._asdict() | {"launch_pdl": True, "name": "scale"})
        assert "ld.global.v4" in each.ptx, "the rows' alignment was lost"


@needs_compiler
@pytest.mark.parametrize("move", [lambda _: None, moves.a_name_is_gone], ids=["unmoved", "moved"])
def test_a_compile_error_is_raised_with_no_warning_and_slows_no_other_kernel(launches, monkeypatch, move):
    with monkeypatch.context() as patch:
        move(patch)
        with pytest.raises(triton.CompilationError) as raised:
            launch.launch(faulty, CARD, GRID, OPTIONS, job(), True)
    assert "a fault of the kernel's own" in "".join(traceback.format_exception(raised.value))
    launch.launch(scale, CARD, GRID, OPTIONS, job(), True)
    assert (len(launches), launch._SHELLS) == (1, {})


@needs_compiler
def test_an_error_of_the_launch_itself_is_raised_and_not_tried_again(launches, monkeypatch):
    def start(compiled, gpu, grid, args, real=launch._start):
        real(compiled, gpu, grid, args)
        if launches:
            raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(launch, "_start", start)
    for count in (1, 2):
        with pytest.raises(RuntimeError, match="illegal memory access"):
            launch.launch(scale, CARD, GRID, OPTIONS, job(), True)
        assert (len(launches), launch._SHELLS) == (count, {})


class Map(TensorDescriptor, kinds.Descriptor):
    kind = "one"

    def typed(self):
        return TensorDescriptor(self.base, self.shape, self.strides, self.block_shape, self.layout)


@gluon.jit
def note_shape(tensor_map, job):
    gl.store(job.rows.data, (job.count.to(gl.int64) + tensor_map.block_type.shape[0]).to(gl.float32))


@needs_compiler
def test_gluon_alone_falls_back_if_its_source_has_moved_and_keeps_its_descriptors(launches, monkeypatch):
    moves._replace_module(monkeypatch, "triton.experimental.gluon._runtime", GluonASTSource=None)
    base = torch.zeros(64, 64, dtype=torch.half)
    args = Map(base, [64, 64], [64, 1], [8, 64], gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2)), job()
    with pytest.warns(UserWarning, match="GluonASTSource"):
        launch.launch(note_shape, CARD, GRID, launch.Options(), *args)
    launch.launch(scale, CARD, GRID, OPTIONS, job(), True)
    descriptor = launches[0].values[0]
    assert (type(descriptor), descriptor.block_shape) == (TensorDescriptor, [8, 64])
    assert descriptor.base is base
    assert [key[0] for key in (*launch._SHELLS, *launch._COMPILED)] == [note_shape.fn, scale.fn]
