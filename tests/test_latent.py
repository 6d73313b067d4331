"""Latent attention: a token's value is the first channels of its key."""

import io
import math
from dataclasses import replace

import pytest
import torch

from kvattn import AttentionBackend, AttentionMetadata, PageAllocator, PagedKVCache, Rotary, SummaryDecode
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
    per_head,
    randn,
)

FEW = MIXED if GPU else [(1, 150), (19, 40), (0, 9), (2, 70)]


def latent(heads=4, dim=80, value_dim=64, dtype=BF16, **options):
    return make_spec((heads, 1), dim, dtype, value_dim=value_dim, **{"latent": True, "scale": 0.1} | options)


def in_two(heads, value_dim):
    """As tensors of their own, with unlike strides."""
    return heads[..., :value_dim].transpose(0, 1).contiguous().transpose(0, 1), heads[..., value_dim:].clone()


@pytest.mark.parametrize(
    ("heads", "dim", "value_dim", "page_size"),
    [(16, 576, 512, 64), (1, 320, 256, 1), (20, 512, 512, 16), (128, 40, 24, 5)]
    + [(128, 576, 512, 64), (64, 576, 512, 16)] * GPU,
)
def test_every_width_matches_the_oracle(provider, heads, dim, value_dim, page_size):
    spec = latent(heads, dim, value_dim, scale=dim**-0.5, rotary=Rotary(1e4, 1 << 16, dim=16, interleaved=True))
    make_batch(provider, MIXED if GPU else [(1, 70), (3, 20)], spec, page_size).forward_and_check()


@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "options"),
    [
        (BF16, E4M3, {"window": 30}),
        (FP16, E5M2, {"soft_cap": 2.0, "causal": False}),
        (FP32, None, {"chunk": 24}),
    ],
)
def test_options_combine(provider, as_if_on_device, dtype, kv_dtype, options):
    spec = latent(dtype=dtype, kv_dtype=kv_dtype, rotary=Rotary(1e4, 1 << 16, dim=16), **options)
    batch = make_batch(provider, FEW, spec, padding=1, scales=kv_dtype and (0.05, 0.05))
    sinks, slopes = per_head(spec)
    static = batch.backend.static_plan(len(FEW), len(batch.q), 9000)
    batch.forward_and_check(on_device=True, out_plan=static, sinks=sinks, alibi_slopes=slopes)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("turned", [8, 40, None], ids=["within the tail", "into the value", "all"])
def test_rotary_turns_the_last_channels_of_a_tensor_or_a_pair(provider, turned, interleaved):
    batch = make_batch(provider, [(2, 35)], latent(rotary=Rotary(1e4, 64, dim=turned, interleaved=interleaved)))
    whole = batch.forward_and_check(return_lse=False)
    stored, plan = batch.pages[0].clone(), batch.backend.plan(batch.metadata())
    batch.fill_new_tokens()
    assert_same_bits(batch.backend.forward(0, in_two(batch.q, 64), in_two(batch.k, 64), None, plan), whole)
    assert_same_bits(batch.pages[0], stored)


def test_the_scale_is_the_one_given(provider):
    backend = make_backend(provider, latent(1, 576, 512, FP32, scale=192**-0.5))
    q, k = torch.zeros(1, 1, 576, device=DEVICE), torch.zeros(2, 1, 576, device=DEVICE)
    q[..., -1], k[1, :, -1], k[1, :, :512] = 1, math.sqrt(192), 1
    backend.write(0, k, None, slot_mapping=[0, 1])
    out = backend.attend(0, q, backend.plan(AttentionMetadata([0, 1], [2], [[0]])))
    torch.testing.assert_close(out, torch.full_like(out, 0.731059))


def test_a_shared_prefix_is_read_once(provider):
    backend = make_backend(provider, latent(), num_pages=80)
    pages, k = PageAllocator(backend.cache), randn(1024, 1, 80)
    backend.write(
        0, k, None, slot_mapping=[16 * page + row for page in pages.grow({0: 1024}).block_table[0] for row in range(16)]
    )
    for child in range(1, 6):
        pages.fork(0, child)
    metadata, q, k = pages.grow(dict.fromkeys(range(6), 1)), randn(6, 4, 80), randn(6, 1, 80)
    out = backend.forward(0, q, k, None, plan := backend.plan(metadata))
    alone = AttentionBackend.from_cache(replace(backend.spec, share_prefixes=False), backend.cache, "torch")
    assert plan.stats().keys_read < plan.stats().keys_needed / 2
    torch.testing.assert_close(out, alone.attend(0, q, alone.plan(metadata)), atol=2e-3, rtol=2e-2)


def test_batch_invariant_bits_depend_on_no_neighbour(provider):
    batch = make_batch(provider, [(1, 300), (3, 50)], latent(batch_invariant=True))
    out, _ = batch.attend_and_check()
    plan = batch.backend.plan(AttentionMetadata([0, 1], [300], batch.table[:1]))
    assert_same_bits(batch.backend.attend(0, batch.q[:1], plan), out[:1])


