import os
import warnings

import pytest
import torch

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

from kvattn.ops import route as routing
from kvattn.providers import flashinfer
from tests.support.harness import FLASHINFER, GPU, PROVIDERS, needs_triton

# What the flashinfer provider does not promise. It waits for device metadata, and refuses any that is bad.
NOT_FOR_FLASHINFER = {
    "test_plan_and_forward_never_wait_for_the_device",
    "test_bad_page_id_on_the_device_reads_as_zeros_and_is_never_written",
    "test_device_metadata_that_makes_no_sense_gives_nan_and_not_a_guess",
}


@pytest.fixture(params=PROVIDERS + ["flashinfer"] * (GPU and FLASHINFER))
def provider(request, monkeypatch):
    """A test is skipped on flashinfer at the point where that provider declines it."""
    if request.param == "flashinfer":
        if request.node.originalname in NOT_FOR_FLASHINFER:
            pytest.skip("the flashinfer provider checks device metadata on the host")
        given = request.node.callspec.params
        if given.get("size", 0) == 2.0**40 and given.get("soft_cap", 0) is None:
            request.applymarker(pytest.mark.xfail(reason="FlashInfer gives NaN for scores near 2^50"))
        lacks = flashinfer._lacks
        monkeypatch.setattr(flashinfer, "_lacks", lambda spec: (reason := lacks(spec)) and pytest.skip(reason))
        monkeypatch.setattr(flashinfer, "_refuse", pytest.skip)
    return request.param


@pytest.fixture
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", pytest.param("triton", marks=needs_triton)])
def route(request, monkeypatch, seeded):
    """Send the standalone functions down each of their two paths, whatever the device."""
    obstacle = "this test is of the torch path" if request.param == "torch" else None
    monkeypatch.setattr("kvattn.providers.choose.triton_obstacle", lambda *_, **__: obstacle)
    monkeypatch.setattr(routing, "_PROVIDERS", {})
    routing.gpu_for.cache_clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "kvattn is using its slow torch provider")
        yield request.param
    routing.gpu_for.cache_clear()


@pytest.fixture
def as_if_on_device(monkeypatch):
    """Without a GPU, treat metadata tensors as the host treats device ones: unread and unchecked."""
    if not GPU:
        monkeypatch.setattr("kvattn.planning.arrays._on_host", lambda tensor: not getattr(tensor, "resident", False))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        if item.get_closest_marker("checkpoint") and os.environ.get("HF_HUB_OFFLINE") == "1":
            item.add_marker(pytest.mark.skip(reason="HF_HUB_OFFLINE is set"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """FlashInfer takes minutes to compile each variant. Under `FLASHINFER_DISABLE_JIT=1`, skip those not built yet."""
    try:
        return (yield)
    except RuntimeError as error:
        if type(error).__name__ == "MissingJITCacheError":
            pytest.skip("FlashInfer has not built this variant, and FLASHINFER_DISABLE_JIT is set")
        raise


def pytest_addoption(parser):
    parser.addoption("--random-specs", type=int, default=8, help="how many random specs test_random.py draws")


def pytest_generate_tests(metafunc):
    if "spec_seed" in metafunc.fixturenames:
        metafunc.parametrize("spec_seed", range(metafunc.config.getoption("random_specs")))


@pytest.fixture(autouse=True)
def share_the_gpu():
    """Workers run side by side, so none may sit on the gigabytes that one test needed."""
    yield
    if GPU and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()
