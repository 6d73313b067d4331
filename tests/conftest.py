import os

import pytest
import torch

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

from tests.harness import GPU, PROVIDERS


@pytest.fixture(params=PROVIDERS)
def provider(request):
    return request.param


@pytest.fixture
def as_if_on_device(monkeypatch):
    """Without a GPU, treat metadata tensors as the host treats device ones: unread and unchecked."""
    if not GPU:
        monkeypatch.setattr("kvattn.arrays._on_host", lambda tensor: not getattr(tensor, "resident", False))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        if item.get_closest_marker("checkpoint") and os.environ.get("HF_HUB_OFFLINE") == "1":
            item.add_marker(pytest.mark.skip(reason="HF_HUB_OFFLINE is set"))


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
