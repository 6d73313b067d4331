"""Sparse requests that share a prefix read its summaries once, and pick what they would have picked alone."""

import random
from dataclasses import replace

import pytest
import torch

from kvattn import AttentionBackend, SummaryDecode
from tests.support.forests import random_forest, shared_batch, tree
from tests.support.harness import GPU, assert_same_bits, make_spec

# Blocks of 4 make a tile of scoring 256 keys, which keeps the interpreter's work small.
SUMMARY = SummaryDecode(128, local_window=24, dense_below=0) if GPU else SummaryDecode(32, block_size=4, local_window=4)
PAGES = 4 * SUMMARY.block_size  # in a tile


@pytest.fixture
def provider(provider):
    if provider in ("torch", "flashinfer"):
        pytest.skip("only the kernels share summaries")
    return provider


def explain_and_check(provider, requests, tables, heads=(8, 2) if GPU else (2, 1), **options):
    spec = make_spec(heads, 128 if GPU else 16, summary=replace(SUMMARY, **options))
    batch = shared_batch(provider, requests, tables, spec, padding=1).fill_new_tokens()
    batch.backend.refresh_summaries(0, range(batch.cache.num_pages))
    alone = AttentionBackend.from_cache(replace(spec, share_prefixes=False), batch.cache, provider)
    plan, unshared = batch.backend.plan(batch.metadata()), alone.plan(batch.metadata())
    out, blocks, missed = batch.backend.summary_decode(0, batch.q, plan, return_selection=True)
    want, want_blocks, want_missed = alone.summary_decode(0, batch.q, unshared, return_selection=True)
    assert torch.equal(blocks, want_blocks)
    assert_same_bits(out, want)
    assert_same_bits(missed, want_missed)
    assert "summaries: read once" not in unshared.explain()
    return plan.explain()


@pytest.mark.parametrize("count", [3, 70] if GPU else [3])
def test_a_group_may_outnumber_a_tiles_columns(provider, count):
    said = explain_and_check(provider, *tree((1, 2 * PAGES), (count, 0), own=40))
    assert "summaries: read once for 1 group that shares a prefix" in said


def test_groups_nest_and_take_their_drafts_along(provider):
    requests, tables = tree((1, 2 * PAGES), (2, 2 * PAGES), (6, 0), own=2, new=2)
    requests[1] = (1, requests[1][1])
    assert "each of 3 groups" in explain_and_check(provider, requests, tables, max_drafts=1)


def test_a_group_may_lie_in_several_turns(provider, monkeypatch):
    monkeypatch.setattr("kvattn.kernels.summary.views.PLANE_BYTES", 2 * 4 * (10 if GPU else 3) * 3 * 64)
    assert "1 group" in explain_and_check(provider, *tree((1, 2 * PAGES), (3, 0), own=40))


@pytest.mark.parametrize("seed", range(12 if GPU else 1))
def test_random_forests(provider, seed):
    forest = random_forest(random.Random(seed), 30 if GPU else 5, 6000 if GPU else 700, new_tokens=(1, 1, 1, 0, 3, 40))
    explain_and_check(provider, *forest, max_drafts=3 * (seed % 2))
