"""Every provider against the oracle, over shapes and options."""

import dataclasses
import math
import pickle

import pytest
import torch

from kvattn import AttentionBackend, PagedKVCache, Rotary
from tests.support.harness import (
    BF16,
    DEVICE,
    E4M3,
    E5M2,
    FP16,
    FP32,
    GPU,
    MIXED,
    Batch,
    assert_same_bits,
    make_backend,
    make_batch,
    make_spec,
    pages_for,
    per_head,
    resident,
)

ROTARY = Rotary(10000.0, 1 << 24)
SHORT = MIXED if GPU else [(1, 150), (33, 70), (2, 20)]


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_one_batch_mixes_prompts_chunks_drafts_and_decodes(provider, dtype):
    make_batch(provider, spec=make_spec((8, 2), 128, dtype, rotary=ROTARY), padding=3).forward_and_check()


@pytest.mark.parametrize(
    "requests",
    [
        [(1, 20000 if GPU else 1500)],
        [(1, 17 * index % (900 if GPU else 70) + 1) for index in range(300 if GPU else 21)],
        [(1, 1024 if GPU else 256)] * (16 if GPU else 2),
        [(4, 700), (2, 65), (16, 300)],
        [(3000, 3000) if GPU else (260, 260)],
        [(40 + index, 40 + 9 * index) for index in range(280 if GPU else 4)],
    ],
    ids=["one long decode", "many decodes", "even decodes", "drafts", "one prompt", "many chunks"],
)
def test_work_is_dealt_correctly_for_any_batch(provider, requests):
    make_batch(provider, requests).attend_and_check()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("bounded", [False, True])
def test_device_metadata_is_served_with_or_without_bounds(provider, as_if_on_device, dtype, bounded):
    batch = make_batch(provider, SHORT, make_spec(rotary=ROTARY), padding=2)
    metadata = batch.metadata()
    arrays = {name: resident(getattr(metadata, name), dtype) for name in ("query_start", "kv_lens", "block_table")}
    bounds = dict(zip(("max_query_len", "max_kv_len"), map(max, zip(*SHORT, strict=True)), strict=True))
    plan = batch.backend.plan(dataclasses.replace(metadata, **arrays, **(bounds if bounded else {})))
    batch.check(batch.backend.forward(0, batch.q, batch.k, batch.v, plan, return_lse=True))
    batch.check_stored()


@pytest.mark.parametrize("heads", [(1, 1), (3, 3), (6, 2), (16, 1), (32, 1)])
def test_any_group_size(provider, heads):
    make_batch(provider, SHORT, make_spec(heads)).attend_and_check()


@pytest.mark.parametrize(("dim", "value_dim"), [(1, 1), (20, 20), (96, 96), (192, 128), (32, 96), (256, 256)])
def test_any_head_size(provider, dim, value_dim):
    make_batch(provider, SHORT, make_spec(dim=dim, value_dim=value_dim)).forward_and_check()


@pytest.mark.parametrize("window", [1, 16, 50, 129, 1000])
@pytest.mark.parametrize("causal", [True, False])
def test_window_never_reads_what_lies_left_of_it(provider, window, causal):
    requests = MIXED if GPU else [(1, 333), (150, 290), (4, 150), (40, 40)]
    make_batch(provider, requests, make_spec(window=window, causal=causal)).attend_and_check()


@pytest.mark.parametrize("causal", [True, False])
def test_metadata_overrides_the_spec_on_causality(provider, causal):
    make_batch(provider, SHORT, make_spec(causal=not causal)).attend_and_check(causal=causal)


@pytest.mark.parametrize("options", [{"soft_cap": 1.5}, {"soft_cap": 1e6}, {"scale": 0.31}], ids=str)
def test_scale_and_soft_cap(provider, options):
    make_batch(provider, SHORT, make_spec(**options)).attend_and_check()


@pytest.mark.parametrize("dtype", [BF16, FP32, torch.float64])
@pytest.mark.parametrize("option", ["sinks", "alibi_slopes"])
def test_sinks_and_slopes_in_any_float_dtype(provider, option, dtype):
    batch = make_batch(provider, SHORT, padding=1)
    values = per_head(batch.spec)[option == "alibi_slopes"].to(dtype).repeat_interleave(2)[::2]
    batch.attend_and_check(**{option: values})


