"""Summary decode: which blocks it chooses, and what it makes of them."""

import math

import pytest
import torch

from kvattn import AttentionMetadata, Rotary, SummaryDecode
from tests.support import oracle, summary_oracle
from tests.support.harness import (
    DEVICE,
    E4M3,
    E5M2,
    FP16,
    FP32,
    GPU,
    Batch,
    assert_close,
    assert_same_bits,
    make_backend,
    make_batch,
    make_spec,
    per_head,
    resident,
)

SUMMARY = SummaryDecode(128, local_window=24, dense_below=0)
# Sparse decodes, one on a block's last slot and one in two tiles, among every kind of dense request.
REQUESTS = [(1, 333), (5, 200), (1, 128), (0, 20), (1, 1100), (1, 160), (1, 1)]
if GPU:
    REQUESTS += [(1, 70001), (300, 2111), (1, 129), (1, 9000)]
# On a GPU, q reaches the tensor cores with eight bits, so blocks this close may change places.
SLACK = 1e-2 if GPU else 1e-4


def sparse_batch(provider, requests=REQUESTS, page_size=16, summary=SUMMARY, scales=None, **options):
    """A batch whose cache holds every token. The summaries of the pages that nobody owns are NaN."""
    batch = make_batch(provider, requests, make_spec(summary=summary, **options), page_size, scales=scales)
    batch.fill_new_tokens()
    batch.cache._layer(0).summaries.fill_(0x7F)
    batch.backend.refresh_summaries(0, batch.table[batch.table < batch.cache.num_pages])
    return batch


def check(batch, result, blocks, **options):
    """`blocks` maps each sparse request to a set for each KV head. The other requests are dense."""
    want, want_lse = batch.expected(**options)
    for request, own in blocks.items():
        q, token = batch.rotated(batch.q, request, None).to(batch.spec.dtype)[0], batch.starts[request]
        want[token], want_lse[token] = summary_oracle.attend(batch.spec, q, *batch.stored(request), own, **options)
    assert_close(result[0], want, batch.spec.dtype)
    torch.testing.assert_close(result[1].double(), want_lse, atol=6e-3 if batch.spec.rotary else 2e-4, rtol=1e-5)


