"""Requests whose block tables begin alike read those keys once, and get what they would have got alone."""

import dataclasses
import random

import pytest
import torch

from kvattn import AttentionMetadata, PageAllocator, PlanStats, Rotary, SummaryDecode
from tests.support.forests import SharedBatch, random_forest, shared_batch, tree
from tests.support.harness import (
    DEVICE,
    E4M3,
    FP32,
    GPU,
    assert_close,
    assert_same_bits,
    make_backend,
    make_batch,
    make_spec,
    per_head,
    randn,
    resident,
)

SPEC = make_spec((8, 2), 128) if GPU else make_spec((4, 1), 32)


@pytest.fixture
def provider(provider):
    if provider == "flashinfer":
        pytest.skip("the flashinfer provider shares nothing")
    return provider


def attend(batch, on_device=False, mask=None, **options):
    """Check a step, and return its plan."""
    plan = batch.backend.plan(batch.fill_new_tokens().metadata(on_device, mask=mask))
    batch.check(batch.backend.attend(0, batch.q, plan, return_lse=True, **options), mask=mask, **options)
    return plan


def saved(plan):
    stats = plan.stats()
    return stats.keys_needed - stats.keys_read


def test_a_shared_prefix_is_read_once(provider):
    plan = attend(shared_batch(provider, *tree((1, 32), (5, 0), own=20), SPEC, padding=1))
    assert plan.stats() == PlanStats(keys_needed=5 * 532, keys_read=512 + 5 * 20)
    assert "shared prefixes: 1 group, which saves 77% of the keys" in plan.explain()


def test_groups_nest_and_may_be_scattered_through_the_batch(provider):
    plan = attend(shared_batch(provider, *tree((1, 16), (2, 32), (6, 0), own=9, new=2), SPEC))
    assert plan.stats() == PlanStats(6 * 777, 256 + 2 * 512 + 6 * 9)


def test_a_group_may_have_many_tiles_of_rows(provider):
    count = 300 if GPU else 21
    plan = attend(shared_batch(provider, *tree((1, 48), (count, 0), own=3), SPEC))
    assert plan.stats().keys_read == 768 + 3 * count


@pytest.mark.parametrize(
    "options", [{"kv_dtype": E4M3}, {"soft_cap": 5.0}, {"causal": False}, {"dtype": FP32}], ids=str
)
def test_sharing_with_drafts_sinks_alibi_and_a_prompt_beside_it(provider, options):
    spec = make_spec((SPEC.num_q_heads, SPEC.num_kv_heads), SPEC.head_dim, **options)
    requests, tables = tree((1, 32), (5, 0), own=70, new=3)
    requests[1] = (66, requests[1][1])
    batch = shared_batch(provider, requests, tables, spec, scales=(0.5, 2.0) if "kv_dtype" in options else None)
    sinks, slopes = per_head(spec)
    assert saved(attend(batch, sinks=sinks, alibi_slopes=slopes)) == 3 * 512


def test_a_mask_hides_none_of_the_shared_keys(provider):
    batch = shared_batch(provider, *tree((1, 32), (3, 0), own=4, new=4), SPEC)
    assert saved(attend(batch, mask=batch.random_mask())) == 2 * 512


@pytest.mark.parametrize("seed", range(40 if GPU else 3))
def test_random_forests_match_the_oracle(provider, as_if_on_device, seed):
    draw = random.Random(seed)
    page_size, new_tokens = draw.choice([16, 16, 48, 256]), draw.choice([(1,), (1, 1, 0, 2, 5), (1, 1, 1, 4, 90)])
    forest = random_forest(draw, draw.choice([9, 40, 150]) if GPU else 7, 3000 if GPU else 900, page_size, new_tokens)
    attend(shared_batch(provider, *forest, SPEC, page_size, seed=seed), on_device=seed % 2 and provider != "torch")


def test_tables_that_agree_then_differ_then_agree_again(provider):
    requests, tables = tree((1, 64), (4, 0), own=5)
    tables[2][35] = 1 + max(map(max, tables))  # between two of the pages that are tallied
    assert saved(attend(shared_batch(provider, requests, tables, SPEC))) >= 2 * 1024


def test_one_page_at_two_positions(provider):
    requests, tables = tree((1, 64), (3, 0), own=5)
    for table in tables:
        table[39] = table[7]
    tables.append([*tables[0][8:64], 1 + max(map(max, tables))])  # the same pages, elsewhere in a request
    attend(shared_batch(provider, [*requests, (1, 56 * 16 + 1)], tables, SPEC))


def test_keys_that_one_member_is_still_writing_are_causal_for_it(provider):
    """The first request computes the last two tokens of a page that the others already have in their tables."""
    requests, tables = tree((1, 40), (4, 0), own=1)
    batch = shared_batch(provider, [(2, 640), *requests[1:]], tables, SPEC)
    plan = batch.backend.plan(batch.metadata())
    batch.check(batch.backend.forward(0, batch.q, batch.k, batch.v, plan, return_lse=True))
    assert saved(plan) == 3 * 512


def test_means_over_a_shared_page(provider):
    """With q = 0, an output is the mean of the visible values."""

    def means(window, metadata):
        backend = make_backend(provider, make_spec((1, 1), 16, FP32, window=window), page_size=4)
        backend.cache.value(0)[:2] = torch.arange(8.0, device=DEVICE).view(2, 4, 1, 1)
        q = torch.zeros(metadata.query_start[-1], 1, 16, device=DEVICE)
        return backend.attend(0, q, backend.plan(metadata))[:, 0, 0].tolist()

    assert means(None, AttentionMetadata([0, 2, 3], [4, 5], [[0], [0, 1]])) == pytest.approx([1, 1.5, 2])
    assert means(3, AttentionMetadata([0, 1, 2], [5, 8], [[0, 1], [0, 1]])) == pytest.approx([3, 6])


