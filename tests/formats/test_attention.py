"""Attention over a compact cache is the oracle's over what `cache.read` returns. Every byte not owned is 255."""

import pytest
import torch

from kvattn import AttentionBackend, AttentionMetadata, PagedKVCache, Rotary, SummaryDecode
from tests.support import forests, summary_oracle
from tests.support.harness import (
    DEVICE,
    FP16,
    FP32,
    GPU,
    MIXED,
    Batch,
    assert_close,
    assert_same_bits,
    make_backend,
    make_batch,
    make_spec,
    per_head,
    randn,
)

pytestmark = [pytest.mark.usefixtures("seeded"), pytest.mark.parametrize("kv_format", ["int8", "k6v4"])]
REQUESTS = MIXED if GPU else [(1, 300), (70, 150), (0, 20), (4, 37)]
ROTARY = Rotary(1e4, 16384)


def test_forward_rotates_stores_and_attends(provider, kv_format):
    requests = MIXED if GPU else [(1, 40), (3, 21)]
    make_batch(provider, requests, make_spec(kv_format=kv_format, rotary=ROTARY), padding=1).forward_and_check()


@pytest.mark.parametrize(
    "options",
    [
        {"dim": 128},
        {"dim": 256, "value_dim": 64, "dtype": FP16, "heads": (3, 1)},
        {"dtype": FP32, "heads": (2, 1), "causal": False},
        {"window": 19, "soft_cap": 2.0, "rotary": ROTARY},
    ],
    ids=str,
)
def test_decodes_drafts_and_prefill(provider, kv_format, options):
    make_batch(provider, REQUESTS, make_spec(kv_format=kv_format, **options)).attend_and_check()


@pytest.mark.parametrize("sight", ["mask", "parents"])
def test_masks_and_trees_with_sinks_and_alibi(provider, kv_format, sight, as_if_on_device):
    dim = 64 if kv_format == "k6v4" else 24
    batch = make_batch(provider, REQUESTS, make_spec((2, 1), dim, kv_format=kv_format), page_size=5)
    sinks, slopes = per_head(batch.spec)
    seen = {sight: getattr(batch, f"random_{sight}")()}
    batch.attend_and_check(on_device=sight == "parents", sinks=sinks, alibi_slopes=slopes, **seen)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_keys_and_values_far_outside_float16(provider, kv_format, size):
    batch = make_batch(provider, [(3, 3)], make_spec(kv_format=kv_format))
    batch.q, batch.k, batch.v = batch.q / size, batch.k * size, batch.v * size
    batch.v[1] = 0
    batch.v[2] *= 1e9  # which the earlier rows do not see, and so must lose no precision to
    out, _ = batch.forward_and_check()
    assert_close(out[:2], batch.expected()[0][:2], batch.spec.dtype)


def test_a_shared_prefix_is_read_once(provider, kv_format):
    spec = make_spec((2, 1), kv_format=kv_format)
    batch = forests.shared_batch(provider, *forests.tree((1, 64), (8, 0), own=9), spec)
    batch.attend_and_check()
    stats = batch.backend.plan(batch.metadata()).stats()
    assert stats.keys_read < stats.keys_needed / 4


def test_batch_invariance(provider, kv_format):
    spec = make_spec((2, 1), kv_format=kv_format, batch_invariant=True)
    batch = make_batch(provider, [(2, 9), (1, 150), (3, 70)], spec)
    together, _ = batch.forward_and_check()
    plan = batch.backend.plan(AttentionMetadata([0, 1], [150], batch.table[1:2]))
    assert_same_bits(batch.backend.forward(0, batch.q[2:3], batch.k[2:3], batch.v[2:3], plan), together[2:3])


@pytest.mark.parametrize("skip", [0, 3])
def test_an_engines_rows_are_used_in_place(provider, kv_format, skip):
    spec = make_spec(kv_format=kv_format)
    memory = torch.full((8, 2, 16, spec.row_bytes + skip), 7, dtype=torch.uint8, device=DEVICE)
    cache = PagedKVCache.wrap_rows(spec, [memory.transpose(1, 2)[..., skip:]])
    backend = AttentionBackend.unbound(spec, page_size=16, device=DEVICE, provider=provider)
    Batch(backend, [(2, 40)], cache=cache).forward_and_check()
    assert (memory[..., :skip] == 7).all()


def test_summary_decode_ranks_and_attends_the_stored_keys(provider, kv_format):
    spec = make_spec((2, 1), 256, kv_format=kv_format, summary=SummaryDecode(64, local_window=16, dense_below=0))
    batch = make_batch(provider, [(1, 161)], spec)
    backend = batch.backend
    backend.refresh_summaries(0, batch.table[0, :10])
    backend.write(0, batch.k, batch.v, plan := backend.plan(batch.metadata()))
    out, blocks, _ = backend.summary_decode(0, batch.q, plan, return_selection=True)
    k, v = batch.stored(0)
    summary_oracle.check_choice(spec, batch.q[0], k, blocks[0].tolist(), slack=0.1 if GPU else 0.01)
    assert_close(out[0], summary_oracle.attend(spec, batch.q[0], k, v, blocks[0].tolist())[0], spec.dtype)


def test_torch_compile_after_warm_up(kv_format):
    backend = make_backend("auto", make_spec(kv_format=kv_format))
    backend.warm_up()
    q, k, v = randn(5, 4, 64), randn(5, 2, 64), randn(5, 2, 64)
    plan = backend.plan(AttentionMetadata([0, 5], [5], [[3]]))
    out = torch.compile(lambda *qkv: backend.forward(0, *qkv, plan), fullgraph=True, backend="aot_eager")(q, k, v)
    assert_same_bits(out, backend.forward(0, q, k, v, plan))
