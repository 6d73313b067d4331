"""A short chunk of a long request has too few pieces to fill a GPU, so its keys are split and the parts merged."""

import math

import pytest
import torch

from kvattn import ops
from tests.support.harness import (
    BF16,
    E4M3,
    FP16,
    GPU,
    assert_close,
    assert_same_bits,
    make_batch,
    make_spec,
    per_head,
    randn,
)

CHUNK = [(130, 20_000) if GPU else (40, 2200)]


def is_split(plan):
    from tests.kernels.schedule.reader import ReadBack

    return any(long.splits > 1 for long in ReadBack(plan).longs())


def check(provider, requests, spec=None, *, on_device=False, masked=False, split=True, **options):
    batch = make_batch(provider, requests, spec or make_spec((2, 1)), padding=1).fill_new_tokens()
    mask = batch.random_mask() if masked else None
    plan = batch.backend.plan(batch.metadata(on_device, mask=mask))
    out = torch.full(
        (*batch.q.shape[:2], batch.spec.value_dim), math.nan, dtype=batch.spec.dtype, device=batch.q.device
    )
    batch.check(batch.backend.attend(0, batch.q, plan, out=out, return_lse=True, **options), mask=mask, **options)
    if provider in ("triton", "auto"):
        assert is_split(plan) == split


@pytest.mark.parametrize("on_device", [False, True])
def test_chunks_are_split_among_prompts_and_decodes(provider, as_if_on_device, on_device):
    requests = [(1, 700), (35, 35), *CHUNK, (0, 9)]
    if GPU:
        requests += [(33, 9000), (200, 1300), (20, 30_000), (3, 40_000)]
    check(provider, requests, on_device=on_device)


@pytest.mark.parametrize(
    ("dim", "dtype", "options"),
    [
        (128, BF16, {"window": 1100}),
        (256, FP16, {"soft_cap": 5.0}),
        (64, BF16, {"causal": False}),
        (64, BF16, {"kv_dtype": E4M3}),
    ],
    ids=str,
)
def test_split_keys_with_sinks_and_each_option(provider, dim, dtype, options):
    spec = make_spec((2, 1), dim, dtype, **options)
    check(provider, CHUNK, spec, sinks=per_head(spec)[0])


def test_split_keys_with_a_mask_and_alibi(provider):
    check(provider, CHUNK, masked=True, alibi_slopes=per_head(make_spec((2, 1)))[1])


@pytest.mark.parametrize("options", [{"batch_invariant": True}, {"window": 100}], ids=str)
def test_keys_stay_whole_where_a_split_would_show_or_gain_nothing(provider, options):
    check(provider, CHUNK, make_spec((2, 1), **options), split=False)


@pytest.mark.parametrize("masked", [False, True])
def test_unpaged_keys_are_split_too(route, masked):
    (q_len, kv_len), heads = CHUNK[0], (2, 1, 1)
    q, k, v = (randn(length, count, 64) for length, count in zip((q_len, kv_len, kv_len), heads, strict=True))
    mask = randn(q_len, kv_len) > 0 if masked else None
    out = ops.single_prefill_with_kv_cache(q, k, v, custom_mask=mask)
    heads_first = (x.double().transpose(0, 1) for x in (q, k, v))
    want = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True)
    assert_close(out, want.transpose(0, 1), BF16)


@pytest.mark.gpu
def test_graph_replays_with_and_without_a_split():
    batch = make_batch("auto", CHUNK, make_spec((8, 2), 128)).fill_new_tokens()
    backend, (q_len, kv_len) = batch.backend, CHUNK[0]
    static = backend.plan(batch.metadata(), out=backend.static_plan(2, q_len, kv_len))
    want = backend.attend(0, batch.q, static)
    batch.check(want)

    batch.requests = [(q_len, q_len)]
    backend.plan(batch.metadata(), out=static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = backend.attend(0, batch.q, static)
    graph.replay()
    batch.check(out)
    batch.requests = CHUNK
    backend.plan(batch.metadata(), out=static)
    graph.replay()
    assert_same_bits(out, want)
