"""fp8 queries, and outputs that are scaled or of another dtype. The oracle gets the values that the bytes stand for."""

import pytest
import torch

import kvattn.compat.flashinfer as flashinfer
from tests.compat.flashinfer_programs import ROPE, Requests, workspace
from tests.support.harness import BF16, DEVICE, E4M3, E5M2, FP16, FP32, assert_close

pytestmark = pytest.mark.usefixtures("seeded")
KINDS = ["single", "decode", "paged", "ragged"]


def make_batch(kind, q_dtype=E4M3, kv_dtype=E4M3):
    lengths = {"single": [(20, 45)], "decode": [(1, 45), (1, 3)]}.get(kind, [(20, 45), (1, 3)])
    batch = Requests(lengths, kv_dtype=kv_dtype, heads=(4, 2), dim=64)
    batch.q = batch.q.to(q_dtype)
    return batch


def run(kind, batch, out_dtype, *args, plan=None, **options):
    plan = plan or {}
    if kind == "single":
        return flashinfer.single_prefill_with_kv_cache(
            batch.q, batch.k, batch.v, *args, o_dtype=out_dtype, **plan, **options
        )
    plan = plan | {"q_data_type": batch.q.dtype, "kv_data_type": batch.k.dtype, "o_data_type": out_dtype}
    if kind == "ragged":
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(16))
        wrapper.plan(batch.qo_indptr, batch.kv_indptr, *batch.sizes, **plan)
        return wrapper.run(batch.q, batch.k, batch.v, *args, **options)
    if kind == "decode":
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(16))
        wrapper.plan(*batch.lists, *batch.sizes, 16, **plan)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(16))
        wrapper.plan(batch.qo_indptr, *batch.lists, *batch.sizes, 16, **plan)
    return wrapper.run(batch.q, batch.cache, *args, **options)


@pytest.mark.parametrize(("fp8", "kv_dtype", "out_dtype"), [(E4M3, E4M3, BF16), (E5M2, E5M2, FP16), (E4M3, BF16, BF16)])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_fp8_query_with_one_scale_for_each_tensor(route, kind, fp8, kv_dtype, out_dtype):
    batch = make_batch(kind, fp8, kv_dtype)
    out, lse = run(kind, batch, out_dtype, q_scale=0.5, k_scale=3.0, v_scale=4.0, return_lse=True)
    want, want_lse = batch.expected(sm_scale=1.5 / 8)
    assert out.dtype == out_dtype
    assert_close(out, want * 4, out_dtype)
    torch.testing.assert_close(lse.double(), want_lse, atol=3e-4, rtol=1e-5)


@pytest.mark.parametrize(("plan", "dtype"), [({}, FP16), (ROPE, BF16)], ids=["", "rope"])
@pytest.mark.parametrize("kind", KINDS)
def test_fp8_query_with_a_scale_for_each_head(route, kind, plan, dtype):
    batch = make_batch(kind)
    scales = [torch.tensor(x, device=DEVICE) for x in ([0.5, 1.0, 0.25, 0.75], [1.5, 0.5], [3.0, 0.375])]
    out = run(kind, batch, dtype, *scales, plan=plan)
    batch.q, batch.k, batch.v = (
        x.double() * s[:, None] for x, s in zip((batch.q, batch.k, batch.v), scales, strict=True)
    )
    assert out.dtype == dtype
    assert_close(out, batch.expected(**plan)[0], dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_scale_for_each_head_may_be_one_value_or_missing(kind):
    batch = make_batch(kind)
    out = run(kind, batch, FP16, torch.tensor([0.5], device=DEVICE), None, 2.0)
    assert_close(out, batch.expected(sm_scale=0.5 / 8)[0] * 2, FP16)


@pytest.mark.parametrize(("v_scale", "stored"), [(4.0, 12.0), (1000.0, 448.0)])
@pytest.mark.parametrize("q_dtype", [BF16, E4M3])
@pytest.mark.parametrize("kind", KINDS)
def test_fp8_output_is_scaled_before_it_is_rounded_and_saturates(kind, q_dtype, v_scale, stored):
    batch = make_batch(kind, q_dtype)
    batch.v, batch.cache = (torch.full(x.shape, 3.0, device=DEVICE).to(E4M3) for x in (batch.v, batch.cache))
    out = run(kind, batch, E4M3, v_scale=v_scale)
    assert out.dtype == E4M3
    assert out.float().unique().tolist() == [stored]


def test_o_scale_divides_the_output_into_the_callers_tensor(route):
    batch = make_batch("ragged", BF16, BF16)
    out = torch.empty(batch.q.shape, dtype=FP32, device=DEVICE)
    assert run("ragged", batch, FP32, v_scale=3.0, o_scale=0.25, out=out) is out
    assert_close(out, batch.expected()[0] * 12, BF16)


@pytest.mark.parametrize(("kind", "dtype"), [("single", E4M3), ("decode", E4M3), ("paged", E4M3), ("ragged", BF16)])
def test_output_of_an_fp8_query_has_flashinfers_default_dtype(kind, dtype):
    batch = make_batch(kind)
    out = run(kind, batch, None)
    assert out.dtype == dtype
    torch.testing.assert_close(out.double(), batch.expected()[0], rtol=2**-4, atol=2**-7)


@pytest.mark.parametrize("kind", KINDS)
def test_bad_scales_and_dtypes_are_refused(kind):
    with pytest.raises(ValueError, match=r"scale_k must have shape \[2\]"):
        run(kind, make_batch(kind), FP16, None, torch.ones(4, device=DEVICE), None)
    with pytest.raises(NotImplementedError, match="all fp8"):
        run(kind, make_batch(kind, BF16), BF16, 1.0, 1.0, 1.0)
    with pytest.raises(TypeError, match="the dtype of the output"):
        run(kind, make_batch(kind), torch.uint8)
