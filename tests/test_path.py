"""PaTH decoding, against its definition in float64 and against flash-linear-attention's reference."""

import importlib.util
import runpy
from pathlib import Path

import pytest
import torch
from torch.nn.functional import logsigmoid, normalize

from kvattn import OutOfPagesError, Rotary
from kvattn.path import PathDecoder
from tests.support.harness import BF16, DEVICE, E4M3, FP16, FP32, assert_same_bits, make_spec, needs_triton, randn

pytestmark = pytest.mark.usefixtures("seeded")

LIMITS = {BF16: 1e-2, FP16: 2e-3, FP32: 2e-5}  # on one step's relative error


def make_tokens(count, spec, gated, least_beta=0.0, forgetting=2.0):
    """q, k, v, w, beta and g. A beta near 2 reflects keys without shrinking them, so nothing hides an error."""
    q, k = (randn(count, heads, spec.head_dim, dtype=spec.dtype) for heads in (spec.num_q_heads, spec.num_kv_heads))
    v = randn(count, spec.num_kv_heads, spec.value_dim, dtype=spec.dtype)
    w = normalize(randn(*k.shape, dtype=FP32), dim=2)
    beta = least_beta + (2 - least_beta) * torch.rand(k.shape[:2]).to(DEVICE)
    return [q, k, v, w, beta, *([forgetting * logsigmoid(randn(*q.shape[:2], dtype=FP32))] if gated else [])]


def by_definition(spec, q, k, v, w, beta, g=None):
    """Every token's output, turning every earlier key at every step."""
    q, k, v, w, beta = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v, w, beta))
    sums, outs = torch.zeros_like(beta) if g is None else g.double().cumsum(0), []
    for t in range(len(q)):
        k[:t] -= (beta[t] * (k[:t] * w[t]).sum(2))[..., None] * w[t]
        logits = (k[: t + 1] * q[t]).sum(2) + sums[t] - sums[: t + 1]
        outs.append(((logits * spec.scale).softmax(0)[..., None] * v[: t + 1]).sum(0))
    return torch.stack(outs)


def assert_each_step_close(got, want, dtype):
    errors = (got.double() - want).norm(dim=(1, 2)) / want.norm(dim=(1, 2))
    assert errors.max() <= LIMITS[dtype], f"step {int(errors.argmax())} is off by {errors.max():.1e}"
    return float(errors.max())


def decode_alone(layer, tokens, prompt):
    layer.add("a", *(x[:prompt] for x in tokens[1:]))
    return torch.cat([layer.decode(["a"], *(x[t : t + 1] for x in tokens)) for t in range(prompt, len(tokens[0]))])


@pytest.mark.parametrize(
    ("name", "dtype", "gated", "prompt"),
    [
        ("auto", FP32, True, 150),
        ("auto", BF16, False, 64),
        ("torch", FP16, True, 0),
        pytest.param("triton", FP16, True, 3, marks=needs_triton),
    ],
)
def test_decode_follows_the_definition_across_frozen_pages(name, dtype, gated, prompt):
    spec = make_spec((2, 1), 24, dtype, value_dim=16, scale=0.3)
    layer = PathDecoder(spec, num_pages=80, page_size=2, device=DEVICE, gated=gated, provider=name)
    tokens = make_tokens(prompt + 5, spec, gated, forgetting=0.2)
    assert_each_step_close(decode_alone(layer, tokens, prompt), by_definition(spec, *tokens)[prompt:], dtype)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("oracle", ["definition", "fla"])
@pytest.mark.parametrize("steps", [140, pytest.param(2048, marks=pytest.mark.gpu)])
def test_bf16_cache_stays_within_one_percent_at_every_step(oracle, gated, steps, record_property):
    if oracle == "fla" and not all(map(importlib.util.find_spec, ("fla", "einops"))):
        pytest.skip("needs fla-core")
    spec, prompt = make_spec((2, 1)), 200
    tokens = make_tokens(prompt + steps, spec, gated, least_beta=1.99, forgetting=0.02)
    got = decode_alone(PathDecoder(spec, num_pages=18, device=DEVICE, gated=gated), tokens, prompt)
    if oracle == "fla":
        # By its path, which leaves out the rest of the package and its kernels.
        folder = Path(importlib.util.find_spec("fla").submodule_search_locations[0])
        naive_path_attn = runpy.run_path(str(folder / "ops/path_attn/naive.py"))["naive_path_attn"]
        gates = [] if gated else [torch.zeros(tokens[0].shape[:2], device=DEVICE)]
        want = naive_path_attn(*(x.float()[None] for x in tokens + gates), spec.scale)[0].double()
    else:
        want = by_definition(spec, *tokens)
    record_property("worst_step", assert_each_step_close(got, want[prompt:], BF16))


