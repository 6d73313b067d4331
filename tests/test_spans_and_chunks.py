"""Spans show a row later keys, and chunks hide those of other chunks."""

import pytest
import torch

from kvattn import AttentionMetadata, SummaryDecode
from tests.support.harness import DEVICE, FP32, GPU, MIXED, Batch, make_backend, make_batch, make_spec, resident

FEW = MIXED if GPU else [(1, 150), (75, 140), (0, 9), (5, 70)]


def seen(provider, tokens, spec_options=(), **options):
    """For each row of a prompt, its keys."""
    backend = make_backend(provider, make_spec((1, 1), 16, FP32, **dict(spec_options)))
    v = torch.eye(tokens, 16, device=DEVICE)[:, None]
    out = backend.forward(0, v * 0, v, v, backend.plan(AttentionMetadata([0, tokens], [tokens], [[0]], **options)))
    return [row.nonzero().flatten().tolist() for row in out[:, 0]]


def test_an_images_tokens_see_one_another(provider):
    assert [keys[-1] for keys in seen(provider, 6, spans=[[(1, 3), (4, 6)]])] == [0, 2, 2, 3, 5, 5]


def test_a_window_limits_only_the_left_of_a_span_and_a_chunk_both_sides(provider):
    assert seen(provider, 5, {"window": 2}, spans=[[(1, 9)]]) == [[0], [0, 1, 2, 3, 4], [1, 2, 3, 4], [2, 3, 4], [3, 4]]
    assert seen(provider, 5, {"chunk": 3}, spans=[[(1, 9)]]) == [[0], [0, 1, 2], [0, 1, 2], [3, 4], [3, 4]]


@pytest.mark.parametrize(
    "options", [{}, {"window": 20}, {"window": 20, "causal": False}, {"chunk": 48}, {"batch_invariant": True}], ids=str
)
def test_spans_match_the_oracle(provider, options):
    batch = make_batch(provider, FEW, make_spec(**options), padding=1)
    batch.attend_and_check(spans=batch.random_spans())


def test_a_span_reaches_past_its_rows_tiles(provider):
    make_batch(provider, [(200, 210)], make_spec((2, 1))).attend_and_check(spans=[[(12, 205)]])


def test_a_static_plan_takes_steps_with_and_without_spans(provider, as_if_on_device):
    backend = make_backend(provider, num_pages=32)
    static = backend.static_plan(3, 64, 200, max_spans=2)
    wild = resident([[[3, 2**40], [-1, -1]], [[2**40, -(2**40)], [-5, 8]]], torch.int64)
    for requests, spans in [([(40, 45), (9, 9)], wild), ([(40, 45)], None), ([(4, 4)], [[(0, 2)]])]:
        Batch(backend, requests, padding=1).forward_and_check(on_device=spans is wild, out_plan=static, spans=spans)


@pytest.mark.gpu
def test_a_graph_that_was_captured_without_spans_replays_with_them(provider):
    batch = make_batch(provider, [(300, 400), (5, 90)]).fill_new_tokens()
    backend, static = batch.backend, batch.backend.static_plan(2, 305, 400, max_spans=3)
    backend.attend(0, batch.q, static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = backend.attend(0, batch.q, static)
    for spans in (batch.random_spans(), None):
        backend.plan(batch.metadata(spans=spans), out=static)
        graph.replay()
        batch.check(out, spans=spans)


@pytest.mark.parametrize(
    "options", [{"chunk": 1}, {"chunk": 64}, {"chunk": 37, "causal": False}, {"chunk": 50, "window": 20}], ids=str
)
@pytest.mark.parametrize("on_device", [False, True])
def test_chunks_match_the_oracle_and_earlier_ones_may_hold_anything(provider, as_if_on_device, options, on_device):
    make_batch(provider, FEW, make_spec(**options)).attend_and_check(on_device=on_device)


def test_a_drafts_chunk_follows_from_its_depth(provider):
    batch = make_batch(provider, [(9, 39), (40, 60)], make_spec(chunk=8))
    batch.attend_and_check(parents=batch.random_parents())


def test_a_row_before_the_first_key_is_in_no_keys_chunk(provider):
    make_batch(provider, [(9, 5)], make_spec(chunk=8, causal=False)).attend_and_check()


def test_only_the_rows_own_chunks_are_read(provider):
    batch = make_batch(provider, [(1, 131), (70, 200)], make_spec(chunk=64))
    stats = batch.backend.plan(batch.metadata()).stats()
    assert (stats.keys_needed, stats.keys_read) == (3 + 72, 3 + 72)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spans": [[], []]}, "a list for each of 1 requests"),
        ({"spans": [[1, 2]]}, r"spans\[0\] must be a list of \[start, end\) pairs"),
        ({"spans": torch.zeros(1, 2, 3, dtype=torch.int32)}, "spans must have shape"),
        ({"spans": [[(-2, 1)]]}, "empty or start at 0 or later"),
        ({"spans": [[(0, 1), (1, 2)]]}, r"max_spans \(1\)"),
        ({"spans": [[(0, 2)]], "parents": [-1, 0]}, "cannot be combined with mask or parents"),
    ],
)
def test_bad_spans_are_refused(options, message):
    backend = make_backend("torch")
    with pytest.raises(ValueError, match=message):
        backend.plan(AttentionMetadata([0, 2], [2], [[0]], **options), out=backend.static_plan(1, 2, 2, max_spans=1))


def test_a_bad_chunk_is_refused():
    with pytest.raises(ValueError, match="chunk must be from 1"):
        make_spec(chunk=0)
    with pytest.raises(ValueError, match="summary cannot be combined with chunk"):
        make_spec(chunk=512, summary=SummaryDecode(256))
