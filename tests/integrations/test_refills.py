"""A static plan that a graph refills serves each step as `plan` would."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from kvattn.integrations.refills import Refills
from tests.support.harness import GPU, make_batch

REQUESTS = [(1, 900), (1, 40), (1, 333)]


@pytest.fixture
def engine(provider):
    """A recorded step, and a spy on `plan`."""
    if provider == "flashinfer":
        pytest.skip("a graph cannot capture it")
    batch = make_batch(provider, REQUESTS).fill_new_tokens()
    metadata = batch.metadata(on_device=True, max_query_len=1)
    refills = Refills(batch.backend, batch.backend.static_plan(4, 8, 1000))
    refills.plan(metadata)
    refills.record()
    with mock.patch.object(batch.backend, "plan", wraps=batch.backend.plan) as spy:
        yield batch, metadata, refills, spy


def check(batch, plan):
    batch.check(batch.backend.attend(0, batch.q, plan, return_lse=True))


def test_new_lengths_at_the_same_addresses_are_followed(engine):
    batch, metadata, refills, spy = engine
    for lengths in ([700, 39, 1], [2, 40, 300]):
        batch.requests = [(1, length) for length in lengths]
        metadata.kv_lens.copy_(torch.tensor(lengths))
        check(batch, refills.plan(replace(metadata)))
    assert spy.call_count == (0 if GPU else 2)


def test_a_step_of_another_form_is_planned_and_so_is_the_next(engine):
    batch, metadata, refills, spy = engine
    for other in (replace(metadata, kv_lens=metadata.kv_lens.clone()), replace(metadata, max_query_len=2)):
        check(batch, refills.plan(other))
        check(batch, refills.plan(metadata))
    assert spy.call_count == 4


def test_metadata_on_the_host_is_read_each_time(engine):
    batch, metadata, refills, spy = engine
    on_host = replace(metadata, kv_lens=metadata.kv_lens.cpu())
    refills.plan(on_host)
    refills.record()
    check(batch, refills.plan(on_host))
    assert spy.call_count == 2


def test_checks_by_value_are_not_skipped(engine, monkeypatch):
    _, metadata, refills, _ = engine
    monkeypatch.setenv("KVATTN_CHECK", "1")
    metadata.kv_lens[1] = -5
    with pytest.raises(ValueError, match=r"kv_lens\[1\]"):
        refills.plan(metadata)
