"""Attention with `parents`."""

import dataclasses

import pytest
import torch

from kvattn import AttentionBackend, AttentionMetadata, PageAllocator, Rotary, SummaryDecode
from tests.planning.test_graphs import SPEC, Graph, no_sync
from tests.providers.test_providers import some_flashinfer  # noqa: F401
from tests.support import oracle
from tests.support.harness import (
    BF16,
    E4M3,
    FP32,
    GPU,
    assert_close,
    make_backend,
    make_batch,
    make_spec,
    per_head,
    randn,
    resident,
)

# A decode, trees for the decode kernel and for prefill, one with nothing cached, and a request with nothing to do.
TREES = [(1, 40), (7, 150), (0, 9), (70, 100), (5, 5), *([(16, 5000), (64, 3000), (700, 1500)] if GPU else [])]
ROTARY = Rotary(1e4, 8192)
CASES = {
    "plain": {},
    "rotary": {"rotary": ROTARY},
    "narrow window": {"window": 3, "rotary": ROTARY},
    "wide window": {"window": 50, "soft_cap": 2.0},
    "fp8": {"kv_dtype": E4M3},
    "invariant": {"batch_invariant": True, "window": 20},
}


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_trees_match_the_oracle(provider, as_if_on_device, case, on_device):
    batch = make_batch(provider, TREES, make_spec(**CASES[case]), padding=2)
    check = batch.forward_and_check if batch.spec.rotary else batch.attend_and_check
    check(on_device=on_device, parents=batch.random_parents())


@pytest.mark.parametrize("on_device", [False, True])
def test_alibi_counts_depth_and_sinks_count_once(provider, as_if_on_device, on_device):
    batch = make_batch(provider, TREES)
    sinks, slopes = per_head(batch.spec)
    batch.attend_and_check(on_device=on_device, parents=batch.random_parents(), sinks=sinks, alibi_slopes=slopes * 20)


def test_tree_with_fewer_keys_than_rows(provider):
    batch = make_batch(provider, [(6, 3), (70, 50), (3, 0)], make_spec(window=4))
    batch.attend_and_check(parents=batch.random_parents())


def test_each_draft_gets_what_plain_decoding_of_its_path_would(provider, seeded):
    spec, parents = make_spec(dtype=FP32, window=4, rotary=ROTARY), [-1, 0, 0, -1, 2, 3, 4, 1]
    backend, slopes = make_backend(provider, spec, num_pages=16, page_size=4), per_head(spec)[1] * 20
    pages = PageAllocator(backend.cache)
    prompt, drafts = ([randn(tokens, heads, 64, dtype=FP32) for heads in (4, 2, 2)] for tokens in (6, len(parents)))
    backend.forward(0, *prompt, backend.plan(pages.grow({"tree": 6})))
    paths = dict(enumerate(oracle.paths(parents)))
    for token in paths:
        pages.fork("tree", token)
    plan = backend.plan(dataclasses.replace(pages.grow({"tree": len(parents)}), parents=parents))
    got = backend.forward(0, *drafts, plan, alibi_slopes=slopes)
    pages.release("tree")

    chains = pages.grow({token: len(path) for token, path in paths.items()})
    tokens = [token for path in paths.values() for token in path]
    want = backend.forward(0, *(x[tokens] for x in drafts), backend.plan(chains), alibi_slopes=slopes)
    assert_close(got, want[[end - 1 for end in chains.query_start[1:]]].double(), FP32)


def test_positions_override_rotary_and_nothing_else(provider):
    batch = make_batch(provider, [(1, 9), (9, 30)], make_spec(window=5, rotary=ROTARY))
    options = {"parents": batch.random_parents(), "positions": torch.arange(10) * 7}
    batch.check(
        batch.backend.forward(0, batch.q, batch.k, batch.v, batch.backend.plan(batch.metadata(**options))), **options
    )
    batch.check_stored(options["positions"])


def test_static_plan_copies_its_tree_and_drops_it_for_the_next_step(provider, as_if_on_device):
    batch = make_batch(provider, [(1, 40), (7, 50), (70, 80)], make_spec(window=6)).fill_new_tokens()
    backend, parents = batch.backend, batch.random_parents()
    metadata, static = batch.metadata(True, parents=parents), backend.static_plan(4, 80, 128)
    backend.plan(metadata, out=static)
    metadata.parents.fill_(-1)
    batch.check(backend.attend(0, batch.q, static), parents=parents)
    batch.check(backend.attend(0, batch.q, backend.plan(batch.metadata(), out=static)))


def test_summary_decode_beside_a_tree(provider):
    spec = make_spec(summary=SummaryDecode(64, local_window=16, dense_below=0))
    batch = make_batch(provider, [(1, 300), (6, 200)], spec).fill_new_tokens()
    backend, parents = batch.backend, batch.random_parents()
    backend.refresh_summaries(0, batch.table[0, :19])
    out = backend.attend(0, batch.q, backend.plan(batch.metadata(parents=parents)))
    assert_close(out[:1], backend.attend(0, batch.q, backend.plan(batch.metadata()))[:1].double(), BF16)
    assert_close(out[1:], batch.expected(parents=parents)[0][1:], BF16)


