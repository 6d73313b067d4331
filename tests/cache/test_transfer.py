"""Pages that leave a cache, and caches that are pickled."""

import copy
import io
import pickle

import pytest
import torch

from kvattn import AttentionBackend, PageAllocator, PagedKVCache, SummaryDecode
from tests.support.harness import BF16, DEVICE, E4M3, E5M2, FP16, assert_same_bits, make_spec, randn


def make(spec, num_layers=2, num_pages=12, page_size=16, provider="torch", scales=(0.5, [0.25, 2.0])):
    sizes = {"num_layers": num_layers, "num_pages": num_pages, "page_size": page_size}
    backend = AttentionBackend(spec, **sizes, device=DEVICE, provider=provider)
    for layer in range(num_layers if spec.kv_dtype.itemsize == 1 else 0):
        backend.cache.set_scales(layer, *scales)
    return backend


def saved(thing, **options):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("options", [{"value_dim": 32}, {"kv_dtype": E4M3, "summary": SummaryDecode(96)}], ids=str)
def test_request_that_moves_to_another_cache_decodes_the_same(seeded, options):
    spec = make_spec(**options)
    here, there = make(spec, num_pages=40), make(spec, num_pages=50)
    ours, theirs = PageAllocator(here.cache), PageAllocator(there.cache)
    plan = here.plan(ours.grow({"other": 5, "a": 500}))
    for layer in range(2):
        here.write(layer, randn(505, 2, 64), randn(505, 2, spec.value_dim), plan)
    data = saved(here.cache.export_pages(ours.pages("a")), weights_only=True)
    assert data["keys"].shape == (2, 32, 16, 2, 64)
    assert data["keys"].is_cpu

    theirs.grow({"other": 70, "a": 500})
    there.cache.import_pages(theirs.pages("a"), data)
    qkv = randn(1, 4, 64), randn(1, 2, 64), randn(1, 2, spec.value_dim)
    plans = here.plan(ours.grow({"a": 1})), there.plan(theirs.grow({"a": 1}))
    for layer in range(2):
        if spec.summary:
            there.refresh_summaries(layer, theirs.pages("a"))
        assert_same_bits(here.forward(layer, *qkv, plans[0]), there.forward(layer, *qkv, plans[1]))
    assert not there.cache.key(1)[theirs.pages("other")].view(torch.uint8).any()


def test_pages_pass_between_layouts_and_are_a_copy(seeded):
    source = make(make_spec(kv_dtype=E4M3), num_layers=1, scales=(1.0, 1.0))
    source.write(0, k := randn(16, 2, 64), randn(16, 2, 64), slot_mapping=range(16, 32))
    data = source.cache.export_pages(torch.tensor([1]), device=DEVICE)
    source.cache.key(0).view(torch.uint8).zero_()
    keys, values = torch.zeros(4, 2, 16, 128, dtype=torch.uint8, device=DEVICE).transpose(1, 2).chunk(2, -1)
    cache = PagedKVCache.wrap([keys], [values])
    with pytest.raises(ValueError, match="learns its format from a backend"):
        cache.import_pages([3], data)
    AttentionBackend.from_cache(source.spec, cache, "torch")
    cache.import_pages([3], data)
    assert torch.equal(keys[3], k.to(E4M3).view(torch.uint8))
    cache.import_pages([], cache.export_pages([]))


@pytest.mark.parametrize(
    ("source", "change", "error", "message"),
    [
        ({"kv_dtype": E5M2}, {}, ValueError, "must be this cache's, 'float8_e4m3fn', got 'float8_e5m2'"),
        ({"dtype": FP16, "kv_dtype": FP16}, {}, ValueError, "format"),
        ({"value_dim": 32}, {}, ValueError, r"data\['values'\] must have shape \[2, 2, 16, 2, 64\]"),
        ({"num_layers": 3}, {}, ValueError, "must have shape"),
        ({"page_size": 8}, {}, ValueError, "must have shape"),
        ({"scales": (0.5, [0.25, 4.0])}, {}, ValueError, r"data\['v_scales'\]\[0\] .* call set_scales"),
        ({}, {"version": 2}, ValueError, r"data\['version'\] must be 1"),
        ({}, {"values": None}, TypeError, r"data\['values'\]"),
        ({}, {"k_scales": ...}, ValueError, "lacks k_scales"),
        ({}, {"pages": [0]}, ValueError, "must have shape"),
        ({}, {"pages": [1, 1]}, ValueError, "must all differ"),
        ({}, {"pages": [0, -1]}, ValueError, r"pages\[1\] must be from 0 to 11"),
        ({}, {"pages": 3}, TypeError, "pages must be a list"),
    ],
    ids=str,
)
def test_data_that_does_not_fit_is_refused_and_nothing_is_written(source, change, error, message):
    options = {"kv_dtype": E4M3} | source
    sizes = {name: options.pop(name) for name in ("num_layers", "page_size", "scales") if name in options}
    origin, target = make(make_spec(**options), **sizes).cache, make(make_spec(kv_dtype=E4M3)).cache
    origin.key(0).view(torch.uint8).fill_(1)
    data = {name: value for name, value in (origin.export_pages([0, 1]) | change).items() if value is not ...}
    with pytest.raises(error, match=message):
        target.import_pages(data.pop("pages", [0, 1]), data)
    assert not target.key(0).view(torch.uint8).any()


def test_scales_are_read_back():
    cache = make(make_spec(kv_dtype=E4M3)).cache
    cache.scales(1)[0].zero_()
    assert [scale.tolist() for scale in cache.scales(1)] == [[0.5, 0.5], [0.25, 2.0]]
    wrapped = PagedKVCache.wrap([cache.key(0)], [cache.value(0)], v_scales=[torch.tensor(3.0, device=DEVICE)])
    assert [scale.tolist() for scale in wrapped.scales(0)] == [[1.0], [3.0]]
    with pytest.raises(ValueError, match="only an fp8 cache has scales"):
        make(make_spec()).cache.scales(0)


def with_summaries(layers):
    return make(make_spec(summary=SummaryDecode(96)), layers).cache


def of_one_buffer(layers):
    return PagedKVCache.wrap(*torch.zeros(2, layers, 12, 16, 2, 64, dtype=BF16, device=DEVICE))


@pytest.mark.parametrize("cache", [with_summaries, of_one_buffer])
def test_pickle_grows_as_the_layers_do(cache):
    assert 31 < len(pickle.dumps(cache(32))) / len(pickle.dumps(cache(1))) * 1.02 < 33


@pytest.mark.parametrize("dtype", [BF16, E4M3])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: saved(x, weights_only=False)]
)
def test_copy_of_a_cache_keeps_its_contents_and_its_layout(seeded, duplicate, dtype):
    memory = randn(3, 2, 16, 136).to(dtype)
    keys, values = memory.transpose(1, 2)[..., :128].chunk(2, -1)
    cache = PagedKVCache.wrap([keys], [values], summaries=[memory.view(torch.uint8)[:, 0, 0, -8:]])
    copied = duplicate(cache)
    for got, want in zip(copied._layers[0], cache._layers[0], strict=True):
        if isinstance(want, torch.Tensor):
            assert_same_bits(got, want)
            assert (got.stride(), got.storage_offset()) == (want.stride(), want.storage_offset())
            assert got.untyped_storage().data_ptr() == copied.key(0).data_ptr() != keys.data_ptr()
