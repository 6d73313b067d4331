"""What an operator sees of a running backend: the periodic log line, and ranges in a profile."""

import logging

import pytest
import torch

from kvattn import AttentionMetadata, SummaryDecode
from kvattn.integrations.savings import Savings
from tests.support.harness import DEVICE, GPU, make_backend, make_batch, make_spec


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "engine")
    return logging.getLogger("engine")


def test_a_periods_steps_are_added_up_and_logged_once(provider, log, caplog, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("kvattn.integrations.savings.time.monotonic", lambda: clock[0])
    savings, dense = Savings(log), make_backend(provider, num_pages=80)
    sparse = make_backend(provider, make_spec(summary=SummaryDecode(256, dense_below=0)), num_pages=80)
    tables = [[*range(64), 64 + request] for request in range(8)]
    metadata = AttentionMetadata(range(9), [1025] * 8, tables)
    savings.add(sparse.plan(metadata))
    assert savings.wants_missed
    savings.add_missed(torch.tensor([[0.01, 0.03], [0, 0]], device=DEVICE))
    assert not savings.wants_missed and not caplog.messages
    clock[0], empty = 11, AttentionMetadata([0], [], [])
    savings.add(dense.plan(metadata))
    if GPU:
        torch.cuda.synchronize()
    savings.add(dense.plan(empty))
    assert caplog.messages == [
        "kvattn: shared prefixes saved 87.4% of the keys; summaries saved 75.0% of the keys; "
        "about 2.0% of the sampled attention mass was missed"
    ]


def test_each_operation_has_a_range_under_the_profiler():
    batch = make_batch("torch", [(2, 9)])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        batch.backend.forward(0, batch.q, batch.k, batch.v, batch.backend.plan(batch.metadata()))
    names = [event.name for event in profile.events() if event.name.startswith("kvattn.")]
    assert names == ["kvattn.plan", "kvattn.write", "kvattn.attend"]