def decode_and_check(batch, plan=None, forced=(), **options):
    spec, summary = batch.spec, batch.spec.summary
    plan = plan or batch.backend.plan(batch.metadata())
    *result, blocks, missed = batch.backend.summary_decode(
        0, batch.q, plan, return_lse=True, return_selection=True, **options
    )
    sparse = {}
    for request, (q_len, kv_len) in enumerate(batch.requests):
        count, listed = -(-kv_len // summary.block_size), blocks[request].tolist()
        if q_len == 1 and kv_len > max(summary.budget, summary.dense_below) and request not in forced:
            q = batch.rotated(batch.q, request, None).to(spec.dtype)[0]
            summary_oracle.check_choice(spec, q, batch.stored(request)[0], listed, slack=SLACK, **options)
            sparse[request] = list(map(set, listed))
        else:
            own = list(range(count)) if q_len and count <= blocks.shape[2] else []
            assert listed == [own + [-1] * (blocks.shape[2] - len(own))] * spec.num_kv_heads
            assert not missed[batch.rows(request)].any()
    assert sparse
    check(batch, result, sparse, **options)
    return result, blocks, missed


@pytest.mark.parametrize("on_device", [False, True])
def test_a_mixed_batch_attends_to_its_best_blocks(provider, on_device, as_if_on_device):
    batch = sparse_batch(provider)
    plan = batch.backend.plan(batch.metadata(on_device, max_kv_len=max(kv_len for _, kv_len in REQUESTS)))
    (out, _), _, _ = decode_and_check(batch, plan)
    assert_same_bits(batch.backend.attend(0, batch.q, plan, return_lse=True)[0], out)


VARIANTS = {
    "e4m3": {"kv_dtype": E4M3, "scales": ([0.5, 0.03], 2.0)},
    "e5m2": {"kv_dtype": E5M2, "scales": (0.25, 0.5), "dtype": FP16},
    "cap and rotary": {"soft_cap": 2.0, "scale": 0.4, "rotary": Rotary(1e4, 2**17)},
    "float32, odd heads": {"heads": (7, 1), "dim": 40, "value_dim": 24, "dtype": FP32},
    "no groups": {"heads": (2, 2), "dim": 128},
    "a large group": {"heads": (71, 1), "dim": 16},
    "a group of seven, heads of 96": {"heads": (7, 1), "dim": 96, "dtype": FP16},
    "a group in two passes": {"heads": (20, 1)},
    "wide heads": {"heads": (2, 1), "dim": 256},
    "pages of three blocks": {"page_size": 48},
    "blocks of 5": {"page_size": 10, "summary": SummaryDecode(41, block_size=5, local_window=1, dense_below=0)},
    "blocks of 64": {"page_size": 64, "summary": SummaryDecode(256, block_size=64, dense_below=0)},
    "only the forced blocks": {"summary": SummaryDecode(96, dense_below=0)},
    "invariant": {"batch_invariant": True},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_options_combine_with_summaries(provider, name):
    requests = [(1, 333), (2, 90), *([(1, 20000), (1, 4096)] if GPU else [])]
    decode_and_check(sparse_batch(provider, requests, **VARIANTS[name]))


def test_sinks_join_the_ranking_and_the_result(provider):
    batch = sparse_batch(provider, [(1, 333), (1, 40)])
    decode_and_check(batch, sinks=4 + per_head(batch.spec)[0])


def test_force_dense_and_dense_below_turn_it_off(provider, as_if_on_device):
    summary = SummaryDecode(128, local_window=24, dense_below=200)
    batch = sparse_batch(provider, [(1, 200), (1, 201), (1, 250)], summary=summary)
    for on_device, flags in ((False, [False, False, True]), (True, resident([False, False, True], torch.bool))):
        decode_and_check(batch, batch.backend.plan(batch.metadata(on_device, force_dense=flags)), forced={2})


def test_by_default_four_budgets_are_enough_to_be_sparse(provider):
    batch = sparse_batch(provider, [(1, 385), (1, 97)], summary=SummaryDecode(96))
    _, _, missed = batch.backend.summary_decode(0, batch.q, batch.backend.plan(batch.metadata()), return_selection=True)
    assert (missed[0] > 0).all()
    assert not missed[1].any()


def test_tied_scores_fill_exactly_the_budget(provider):
    batch = sparse_batch(provider, [(1, 70001 if GPU else 1100)])
    batch.q.zero_()
    decode_and_check(batch)


def test_a_needle_is_found_by_the_head_that_seeks_it(provider):
    batch = sparse_batch(provider, [(1, 900)])
    page, row = batch.index(0, 421, 422)
    batch.cache.key(0)[page, row, 1] = 4 * batch.q[0, 3]
    batch.backend.refresh_summaries(0, page)
    (out, _), blocks, missed = decode_and_check(batch)
    assert 421 // 16 in blocks[0, 1]
    assert_close(out[0, 3], batch.expected()[0][0, 3], batch.spec.dtype)
    assert missed[0, 3] < 1e-3 < missed[0, :3].min()


def test_the_missed_mass_is_near_the_true_one(provider):
    batch = sparse_batch(provider, [(1, 600)], scale=0.25)
    (_, lse), _, missed = decode_and_check(batch)
    torch.testing.assert_close(missed.double(), 1 - (lse - batch.expected()[1]).exp(), atol=0.08, rtol=0)


@pytest.mark.parametrize("heads", [1, 2])
def test_the_callers_blocks_count_once_each_at_any_length(provider, heads, as_if_on_device):
    requests = [(1, 333), (1, 50), (3, 70), (1, 0), (1, 90), (1, 70001 if GPU else 700)]
    batch = sparse_batch(provider, requests)
    batch.cache._layer(0).summaries.fill_(0x7F)
    random = torch.Generator().manual_seed(0)
    selected = torch.stack([torch.randint(-1, -(-n // 16), (heads, 25), generator=random) for _, n in requests])
    selected[1, :, 1:] = -1
    blocks = {
        request: [
            set(row) | summary_oracle.window(SUMMARY, requests[request][1])
            for row in selected[request].expand(2, -1).tolist()
        ]
        for request in (0, 1, 5)
    }
    flags = [False, False, False, False, True, False]
    for on_device, given in (
        (False, selected.tolist()),
        (True, resident(selected.where(selected >= 0, 2**40), torch.int64)),
    ):
        plan = batch.backend.plan(batch.metadata(on_device, force_dense=flags))
        check(batch, batch.backend.summary_decode(0, batch.q, plan, selected=given, return_lse=True), blocks)


def test_no_selected_blocks_leaves_the_window(provider):
    batch = sparse_batch(provider, [(1, 333)])
    plan, nothing = batch.backend.plan(batch.metadata()), torch.zeros(1, 1, 0, dtype=torch.int32, device=DEVICE)
    result = batch.backend.summary_decode(0, batch.q, plan, selected=nothing, return_lse=True)
    check(batch, result, {0: [summary_oracle.window(SUMMARY, 333)] * 2})


def test_a_returned_selection_can_be_given_back(provider):
    batch = sparse_batch(provider, [(1, 333), (1, 70)])
    (out, _), blocks, _ = decode_and_check(batch)
    assert_same_bits(
        batch.backend.summary_decode(0, batch.q, batch.backend.plan(batch.metadata()), selected=blocks), out
    )


def test_a_tree_mask_can_hide_a_sparse_token_from_itself(provider):
    batch = sparse_batch(provider, [(1, 333)])
    plan = batch.backend.plan(batch.metadata(mask=[[False]]))
    out, blocks, _ = batch.backend.summary_decode(0, batch.q, plan, return_selection=True)
    k, v = (x[:-1] for x in batch.stored(0))
    assert_close(out[0], summary_oracle.attend(batch.spec, batch.q[0], k, v, blocks[0].tolist())[0], batch.spec.dtype)


def test_invariant_bits_do_not_depend_on_the_neighbours(provider):
    batch = sparse_batch(provider, [(1, 20000 if GPU else 1100), (1, 333), (4, 50)], batch_invariant=True)
    alone = AttentionMetadata([0, 1], [batch.requests[0][1]], batch.table[:1])
    together = batch.backend.attend(0, batch.q, batch.backend.plan(batch.metadata()))
    assert_same_bits(batch.backend.attend(0, batch.q[:1], batch.backend.plan(alone)), together[:1])


def test_a_bad_page_id_reads_as_zeros(provider, as_if_on_device):
    batch = sparse_batch(provider, [(1, 333)], page_size=32)
    for pages in batch.pages:
        pages[batch.table[0, :2]] = 0
    batch.backend.refresh_summaries(0, batch.table[0, :2])
    want = batch.backend.attend(0, batch.q, batch.backend.plan(batch.metadata(True)))
    batch.table[0, :2] = torch.tensor([-(2**31) + 1, 2**30 + 1])
    assert_same_bits(batch.backend.attend(0, batch.q, batch.backend.plan(batch.metadata(True))), want)


def test_a_static_plan_follows_each_step(provider):
    backend = make_backend(provider, make_spec(summary=SUMMARY), 60)
    static = backend.static_plan(3, 3, 400, max_query_len=1)
    for requests, forced in (([(1, 333), (1, 40), (1, 200)], {2}), ([(1, 20), (1, 177)], ())):
        batch = Batch(backend, requests, padding=3 - len(requests)).fill_new_tokens()
        backend.refresh_summaries(0, range(60))
        flags = [request in forced for request in range(len(requests))] if forced else None
        decode_and_check(batch, backend.plan(batch.metadata(force_dense=flags), out=static), forced)


@pytest.mark.gpu
def test_a_graph_captured_on_nothing_replays_sparse_steps(provider):
    backend = make_backend(provider, make_spec((8, 2), 128, summary=SUMMARY), 1400)
    backend.warm_up(return_lse=True, selection=True)
    static = backend.static_plan(4, 4, 20000, max_query_len=1)
    qkv = [torch.zeros(4, heads, 128, dtype=backend.spec.dtype, device=DEVICE) for heads in (8, 2, 2)]
    selected = torch.zeros(3, 1, 1, dtype=torch.int32, device=DEVICE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = backend.forward(0, *qkv, static)
        given = backend.summary_decode(0, qkv[0], static, selected=selected)
    for lengths in ([20000, 50], [], [160, 7, 999, 129], [31]):
        batch = Batch(backend, [(1, length) for length in lengths], padding=4 - len(lengths))
        backend.refresh_summaries(0, range(1400))
        for buffer, rows in zip(qkv, (batch.q, batch.k, batch.v), strict=True):
            buffer.copy_(rows)
        backend.plan(batch.metadata(), out=static)
        graph.replay()
        if max(lengths, default=0) > 128:
            assert_same_bits(out, decode_and_check(batch, static)[0][0])
        else:
            batch.check(out)
        assert given[:3].isfinite().all()
        assert given[3].isnan().all() == (len(lengths) == 4)  # `selected` has no row for it


@pytest.mark.gpu
def test_a_million_keys(provider):
    batch = sparse_batch(provider, [(1, 1_000_003)], heads=(2, 1), summary=SummaryDecode(4096, dense_below=0))
    decode_and_check(batch)


def test_forward_compiles_with_summaries():
    batch = sparse_batch("auto", [(1, 333)])
    plan, selected = batch.backend.plan(batch.metadata()), torch.tensor([[[3]]], device=DEVICE)

    def layer(q, k, v):
        return batch.backend.forward(0, q, k, v, plan) - batch.backend.summary_decode(0, q, plan, selected=selected)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(batch.q, batch.k, batch.v), layer(batch.q, batch.k, batch.v))


def test_scores_outside_float16_still_find_the_top_key(provider):
    batch = sparse_batch(provider, [(1, 333)])
    page, row = batch.index(0, 100, 101)
    batch.cache.key(0)[page, row] = 3000 * batch.q[0, ::2]
    batch.q[0, 1::2] = batch.q[0, ::2]
    batch.q *= 1e4
    batch.backend.refresh_summaries(0, page)
    out = batch.backend.attend(0, batch.q, batch.backend.plan(batch.metadata()))
    assert_close(out, oracle.attend(batch.q, *batch.stored(0), scale=1 / math.sqrt(64))[0], batch.spec.dtype)


def test_more_sparse_requests_than_programs_keep_their_own_totals(provider):
    """Each request has a different loud head, so a neighbour's totals would give its other head no say."""
    batch = sparse_batch(
        provider,
        [(1, 150)] * (450 if GPU else 14),
        heads=(2, 1),
        dim=16,
        summary=SummaryDecode(64, local_window=1, dense_below=0),
    )
    batch.q[::2, 0] *= 6
    batch.q[1::2, 1] *= 6
    decode_and_check(batch)
