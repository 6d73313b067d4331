"""Measure the memory that the torch provider takes to prefill on a CPU, beside unpaged SDPA. Linux only."""

import multiprocessing
import resource

import torch

from benchmarks import report
from benchmarks.cases import DTYPE, HEAD_DIM, KV_HEADS, PAGE_SIZE, Q_HEADS
from kvattn import AttentionBackend, AttentionSpec, PageAllocator


def peak_mebibytes(name: str, tokens: int) -> float:
    """How far one prefill raises this process's peak, with the inputs and the cache already there."""
    q, k, v = (torch.empty(tokens, heads, HEAD_DIM, dtype=DTYPE).normal_() for heads in (Q_HEADS, KV_HEADS, KV_HEADS))
    spec = AttentionSpec(Q_HEADS, KV_HEADS, HEAD_DIM, DTYPE)
    backend = AttentionBackend(spec, num_layers=1, num_pages=tokens // PAGE_SIZE, device="cpu")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if name == "kvattn":
        backend.forward(0, q, k, v, backend.plan(PageAllocator(backend.cache).grow({0: tokens})))
    else:
        heads_first = (x.transpose(0, 1)[None].float() for x in (q, k, v))
        torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


if __name__ == "__main__":
    rows = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for tokens in (4096, 8192, 16384):
            ours, peer = (pool.apply(peak_mebibytes, (name, tokens)) for name in ("kvattn", "sdpa"))
            rows.append([f"{tokens:,}", f"{ours:.0f}", f"{peer:.0f}", f"{ours / peer:.2f}"])
    print(report.markdown(["Tokens", "kvattn, MiB", "SDPA in float32, MiB", "Ratio"], rows))
