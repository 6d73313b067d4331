"""Block tables given as very uneven lists, which stay end to end."""

import tracemalloc
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvattn import AttentionBackend, AttentionMetadata, SummaryDecode
from kvattn.planning import tables
from kvattn.planning.step import make_step
from tests.providers.test_providers import some_flashinfer  # noqa: F401
from tests.support.harness import BF16, DEVICE, assert_close, make_batch, make_spec, resident

UNEVEN = [(1, 3), (0, 0), (2, 5), (0, 40), (70, 480), (1, 16), (0, 0), (3, 9), (1, 1)]
TARGET = torch.empty(0, device=DEVICE).device


@pytest.fixture
def small_tables_too(monkeypatch):
    monkeypatch.setattr(tables, "_CHEAP_ENTRIES", 0)


def ragged(batch, on_device=False):
    kv_lens = [kv_len for _, kv_len in batch.requests]
    rows = [row[: -(-kv_len // 16)] for row, kv_len in zip(batch.table.tolist(), kv_lens, strict=True)]
    return AttentionMetadata(batch.starts, resident(kv_lens) if on_device else kv_lens, rows)


@pytest.mark.parametrize(("static", "on_device", "window"), [(0, 0, None), (0, 1, 20), (1, 0, 20), (1, 1, None)])
def test_uneven_lists_give_the_same_attention(provider, small_tables_too, as_if_on_device, static, on_device, window):
    batch = make_batch(provider, UNEVEN, make_spec(window=window))
    plan = batch.backend.plan(ragged(batch, on_device), out=batch.backend.static_plan(9, 80, 480) if static else None)
    assert (plan._step.table_rows is None) == bool(static)
    batch.check(batch.backend.forward(0, batch.q, batch.k, batch.v, plan, return_lse=True))
    batch.check_stored()


def test_flashinfer_takes_uneven_lists(some_flashinfer, small_tables_too):  # noqa: F811
    batch = make_batch("flashinfer", UNEVEN).fill_new_tokens()
    batch.check(batch.backend.attend(0, batch.q, batch.backend.plan(ragged(batch))))


def test_summary_decode_takes_uneven_lists(provider, small_tables_too):
    spec = make_spec(summary=SummaryDecode(64, local_window=16, dense_below=0))
    batch = make_batch(provider, [(1, 3), (1, 20), (1, 480), *[(1, 1)] * 4], spec).fill_new_tokens()
    batch.backend.refresh_summaries(0, batch.table[2, :30])
    got, want = (
        batch.backend.summary_decode(0, batch.q, batch.backend.plan(metadata), return_selection=True)
        for metadata in (ragged(batch), batch.metadata())
    )
    assert torch.equal(got[1], want[1])
    assert_close(got[0], want[0].double(), BF16)


def test_static_plan_drops_the_spare_end_of_a_long_row(small_tables_too):
    batch = make_batch("torch", [(1, 20), *[(1, 3)] * 7]).fill_new_tokens()
    metadata = ragged(batch)
    metadata.block_table[0] += [0] * 100
    batch.check(batch.backend.attend(0, batch.q, batch.backend.plan(metadata, out=batch.backend.static_plan(8, 8, 20))))


def test_length_on_the_device_cannot_run_on_into_the_next_row(provider, small_tables_too, as_if_on_device):
    if provider == "flashinfer":
        pytest.skip("the flashinfer provider checks device metadata on the host")
    batch = make_batch(provider, UNEVEN).fill_new_tokens()
    metadata = ragged(batch, on_device=True)
    metadata.kv_lens[0] = 17
    out, want = batch.backend.forward(0, batch.q, batch.k, batch.v, batch.backend.plan(metadata)), batch.expected()[0]
    assert out[0].isnan().all()
    assert_close(out[1:], want[1:], BF16)
    assert not torch.equal(batch.pages[1][batch.table[2, 0], 0], batch.v[0])


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9), st.lists(st.integers(-1, 30), max_size=3)), max_size=3),
    st.none() | st.integers(1, 9),
)
def test_uneven_lists_are_checked_as_a_padded_table_is(requests, window):
    q_lens, kv_lens, rows = zip(*requests, (0, 0, [0] * 300), *[(0, 0, [])] * 300, strict=True)
    metadata, outcomes = AttentionMetadata(torch.tensor([0, *q_lens]).cumsum(0), kv_lens, rows), []
    for plain in (False, True):
        try:
            with mock.patch.object(tables, "_CHEAP_ENTRIES", 2**40 if plain else 0):
                step = make_step(metadata, make_spec(window=window), 4, TARGET, None)
            assert (step.table_rows is None) == plain
            outcomes.append(step.pages_needed)
        except ValueError as error:
            outcomes.append("must be a page id" in str(error))
    assert outcomes[0] is outcomes[1]


@pytest.mark.parametrize("static", [False, True])
def test_planning_takes_memory_in_proportion_to_the_ids_given(static):
    """One request of a million tokens, and many of one page."""
    backend, others = AttentionBackend.unbound(make_spec(), page_size=16, device="cpu"), 256 if static else 2560
    out = backend.static_plan(others + 1, others + 1, 2**20) if static else None
    rows = [list(range(2**16)), *([2**16 + page] for page in range(others))]
    tracemalloc.start()  # which sees numpy's arrays
    plan = backend.plan(AttentionMetadata(range(others + 2), [2**20] + [16] * others, rows), out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * (2**16 + others)
    assert static or plan._step.block_table.numel() == 2**16 + others