def test_requests_of_any_age_share_a_batch_and_a_fork_shares_pages_that_stay_frozen():
    spec = make_spec((6, 2), 32)
    layer = PathDecoder(spec, num_pages=23, page_size=4, device=DEVICE, gated=True)
    tokens = {name: make_tokens(40, spec, True, least_beta=1.5) for name in "abc"}
    for own, shared in zip(tokens["b"], tokens["a"], strict=True):
        own[:28] = shared[:28]
    layer.add("a", *(x[:22] for x in tokens["a"][1:]))
    prompt_pages = layer._cache.key(0)[:6].clone()
    layer.add("c", *(x[:3] for x in tokens["c"][1:]))
    wanted, at = {name: by_definition(spec, *own) for name, own in tokens.items()}, {"a": 22, "b": 28, "c": 3}
    for step, names in enumerate([["a"]] * 6 + [["c", "b", "a"]] * 9 + [["b", "c"]] * 3):
        if step == 6:
            layer.fork("a", "b")
        rows = zip(*([x[at[name]] for x in tokens[name]] for name in names), strict=True)
        want = torch.stack([wanted[name][at[name]] for name in names])
        assert_each_step_close(layer.decode(names, *map(torch.stack, rows)), want, BF16)
        at |= {name: at[name] + 1 for name in names}
    assert prompt_pages.any()
    assert_same_bits(layer._cache.key(0)[:6], prompt_pages)
    for name in "abc":
        layer.release(name)
    layer.add("a", *make_tokens(23 * 4, spec, True)[1:])  # every page is free again


def test_gate_that_closes_completely_forgets_all_before_it():
    spec = make_spec((2, 1), 16, FP16)
    tokens = make_tokens(12, spec, True)
    tokens[5][[2, 7]] = -torch.inf
    got = decode_alone(PathDecoder(spec, num_pages=4, page_size=4, device=DEVICE, gated=True), tokens, 5)
    tokens[5][[2, 7]] = -1e9
    assert_each_step_close(got, by_definition(spec, *tokens)[5:], FP16)


def test_call_that_raises_changes_nothing():
    spec = make_spec((2, 1), 16)
    layer, tokens = PathDecoder(spec, num_pages=2, page_size=4, device=DEVICE), make_tokens(6, spec, False)
    layer.add("a", *(x[:3] for x in tokens[1:]))
    layer.fork("a", "b")
    q, k, v, w, beta = (x[3:4] for x in tokens)
    for error, message, call in [
        (OutOfPagesError, "pages", lambda: layer.add("c", *tokens[1:])),
        (OutOfPagesError, "pages", lambda: layer.decode(["a", "b"], *(x[3:5] for x in tokens))),
        (ValueError, "must be a new request", lambda: layer.add("a", k, v, w, beta)),
        (ValueError, "one that was added", lambda: layer.decode(["c"], q, k, v, w, beta)),
        (ValueError, "different requests", lambda: layer.decode(["a", "a"], *(x[3:5] for x in tokens))),
        (ValueError, "g must be None", lambda: layer.decode(["a"], q, k, v, w, beta, beta)),
        (ValueError, "beta must have shape", lambda: layer.decode(["a"], q, k, v, w, beta[0])),
        (TypeError, "k.dtype", lambda: layer.decode(["a"], q, k.float(), v, w, beta)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_each_step_close(layer.decode(["a"], q, k, v, w, beta), by_definition(spec, *tokens)[3:4], BF16)


@pytest.mark.parametrize("option", [{"rotary": Rotary(1e4, 64)}, {"window": 8}, {"soft_cap": 3.0}, {"kv_dtype": E4M3}])
def test_spec_with_an_option_that_path_lacks_is_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        PathDecoder(make_spec(**option), num_pages=1, device=DEVICE)


def test_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples/path_decode.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Decoded 150 tokens" in printed
    assert "nan" not in printed
