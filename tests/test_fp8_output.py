"""`out_scale`: the output leaves the kernels as fp8."""

import pytest
import torch

from kvattn import AttentionMetadata
from tests.support.harness import DEVICE, E4M3, GPU, MIXED, assert_rounded_to_fp8, make_batch, make_spec, resident


def scale(value):
    return torch.tensor(value, device=DEVICE)


@pytest.mark.parametrize("count", [None, 9, 600], ids=["dense", "picked", "picked in parts"])
def test_every_kernel_divides_and_saturates(provider, count):
    requests = [(1, 900)] if count == 600 else MIXED if GPU else [(1, 900), (1, 3), (40, 50)]
    batch = make_batch(provider, requests, padding=1).fill_new_tokens()
    picked, plan = count and batch.random_picks(count), batch.backend.plan(batch.metadata())
    out = batch.backend.attend(0, batch.q, plan, picked=picked, out_scale=scale(2e-4 if count == 600 else 2e-3))
    assert_rounded_to_fp8(out, batch.expected(picked=picked)[0] / (2e-4 if count == 600 else 2e-3))
    assert out.float().abs().max() == 448


def test_an_out_of_any_alignment_is_filled_under_torch_compile_and_without_a_cache(provider):
    batch = make_batch(provider, [(3, 3)], make_spec(causal=False))
    backend, out = batch.backend, torch.zeros(3, 4, 80, dtype=E4M3, device=DEVICE)[..., 1:65]
    inputs, plan = (batch.q, batch.k, batch.v), backend.plan(batch.metadata())
    backend.forward(0, *inputs, plan, out=out, out_scale=scale([0.1]))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def both(plan, unpaged, divisor):
        return backend.attend(0, batch.q, plan, out_scale=divisor), backend.attend_ragged(
            *inputs, unpaged, out_scale=divisor
        )

    for got in (out, *both(plan, backend.plan(AttentionMetadata([0, 3], [3], None)), scale(0.1))):
        assert_rounded_to_fp8(got, batch.expected()[0] / 0.1)


def test_a_request_that_makes_no_sense_is_still_nan(provider, as_if_on_device):
    batch = make_batch(provider, [(1, 9), (1, 9)]).fill_new_tokens()
    plan = batch.backend.plan(AttentionMetadata(*map(resident, ([0, 1, 2], [9, -1], batch.table))))
    out = batch.backend.attend(0, batch.q, plan, out_scale=scale(0.1))
    assert out.float().isnan().flatten(1).all(1).tolist() == [False, True]


def test_a_bad_scale_or_out_is_refused():
    batch = make_batch("torch", [(1, 9)])
    plan = batch.backend.plan(batch.metadata())
    faults = {
        "out_scale must be of type Tensor": {"out_scale": 0.5},
        "out_scale must have shape": {"out_scale": scale([0.5, 0.5])},
        "out.dtype must be torch.float8_e4m3fn": {"out_scale": scale(0.5), "out": batch.q.clone()},
        "out.dtype must be torch.bfloat16": {"out": batch.q.to(E4M3)},
    }
    for message, options in faults.items():
        with pytest.raises((TypeError, ValueError), match=message):
            batch.backend.attend(0, batch.q, plan, **options)
