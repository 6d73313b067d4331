"""Who is chosen, what `explain` says, and the support matrix in the docs."""

import subprocess
import sys
import warnings
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import kvattn.compat.flashinfer
from kvattn import AttentionBackend, AttentionMetadata, PagedKVCache, PlanStats, Rotary, SummaryDecode
from kvattn.providers import flashinfer
from tests.support.harness import (
    BF16,
    DEVICE,
    E4M3,
    E5M2,
    FLASHINFER,
    FP16,
    FP32,
    GPU,
    HOPPER,
    assert_rounded_to_fp8,
    make_batch,
    make_spec,
    needs_triton,
    per_head,
    resident,
)

COLUMNS = ("torch", "triton", "hopper", "flashinfer")
# The rows of docs/support.md: options of the spec, and what else the row needs.
FEATURES = {
    "bfloat16": {},
    "float16": {"dtype": FP16},
    "float32": {"dtype": FP32},
    "fp8 cache, e4m3": {"kv_dtype": E4M3},
    "fp8 cache, e5m2": {"kv_dtype": E5M2},
    "fp8 cache, with heads of 256": {"kv_dtype": E4M3, "dim": 256},
    "fp8 cache, with a soft cap": {"kv_dtype": E4M3, "soft_cap": 2.0},
    "Compact cache, `int8`": {"kv_format": "int8"},
    "Compact cache, `k6v4`": {"kv_format": "k6v4"},
    "Latent keys of 576, 512, 320 or 256 channels": {
        "heads": (4, 1),
        "dim": 320,
        "value_dim": 256,
        "latent": True,
        "scale": 0.1,
    },
    "Latent keys of any other size": {"heads": (4, 1), "dim": 80, "value_dim": 64, "latent": True, "scale": 0.1},
    "Any group size": {"heads": (7, 1)},
    "Head size 64, 128 or 256": {"dim": 256},
    "Any other multiple of 16 from 48 to 256": {"dim": 80},
    "Any other head size up to 512": {"dim": 72},
    "`value_dim` unlike `head_dim`": {"value_dim": 128},
    "Pages of a multiple of 16 tokens": {"page_size": 48},
    "Pages of any other size": {"page_size": 5},
    "A cache not aligned to 16 bytes": {"skip": 1},
    "Rotary": {"rotary": Rotary(1e4, 256)},
    "Non-causal": {"causal": False},
    "Sliding window": {"window": 9},
    "Chunks": {"chunk": 24},
    "Spans": {"call": "spans"},
    "Soft cap": {"soft_cap": 2.0},
    "Sinks": {"call": "sinks"},
    "fp8 output": {"call": "out_scale"},
    "LSE": {"call": "return_lse"},
    "ALiBi": {"call": "alibi_slopes"},
    "Tree mask": {"call": "mask"},
    "Tree drafts (`parents`)": {"call": "parents"},
    "Batch invariance": {"batch_invariant": True},
    "Step invariance": {"step_invariant": True},
    "Summary decode": {"summary": SummaryDecode(128)},
}


def documented_support():
    lines = (Path(__file__).parents[2] / "docs/support.md").read_text().splitlines()
    start = lines.index(f"| Feature | {' | '.join(COLUMNS)} |") + 2
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[start : lines.index("", start)]]
    return {feature: dict(zip(COLUMNS, cells, strict=True)) for feature, *cells in rows}


@pytest.fixture
def prefills(monkeypatch):
    """A Hopper GPU, real or pretended, and the names of the prefill kernels that are launched on it."""
    from kvattn.kernels.runtime import gpu, launch

    launched, start = [], launch._start if HOPPER else lambda *_: None

    def note(kernel, card, grid, args):
        launched.extend([getattr(kernel, "name", kernel)] * all(grid))  # a first launch is tried on an empty grid
        start(kernel, card, grid, args)

    monkeypatch.setattr(launch, "_start", note)
    if not HOPPER:
        monkeypatch.setattr(gpu, "find", lambda _: gpu.Gpu("cuda", 90, 132, 227 << 10))
        monkeypatch.setattr("kvattn.providers.choose.triton_obstacle", lambda *_, **__: None)
        monkeypatch.setattr(launch, "_COMPILED", {})
        monkeypatch.setattr(launch, "_compile", lambda kernel, *_: kernel.fn.__name__)
        stand_in = Mock(prefill=lambda *_: launched.append("_hopper_prefill"))  # Gluon cannot be beside the interpreter
        monkeypatch.setattr("kvattn.providers.gpu.hopper._kernel", lambda _: stand_in)
    return lambda: [
        name
        for name in (each.replace("hopper_latent", "hopper_prefill") for each in launched)
        if name.endswith("prefill")
    ]