@pytest.mark.parametrize("on_device", [False, True])
def test_tree_mask_replaces_the_causal_rule_among_new_tokens(provider, as_if_on_device, on_device):
    batch = make_batch(provider)
    batch.attend_and_check(mask=batch.random_mask(), on_device=on_device)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_window_cap_sinks_and_lse_together(provider, dim):
    batch = make_batch(provider, SHORT, make_spec((8, 1), dim, window=45, soft_cap=4.0, rotary=ROTARY), page_size=64)
    batch.forward_and_check(sinks=per_head(batch.spec)[0])


@pytest.mark.parametrize("kv_dtype", [None, E4M3])
def test_every_option_at_once(provider, kv_dtype):
    rotary = Rotary(500.0, 1 << 14, dim=24, interleaved=True)
    spec = make_spec((6, 2), 80, value_dim=48, kv_dtype=kv_dtype, window=60, soft_cap=3.0, scale=0.2, rotary=rotary)
    batch = make_batch(provider, spec=spec, page_size=5, padding=2, scales=kv_dtype and ([0.02, 0.05], 0.03))
    sinks, slopes = per_head(spec)
    batch.forward_and_check(sinks=sinks, alibi_slopes=slopes, mask=batch.random_mask())


@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "scales"),
    [(BF16, E4M3, (0.02, 0.07)), (FP16, E4M3, ([0.5, 0.03], [1.0, 0.1])), (BF16, E5M2, None), (FP32, E5M2, (0.3, 2.0))],
)
def test_fp8_cache(provider, dtype, kv_dtype, scales):
    make_batch(provider, SHORT, make_spec(dtype=dtype, kv_dtype=kv_dtype), scales=scales).forward_and_check()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "page_size", "window"), [(BF16, E4M3, 16, None), (FP16, E5M2, 48, 300), (BF16, E5M2, 256, 40)]
)
def test_fp8_prefill_of_many_pieces_with_a_scale_for_each_head(provider, dtype, kv_dtype, page_size, window):
    spec = make_spec((16, 4), 128, dtype, kv_dtype=kv_dtype, window=window)
    scales = [0.5, 0.03, 0.1, 1.0], [1.0, 0.1, 0.02, 3.0]
    batch = make_batch(provider, [*MIXED, (2500, 2500)], spec, page_size, scales=scales)
    batch.q[::3] /= 2**12
    batch.forward_and_check(sinks=per_head(spec)[0])


@pytest.mark.parametrize("kv_dtype", [E4M3, E5M2])
@pytest.mark.parametrize(("dim", "requests"), [(128, 2), (128, 70 if GPU else 3), (48, 2), (17, 2)])
def test_fp8_decode_keeps_the_channels_of_its_values_in_order(provider, kv_dtype, dim, requests):
    make_batch(provider, [(1, 300)] * requests, make_spec(dim=dim, kv_dtype=kv_dtype)).attend_and_check()


@pytest.mark.parametrize("size", [2.0**-30, 2.0**30])
def test_fp8_cache_takes_queries_outside_the_range_of_fp16(provider, size):
    batch = make_batch(provider, SHORT, make_spec(kv_dtype=E4M3, scale=0.125 / size))
    batch.q *= size
    batch.attend_and_check()


@pytest.mark.parametrize("on_device", [False, True])
def test_attend_allows_more_queries_than_keys(provider, as_if_on_device, on_device):
    batch = make_batch(provider, [(150, 20), (3, 0), (70, 0), (5, 2), (1, 9)])
    batch.attend_and_check(on_device=on_device, sinks=per_head(batch.spec)[0])


@pytest.mark.parametrize("requests", [[], [(0, 0)], [(0, 5), (0, 0)], [(1, 0)]], ids=str)
@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("on_device", [False, True])
def test_empty_batches_are_legal(provider, as_if_on_device, requests, padding, on_device):
    batch = make_batch(provider, requests, padding=padding)
    out, lse = batch.forward_and_check(on_device=on_device)
    assert (out == 0).all()
    assert (lse == -math.inf).all()
    assert batch.pages[0].isnan().all()


