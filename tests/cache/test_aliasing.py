"""One memory given twice."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvattn import AttentionBackend, AttentionMetadata, PagedKVCache, Rotary, SummaryDecode
from kvattn.common import overlap
from tests.support.harness import BF16, DEVICE, E4M3, make_backend, make_spec, randn

STEP = AttentionMetadata([0, 2], [2], [[0]])
views = st.tuples(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), min_size=1, max_size=3), st.integers(0, 9))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(views, views)
def test_overlap_is_exact(first, second):
    memory, tensors, taken = torch.zeros(256, dtype=torch.uint8), [], []
    for (axes, offset), dtype in zip((first, second), (torch.int16, torch.uint8), strict=True):
        place = *zip(*axes, strict=True), offset
        tensors.append(memory.view(dtype).as_strided(*place))
        elements = torch.arange(128).as_strided(*place).flatten().tolist()
        taken.append([at * dtype.itemsize + byte for at, byte in itertools.product(elements, range(dtype.itemsize))])
    assert overlap.between(*tensors) == overlap.between(*tensors[::-1]) == bool(set(taken[0]) & set(taken[1]))
    assert overlap.within(tensors[0]) == (len(set(taken[0])) < len(taken[0]))


def bound(keys, values, spec=None, **more):
    return AttentionBackend.from_cache(spec or make_spec(), PagedKVCache.wrap([keys], [values], **more), "torch")


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (lambda x: (x[:2, ..., :64], x[:2, ..., :64]), "keys and values"),
        (lambda x: (x[:2, ..., :64], x[1:, ..., :64]), "keys and values"),
        (lambda x: (x[:2, ..., :64], x[:2, ..., 63:127]), "keys and values"),
        (lambda x: (x.as_strided((2, 16, 2, 64), (2048, 64, 64, 1)), x[1:, ..., 64:].clone()), "rows of keys"),
    ],
    ids=["the same", "a page apart", "by one channel", "rows over rows"],
)
def test_write_that_would_overwrite_itself_is_refused(seeded, split, message):
    memory = torch.zeros(3, 16, 2, 128, dtype=BF16, device=DEVICE)
    backend, (q, k, v) = bound(*split(memory)), (randn(2, heads, 64) for heads in (4, 2, 2))
    other = make_backend("torch").cache
    other.key(0).normal_()
    for write in (
        lambda: backend.write(0, k, v, slot_mapping=[0, 1]),
        lambda: backend.forward(0, q, k, v, backend.plan(STEP)),
        lambda: backend.cache.import_pages([0], other.export_pages([0])),
    ):
        with pytest.raises(ValueError, match=f"{message} share memory"):
            write()
    assert not memory.any()
    assert not backend.attend(0, q, backend.plan(STEP)).any()


def test_summaries_that_lie_over_the_values_are_refused():
    spec, (keys, values) = make_spec(summary=SummaryDecode(96)), torch.zeros(2, 2, 16, 2, 64, dtype=BF16, device=DEVICE)
    backend = bound(keys, values, spec, summaries=[values.flatten(1).view(torch.uint8)[:, : spec.summary_bytes(16)]])
    with pytest.raises(ValueError, match="values and summaries share memory"):
        backend.write(0, keys[0], values[0], slot_mapping=[0])


@pytest.mark.parametrize("channels", [slice(64), slice(48), slice(16, 64)], ids=str)
@pytest.mark.parametrize("copied", [False, True])
def test_values_that_are_channels_of_the_keys_can_be_written(provider, seeded, channels, copied):
    memory, k = torch.zeros(1, 16, 2, 64, dtype=BF16, device=DEVICE), randn(2, 2, 64)
    cache, v = PagedKVCache.wrap([memory], [memory[..., channels]]), k[..., channels]
    backend = AttentionBackend.from_cache(make_spec(value_dim=v.shape[2]), cache, provider)
    backend.write(0, k, v.clone() if copied else v, slot_mapping=[0, 1])
    assert torch.equal(memory[0, :2], k)


def test_keys_that_change_on_their_way_in_cannot_be_the_values_too(seeded):
    memory, k = torch.zeros(1, 16, 2, 64, dtype=BF16, device=DEVICE), randn(2, 2, 64)
    rotated = bound(memory, memory, make_spec(rotary=Rotary(1e4, 8)))
    scales = {"k_scales": [torch.ones(1, device=DEVICE)], "v_scales": [torch.full([1], 2.0, device=DEVICE)]}
    scaled = bound(*[memory.to(E4M3)] * 2, make_spec(kv_dtype=E4M3), **scales)
    for backend in (rotated, scaled):
        with pytest.raises(ValueError, match="keys and values share memory"):
            backend.write(0, k, k, backend.plan(STEP))


def test_out_cannot_overlap_q_or_the_cache():
    backend, rows = make_backend("torch"), torch.ones(4, 4, 64, dtype=BF16, device=DEVICE)
    plan = backend.plan(STEP)
    for out, name in ((rows[1:3], "q"), (backend.cache.value(0)[3, :4].view(2, 4, 64), "the cache")):
        with pytest.raises(ValueError, match=f"out must not share memory with {name}"):
            backend.attend(0, rows[:2], plan, out=out)
    assert not backend.attend(0, rows[::2], plan, out=rows[1::2]).any()
