"""Compiles every kernel for GPUs that need not be present: `python -m tests.compile_kernels [--public] [TARGET ...]`.

It drives the public API on CPU tensors, so each kernel is specialised exactly as a real launch would be.
`--public` compiles them as Triton's public launch does, where its private API has moved.
"""

import contextlib
import sys
from dataclasses import replace
from unittest import mock

import torch

from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, Rotary, SummaryDecode
from tests.support import launch_ops

# backend, architecture, processors, shared memory
TARGETS = {
    "sm_80": ("cuda", 80, 108, 163 << 10),
    "sm_90": ("cuda", 90, 132, 227 << 10),
    "sm_100": ("cuda", 100, 148, 227 << 10),
    "gfx942": ("hip", "gfx942", 304, 64 << 10),
}
KERNELS = {"_deal", "_claim", "_write", "_decode", "_merge", "_prefill", "_merge_states", "_build", "_score", "_select"}
KERNELS |= {"_write_latent", "_attend_picked", "_merge_picked", *launch_ops.KERNELS}

HOPPER_KERNELS = {"_hopper_prefill", "_hopper_decode", "_hopper_latent", "_hopper_score"}


def serve(spec, query_lens, *, page_size=16, mask=False, tree=False, spans=False, **options):
    backend = AttentionBackend(
        spec, num_layers=1, num_pages=128, page_size=page_size, device="cpu", provider=options.pop("provider", "triton")
    )
    for tokens in query_lens:
        q, k, v = (
            torch.zeros(tokens, heads, dim, dtype=spec.dtype)
            for heads, dim in (
                (spec.num_q_heads, spec.head_dim),
                (spec.num_kv_heads, spec.head_dim),
                (spec.num_kv_heads, spec.value_dim),
            )
        )
        sight = {"mask": torch.ones(tokens, tokens, dtype=torch.bool)} if mask else {}
        sight |= {"parents": [-1] * tokens} if tree else {}
        sight |= {"spans": [[(0, tokens)]]} if spans else {}
        plan = backend.plan(AttentionMetadata([0, tokens], [tokens], [range(128)], **sight))
        backend.forward(0, q, k, None if spec.latent else v, plan, **options)


def serve_summaries(spec, page_size, provider="triton", **options):
    backend = AttentionBackend(spec, num_layers=1, num_pages=1, page_size=page_size, device="cpu", provider=provider)
    q, k = (torch.zeros(1, heads, spec.head_dim, dtype=spec.dtype) for heads in (spec.num_q_heads, spec.num_kv_heads))
    plan = backend.plan(AttentionMetadata([0, 1], [1], [[0]]))
    backend.write(0, k, k, plan)
    backend.summary_decode(0, q, plan, return_selection=True, **options)
    if not spec.summary.max_drafts:
        backend.summary_decode(0, q, plan, selected=[[[0]]], **options)


def serve_compact(llama, per_head, hopper):
    serve(replace(llama, kv_format="k6v4"), (1, 100))
    if hopper:
        serve(replace(llama, kv_format="k6v4"), (1, 100), provider="hopper")
        serve(AttentionSpec(8, 2, 256, torch.float16, kv_format="int8"), (100,), provider="hopper")
        options = {"kv_format": "int8", "soft_cap": 30.0, "rotary": Rotary(1e4, 128, dim=20)}
        serve(AttentionSpec(8, 2, 80, torch.float16, **options), (1, 100), page_size=5, alibi_slopes=per_head)
    sparse = AttentionSpec(8, 1, 64, torch.bfloat16, kv_format="k6v4", summary=SummaryDecode(512))
    AttentionBackend(sparse, num_layers=1, num_pages=1, device="cpu", provider="triton").refresh_summaries(0, [0])


def serve_latent(hopper):
    """Each takes all the shared memory that its kind may have."""
    rotary = Rotary(1e4, 128, dim=64, interleaved=True)
    spec = AttentionSpec(16, 1, 576, torch.bfloat16, value_dim=512, latent=True, scale=0.1, rotary=rotary)
    serve(replace(spec, num_q_heads=128), (1, 100))
    serve(replace(spec, kv_format="fp8_ds_mla"), (1,), picked=torch.full((1, 2048), -1))
    if hopper:
        serve(replace(spec, head_dim=512, kv_dtype=torch.float8_e4m3fn), (1,))
        serve(replace(spec, num_q_heads=128), (100,), tree=True, provider="hopper")
        serve(replace(spec, kv_dtype=torch.float8_e4m3fn), (1,), provider="hopper")
        for heads in (16, 128):
            rows = replace(spec, num_q_heads=heads, kv_format="fp8_ds_mla")
            serve(rows, (1,), picked=torch.full((1, 2048), -1), provider="hopper")


def merging_each_kind_once():
    """The merge reads no cache, so most specs would only compile it again, which is a quarter of the time."""
    from kvattn.kernels.merge import merge

    seen = set()

    def merge_if_new(gpu, v, schedule, parts, result, *rest):
        if (kind := (v.value_width > 128, result.sinks is None)) not in seen:
            seen.add(kind)
            merge(gpu, v, schedule, parts, result, *rest)

    return mock.patch("kvattn.providers.gpu.triton.merge", merge_if_new)


