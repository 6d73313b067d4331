"""Summary decode of a request's drafts: each gets what decoding it alone would."""

from dataclasses import replace

import pytest
import torch

from kvattn import AttentionBackend, AttentionMetadata, SummaryDecode
from tests.support.harness import (
    DEVICE,
    FP32,
    GPU,
    assert_close,
    make_batch,
    make_spec,
    needs_triton,
    per_head,
    resident,
)

SUMMARY = SummaryDecode(64, block_size=8, local_window=8, dense_below=100, max_drafts=3)
# Drafts that pass the end of a block, or the longest dense length; a decode; too many tokens; a short request.
REQUESTS = [(4, 530), (3, 102), (0, 9), (1, 200), (5, 150), (2, 40)] + [(4, 20_000)] * GPU


def drafted(provider, requests=REQUESTS, heads=(4, 2), **options):
    batch = make_batch(provider, requests, make_spec(heads, 32, FP32, summary=SUMMARY, **options), padding=1)
    batch.fill_new_tokens()
    batch.backend.refresh_summaries(0, range(batch.cache.num_pages))
    return batch


def one_at_a_time(batch, dense=(), **options):
    """Each token as a request of its own, for a backend that takes no drafts."""
    spec = replace(batch.spec, summary=replace(SUMMARY, max_drafts=0))
    backend = AttentionBackend.from_cache(spec, batch.cache, batch.backend._provider.name)
    tokens = [
        (request, kv_len - back, q_len > 4 or request in dense)
        for request, (q_len, kv_len) in enumerate(batch.requests)
        for back in reversed(range(q_len))
    ]
    requests, lengths, forced = map(list, zip(*tokens, strict=True))
    metadata = AttentionMetadata(range(len(tokens) + 1), lengths, batch.table[requests], force_dense=forced)
    return backend.summary_decode(0, batch.q, backend.plan(metadata), return_selection=True, **options)


@pytest.mark.parametrize(("heads", "on_device"), [((4, 2), False), ((5, 1), True)])
def test_each_draft_gets_what_decoding_it_alone_would(provider, as_if_on_device, heads, on_device):
    batch = drafted(provider, heads=heads)
    backend, sinks = batch.backend, per_head(batch.spec)[0]
    static = backend.static_plan(8, 32, 20_000 if GPU else 600) if on_device else None
    plan = backend.plan(batch.metadata(on_device), out=static)
    out, blocks, missed = backend.summary_decode(0, batch.q, plan, return_selection=True, sinks=sinks)
    want, lists, want_missed = one_at_a_time(batch, sinks=sinks)
    assert_close(out, want.double(), FP32)
    torch.testing.assert_close(missed, want_missed, atol=1e-4, rtol=1e-3)
    assert torch.equal(blocks[[0, 1, 3]], lists[[3, 6, 7]]) and not torch.equal(lists[2], lists[3])
    assert missed[:8].all(1).tolist() == [True] * 4 + [False] + [True] * 3


@needs_triton
@pytest.mark.parametrize("max_drafts", [0, 3])
def test_a_step_whose_scores_outgrow_their_scratch_is_served_in_turns(monkeypatch, max_drafts):
    """With room for two rows at a time, so that a request's drafts lie on both sides of a turn's start."""
    monkeypatch.setattr("kvattn.kernels.summary.views.PLANE_BYTES", (2 + max_drafts) * 4 * 6 * 64)
    batch = drafted("torch", [(1, 150), (1, 30), (1, 130), (3, 170), (1, 120)])
    spec = replace(batch.spec, summary=replace(SUMMARY, max_drafts=max_drafts))
    backends = (AttentionBackend.from_cache(spec, batch.cache, name) for name in ("triton", "torch"))
    got, want = (each.attend(0, batch.q, each.plan(batch.metadata())) for each in backends)
    assert_close(got, want.double(), FP32)


def test_a_draft_counts_a_budget_and_its_request_is_needed_once(provider):
    batch = drafted(provider, REQUESTS[:6])
    stats = batch.backend.plan(batch.metadata()).stats()
    assert (stats.keys_needed, stats.keys_read) == (530 + 102 + 200 + 150 + 40, 7 * 64 + 100 + 150 + 40)


def test_drafts_are_written_and_force_dense_holds_for_all_of_them(provider):
    batch = drafted(provider, [(3, 130), (4, 137)], batch_invariant=True)
    plan = batch.backend.plan(batch.metadata(force_dense=[True, False]))
    out = batch.backend.forward(0, batch.q, batch.k, batch.v, plan)
    batch.check_stored()
    assert_close(out, one_at_a_time(batch, dense=[0])[0].double(), FP32)


@pytest.mark.parametrize("rule", [{"causal": False}, {"parents": [-1, 0, 0, 0]}, {"spans": [[(147, 150)]]}], ids=str)
def test_tokens_that_are_no_plain_chain_stay_dense(provider, rule):
    drafted(provider, [(3, 150)]).attend_and_check(**rule)


def test_drafts_past_a_stated_bound_give_nan(provider, as_if_on_device):
    batch = drafted(provider, [(3, 150), (2, 150)])
    plan = batch.backend.plan(AttentionMetadata(*map(resident, ([0, 3, 5], [150, 150], batch.table)), max_query_len=2))
    assert batch.backend.attend(0, batch.q, plan).isnan().flatten(1).all(1).tolist() == [True] * 3 + [False] * 3


def test_what_drafts_cannot_take_is_refused():
    backend = AttentionBackend(make_spec(summary=SUMMARY), num_layers=1, num_pages=1, device=DEVICE)
    with pytest.raises(ValueError, match="max_drafts must be from 0 to 15"):
        replace(SUMMARY, max_drafts=16)
    with pytest.raises(ValueError, match="max_requests must be from 1 to 8192"):
        backend.static_plan(8193, 1, 1)
    with pytest.raises(ValueError, match="cannot be combined with max_drafts"):
        backend.summary_decode(0, None, None, selected=[[[0]]])
