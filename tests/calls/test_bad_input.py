"""Each mistake is named, and nothing is written."""

import dataclasses
import pickle

import pytest
import torch

from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, PagedKVCache, Rotary, SummaryDecode
from tests.support.harness import BF16, DEVICE, E4M3, FP16, make_backend, make_spec, resident

SPEC = make_spec(rotary=Rotary(1e4, 100))
STEP = AttentionMetadata([0, 2, 3], [20, 5], [[0, 1], [2]])


def ones(*shape, dtype=BF16, device=DEVICE):
    return torch.ones(shape, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_q_heads": 5}, ValueError, r"multiple of num_kv_heads \(2\), got 5"),
        ({"num_kv_heads": 0}, ValueError, "num_kv_heads must be from 1"),
        ({"num_q_heads": 2048}, ValueError, "num_q_heads must be from 1 to 1024"),
        ({"head_dim": 513}, ValueError, "head_dim must be from 1 to 512, got 513"),
        ({"value_dim": 0}, ValueError, "value_dim"),
        ({"head_dim": 64.0}, TypeError, "head_dim must be an integer"),
        ({"dtype": torch.float64}, TypeError, "dtype must be"),
        ({"dtype": E4M3}, TypeError, "dtype must be"),
        ({"kv_dtype": FP16}, TypeError, "kv_dtype must be"),
        ({"scale": float("nan")}, ValueError, "scale"),
        ({"window": 0}, ValueError, "window"),
        ({"window": True}, TypeError, "window"),
        ({"soft_cap": 0.0}, ValueError, "soft_cap"),
        ({"causal": "no"}, TypeError, "causal"),
        ({"rotary": 1e4}, TypeError, "rotary"),
        ({"rotary": Rotary(1e4, 8, dim=128)}, ValueError, "at most head_dim"),
        ({"head_dim": 63, "scale": None}, ValueError, "must be even"),
    ],
    ids=str,
)
def test_bad_spec(change, error, message):
    with pytest.raises(error, match=message):
        dataclasses.replace(SPEC, **change)