@contextlib.contextmanager
def launching_publicly(card, check):
    from kvattn.kernels.runtime import launch
    from tests.support.pretend_gpu import pretend

    with pretend(card) as launches, mock.patch.object(launch, "_compile", side_effect=ImportError("as pretended")):
        yield
    for launched in launches:
        check(launched)


def compile_for(target, public=False):
    from kvattn.kernels.runtime import gpu, launch
    from kvattn.kernels.standalone import states
    from tests.kernels.runtime.pretend_driver import suits_the_driver

    card, names = gpu.Gpu(*TARGETS[target]), set()

    def check(compiled, _=None, grid=None, args=()):
        names.add(name := compiled.metadata.name)
        if args and card.backend == "cuda":
            assert suits_the_driver(compiled, args), f"{name} would need Triton's launcher"
        assert compiled.metadata.shared <= card.shared_bytes, f"{name} needs {compiled.metadata.shared} bytes"

    per_head = torch.zeros(8)
    extras = {"sinks": per_head, "return_lse": True}
    with (
        mock.patch.multiple(gpu, find=lambda _: card, obstacle=lambda _: None),
        launching_publicly(card, check) if public else mock.patch.object(launch, "_start", check),
        merging_each_kind_once(),
    ):
        llama = AttentionSpec(32, 8, 128, torch.bfloat16, rotary=Rotary(5e5, 8192))
        serve(llama, (1, 8, 100))
        shared = AttentionBackend.unbound(llama, page_size=16, device="cpu", provider="triton")
        shared.plan(AttentionMetadata([0, 1, 2], [999] * 2, [range(128)] * 2))
        rotary = Rotary(1e4, 128, dim=16, interleaved=True)
        options = {"window": 9, "soft_cap": 30.0, "rotary": rotary, "batch_invariant": True}
        odd = AttentionSpec(8, 2, 24, torch.bfloat16, value_dim=16, kv_dtype=torch.float8_e4m3fn, **options)
        serve(odd, (1, 100), page_size=5, mask=True, alibi_slopes=per_head, **extras)
        serve(AttentionSpec(2, 1, 512, torch.float16, kv_dtype=torch.float8_e5m2), (1,))
        serve(AttentionSpec(2, 1, 32, torch.float32), (1, 100))
        serve_summaries(AttentionSpec(32, 8, 128, torch.bfloat16, summary=SummaryDecode(4096)), 16)
        options = {"kv_dtype": torch.float8_e4m3fn, "soft_cap": 30.0, "summary": SummaryDecode(512, block_size=50)}
        serve_summaries(AttentionSpec(8, 1, 200, torch.float16, **options), 100, sinks=per_head)
        serve_compact(llama, per_head, hopper=target == "sm_90")
        serve_latent(hopper=target == "sm_90")
        launch_ops.launch_ops("cpu")
        states.merge_states(card, torch.zeros(2, 1, 1, 8), torch.zeros(2, 1, 1))
        if target == "sm_90":
            for dim, kv_dtype in ((128, torch.float8_e4m3fn), (256, torch.bfloat16)):  # the most shared memory
                wide = AttentionSpec(8, 2, dim, torch.bfloat16, kv_dtype=kv_dtype)
                serve(wide, (1, 100), mask=True, alibi_slopes=per_head)
            serve_summaries(replace(llama, summary=SummaryDecode(4096, max_drafts=3)), 16)
            serve_summaries(replace(llama, summary=SummaryDecode(4096, max_drafts=1)), 16, "hopper")
            serve(llama, (100,), provider="hopper")
            serve(replace(llama, chunk=50), (1, 100), spans=True, out_scale=torch.ones(1), provider="hopper")
            serve(AttentionSpec(7, 1, 192, torch.bfloat16, value_dim=128), (1, 100), provider="hopper")
            crowded = AttentionSpec(8, 2, 256, torch.bfloat16, kv_dtype=torch.float8_e4m3fn, soft_cap=30.0)
            serve(crowded, (100,), tree=True, alibi_slopes=per_head, provider="hopper")
            serve(AttentionSpec(8, 2, 128, torch.bfloat16, kv_dtype=torch.float8_e4m3fn), (100,), provider="hopper")
            serve(
                AttentionSpec(8, 4, 256, torch.float16, window=9, soft_cap=30.0),
                (100,),
                page_size=48,
                provider="hopper",
                **extras,
            )
    assert names == KERNELS | (HOPPER_KERNELS if target == "sm_90" else set()), names
    return names


if __name__ == "__main__":
    import triton

    for target in [word for word in sys.argv[1:] if word != "--public"] or TARGETS:
        names = compile_for(target, "--public" in sys.argv)
        print(f"Triton {triton.__version__}, {target}: compiled {len(names)} kernels", flush=True)
