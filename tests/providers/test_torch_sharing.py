"""How the torch provider shares a prefix. `tests/test_shared_prefixes.py` has what every provider promises."""

import dataclasses
import random

import pytest
import torch

from kvattn import AttentionMetadata, PlanStats, SummaryDecode
from kvattn.common import prefixes
from kvattn.providers.torch import paging, sharing
from tests.support.forests import SharedBatch, random_forest, shared_batch, tree
from tests.support.harness import GPU, make_backend, make_batch, make_spec, needs_triton, per_head, resident

SPEC = make_spec((4, 2), 16)
NESTED = tree((1, 16), (2, 32), (6, 0), own=9, new=3)
NESTED_STATS = PlanStats(6 * 777, 256 + 2 * 512 + 6 * 9)


def test_stats_count_the_keys_that_are_really_gathered(monkeypatch):
    batch, load, gathered = shared_batch("torch", *NESTED, SPEC).fill_new_tokens(), paging.load_layer, []
    monkeypatch.setattr(paging, "load_layer", lambda *given: gathered.append(given[-1].numel()) or load(*given))
    plan = batch.backend.plan(batch.metadata())
    batch.check(batch.backend.attend(0, batch.q, plan))
    assert sum(gathered) == plan.stats().keys_read == NESTED_STATS.keys_read


@pytest.mark.parametrize("elements", [1 << 5, 1 << 24], ids=["small blocks", "one block"])
def test_tree_drafts_share_with_sinks_and_alibi(monkeypatch, elements):
    monkeypatch.setattr("kvattn.providers.torch.provider._BLOCK_ELEMENTS", elements)
    batch = shared_batch("torch", *NESTED, make_spec((4, 2), 16, value_dim=8), padding=2)
    sinks, slopes = per_head(SPEC)
    batch.forward_and_check(parents=batch.random_parents(), sinks=sinks, alibi_slopes=slopes)
    assert batch.backend.plan(batch.metadata(parents=batch.random_parents())).stats() == NESTED_STATS


def test_huge_scores_that_tie_are_weighed_alike_in_a_prefix_and_a_tail():
    """An LSE of 2^40 has no bits left for how many keys it sums."""
    batch = shared_batch("torch", *tree((1, 32), (3, 0), own=5), SPEC).fill_new_tokens()
    batch.q.fill_(2.0**20)
    batch.pages[0].fill_(2.0**18)
    batch.check(batch.backend.attend(0, batch.q, batch.backend.plan(batch.metadata())))


def test_each_stride_of_a_table_is_looked_at_once_at_most():
    looks, depth = [], 400  # a comb: request `n` leaves the others after `n` strides

    def pages(request, begin, end):
        looks.append((request, begin))
        return b"spine" if end <= request * prefixes.STRIDE else b"%d" % request

    groups = list(sharing.find_groups(dict.fromkeys(range(depth), depth * prefixes.STRIDE), pages))
    assert len(looks) == len(set(looks))
    assert [group.keys for group in groups] == [range(256 * n, 256 * n + 256) for n in range(prefixes.LEVELS)]


def test_very_uneven_lists_share_too():
    requests, tables = tree((1, 32), (3, 0), own=3)
    backend = make_backend("torch", SPEC, 40)
    batch = SharedBatch(backend, requests, tables).fill_new_tokens()
    idle = 3000
    starts, kv_lens = batch.starts + batch.starts[-1:] * idle, [515] * 3 + [0] * idle
    plan = backend.plan(AttentionMetadata(starts, kv_lens, tables + [[]] * idle))
    assert plan._step.table_rows is not None
    batch.check(backend.attend(0, batch.q, plan))
    assert plan.stats() == PlanStats(3 * 515, 512 + 3 * 3)


def test_a_compiled_call_follows_a_static_plan_as_the_sharing_changes():
    backend = make_backend("torch", SPEC, 320)
    static = backend.static_plan(6, 18, 800)
    attend = torch.compile(lambda q: backend.attend(0, q, static), backend="aot_eager", fullgraph=True)
    alone = tree((6, 0), own=777, new=3)
    for forest, read in [(NESTED, NESTED_STATS.keys_read), (alone, 6 * 777), (NESTED, NESTED_STATS.keys_read)]:
        batch = SharedBatch(backend, *forest).fill_new_tokens()
        metadata = dataclasses.replace(batch.metadata(), block_table=batch.table.clone())
        backend.plan(metadata, out=static)
        metadata.block_table.zero_()  # the plan has its own copy
        batch.check(attend(batch.q))
        assert static.stats().keys_read == (6 * 777 if GPU else read)
    assert ("off, since a graph may replay" in static.explain()) == GPU


@pytest.mark.parametrize("hidden", ["kv_lens", "block_table"])
def test_metadata_on_the_device_is_not_waited_for_and_explain_says_so(as_if_on_device, hidden):
    batch = shared_batch("torch", *NESTED, SPEC).fill_new_tokens()
    metadata = batch.metadata()
    plan = batch.backend.plan(dataclasses.replace(metadata, **{hidden: resident(getattr(metadata, hidden))}))
    batch.check(batch.backend.attend(0, batch.q, plan))
    assert plan.stats() == PlanStats(6 * 777, 6 * 777)
    assert plan.explain().splitlines()[-1].startswith("shared prefixes: off, since reading ")


def test_explain_counts_the_sparse_requests_and_not_those_forced_dense():
    spec = dataclasses.replace(SPEC, summary=SummaryDecode(120))
    batch = make_batch("torch", [(1, 700), (1, 700), (0, 700), (1, 480)], spec)
    plan = batch.backend.plan(batch.metadata(force_dense=[False, True, False, False]))
    assert plan.stats() == PlanStats(1880, 128 + 700 + 480)
    assert plan.explain().splitlines()[:2] == [
        "attention: 3 requests in torch, one at a time",
        "summary decode: 1 of those requests",
    ]


def test_broken_requests_count_no_keys(as_if_on_device):
    def plan(starts, kv_lens):
        return make_backend("torch", SPEC).plan(AttentionMetadata(*map(resident, (starts, kv_lens, [[0], [1]]))))

    assert plan([0, 1, 2], [9, 99]).stats() == PlanStats(9, 9)
    assert plan([0, 2, 1], [9, 9]).stats() == PlanStats(0, 0)
    assert "every row is NaN" in plan([0, 2, 1], [9, 9]).explain()


@needs_triton
@pytest.mark.parametrize(("page_size", "seed"), [(16, 0), (16, 1), (48, 0), (256, 1)])
def test_the_host_finds_what_the_device_finds(page_size, seed):
    requests, tables = random_forest(random.Random(seed), 60, 3000, page_size, (1, 1, 1, 0, 2, 90))
    starts = torch.tensor([0, *(new for new, _ in requests)]).cumsum(0)
    metadata, pages = AttentionMetadata(starts, [keys for _, keys in requests], tables), sum(map(len, tables))
    host, device = (make_backend(name, SPEC, pages, page_size).plan(metadata) for name in ("torch", "triton"))
    assert host.stats().keys_read < host.stats().keys_needed
    assert host.stats() == device.stats()
    assert host.explain().splitlines()[-1] == device.explain().splitlines()[-1]
