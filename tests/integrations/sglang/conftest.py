"""Puts SGLang on the CPU, in this process and the ones that it starts."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
STAND_INS = str(HERE / "stand_ins")
HAS_KERNELS = importlib.util.find_spec("sgl_kernel") is not None

ON_A_CPU = {"SGLANG_USE_CPU_ENGINE": "1", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
ON_A_CPU["TORCHDYNAMO_DISABLE"] = "1"  # SGLang compiles small functions of some models, for seconds each
AS_FOUND = {name: os.environ.get(name) for name in (*ON_A_CPU, "PYTHONPATH")}
os.environ.update(ON_A_CPU, OMP_NUM_THREADS="1")
os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_DISABLE_TELEMETRY="1")
paths = [STAND_INS, str(HERE / "site"), str(HERE.parents[2])]
sys.path[:0] = paths
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Each worker reads this file for itself, and would otherwise find no GPU and mistake the stand-in for kernels."""
    for name, value in AS_FOUND.items():
        del os.environ[name]
        if value is not None:
            os.environ[name] = value


@pytest.fixture
def on_a_gpu(monkeypatch):
    """Undoes that for the processes of one test."""
    if not HAS_KERNELS:
        pytest.skip("SGLang needs its compiled kernels on a GPU")
    for name in ON_A_CPU:
        monkeypatch.delenv(name)
        if AS_FOUND[name] is not None:
            monkeypatch.setenv(name, AS_FOUND[name])
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path != STAND_INS])
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"].removeprefix(STAND_INS + os.pathsep))
