"""A program written against version 0.1.0. It must keep running as it is, so never edit it to suit a change.

It yields each result beside what that should be.
"""

from dataclasses import replace

import torch

import kvattn.compat.flashinfer as flashinfer
from kvattn import (
    AttentionBackend,
    AttentionMetadata,
    AttentionSpec,
    OutOfPagesError,
    PageAllocator,
    PagedKVCache,
    Plan,
    Rotary,
    SummaryDecode,
    merge_states,
    ops,
)
from kvattn.path import PathDecoder
from tests.support import oracle

CONFIG = {
    "model_type": "llama",
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "rope_theta": 500.0,
    "max_position_embeddings": 256,
}


def run(device):
    q, k, v = (torch.randn(44, heads, 32).to(device) for heads in (4, 2, 2))
    for part in (with_an_allocator, with_an_engines_memory, with_other_libraries_names):
        yield from part(q, k, v, torch.empty(0, device=device).device)


def with_an_allocator(q, k, v, device):
    spec = AttentionSpec.from_hf_config(CONFIG, 0, dtype=torch.float32)
    assert spec == AttentionSpec(4, 2, 32, torch.float32, rotary=Rotary(500.0, 256))
    want = oracle.attend(*(oracle.rotate(x, range(44), 500.0) for x in (q, k)), v, scale=spec.scale)[0]
    backend = AttentionBackend(spec, num_layers=1, num_pages=5, page_size=16, device=device, provider="auto")
    cache, pages = backend.cache, PageAllocator(backend.cache)
    assert (backend.spec, backend.page_size, backend.device) == (spec, 16, device)
    assert (cache.num_layers, cache.num_pages, cache.page_size, cache.device) == (1, 5, 16, device)
    assert isinstance(backend.explain(), str)

    yield backend.forward(0, q[:40], k[:40], v[:40], backend.plan(pages.grow({"a": 40}))), want[:40]
    pages.fork("a", "b")
    rows, static = [40, 40, 41, 42], backend.static_plan(4, 8, 64, max_query_len=3)
    assert isinstance(backend.plan(pages.grow({"a": 1, "b": 3}), out=static), Plan)
    backend.write(0, k[rows], v[rows], static)
    yield backend.attend(0, q[rows], static), want[rows]
    pages.roll_back("b", 2)
    try:
        pages.grow({"b": 100})
    except OutOfPagesError:
        pages.release("a")
    assert ("a" in pages, pages.length("b"), len(pages.pages("b")), pages.num_free_pages) == (False, 41, 3, 2)

    sparse = AttentionBackend.from_cache(replace(spec, summary=SummaryDecode(128)), cache)
    sparse.refresh_summaries(0, pages.pages("b"))
    plan = sparse.plan(AttentionMetadata([0, 1], [41], [pages.pages("b")], force_dense=[False]))
    yield sparse.summary_decode(0, q[40:41], plan), want[40:41]


def with_an_engines_memory(q, k, v, device):
    spec = AttentionSpec(4, 2, 32, torch.float32, causal=False, soft_cap=4.0, scale=0.3)
    backend = AttentionBackend.unbound(spec, page_size=16, device=device)
    keys, values = torch.zeros(2, 4, 16, 2, 32, device=device)
    cache, sinks = PagedKVCache.wrap([keys], [values]), torch.arange(4.0, device=device)
    backend.write(0, k, v, slot_mapping=list(range(44)), cache=cache)
    cache.copy_pages([0], [3])
    yield cache.key(0)[3], k[:16].double()
    yield cache.value(0)[3], v[:16].double()
    first, rest = (backend.plan(AttentionMetadata([0, 44], [n], [ids])) for n, ids in ((16, [3]), (28, [1, 2])))
    parts = [
        backend.attend(0, q, plan, sinks=s, return_lse=True, cache=cache) for plan, s in ((first, sinks), (rest, None))
    ]
    want = oracle.attend(q, k, v, scale=0.3, causal=False, soft_cap=4.0, sinks=sinks)
    yield from zip(merge_states(*zip(*parts, strict=True)), want, strict=True)


def with_other_libraries_names(q, k, v, device):
    want = oracle.attend(q, k, v, scale=32**-0.5)[0]
    yield ops.single_prefill_with_kv_cache(q, k, v, causal=True), want
    cache = torch.zeros(3, 2, 16, 2, 32, device=device)
    ops.reshape_and_cache_flash(k, v, *cache.unbind(1), torch.arange(44, device=device), "auto", 1.0, 1.0)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(torch.empty(0, device=device), use_tensor_cores=True)
    assert (wrapper.device, wrapper.use_tensor_cores, wrapper.is_cuda_graph_enabled) == (device, True, False)
    lists = (torch.tensor(x, dtype=torch.int32) for x in ([0, 3], [0, 1, 2], [12]))
    wrapper.plan(*lists, 4, 2, 32, 16, q_data_type="float32")
    yield wrapper.run(q[43:], cache), want[43:]

    layer = PathDecoder(AttentionSpec(4, 2, 32, torch.float32), num_pages=4, page_size=16, device=device)
    assert (layer.spec.head_dim, layer.gated, layer.device) == (32, False, device)
    w, beta = torch.nn.functional.normalize(k, dim=2), torch.zeros(44, 2, device=device)  # which turns no key
    layer.add("a", k[:43], v[:43], w[:43], beta[:43])
    yield layer.decode(["a"], q[43:], k[43:], v[43:], w[43:], beta[43:]), want[43:]
