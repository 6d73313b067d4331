"""A compact cache's pages: copied, moved, exported and saved. And what is refused."""

import dataclasses
import io
import pickle

import pytest
import torch

from kvattn import AttentionBackend, PageAllocator, PagedKVCache, SummaryDecode
from kvattn.path import PathDecoder
from tests.support.harness import DEVICE, E4M3, assert_same_bits, make_backend, make_spec, randn

pytestmark = pytest.mark.usefixtures("seeded")
each_format = pytest.mark.parametrize("kv_format", ["int8", "k6v4"])


def filled(**options):
    backend = make_backend("torch", spec := make_spec(**options), num_pages=4)
    backend.write(0, randn(32, 2, spec.head_dim), randn(32, 2, spec.value_dim), slot_mapping=range(32))
    return backend


def page(cache, number):
    return torch.cat(cache.read(0, range(16 * number, 16 * number + 16)), -1)


def rows(*shape):
    return torch.zeros(shape, dtype=torch.uint8, device=DEVICE)


@each_format
def test_pages_survive_copies_export_and_pickling(kv_format):
    backend = filled(kv_format=kv_format)
    cache, other = backend.cache, make_backend("torch", backend.spec).cache
    assert not page(cache, 3).any()
    cache.copy_pages([1], [3])
    torch.save(cache.export_pages([3, 0]), file := io.BytesIO())
    other.import_pages([5, 2], torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    loaded = AttentionBackend.from_cache(*pickle.loads(pickle.dumps((backend.spec, other)))).cache
    assert page(cache, 1).any()
    for got in (page(cache, 3), page(other, 5), page(loaded, 5)):
        assert_same_bits(got, page(cache, 1))
    assert len(pickle.dumps(other)) < 1.2 * 8 * 16 * 2 * backend.spec.row_bytes


@each_format
def test_accept_moves_rows_and_keeps_summaries_true(kv_format):
    spec = make_spec(kv_format=kv_format, summary=SummaryDecode(128))
    k, v, kept = randn(20, 2, 64), randn(20, 2, 64), [*range(14), 15, 18, 19]
    drafted, plain = make_backend("torch", spec), make_backend("torch", spec)
    pages = PageAllocator(drafted.cache)
    drafted.write(0, k, v, drafted.plan(pages.grow({"a": 20})))
    pages.accept("a", 6, [1, 4, 5])
    plain.write(0, k[kept], v[kept], plain.plan(PageAllocator(plain.cache).grow({"a": 17})))
    first = pages.pages("a")[0]
    assert_same_bits(page(drafted.cache, first), page(plain.cache, first))
    assert_same_bits(*(backend.cache._layer(0).summaries[first] for backend in (drafted, plain)))


def test_read_applies_fp8_scales_and_needs_to_know_what_bytes_are():
    cache = filled(kv_dtype=E4M3).cache
    cache.set_scales(0, [2.0, 4.0], 0.5)
    k, v = cache.read(0, torch.tensor([17]))
    assert_same_bits(k[0], cache.key(0)[1, 1].float() * torch.tensor([[2.0], [4.0]], device=DEVICE))
    assert_same_bits(v[0], cache.value(0)[1, 1].float() / 2)
    with pytest.raises(ValueError, match="learns its format from a backend"):
        PagedKVCache.wrap([rows(1, 16, 2, 64)], [rows(1, 16, 2, 64)]).read(0, [0])


@each_format
def test_read_checks_its_slots(kv_format):
    cache = filled(kv_format=kv_format, value_dim=128).cache
    assert [x.shape for x in cache.read(0, [])] == [(0, 2, 64), (0, 2, 128)]
    for slot in (-1, 64):
        with pytest.raises(ValueError, match=r"slots\[0\] must be from 0 to 63"):
            cache.read(0, [slot])


def test_a_format_can_be_put_into_a_spec():
    spec = dataclasses.replace(make_spec(), kv_format="int8")
    assert spec.kv_dtype == torch.uint8
    assert dataclasses.replace(spec, kv_format="k6v4") == make_spec(kv_format="k6v4")


INT8, WIDE_K, WIDE_V = ({"kv_format": "int8", "dim": k, "value_dim": v} for k, v in ((64, 64), (96, 32), (32, 96)))
REFUSED = {
    "kv_format must be 'int8' or 'k6v4' or 'fp8_ds_mla' or None": lambda: make_spec(kv_format="int4"),
    "cannot be combined with kv_dtype": lambda: make_spec(kv_format="int8", kv_dtype=E4M3),
    "'k6v4' takes a head_dim and a value_dim of 64, 128 or 256": lambda: make_spec(dim=96, kv_format="k6v4"),
    "got 64 and 32": lambda: make_spec(value_dim=32, kv_format="k6v4"),
    "'int8' has no view": lambda: filled(**INT8).cache.key(0),
    "'k6v4' has no view": lambda: filled(kv_format="k6v4").cache.value(0),
    "only an fp8 cache has scales, and this one is int8": lambda: filled(**INT8).cache.set_scales(0, 1, 1),
    "must have kv_format 'int8' with heads of 96 and 32": lambda: AttentionBackend.from_cache(
        make_spec(**WIDE_K), filled(**WIDE_V).cache
    ),
    "must have no kv_format": lambda: AttentionBackend.from_cache(
        make_spec(dim=144, kv_dtype=E4M3), filled(**INT8).cache
    ),
    "got no kv_format": lambda: AttentionBackend.from_cache(
        make_spec(**INT8), PagedKVCache.wrap([rows(1, 16, 2, 144)], [rows(1, 16, 2, 144)])
    ),
    "must be this cache's, 'int8', got 'bfloat16'": lambda: filled(**INT8).cache.import_pages(
        [0], filled().cache.export_pages([0])
    ),
    r"must be this cache's, \[96, 32\]": lambda: filled(**WIDE_K).cache.import_pages(
        [0], filled(**WIDE_V).cache.export_pages([0])
    ),
    r"rows\[0\] must have shape \[pages, page_size, 2, 144\]": lambda: PagedKVCache.wrap_rows(
        make_spec(**INT8), [rows(1, 16, 2, 136)]
    ),
    r"rows\[1\] must have a dense last axis": lambda: PagedKVCache.wrap_rows(
        make_spec(**INT8), [rows(1, 16, 2, 144), rows(1, 16, 2, 288)[..., ::2]]
    ),
    "rows that start on whole torch.bfloat16": lambda: PagedKVCache.wrap_rows(
        make_spec(), [rows(1, 16, 2, 257)[..., 1:]]
    ),
    "rows share memory": lambda: filled(**INT8).write(
        0,
        *randn(2, 1, 2, 64),
        slot_mapping=[0],
        cache=PagedKVCache.wrap_rows(make_spec(**INT8), [rows(9999).as_strided((1, 16, 2, 144), (0, 256, 128, 1))]),
    ),
    "needs spec.kv_format to be None": lambda: PathDecoder(make_spec(**INT8), num_pages=1, device=DEVICE),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_cause(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()