def test_forward_is_write_then_attend_and_leaves_its_inputs_alone(provider):
    whole, halves = (make_batch(provider, SHORT, make_spec(rotary=ROTARY)) for _ in range(2))
    out = whole.backend.forward(0, whole.q, whole.k, whole.v, whole.backend.plan(whole.metadata()))
    for after, before in zip((whole.q, whole.k, whole.v), (halves.q, halves.k, halves.v), strict=True):
        assert_same_bits(after, before)
    plan = halves.backend.plan(halves.metadata())
    halves.backend.write(0, halves.k, halves.v, plan)
    assert_same_bits(halves.backend.attend(0, halves.q, plan), out)


def test_positions_affect_rotary_alone(provider):
    batch = make_batch(provider, SHORT, make_spec(rotary=ROTARY))
    positions = torch.randint(1 << 24, (len(batch.q),), generator=batch.random)
    plan = batch.backend.plan(batch.metadata(positions=positions))
    batch.check(batch.backend.forward(0, batch.q, batch.k, batch.v, plan), positions=positions)
    batch.check_stored(positions)


def test_layers_do_not_share_storage(provider):
    spec = make_spec()
    backend = AttentionBackend(spec, num_layers=3, num_pages=pages_for(SHORT), device=DEVICE, provider=provider)
    batch = Batch(backend, SHORT)
    backend.write(2, batch.k, batch.v, backend.plan(batch.metadata()))
    assert backend.cache.value(2).any()
    assert not backend.cache.value(1).any()


def test_unbound_backend_plans_before_any_cache_exists_and_follows_a_swap(provider):
    backend = AttentionBackend.unbound(make_spec(), page_size=16, device=DEVICE, provider=provider)
    static = backend.static_plan(len(SHORT), 2000, 10000)
    for seed in range(2):
        keys, values = torch.empty(2, pages_for(SHORT) + seed, 16, 2, 64, dtype=BF16, device=DEVICE)
        Batch(backend, SHORT, seed=seed, cache=PagedKVCache.wrap([keys], [values])).forward_and_check(out_plan=static)


def test_wrapped_uint8_cache_sees_scales_changed_in_place(provider):
    spec, (k_scale, v_scale) = make_spec(kv_dtype=E4M3), torch.ones(2, device=DEVICE)
    own = make_batch(provider, SHORT, spec, scales=(0.25, 0.5))
    keys, values = (pages.view(torch.uint8).clone() for pages in own.pages)
    wrapped = AttentionBackend.from_cache(
        spec, PagedKVCache.wrap([keys], [values], k_scales=[k_scale], v_scales=[v_scale]), provider
    )
    k_scale.fill_(0.25)
    v_scale.fill_(0.5)
    out = wrapped.forward(0, own.q, own.k, own.v, wrapped.plan(own.metadata()))
    assert_same_bits(out, own.forward_and_check(return_lse=False))
    assert wrapped.cache.key(0) is keys


def test_pickled_cache_is_read_where_its_owner_writes(provider):
    batch = make_batch(provider, [(1, 20)], make_spec(kv_dtype=E4M3))
    cache = PagedKVCache.wrap(*([pages.view(torch.uint8)] for pages in batch.fill_new_tokens().pages))
    plan = batch.backend.plan(batch.metadata())
    assert batch.backend.attend(0, batch.q, plan, cache=cache).any()
    cache = pickle.loads(pickle.dumps(cache))
    cache.value(0).zero_()
    assert not batch.backend.attend(0, batch.q, plan, cache=cache).any()


def test_inputs_that_require_grad_leave_no_graph_in_the_cache(provider):
    batch = make_batch(provider, SHORT, make_spec(rotary=ROTARY))
    q, k, v = (x.clone().requires_grad_() for x in (batch.q, batch.k, batch.v))
    batch.check(batch.backend.forward(0, q, k, v, batch.backend.plan(batch.metadata())))
    assert not batch.cache.key(0).requires_grad


def test_torch_provider_prefills_in_blocks(monkeypatch, as_if_on_device):
    monkeypatch.setattr("kvattn.providers.torch.provider._BLOCK_ELEMENTS", 1 << (20 if GPU else 13))
    for on_device in (False, True):
        batch = Batch(make_backend("torch", make_spec(window=100), pages_for(MIXED)), MIXED, padding=2)
        batch.forward_and_check(on_device=on_device, mask=batch.random_mask())
