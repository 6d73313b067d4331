"""What gets compiled, and when: ahead of time for GPUs that are absent, at `warm_up`, and under `torch.compile`."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from kvattn import AttentionBackend, AttentionMetadata, PagedKVCache, Rotary, SummaryDecode
from kvattn.calls import warm_up
from tests.support.harness import (
    BF16,
    DEVICE,
    E4M3,
    GPU,
    Batch,
    assert_same_bits,
    launch_kinds,
    make_backend,
    make_batch,
    make_spec,
    needs_triton,
    per_head,
    resident,
)

ROTARY = Rotary(1e4, 4096)


@needs_triton
@pytest.mark.skipif(GPU, reason="with a GPU, the other tests compile and run every kernel")
def test_every_kernel_compiles_for_hopper_without_a_gpu():
    """`make compile` does the same for the other GPUs and versions of Triton."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.compile_kernels", "sm_90"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]


@pytest.fixture
def compilations(monkeypatch):
    """The signature of each kernel that would be compiled from now on, as if nothing had been before."""
    from kvattn.kernels.runtime import interpreter, launch

    seen = []
    if GPU:
        compile_kernel = launch._compile
        monkeypatch.setattr(launch, "_COMPILED", {})
        monkeypatch.setattr(launch, "_compile", lambda *args: seen.append(args[0]) or compile_kernel(*args))
    else:

        def note(kernel, grid, args):
            if (signature := (kernel.fn, launch_kinds(args))) not in seen:
                seen.append(signature)

        monkeypatch.setattr(interpreter, "run", note)
    return seen


@needs_triton
@pytest.mark.parametrize(("bound", "kv_dtype"), [(True, None), (False, None), (False, E4M3)])
def test_nothing_compiles_after_warm_up(compilations, as_if_on_device, bound, kv_dtype):
    spec, provider = make_spec(kv_dtype=kv_dtype, rotary=ROTARY), "auto" if GPU else "triton"
    storage = torch.zeros(2, 200, 16, 2, 80, dtype=spec.kv_dtype, device=DEVICE)
    caches = [PagedKVCache.wrap(*storage[:, None, ..., skip : skip + 64]) for skip in ([0] if bound else [0, 1])]
    if bound:
        backend = AttentionBackend.from_cache(spec, caches[0], provider)
    else:
        backend = AttentionBackend.unbound(spec, page_size=16, device=DEVICE, provider=provider)
    backend.warm_up(sinks=bound, return_lse=bound)
    warmed = len(compilations)
    assert warmed
    assert not storage.view(torch.uint8).any()

    sinks, static = per_head(spec)[0].to(BF16) if bound else None, backend.static_plan(32, 200, 300)
    shapes = [[(count, 16 * count)] for count in (1, 3, 16, 17)] + [[(1, 16)] * count for count in (3, 16, 17)]
    for index, requests in enumerate([*shapes, [(100, 100), (1, 1)]]):
        for cache in caches:
            batch = Batch(backend, requests, cache=cache, padding=index % 2)
            q, k, v = (torch.cat([x, x], -1)[..., index % 3 : index % 3 + 64] for x in (batch.q, batch.k, batch.v))
            for plan in (backend.plan(batch.metadata()), backend.plan(batch.metadata(on_device=True), out=static)):
                backend.forward(0, q, k, v, plan, cache=cache, sinks=sinks)
                backend.write(0, k, v, plan, cache=cache)
                backend.attend(0, q, plan, cache=cache, return_lse=bound, out=torch.cat([q, q], -1)[..., 1:65])
            backend.write(0, k, v, slot_mapping=resident([0, -1])[1:], positions=resident([5]), cache=cache)
    assert compilations[warmed:] == []


@needs_triton
@pytest.mark.parametrize("latent", [False, True])
def test_spans_picks_and_unpaged_steps_compile_nothing_after_warm_up(compilations, latent):
    options = {"dim": 80, "value_dim": 64, "latent": True, "scale": 0.1} if latent else {}
    backend = make_backend("auto" if GPU else "triton", make_spec(rotary=ROTARY, **options), num_pages=20)
    backend.warm_up(spans=True, picked=True, ragged=not latent)
    warmed = len(compilations)
    for requests in ([(1, 1)], [(7, 7), (1, 1)], [(100, 100), (3, 3)]):
        batch = Batch(backend, requests)
        for spans in (None, batch.random_spans()):
            metadata = batch.metadata(spans=spans)
            for picked in (None, batch.random_picks(3), batch.random_picks(900)):
                backend.forward(0, batch.q, batch.k, batch.v, backend.plan(metadata), picked=picked)
            if not latent:
                backend.attend_ragged(batch.q, batch.k, batch.v, backend.plan(replace(metadata, block_table=None)))
    assert compilations[warmed:] == []


