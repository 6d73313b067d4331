"""Whatever is made inside `torch.inference_mode` works outside it, and the other way round."""

import dataclasses

import pytest
import torch

from kvattn import AttentionBackend, PageAllocator, PagedKVCache, Rotary, SummaryDecode
from tests.support.harness import BF16, DEVICE, E4M3, Batch, make_backend, make_batch, make_spec, randn

REQUESTS = [(1, 20), (3, 9)]


@pytest.mark.parametrize("made_inside", [True, False])
def test_backend_static_plan_and_out(provider, made_inside):
    with torch.inference_mode(made_inside):
        backend = make_backend(provider, make_spec(rotary=Rotary(1e4, 64)))
        static = backend.static_plan(2, 4, 32)
        out = torch.zeros(4, 4, 65, dtype=BF16, device=DEVICE)[..., 1:]  # unaligned, so that torch writes it
        first = Batch(backend, REQUESTS)
        backend.plan(first.metadata(mask=first.random_mask()), out=static)
    with torch.inference_mode(not made_inside):
        batch = Batch(backend, REQUESTS, seed=1)
        plan = backend.plan(batch.metadata(mask=(mask := batch.random_mask())), out=static)
        _, lse = backend.forward(0, batch.q, batch.k, batch.v, plan, out=out, return_lse=True)
        batch.check((out, lse), mask=mask)
        assert lse.is_inference() != made_inside


def test_an_engines_own_tensors(provider, seeded):
    spec = make_spec(kv_dtype=E4M3, summary=SummaryDecode(96))
    with torch.inference_mode():
        keys, values = torch.zeros(2, 1, 4, 16, 2, 64, dtype=E4M3, device=DEVICE)
        k_scales, v_scales = torch.ones(2, 1, 2, device=DEVICE)
        cache = PagedKVCache.wrap(keys, values, k_scales=k_scales, v_scales=v_scales)
        backend, pages = AttentionBackend.from_cache(spec, cache, provider), PageAllocator(cache)
        plan = backend.plan(dataclasses.replace(pages.grow({"a": 18}), parents=[*range(-1, 14), 14, 14, 16]))
    cache.set_scales(0, 0.5, 0.25)
    backend.write(0, randn(18, 2, 64), v := randn(18, 2, 64), plan)
    pages.accept("a", 3, [1, 2])
    pages.fork("a", "b")
    pages.grow({"b": 1})
    cache.import_pages([3], cache.export_pages(pages.pages("b")[1:]))
    backend.refresh_summaries(0, [3])
    assert torch.equal(values[0, 3, 0].float(), (v[17] * 4).to(E4M3).float())


def test_compiled_call_takes_caches_and_plans_from_either_mode():
    torch.compiler.reset()
    backend = AttentionBackend.unbound(make_spec(), page_size=16, device=DEVICE, provider="torch")
    forward = torch.compile(backend.forward, fullgraph=True, backend="aot_eager")
    for inside in (True, False):
        with torch.inference_mode(inside):
            batch = make_batch("torch", REQUESTS)
            plan = backend.plan(batch.metadata())
        with torch.compiler.set_stance("default" if inside else "fail_on_recompile"):
            batch.check(forward(0, batch.q.clone(), batch.k.clone(), batch.v.clone(), plan, cache=batch.cache))
