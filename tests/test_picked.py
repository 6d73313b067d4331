"""Each token attends to a list of keys that the caller picked."""

import math

import pytest
import torch

from kvattn import AttentionMetadata, Rotary, SummaryDecode
from tests.support.harness import (
    DEVICE,
    E4M3,
    FP32,
    GPU,
    MIXED,
    assert_same_bits,
    fill_nan,
    make_backend,
    make_batch,
    make_spec,
    per_head,
    resident,
)

FEW = MIXED if GPU else [(1, 150), (5, 40), (0, 9), (2, 2)]
LATENT = {"heads": (20, 1), "dim": 80, "value_dim": 64, "latent": True, "scale": 0.1}


@pytest.mark.parametrize(
    "options",
    [
        {"rotary": Rotary(1e4, 1 << 16)},
        LATENT | {"rotary": Rotary(1e4, 1 << 16, dim=16)},
        LATENT | {"heads": (128, 1), "kv_dtype": E4M3},
        {"kv_dtype": E4M3, "window": 30, "soft_cap": 2.0},
        {"kv_format": "int8", "chunk": 24, "causal": False},
        {"summary": SummaryDecode(48, local_window=16, dense_below=0)},
    ],
    ids=["plain", "latent", "128 heads", "window", "chunk", "summary"],
)
def test_a_row_attends_to_the_listed_keys_that_it_may_see(provider, options):
    batch = make_batch(provider, FEW, make_spec(**options), padding=1)
    batch.forward_and_check(picked=batch.random_picks(37))


@pytest.mark.parametrize("count", [0, 1, 700])
def test_a_list_of_any_length_counts_the_sink_once(provider, as_if_on_device, count):
    batch = make_batch(provider, [(1, 900), (1, 30)], padding=1)
    sinks, slopes = per_head(batch.spec)
    batch.attend_and_check(on_device=True, picked=batch.random_picks(count), sinks=sinks, alibi_slopes=slopes)


@pytest.mark.parametrize("rule", ["mask", "parents", "spans"])
def test_a_steps_own_rule_holds_too(provider, rule):
    batch = make_batch(provider, [(6, 20), (3, 3)])
    batch.attend_and_check(picked=batch.random_picks(18), **{rule: getattr(batch, f"random_{rule}")()})


@pytest.mark.parametrize("sink", [None, 0.5])
def test_minus_one_lists_nothing(provider, sink):
    backend = make_backend(provider, make_spec((1, 1), 16, FP32))
    for pages in (backend.cache.key(0), backend.cache.value(0)):
        fill_nan(pages)
    v = torch.tensor([2.0, 4.0, 6.0], device=DEVICE)[:, None, None].repeat(1, 1, 16)
    backend.write(0, v, v, slot_mapping=[48, 49, 50])
    plan = backend.plan(AttentionMetadata([0, 1, 2], [3, 3], [[3], [3]]))
    sinks, mass = None if sink is None else v.new_tensor([sink]), 0 if sink is None else math.exp(sink)
    out, lse = backend.attend(0, v[:2] * 0, plan, picked=[[2, -1, 0, -1], []], sinks=sinks, return_lse=True)
    assert out[:, 0, 0].tolist() == pytest.approx([8 / (2 + mass), 0])
    assert lse[:, 0].tolist() == pytest.approx([math.log(2 + mass), sink or -math.inf])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_ids_of_any_value_touch_nothing_outside_the_request_and_stay_as_they_are(provider, as_if_on_device, dtype):
    batch, limits = make_batch(provider, [(1, 40), (2, 17)], make_spec(window=30)), torch.iinfo(dtype)
    wild = [limits.min, -17, -2, 2, 16, 39, 40, 47, 48, 2**28, 2**31 - 1, limits.max] + [2**32 + 12] * (
        dtype.itemsize > 4
    )
    picked = resident([wild] * 3, dtype)
    batch.attend_and_check(picked=picked)
    assert picked.tolist() == [wild] * 3


def test_metadata_that_makes_no_sense_gives_nan(provider, as_if_on_device):
    batch = make_batch(provider, [(1, 20), (1, 20)]).fill_new_tokens()
    backend, table = batch.backend, resident(batch.table)
    for count in (4, 700):
        picked = batch.random_picks(count)
        for starts, lengths, lost in [([0, 1, 2], [20, -3], [False, True]), ([0, 2, 1], [20, 20], [True, True])]:
            plan = backend.plan(AttentionMetadata(resident(starts), resident(lengths), table))
            assert backend.attend(0, batch.q, plan, picked=picked).isnan().flatten(1).all(1).tolist() == lost


def test_batch_invariant_bits_depend_on_no_neighbour(provider):
    batch = make_batch(provider, [(1, 700), (3, 50)], make_spec(batch_invariant=True))
    out, _ = batch.attend_and_check(picked=(picked := batch.random_picks(600)))
    plan = batch.backend.plan(AttentionMetadata([0, 1], [700], batch.table[:1]))
    assert_same_bits(batch.backend.attend(0, batch.q[:1], plan, picked=picked), out[:1])


def test_a_list_passes_through_torch_compile(provider):
    batch = make_batch(provider, [(2, 30)])
    layer = torch.compile(batch.backend.forward, fullgraph=True, backend="aot_eager")
    picked = batch.random_picks(9)
    batch.check(layer(0, batch.q, batch.k, batch.v, batch.backend.plan(batch.metadata()), picked=picked), picked=picked)


@pytest.mark.gpu
def test_a_graph_replays_with_other_lists(provider):
    batch = make_batch(provider, [(1, 3000), (4, 900)], make_spec(**LATENT), padding=2).fill_new_tokens()
    backend, picked = batch.backend, batch.random_picks(700).int()
    static = backend.static_plan(4, 8, 3000)
    backend.attend(0, batch.q, static, picked=picked)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = backend.attend(0, batch.q, static, picked=picked)
    backend.plan(batch.metadata(), out=static)
    picked.copy_(batch.random_picks(700))
    graph.replay()
    batch.check(out, picked=picked)


@pytest.mark.parametrize(
    ("picked", "error", "message"),
    [
        ([[0, 1]], ValueError, "a row for each of q's 2 tokens"),
        ([0, 1], ValueError, "picked must have shape"),
        ([[0, 1], [3, 3]], ValueError, r"picked\[1\] must list a key once, got 3 twice"),
        (torch.zeros(2, 1), TypeError, "picked.dtype"),
        (torch.zeros(1, 1, dtype=torch.int32).expand(2, 2**20 + 1), ValueError, "the width of picked"),
    ],
)
def test_a_bad_list_is_refused_before_anything_is_written(picked, error, message):
    batch = make_batch("torch", [(2, 9)])
    before = batch.pages[0].clone()
    with pytest.raises(error, match=message):
        batch.backend.forward(0, batch.q, batch.k, batch.v, batch.backend.plan(batch.metadata()), picked=picked)
    assert_same_bits(batch.pages[0], before)