def test_spec_is_a_frozen_value():
    spec = AttentionSpec(4, 2, 64, BF16, rotary=Rotary(1e4, 64, scaling={"type": "linear", "factor": 2}))
    same = dataclasses.replace(spec, rotary=Rotary(1e4, 64, scaling={"rope_type": "linear", "factor": 2.0}))
    assert len({spec, same, pickle.loads(pickle.dumps(spec))}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.window = 4


def test_default_scale_of_another_head_size_is_neither_dropped_nor_kept_in_silence():
    spec = AttentionSpec(4, 2, 64, BF16)
    with pytest.raises(ValueError, match="another head_dim"):
        AttentionSpec(4, 2, 16, BF16, scale=spec.scale)
    with pytest.raises(ValueError, match="another head_dim"):
        dataclasses.replace(dataclasses.replace(spec, window=4), head_dim=16)
    assert dataclasses.replace(spec, head_dim=16, scale=None).scale == 0.25
    assert dataclasses.replace(spec, head_dim=16, scale=float(spec.scale)).scale == 0.125


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query_start": [0, 3]}, ValueError, r"query_start must have shape \[3\], got \[2\]"),
        ({"query_start": [1, 2, 3]}, ValueError, "must begin with 0"),
        ({"query_start": [0, 3, 2]}, ValueError, "must not decrease, got 3 then 2"),
        ({"query_start": [0, 2, 2**25]}, ValueError, "number of tokens"),
        ({"query_start": [0.0, 2.0, 3.0]}, TypeError, "query_start must hold integers"),
        ({"kv_lens": None}, TypeError, "kv_lens must be a list or a tensor"),
        ({"kv_lens": torch.tensor([20, 5], dtype=torch.int16)}, TypeError, "kv_lens.dtype"),
        ({"kv_lens": torch.tensor([20, 5], device="meta")}, ValueError, "kv_lens must be on"),
        ({"kv_lens": [20, -1]}, ValueError, r"kv_lens\[1\]"),
        ({"kv_lens": [20, 2**29]}, ValueError, r"kv_lens\[1\] must be from 0 to 268435456"),
        ({"kv_lens": [1] * 40000}, ValueError, "number of requests must be from 0 to 32768"),
        ({"kv_lens": [33, 5]}, ValueError, "block_table's width"),
        ({"kv_lens": [20, 17]}, ValueError, r"block_table\[1\]\[1\] must be a page id"),
        ({"kv_lens": [101, 5], "block_table": [[0] * 7, [1]]}, ValueError, "max_positions"),
        ({"block_table": [[0, 8], [2]]}, ValueError, "cache's 8 pages, got page 8"),
        ({"block_table": [[0, 2**32], [2]]}, ValueError, "cache's 8 pages"),
        ({"block_table": [0, 1]}, ValueError, "block_table must have shape"),
        ({"block_table": [[0, 1]]}, ValueError, "block_table must have shape"),
        ({"block_table": [torch.tensor([0, 1]), torch.tensor([2])]}, TypeError, "got a list of tensors"),
        ({"slot_mapping": [0, 1]}, ValueError, "slot_mapping must cover 3 tokens"),
        ({"slot_mapping": [0, 1, 128]}, ValueError, "cache's 8 pages"),
        ({"positions": [0, 1, 100]}, ValueError, r"positions\[2\]"),
        ({"positions": [0, -1, 1]}, ValueError, r"positions\[1\]"),
        ({"max_query_len": 1}, ValueError, "max_query_len"),
        ({"max_kv_len": 19}, ValueError, "max_kv_len"),
        ({"causal": 1}, TypeError, "causal"),
        ({"mask": torch.ones(3, 2)}, TypeError, "mask.dtype"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_bad_metadata(provider, change, error, message):
    with pytest.raises(error, match=message):
        make_backend(provider, SPEC).plan(dataclasses.replace(STEP, **change))


def test_positions_without_rotary_are_refused(provider):
    with pytest.raises(ValueError, match=r"spec\.rotary is None"):
        make_backend(provider).plan(dataclasses.replace(STEP, positions=[0, 1, 2]))


def test_device_metadata_is_checked_by_value_only_on_request(provider, as_if_on_device, monkeypatch):
    backend, step = make_backend(provider), AttentionMetadata(resident([0, 1]), resident([5]), resident([[8]]))
    backend.plan(step)
    monkeypatch.setenv("KVATTN_CHECK", "1")
    with pytest.raises(ValueError, match="got page 8"):
        backend.plan(step)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"layer": 1}, ValueError, "layer must be from 0 to 0, got 1"),
        ({"layer": -1}, ValueError, "layer"),
        ({"q": lambda: ones(3, 256)}, ValueError, r"q must have shape \[tokens, 4, 64\], got \[3, 256\]"),
        ({"q": lambda: ones(3, 4, 64, dtype=FP16)}, TypeError, "q.dtype must be torch.bfloat16, got torch.float16"),
        ({"q": lambda: ones(3, 4, 64, device="meta")}, ValueError, "q must be on"),
        ({"q": lambda: ones(3, 4, 128)[..., ::2]}, ValueError, "q must have a dense last axis"),
        (
            {"q": lambda: ones(2, 4, 64), "k": lambda: ones(2, 2, 64), "v": lambda: ones(2, 2, 64)},
            ValueError,
            "plan's 3 rows",
        ),
        ({"k": lambda: ones(4, 2, 64)}, ValueError, "k must have shape"),
        ({"v": None}, TypeError, "v must be of type Tensor"),
        ({"out": lambda: ones(3, 4, 32)}, ValueError, "out must have shape"),
        ({"out": lambda: ones(1, 4, 64).expand(3, 4, 64)}, ValueError, "cannot be broadcast"),
        ({"sinks": lambda: ones(2)}, ValueError, "sinks must have shape"),
        ({"alibi_slopes": lambda: ones(4, dtype=torch.int32)}, TypeError, "alibi_slopes.dtype"),
        ({"return_lse": "yes"}, TypeError, "return_lse"),
        ({"plan": STEP}, TypeError, "plan must be of type Plan"),
        ({"cache": lambda: make_backend("torch", page_size=8).cache}, ValueError, r"cache.key\(0\) must have shape"),
        ({"cache": lambda: make_backend("torch", num_pages=2).cache}, ValueError, "cache's 2 pages"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else None,
)
def test_bad_call_leaves_the_cache_unchanged(provider, change, error, message):
    backend = make_backend(provider, SPEC)
    call = {"layer": 0, "q": ones(3, 4, 64), "k": ones(3, 2, 64), "v": ones(3, 2, 64), "plan": backend.plan(STEP)}
    with pytest.raises(error, match=message):
        backend.forward(**call | {name: value() if callable(value) else value for name, value in change.items()})
    assert not backend.cache.key(0).any()
    assert not backend.cache.value(0).any()


def test_compiled_forward_without_k_and_v_is_refused():
    backend = make_backend("torch")
    plan = backend.plan(STEP)
    with pytest.raises(TypeError, match="k must be of type Tensor"):
        torch.compile(lambda q: backend.forward(0, q, None, None, plan), backend="eager")(ones(3, 4, 64))


def test_q_cannot_be_its_own_output(provider):
    backend, q = make_backend(provider), ones(3, 4, 64)
    with pytest.raises(ValueError, match="out must not share memory with q"):
        backend.attend(0, q, backend.plan(STEP), out=q.view_as(q))
    assert backend.attend(0, q[:0], backend.plan(AttentionMetadata([0], [], [])), out=q[:0]).shape == (0, 4, 64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda backend: {}, "got neither"),
        (lambda backend: {"slot_mapping": [0, 1]}, "rotary needs positions"),
        (lambda backend: {"slot_mapping": [0, 1], "positions": [0]}, "rotary needs positions for 2 tokens, got 1"),
        (lambda backend: {"slot_mapping": [0, 1, 2, 3], "positions": [0] * 4}, "at most k's 3 rows"),
        (lambda backend: {"slot_mapping": [0, 128], "positions": [0, 1]}, "cache's 8 pages"),
        (
            lambda backend: {"plan": backend.plan(AttentionMetadata([0, 3], [2], [[0]]))},
            "must count the request's 3 new",
        ),
    ],
)
def test_bad_write_leaves_the_cache_unchanged(provider, arguments, message):
    backend = make_backend(provider, SPEC)
    with pytest.raises(ValueError, match=message):
        backend.write(0, ones(3, 2, 64), ones(3, 2, 64), **arguments(backend))
    assert not backend.cache.value(0).any()