@needs_triton
@pytest.mark.parametrize("rotary", [None, ROTARY])
def test_warming_a_layer_with_no_cache_compiles_what_its_steps_need_and_no_paged_kernel(compilations, rotary):
    backend = make_backend("auto" if GPU else "triton", make_spec(rotary=rotary), num_pages=20)
    warm_up.run_ragged(backend, return_lse=True)
    warmed = len(compilations)
    for requests, return_lse in (([(1, 1)], False), ([(7, 7), (1, 1)], True), ([(100, 100), (3, 3)], True)):
        batch = Batch(backend, requests)
        plan = backend.plan(replace(batch.metadata(), block_table=None))
        backend.attend_ragged(batch.q, batch.k, batch.v, plan, return_lse=return_lse)
    assert compilations[warmed:] == []

    backend.attend(0, batch.q, backend.plan(batch.metadata()))
    assert compilations[warmed:] != []


@needs_triton
def test_trees_and_uneven_lists_compile_nothing_after_warm_up(compilations):
    backend = make_backend("auto" if GPU else "triton", make_spec(rotary=ROTARY), num_pages=20)
    backend.warm_up(parents=True)
    warmed = len(compilations)
    for requests in ([(1, 5)], [(7, 40), (1, 9)], [(100, 100), (3, 9)]):
        batch = Batch(backend, requests)
        backend.forward(0, batch.q, batch.k, batch.v, backend.plan(batch.metadata(parents=batch.random_parents())))
    plan = backend.plan(AttentionMetadata(range(10), [1] * 9, [[0] * 10_000, *([page] for page in range(1, 9))]))
    assert plan._step.table_rows is not None
    backend.forward(0, batch.q[:9], batch.k[:9], batch.v[:9], plan)
    assert compilations[warmed:] == []


@needs_triton
def test_summary_decode_compiles_nothing_after_warm_up(compilations, as_if_on_device):
    backend = make_backend("auto" if GPU else "triton", make_spec(summary=SummaryDecode(96)), num_pages=200)
    backend.warm_up(selection=True)
    warmed = len(compilations)
    for requests in ([(1, 5)], [(1, 1000), (1, 16), (3, 40)], [(600, 600), (1, 401)]):
        batch = Batch(backend, requests)
        for metadata in (batch.metadata(), batch.metadata(True, force_dense=[False] * len(requests))):
            backend.forward(0, batch.q, batch.k, batch.v, plan := backend.plan(metadata))
            backend.summary_decode(0, batch.q, plan, selected=[[[0, -1]] * 2] * len(requests))
            backend.summary_decode(0, batch.q, plan, return_selection=True)
    backend.refresh_summaries(0, [3])
    assert compilations[warmed:] == []


class Block(torch.nn.Module):
    def __init__(self, backend, split):
        super().__init__()
        self.backend, self.split = backend, split
        self.sinks = torch.nn.Parameter(per_head(backend.spec)[0])

    def forward(self, qkv, plan, cache):
        q, k, v = (2 * qkv).split([4, 2, 2], 1)
        if self.split:
            self.backend.write(0, k, v, plan, cache=cache)
            out, lse = self.backend.attend(0, q, plan, sinks=self.sinks, return_lse=True, cache=cache)
        else:
            out, lse = self.backend.forward(0, q, k, v, plan, sinks=self.sinks, return_lse=True, cache=cache)
        return out.flatten(1) * 2, lse


@pytest.mark.parametrize("split", [False, True], ids=["forward", "write and attend"])
def test_layer_compiles_into_one_graph_that_serves_every_plan(provider, split):
    torch.compiler.reset()
    spec = make_spec(rotary=ROTARY)
    block = Block(AttentionBackend.unbound(spec, page_size=16, device=DEVICE, provider=provider), split)
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for step, requests in enumerate(([(9, 20), (1, 70)], [(1, 5)] * 3, [(12, 12)])):
        eager, traced = (make_batch(provider, requests, spec, seed=step) for _ in range(2))
        qkv, plan = torch.cat([eager.q, eager.k, eager.v], 1), block.backend.plan(eager.metadata())
        with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            for got, want in zip(compiled(qkv, plan, traced.cache), block(qkv, plan, eager.cache), strict=True):
                assert_same_bits(got, want)
        assert_same_bits(traced.pages[0], eager.pages[0])


def test_compiled_write_whose_result_nobody_reads_still_happens():
    batch = make_batch("torch", [(3, 3)])
    slots = (batch.table[0, 0] * 16 + torch.arange(3)).to(DEVICE)
    torch.compile(lambda k, v: batch.backend.write(0, k, v, slot_mapping=slots), fullgraph=True)(batch.k, batch.v)
    batch.check_stored()


def test_compiled_call_fills_out_and_still_refuses_bad_input():
    batch = make_batch("torch", [(3, 20)])
    plan, out = batch.backend.plan(batch.metadata()), torch.zeros_like(batch.q)
    forward = torch.compile(lambda k: batch.backend.forward(0, batch.q, k, batch.v, plan, out=out), fullgraph=True)
    forward(batch.k)
    batch.check(out)
    with pytest.raises(ValueError, match="k must have shape"):
        forward(batch.k[:2])
