"""Kernels start before their predecessors end, so a missed wait shows only under load, and only now and then."""

import random

import pytest
import torch

from kvattn import AttentionBackend, Rotary
from tests.support.forests import SharedBatch, random_forest
from tests.support.harness import DEVICE, E4M3, assert_same_bits, make_spec, randn

pytestmark = pytest.mark.gpu
STEPS, TOKENS = 3000, 2048
LATENT = {"value_dim": 512, "latent": True, "scale": 0.04}
# Requests, and their new tokens: decodes, drafts, and steps with small and large prompts in them.
KINDS = [
    (3, (1,)),
    (60, (1,)),
    (24, (4,)),
    (2, (200,)),
    (30, (1,) * 9 + (150,)),
    (12, (1, 3, 3, 40)),
    (90, (1,) * 40 + (300,)),
]


@pytest.mark.parametrize(
    "spec",
    [
        make_spec((32, 8), 128, rotary=Rotary(1e4, 1 << 16)),
        make_spec((12, 1), 128, kv_dtype=E4M3),
        make_spec((32, 8), 128, kv_format="k6v4"),
        make_spec((128, 1), 576, **LATENT),
        make_spec((16, 1), 576, kv_dtype=E4M3, **LATENT),
    ],
    ids=["bf16", "fp8", "k6v4", "latent", "latent fp8"],
)
def test_thousands_of_steps_back_to_back_each_give_their_first_bits(spec):
    draw, steps = random.Random(0), []
    backend = AttentionBackend.unbound(spec, page_size=16, device=DEVICE)
    static = backend.static_plan(128, TOKENS, 1 << 16)
    for count, new_tokens in KINDS:
        requests, tables = random_forest(draw, count, 2500, new_tokens=new_tokens)
        cache = AttentionBackend(spec, num_layers=1, num_pages=1 + max(map(max, tables)), device=DEVICE).cache
        batch = SharedBatch(backend, requests, tables, cache=cache, padding=count % 3)
        metadata = batch.metadata(on_device=True, max_query_len=max(new_tokens))

        def run(plan, batch=batch):
            """Two layers' worth. The first stores other values, so a read that comes too soon changes the result."""
            backend.forward(0, batch.q, -batch.k, None if spec.latent else -batch.v, plan, cache=batch.cache)
            return backend.forward(0, batch.q, batch.k, batch.v, plan, cache=batch.cache)

        first = run(backend.plan(metadata, out=static))
        batch.check(first)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = run(static)
        steps.append((metadata, run, first, graph, replayed))

    hog, square = torch.cuda.Stream(), randn(2048, 2048)
    hog.wait_stream(torch.cuda.current_stream())
    wrong = torch.zeros(len(steps), dtype=torch.int64, device=DEVICE)
    for _ in range(STEPS):
        with torch.cuda.stream(hog):
            for size in draw.choices([256, 1024, 2048], k=draw.randint(0, 3)):
                square[:size] @ square
        metadata, run, first, graph, out = steps[index := draw.randrange(len(steps))]
        backend.plan(metadata, out=static)
        if draw.random() < 0.5:
            graph.replay()
        else:
            out = run(static)
        wrong[index] += (out.view(torch.int16) != first.view(torch.int16)).any()
    assert_same_bits(wrong, torch.zeros_like(wrong))