def test_a_cache_that_fits_does_not_answer_for_a_different_one():
    spec = make_spec(summary=SummaryDecode(4096))
    backend = AttentionBackend.unbound(spec, page_size=16, device=DEVICE, provider="torch")

    def write(summary_bytes, dtype=BF16):
        summaries = [ones(2, summary_bytes, dtype=torch.uint8)]
        cache = PagedKVCache.wrap(pages(dtype=dtype), pages(dtype=dtype), summaries=summaries)
        backend.write(0, ones(1, 2, 64), ones(1, 2, 64), slot_mapping=[0], cache=cache)

    write(spec.summary_bytes(16))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"summaries\[0\] must have shape"):
            write(spec.summary_bytes(16) + 16)
    with pytest.raises(TypeError, match=r"cache.key\(0\).dtype"):
        write(spec.summary_bytes(16), FP16)


def pages(**options):
    return [ones(2, 16, 2, 64, **options)]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: make_backend("cuda"), ValueError, "provider must be one of"),
        (lambda: make_backend("torch", num_pages=0), ValueError, "num_pages"),
        (lambda: make_backend("torch", page_size=0), ValueError, "page_size"),
        (lambda: AttentionBackend.unbound(SPEC, page_size=16, device="gpu"), ValueError, "device 'gpu'"),
        (lambda: AttentionBackend.unbound(SPEC, page_size=16, device="cpu").cache, ValueError, "pass cache="),
        (lambda: (backend := make_backend("torch")).plan(STEP, out=backend.plan(STEP)), ValueError, "static_plan"),
        (lambda: make_backend("torch").static_plan(0, 1, 1), ValueError, "max_requests"),
        (lambda: PagedKVCache.wrap(pages()[0], pages()[0]), TypeError, "one tensor per layer"),
        (lambda: PagedKVCache.wrap(pages(), pages() * 2), ValueError, "values must have one tensor for each"),
        (lambda: PagedKVCache.wrap([], []), ValueError, "keys must have one tensor"),
        (lambda: PagedKVCache.wrap(pages(), pages(dtype=FP16)), TypeError, r"values\[0\].dtype"),
        (lambda: PagedKVCache.wrap(pages(), pages(), k_scales=[ones(1)]), ValueError, "for an fp8 cache"),
        (
            lambda: AttentionBackend.from_cache(SPEC, PagedKVCache.wrap(*[pages(dtype=torch.uint8)] * 2)),
            TypeError,
            "dtype",
        ),
        (lambda: make_backend("torch").cache.set_scales(0, 1.0, 1.0), ValueError, "only an fp8 cache"),
        (
            lambda: PagedKVCache.wrap(*[pages(dtype=torch.uint8)] * 2).set_scales(0, 1.0, 1.0),
            ValueError,
            "pass k_scales",
        ),
    ],
)
def test_bad_set_up(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("v_scale", [0.0, float("inf"), [1.0, 2.0, 3.0]])
def test_bad_scale_changes_neither_scale(v_scale):
    backend = make_backend("torch", make_spec(kv_dtype=E4M3))
    with pytest.raises(ValueError, match="v_scale"):
        backend.cache.set_scales(0, 4.0, v_scale)
    backend.write(0, ones(1, 2, 64), ones(1, 2, 64), slot_mapping=[0])
    assert (backend.cache.key(0)[0, 0].float() == 1).all()


@pytest.mark.parametrize(("sources", "targets"), [([0, 1], [1, 2]), ([0, 1], [1, 0]), ([0, 1], [2, 2])])
def test_copies_whose_order_would_matter_are_refused(sources, targets):
    cache = make_backend("torch").cache
    cache.key(0)[0] = 1
    with pytest.raises(ValueError, match="is the target of one copy"):
        cache.copy_pages(sources, targets)
    cache.copy_pages([0, 0, 0], [0, 3, 4])
    assert cache.key(0)[:5, 0, 0, 0].tolist() == [1, 0, 0, 1, 1]


def test_compiled_call_checks_the_cache_that_it_is_given():
    backend, other = make_backend("torch"), make_backend("torch", page_size=32).cache
    plan = backend.plan(STEP)
    with pytest.raises(ValueError, match=r"cache.key\(0\) must have shape"):
        torch.compile(lambda q: backend.attend(0, q, plan, cache=other), backend="eager")(ones(3, 4, 64))