def serve(provider, page_size=16, skip=0, call=None, **options):
    """Prefill with one feature. Returns the backend, and a function that checks the result."""
    spec = make_spec(**options)
    batch = make_batch("torch", [(66, 70)], spec, page_size).fill_new_tokens()
    pages = [torch.cat([x, x], -1)[..., skip : skip + x.shape[-1]].copy_(x) if skip else x for x in batch.pages]
    cache = (
        PagedKVCache.wrap_rows(spec, pages)
        if spec.kv_format
        else PagedKVCache.wrap(pages[:1], [pages[-1][..., : spec.value_dim]])
    )
    backend = AttentionBackend.from_cache(spec, cache, provider)
    batch.backend = backend
    sight = {call: getattr(batch, f"random_{call}")()} if call in ("mask", "parents", "spans") else {}
    per_call = {call: per_head(spec)[1]} if call in ("sinks", "alibi_slopes") else {}
    plan = backend.plan(batch.metadata(**sight))
    if call == "out_scale":
        out = backend.attend(0, batch.q, plan, out_scale=torch.full((1,), 0.01, device=DEVICE))
        return backend, lambda: assert_rounded_to_fp8(out, batch.expected()[0] / 0.01)
    result = backend.attend(0, batch.q, plan, return_lse=call == "return_lse", **per_call)
    return backend, lambda: batch.check(result, **sight, **per_call)


def test_support_matrix_lists_every_feature():
    assert list(documented_support()) == list(FEATURES)


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("name", ["torch", pytest.param("triton", marks=needs_triton)])
def test_support_matrix_is_true_of_the_portable_providers(name, feature):
    assert documented_support()[feature][name] == "yes"
    serve(name, **FEATURES[feature])[1]()


@needs_triton
@pytest.mark.parametrize("feature", FEATURES)
def test_support_matrix_is_true_of_hopper_and_auto_explains_each_gap(feature, prefills):
    supported = {"yes": True, "no": False}[documented_support()[feature]["hopper"]]
    backend, check = serve("auto", **FEATURES[feature])
    assert prefills() == ["_hopper_prefill" if supported else "_prefill"]
    said = dict(line.split(": ", 1) for line in backend.explain().splitlines())
    if supported:
        assert said["prefill"] == "hopper"
    else:
        assert said["prefill"].startswith("triton (") or (said["prefill"] == "triton" and said["not hopper"])
        with pytest.raises(ValueError, match="provider 'hopper' cannot serve"):
            serve("hopper", **FEATURES[feature])
    if HOPPER:
        check()


@pytest.fixture
def some_flashinfer(monkeypatch):
    """The real one on a GPU that has it. Elsewhere our own layer stands in, which still tests the provider's part."""
    if not (GPU and FLASHINFER):
        monkeypatch.setitem(sys.modules, "flashinfer", kvattn.compat.flashinfer)
        monkeypatch.setattr(flashinfer, "obstacle", lambda spec, _: flashinfer._lacks(spec))


@pytest.mark.parametrize("feature", FEATURES)
def test_support_matrix_is_true_of_flashinfer(feature, some_flashinfer):
    if {"yes": True, "no": False}[documented_support()[feature]["flashinfer"]]:
        backend, check = serve("flashinfer", **FEATURES[feature])
        assert "prefill: flashinfer" in backend.explain()
        check()
    else:
        with pytest.raises(ValueError, match="provider 'flashinfer' cannot serve"):
            serve("flashinfer", **FEATURES[feature])