@pytest.mark.parametrize("kv_dtype", [None, E4M3])
@pytest.mark.parametrize("skip", [0, 1], ids=["aligned", "not"])
def test_wrap_takes_the_value_as_a_view_and_one_scale(provider, kv_dtype, skip):
    spec = latent(kv_dtype=kv_dtype)
    keys = torch.zeros(12, 16, 1, 96, dtype=spec.kv_dtype, device=DEVICE)[..., skip : skip + 80]
    cache = PagedKVCache.wrap([keys], [keys[..., :64]], k_scales=kv_dtype and [torch.ones(1, device=DEVICE)])
    backend = AttentionBackend.from_cache(spec, cache, provider)
    Batch(backend, [(1, 40), (18, 20)], scales=kv_dtype and (0.03, 0.03)).forward_and_check()


@pytest.mark.parametrize("options", [{}, {"kv_dtype": E4M3}])
def test_a_token_is_stored_once(seeded, options):
    spec = latent(**options)
    backend, other = make_backend("torch", spec), make_backend("torch", spec).cache
    cache = backend.cache
    assert spec.row_bytes == 80 * spec.kv_dtype.itemsize
    backend.write(0, randn(3, 1, 80), None, slot_mapping=[16, 17, 18])
    data = cache.export_pages([1])
    assert "values" not in data
    other.import_pages([4], data)
    other.copy_pages([4], [1])
    torch.save(other, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    rows = PagedKVCache.wrap_rows(spec, [cache.key(0).view(torch.uint8)])
    for held in (cache, other, loaded, rows):
        assert held.value(0).data_ptr() == held.key(0).data_ptr()
        k, v = held.read(0, [17])
        assert k.any() and torch.equal(k, cache.read(0, [17])[0]) and torch.equal(v, k[..., :64])


def test_pairs_pass_through_torch_compile(provider):
    batch = make_batch(provider, [(2, 30)], latent(rotary=Rotary(1e4, 64, dim=16)))
    backend, plan = batch.backend, batch.backend.plan(batch.metadata())

    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(q, k, plan):
        backend.write(0, k, None, plan)
        return backend.attend(0, q, plan), backend.forward(0, q, k, None, plan)

    for out in layer(in_two(batch.q, 64), in_two(batch.k, 64), plan):
        batch.check(out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": None}, "needs scale"),
        ({"scale": make_spec(dim=80).scale}, "needs scale"),
        ({"dim": 48}, "a latent key is its value and up to 64 more"),
        ({"dim": 144}, "a latent key is its value and up to 64 more"),
        ({"dim": 640, "value_dim": 576}, "head_dim must be from 1 to 576"),
        ({"summary": SummaryDecode(256)}, "summary cannot be combined with latent"),
        ({"kv_format": "int8"}, "'int8' cannot be combined with latent"),
        ({"kv_format": "fp8_ds_mla"}, "takes a head_dim of 576"),
        ({"kv_format": "fp8_ds_mla", "latent": False}, "needs latent=True"),
    ],
)
def test_a_bad_spec_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        latent(**options)


def test_a_bad_call_or_cache_is_refused(seeded):
    spec = latent(kv_dtype=E4M3)
    backend, q, k = make_backend("torch", spec), randn(1, 4, 80), randn(1, 1, 80)
    plan, keys, one = (
        backend.plan(AttentionMetadata([0, 1], [1], [[0]])),
        backend.cache.key(0),
        torch.ones(1, device=DEVICE),
    )
    ordinary = replace(spec, latent=False)
    two_scales = PagedKVCache.wrap([keys], [keys[..., :64]], k_scales=[one], v_scales=[2 * one])
    faults = {
        "v must be None": lambda: backend.forward(0, q, k, k[..., :64], plan),
        r"k\[0\] must have shape": lambda: backend.forward(0, q, in_two(k, 32), None, plan),
        "must not share memory with q": lambda: backend.attend(0, q.split(64, -1), plan, out=q[..., :64]),
        "must be the view": lambda: backend.attend(0, q, plan, cache=PagedKVCache.wrap([keys], [keys[..., 16:]])),
        "v_scales.0. differs": lambda: backend.attend(0, q, plan, cache=two_scales),
        "one scale for keys and values": lambda: backend.cache.set_scales(0, 1.0, 2.0),
        "needs a spec with latent=True": lambda: AttentionBackend.from_cache(ordinary, backend.cache),
        "must be this cache's": lambda: backend.cache.import_pages(
            [0], make_backend("torch", ordinary).cache.export_pages([0])
        ),
        "a latent spec needs a block_table": lambda: backend.plan(AttentionMetadata([0, 1], [1], None)),
    }
    for message, call in faults.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert not keys.view(torch.uint8).any()