def test_tables_that_agree_only_in_unused_entries_share_nothing(provider):
    batch = make_batch(provider, [(1, 2000), (1, 2100), (1, 2200)], dataclasses.replace(SPEC, window=40))
    assert attend(batch).stats() == PlanStats(120, 120)
    batch = make_batch(provider, [(1, 20), (1, 20), (1, 20), (1, 1500)], SPEC)
    assert attend(batch).stats() == PlanStats(1560, 1560)


@pytest.mark.parametrize("hostile", [-1, -(2**31), 2**31 - 1, 1 << 18])
def test_page_ids_outside_the_cache_read_as_zeros_when_shared_too(provider, as_if_on_device, hostile):
    batch = shared_batch(provider, *tree((1, 32), (4, 0), own=3), SPEC).fill_new_tokens()
    table, page = batch.table.clone(), int(batch.table[0, 7])
    table[:, 7] = hostile
    for pages in batch.pages:
        pages[page] = 0
    metadata = AttentionMetadata(resident(batch.starts), resident([515] * 4), resident(table))
    batch.check(batch.backend.attend(0, batch.q, batch.backend.plan(metadata), return_lse=True))


def test_pages_whose_tallies_collide_are_not_taken_for_one(provider, as_if_on_device):
    """The second and third requests' pages are outside the cache, each 2^18 past the one before's."""
    batch = make_batch(provider, [(1, 1100)], SPEC).fill_new_tokens()
    table = torch.cat([batch.table[:, :69] + (shift << 18) for shift in range(3)])
    plan = batch.backend.plan(AttentionMetadata(resident([0, 1, 2, 3]), resident([1100] * 3), resident(table)))
    out = batch.backend.attend(0, batch.q.repeat(3, 1, 1), plan)
    batch.check(out[:1])
    assert not out[1:].any()
    assert saved(plan) == 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"share_prefixes": False}, "share_prefixes is False"),
        ({"batch_invariant": True}, "batch_invariant"),
        ({"window": 600}, "window"),
        ({"summary": SummaryDecode(4096)}, "summary decode"),
    ],
    ids=str,
)
def test_an_option_that_rules_sharing_out_is_named(provider, options, reason):
    plan = attend(shared_batch(provider, *tree((1, 32), (3, 0), own=3), dataclasses.replace(SPEC, **options)))
    assert saved(plan) == 0
    assert reason in next(line for line in plan.explain().splitlines() if line.startswith("shared prefixes: off"))


def test_a_prefix_too_short_to_pay_is_read_by_each(provider):
    assert saved(attend(shared_batch(provider, *tree((1, 16), (2, 0), own=3), SPEC))) == 0


def test_a_sparse_request_counts_its_budget(provider):
    batch = make_batch(provider, [(1, 700), (1, 90), (3, 700)], dataclasses.replace(SPEC, summary=SummaryDecode(128)))
    assert batch.backend.plan(batch.metadata()).stats() == PlanStats(1490, 128 + 90 + 700)


def test_forks_that_copy_on_write_decode_as_they_do_unshared(provider):
    def decode(share):
        torch.manual_seed(0)
        spec = dataclasses.replace(SPEC, rotary=Rotary(1e4, 4096), share_prefixes=share)
        backend = make_backend(provider, spec, num_pages=48)
        pages, shapes = PageAllocator(backend.cache), [SPEC.num_q_heads, SPEC.num_kv_heads, SPEC.num_kv_heads]
        pages.grow({0: 520})
        for stored in (backend.cache.key(0), backend.cache.value(0)):
            stored.copy_(randn(*stored.shape))
        for child in (1, 2):
            pages.fork(0, child)
        outs = []
        for _ in range(2):
            plan = backend.plan(pages.grow(dict.fromkeys(range(3), 1)))
            outs.append(backend.forward(0, *(randn(3, heads, SPEC.head_dim) for heads in shapes), plan))
            assert saved(plan) == 2 * 512 * share
        return torch.cat(outs)

    assert_close(decode(True), decode(False).double(), SPEC.dtype)


@pytest.mark.gpu
def test_one_graph_plans_and_attends_as_the_sharing_changes():
    backend, count = make_backend("auto", SPEC, num_pages=20_000), 40
    static = backend.static_plan(count, 2 * count, 65536, max_query_len=2)
    arrays = [torch.zeros(shape, dtype=torch.int32, device=DEVICE) for shape in (count + 1, count, (count, 4096))]
    q = randn(2 * count, SPEC.num_q_heads, SPEC.head_dim)
    backend.warm_up()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = backend.attend(0, q, backend.plan(AttentionMetadata(*arrays), out=static))

    forests = [random_forest(random.Random(seed), count, 2000, new_tokens=(0, 1, 1, 2)) for seed in range(6)]
    savings = []
    for forest in [*forests, tree((1, 64), (count, 0), own=7), tree((count, 0), own=900)]:
        batch = SharedBatch(backend, *forest, padding=2 * count - sum(new for new, _ in forest[0])).fill_new_tokens()
        arrays[0].copy_(torch.tensor(batch.starts))
        arrays[1].copy_(torch.tensor([keys for _, keys in batch.requests]))
        arrays[2][:, : batch.table.shape[1]] = batch.table
        q.copy_(batch.q)
        graph.replay()
        first = out.clone()
        batch.check(first)
        graph.replay()
        assert_same_bits(out, first)
        savings.append(saved(static))
    assert all(savings[:-1])
    assert savings[-2:] == [(count - 1) * 1024, 0]