@pytest.mark.parametrize("options", [{}, {"window": 20}, {"window": 20, "causal": False}], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_flashinfer_keeps_our_conventions_for_sinks_and_for_empty_and_padding_rows(some_flashinfer, options, masked):
    batch = make_batch("flashinfer", [(1, 70), (0, 9), (30, 7), (2, 0), (9, 60)], make_spec(**options), padding=2)
    mask = batch.random_mask() if masked else None
    batch.attend_and_check(mask=mask, sinks=per_head(batch.spec)[0])


@pytest.mark.parametrize(("window", "keys"), [(None, 70 + 7 + 60), (20, 20 + 7 + 28)])
def test_flashinfer_counts_the_keys_that_torch_does(some_flashinfer, window, keys):
    for name in ("torch", "flashinfer"):
        batch = make_batch(name, [(1, 70), (0, 9), (30, 7), (2, 0), (9, 60)], make_spec(window=window))
        plan = batch.backend.plan(batch.metadata())
        assert plan.stats() == PlanStats(keys, keys)
    assert plan.explain().splitlines() == [
        "attention: 3 requests, on FlashInfer",
        "shared prefixes: off, since FlashInfer is not told of them",
    ]


def test_flashinfer_applies_fp8_scales_and_refuses_one_for_each_key_head(some_flashinfer):
    spec, requests = make_spec(dim=128, kv_dtype=E4M3), [(1, 70), (9, 60)]
    make_batch("flashinfer", requests, spec, scales=(0.03, [0.02, 0.5])).forward_and_check()
    with pytest.raises(ValueError, match="one k_scale for all heads"):
        make_batch("flashinfer", requests, spec, scales=([0.02, 0.5], 1.0)).forward_and_check()


def test_flashinfer_refuses_bad_device_metadata_before_anything_is_written(some_flashinfer, as_if_on_device):
    batch = make_batch("flashinfer", [(3, 3)])
    for arrays, message in [
        (([0, 3], [99], [[0]]), "kv_lens"),
        (([0, 3], [3], [[99]]), "block_table"),
        (([0, 5], [5], [[0]]), "5 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            plan = batch.backend.plan(AttentionMetadata(*map(resident, arrays)))
            batch.backend.forward(0, batch.q, batch.k, batch.v, plan)
    assert batch.pages[0].isnan().all()


def test_flashinfer_that_is_not_installed_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with pytest.raises(ValueError, match=r"pip install 'kvattn\[flashinfer\]'"):
        serve("flashinfer")


@needs_triton
def test_auto_falls_back_with_a_warning_if_gluon_breaks_on_a_newer_triton(prefills, monkeypatch):
    monkeypatch.setattr("kvattn.providers.gpu.hopper._kernel", Mock(side_effect=ImportError))
    with pytest.raises(ImportError):
        serve("auto")
    monkeypatch.setattr("kvattn.kernels.runtime.gpu.TRITON_VERSION", (4, 0))
    with pytest.warns(UserWarning, match="does not compile on Triton"):
        backend, _ = serve("auto")
    assert prefills() == ["_prefill"]
    assert "prefill: triton (the Gluon kernel does not compile" in backend.explain()


@needs_triton
def test_step_known_to_be_decodes_launches_no_prefill(prefills, as_if_on_device):
    backend = AttentionBackend(make_spec(), num_layers=1, num_pages=4, device=DEVICE)
    static, q = backend.static_plan(64, 64, 16), torch.zeros(64, 4, 64, dtype=BF16, device=DEVICE)
    backend.attend(0, q, backend.plan(AttentionMetadata([0, 1], [1], [[0]]), out=static))
    backend.attend(0, q, backend.plan(AttentionMetadata(resident([0, 1]), [1], [[0]], max_query_len=1), out=static))
    assert prefills() == []
    backend.attend(0, q, backend.plan(AttentionMetadata(resident([0, 1]), [1], [[0]]), out=static))
    assert prefills() == ["_hopper_prefill"]


def test_cpu_gets_torch_without_a_warning_and_without_importing_triton():
    program = """
import sys, torch, kvattn
backend = kvattn.AttentionBackend(kvattn.AttentionSpec(1, 1, 8, torch.float32), num_layers=1, num_pages=1, device="cpu")
x = torch.ones(1, 1, 8)
backend.forward(0, x, x, x, backend.plan(kvattn.AttentionMetadata([0, 1], [1], [[0]])))
print(backend.explain(), {"triton", "transformers", "flashinfer"} & sys.modules.keys())
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True, check=True)
    assert "prefill: torch" in done.stdout
    assert "not triton: it needs a GPU" in done.stdout
    assert done.stdout.endswith("set()\n")


@pytest.mark.skipif(HOPPER, reason="needs a machine without a Hopper GPU")
def test_hopper_by_name_gives_its_reason():
    with pytest.raises(ValueError, match="provider 'hopper' cannot serve this: "):
        serve("hopper")


@pytest.mark.gpu
def test_gpu_that_falls_back_to_torch_is_warned(monkeypatch):
    monkeypatch.setattr("kvattn.kernels.runtime.gpu.TRITON_VERSION", (3, 1))
    with pytest.warns(UserWarning, match=r"slow torch provider.*Triton 3\.6"):
        serve("auto")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        serve("torch")


@pytest.mark.gpu
@pytest.mark.parametrize("request_lengths", [(1, 1_000_000), (300, 1_000_000)], ids=["decode", "chunk"])
def test_request_of_a_million_tokens(request_lengths):
    batch = make_batch("auto", [request_lengths], make_spec((2, 1), rotary=Rotary(1e7, 1 << 20)))
    batch.q *= 4  # so that a few keys, anywhere in the million, hold most of the weight
    batch.forward_and_check(return_lse=False)