@pytest.mark.parametrize("on_device", [False, True], ids=["host lengths", "device lengths"])
@pytest.mark.parametrize("bad", [-2, 68, 2**31 - 1])
def test_bad_parent_on_the_device_gives_nan_to_its_subtree_alone(provider, as_if_on_device, on_device, bad):
    if provider == "flashinfer":
        pytest.skip("the flashinfer provider checks device metadata on the host")
    batch = make_batch(provider, [(1, 9), (4, 30), (70, 90)]).fill_new_tokens()
    parents = [-1, -1, 0, 1, 0, *range(-1, 69)]
    spoiled = resident(parents)
    spoiled[[0, 2, 73]] = bad
    plan = batch.backend.plan(batch.metadata(on_device, parents=spoiled))
    out, lse = batch.backend.attend(0, batch.q, plan, return_lse=True)
    lost, want = [0, 2, 3, 73, 74], batch.expected(parents=parents)[0]
    assert out[lost].isnan().all()
    assert lse[lost].isnan().all()
    out[lost], want[lost] = 0, 0
    assert_close(out, want, BF16)


def test_parents_that_end_before_the_tokens_on_the_device_give_nan(provider, as_if_on_device):
    if provider == "flashinfer":
        pytest.skip("the flashinfer provider checks device metadata on the host")
    batch = make_batch(provider, [(1, 9), (4, 30)]).fill_new_tokens()
    assert batch.backend.attend(0, batch.q, batch.backend.plan(batch.metadata(True, parents=[-1] * 4))).isnan().all()


def test_tree_under_torch_compile(provider):
    torch.compiler.reset()
    batch = make_batch(provider, [(1, 9), (7, 30)], make_spec(rotary=ROTARY))
    forward = torch.compile(batch.backend.forward, fullgraph=True, backend="aot_eager")
    for parents in (None, batch.random_parents()):
        plan = batch.backend.plan(batch.metadata(parents=parents))
        with torch.compiler.set_stance("fail_on_recompile" if parents else "default"):
            batch.check(forward(0, batch.q, batch.k, batch.v, plan), parents=parents)


@pytest.mark.parametrize("window", [None, 3])
def test_flashinfer_serves_trees_and_refuses_a_bad_parent(some_flashinfer, as_if_on_device, window):  # noqa: F811
    batch = make_batch("flashinfer", [*TREES[:5], (6, 3)], make_spec(window=window), padding=2)
    batch.attend_and_check(parents=(parents := batch.random_parents()))
    with pytest.raises(ValueError, match=r"parents\[1\]"):
        batch.backend.plan(batch.metadata(True, parents=[-1, 5, *parents[2:]]))


def test_torch_provider_takes_a_tree_in_blocks(monkeypatch):
    monkeypatch.setattr("kvattn.providers.torch.provider._WINDOW_ROWS", 4)
    monkeypatch.setattr("kvattn.providers.torch.provider._BLOCK_ELEMENTS", 1 << 12)
    batch = make_batch("torch", [(70, 100), (70, 100)], make_spec(window=5))
    batch.attend_and_check(parents=[*batch.random_parents()[:70], -1, 0, 0, *range(2, 69)])


def test_warm_up_takes_parents_on_any_spec():
    backend = AttentionBackend(make_spec(causal=False, rotary=ROTARY), num_layers=1, num_pages=1, device="cpu")
    backend.warm_up(parents=True, mask=True)
    assert not backend.cache.key(0).any()


@pytest.mark.gpu
@pytest.mark.parametrize("on_device", [False, True])
def test_planning_a_tree_never_waits_for_the_device(provider, on_device):
    if provider == "flashinfer":
        pytest.skip("the flashinfer provider checks device metadata on the host")
    batch = make_batch(provider, TREES[:5], SPEC)
    parents = batch.random_parents()
    metadata = batch.metadata(on_device, parents=parents)
    with no_sync():
        out = batch.backend.forward(0, batch.q, batch.k, batch.v, batch.backend.plan(metadata))
    batch.check(out, parents=parents)


@pytest.mark.gpu
def test_graph_needs_a_tree_at_capture_and_then_replays_with_any_or_none(provider):
    backend = make_backend(provider, dataclasses.replace(SPEC, window=9), num_pages=64)
    static = backend.static_plan(3, 80, 256)
    without = Graph(backend, static, 80)
    backend.plan(AttentionMetadata([0], [], [], parents=[]), out=static)
    graph = Graph(backend, static, 80)
    batch = graph.batch(backend, [(70, 200), (1, 9), (7, 30)])
    for parents in (batch.random_parents(), None, batch.random_parents()):
        backend.plan(batch.metadata(parents=parents), out=static)
        batch.check(graph.replay(), parents=parents)
    assert without.replay()[0][:78].isnan().all()


@pytest.mark.gpu
def test_planning_a_tree_can_be_captured(provider):
    backend = make_backend(provider, SPEC, num_pages=64)
    static = backend.static_plan(2, 80, 256)
    arrays = resident([0] * 3), resident([0] * 2), resident([[0] * 17] * 2)
    metadata = AttentionMetadata(*arrays, parents=resident([-1] * 80))
    backend.plan(metadata, out=static)
    graph = Graph(backend, static, 80, before=lambda: backend.plan(metadata, out=static))
    for requests in ([(70, 200), (7, 9)], [(1, 5), (16, 256)]):
        batch = graph.batch(backend, requests)
        metadata.parents.copy_(torch.tensor(parents := batch.random_parents()))
        metadata.query_start.copy_(torch.tensor(batch.starts))
        metadata.kv_lens.copy_(torch.tensor([kv_len for _, kv_len in requests]))
        metadata.block_table[:, : batch.table.shape[1]] = batch.table
        batch.check(graph.replay(), parents=parents)
