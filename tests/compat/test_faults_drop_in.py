"""The faults of `test_faults.py`, met through `kvattn.ops` and FlashInfer's API, with answers worked out by hand."""

import math

import numpy as np
import pytest
import torch

import kvattn.compat.flashinfer as flashinfer
from kvattn import ops
from tests.compat.flashinfer_programs import Requests, attend, flat, workspace
from tests.support import oracle
from tests.support.harness import BF16, DEVICE, E4M3, FP16, GPU, assert_close, assert_same_bits, int32, randn
from tests.test_faults import inside_nan, rows, sparse_tensor

pytestmark = pytest.mark.usefixtures("route")

SMALL = {"heads": (4, 1), "dim": 64}
BOTH_KERNELS = [(1, 40), (20, 35)]


def decoder(values, page_size=16, kv_dtype=BF16, **options):
    """A planned wrapper and its cache, for one request with keys of zero. Unowned slots are NaN and Inf."""
    pages = -(-len(values) // page_size)
    slots = torch.full((2, pages * page_size, 1, 64), math.nan, device=DEVICE)
    slots[:, 1::2] = math.inf
    slots[0, : len(values)], slots[1, : len(values)] = 0, rows(values)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(16))
    lists = int32([0, pages]), int32(range(pages)), int32([(len(values) - 1) % page_size + 1])
    wrapper.plan(*lists, 1, 1, 64, page_size, q_data_type=BF16, kv_data_type=kv_dtype, **options)
    return wrapper, slots.to(kv_dtype).unflatten(1, (pages, page_size)).unbind()


def mean_of(values, run=None, **options):
    wrapper, cache = decoder(values, **options)
    return wrapper.run(rows([0]), cache, **run or {})


def plan_prefill(wrapper, batch, **options):
    wrapper = wrapper or flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(16))
    wrapper.plan(batch.qo_indptr, *batch.lists, *batch.sizes, 16, q_data_type=BF16, **options)
    return wrapper


def test_last_page_of_a_cache_beyond_32_bit_offsets():
    pages = 2**20 + 8
    cache, v = sparse_tensor((pages, 2, 16, 1, 64), (2048, 1024, 64, 64, 1)), rows([3, 5])
    lists = int32([0, 1]), int32([pages - 1]), int32([2])
    flashinfer.append_paged_kv_cache(v[:1], v[:1], int32([0]), int32([0]), cache, lists[1], lists[0], lists[2])
    ops.reshape_and_cache_flash(v[1:], v[1:], *cache.unbind(1), int32([(pages - 1) * 16 + 1]), "auto", 1.0, 1.0)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(16))
    wrapper.plan(*lists, 1, 1, 64, 16, q_data_type=BF16)
    assert torch.equal(cache[-1, 1, :2], v)
    assert (wrapper.run(rows([0]), cache) == 4).all()


def test_rows_that_lie_beyond_32_bit_offsets():
    compact, spread = randn(3, 3, 1, 64), sparse_tensor((3, 3, 1, 64), (64, 2**30, 64, 1))
    spread.copy_(compact)
    assert_same_bits(ops.single_prefill_with_kv_cache(*spread), ops.single_prefill_with_kv_cache(*compact))
    table, sizes = randn(9, 64), {"raw_block_size": 1, "local_window_tokens": 1, "local_alignment_tokens": None}
    results = []
    for q, k, v in (compact, spread):
        ops.rotary_embedding_neox(q[:, 0], k[:, 0], int32([3, 8, 1]), q[:, 0], k[:, 0], table)
        cache = (x.transpose(0, 1)[None] for x in (k, v))
        gathered = ops.fused_summary_decode_gather(*cache, int32([[[1]]]), **sizes, workspace={})
        results.append([q, *gathered, ops.prepare_k_cache_fn(q[None], k[None], v[None], None, 1, use_cache=True)])
    for got, want in zip(*results, strict=True):
        assert_same_bits(got, want)


def test_unowned_slots_never_reach_the_output():
    assert (mean_of([7]) == 7).all()
    assert (mean_of(range(13), page_size=4) == 6).all()
    assert (mean_of([math.nan, math.inf, 2, 3], window_left=1) == 2.5).all()


def test_nan_in_ragged_keys_stays_with_its_request():
    batch = Requests([(20, 21), (1, 9), (20, 30)], **SMALL)
    k, v = (torch.cat([x, x * math.nan]) for x in (batch.k, batch.v))
    k[21:30], v[21:30] = math.nan, math.nan
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(16))
    wrapper.plan(batch.qo_indptr, batch.kv_indptr, *batch.sizes, q_data_type=BF16)
    out, others = wrapper.run(batch.q, k, v, out=batch.q * math.nan), [*range(20), *range(21, 41)]
    assert_close(out[others], batch.expected()[0][others], BF16)


def test_rows_that_see_no_key_give_zero_and_minus_infinity():
    out, lse = flashinfer.single_prefill_with_kv_cache_return_lse(rows([0] * 3), rows([0]), rows([5]), causal=True)
    assert torch.equal(out, rows([0, 0, 5]))
    assert lse.flatten().tolist() == [-math.inf, -math.inf, 0]
    batch = Requests([(1, 5), (1, 0), (1, 600)], **SMALL)
    out, lse = plan_prefill(None, batch).run(batch.q, batch.cache, return_lse=True)
    assert_close(out, batch.expected()[0], BF16)
    assert (lse[1] == -math.inf).all()


def test_merging_empty_states():
    lses = torch.tensor([[[-math.inf], [-math.inf]], [[-math.inf], [1.5]]], device=DEVICE)
    out, lse = flashinfer.merge_state(rows([math.nan, math.nan]), lses[0], rows([math.inf, 3]), lses[1])
    assert torch.equal(out, rows([0, 3]))
    assert lse.flatten().tolist() == [-math.inf, pytest.approx(1.5)]


def test_window_left_of_zero_gives_each_row_its_own_value():
    q, k, v = randn(3, 300, 1, 64)
    assert_same_bits(flashinfer.single_prefill_with_kv_cache(q, k, v, causal=True, window_left=0), v)


@pytest.mark.gpu
def test_graph_for_24_requests_replays_with_one_then_all_then_none(route):
    if route == "torch":
        pytest.skip("CUDA graphs need the kernels")
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(
        workspace(16), *(int32([0] * size) for size in (25, 1600, 24))
    )
    q, cache, graph = randn(24, 4, 64), randn(1600, 2, 16, 1, 64), None
    for live in (1, 24, 0):
        batch = Requests([(1, 1000 - 41 * index if index < live else 0) for index in range(24)], **SMALL)
        q[:], cache[: len(batch.cache)] = batch.q, batch.cache
        wrapper.plan(*batch.lists, *batch.sizes, 16, q_data_type=BF16)
        if graph is None:
            wrapper.run(q, cache)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                out = wrapper.run(q, cache)
        graph.replay()
        assert_close(out, batch.expected()[0], BF16)


@pytest.mark.parametrize("soft_cap", [None, 30.0])
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_far_outside_the_range_of_fp16(sign, soft_cap):
    q, k, v = rows([sign * 30000] * 2, dtype=FP16), rows([192, 256, 320] * 9, dtype=FP16), randn(27, 1, 64, dtype=FP16)
    out = flashinfer.single_prefill_with_kv_cache(q, k, v, logits_soft_cap=soft_cap)
    assert_close(out, attend(q, k, v, logits_soft_cap=soft_cap)[0], FP16)


@pytest.mark.parametrize("heads", [(28, 4), (40, 8), (71, 1)])
def test_each_query_head_reads_its_own_kv_head(heads):
    v = rows(range(heads[1])).transpose(0, 1).expand(5, -1, -1)
    out = flashinfer.single_decode_with_kv_cache(randn(heads[0], 64), randn(5, heads[1], 64), v)
    assert (out == torch.arange(heads[0], device=DEVICE)[:, None] // (heads[0] // heads[1])).all()


@pytest.mark.parametrize(("dim", "page_size"), [(72, 1), (120, 48), (224, 5), (512, 256)])
def test_odd_head_and_page_sizes_inside_wider_buffers(dim, page_size):
    batch = Requests([(2, 60)], page_size, heads=(2, 1), dim=dim)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(16))
    wrapper.plan(batch.qo_indptr, *batch.lists, *batch.sizes, page_size, q_data_type=BF16)
    assert_close(wrapper.run(inside_nan(batch.q), inside_nan(batch.cache)), batch.expected()[0], BF16)


@pytest.mark.parametrize("function", ["pos_ids", "indptr", "table"])
def test_rotating_the_last_64_of_192_channels_in_place(function):
    tokens = 3000 if GPU else 4
    q, k, positions = randn(tokens, 16, 192), randn(tokens, 1, 192), int32(range(7, 7 + tokens))
    before = q.clone(), k.clone()
    if function == "pos_ids":
        flashinfer.apply_rope_pos_ids_inplace(q[..., 128:], k[..., 128:], positions)
    elif function == "indptr":
        flashinfer.apply_rope_inplace(q[..., 128:], k[..., 128:], int32([0, tokens]), int32([7]))
    else:
        angles = torch.arange(7 + tokens).double()[:, None] * 1e4 ** -(torch.arange(32).double() / 32)
        table = torch.cat([angles.cos(), angles.sin()], 1).float().to(DEVICE)
        flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, q[..., 128:], k[..., 128:], 64, table)
    for got, old in zip((q, k), before, strict=True):
        assert_close(got[..., 128:], oracle.rotate(old[..., 128:], positions, 1e4), BF16)
        assert_same_bits(got[..., :128], old[..., :128])


def test_lse_is_in_base_two_and_merges():
    (ones, four), (zeros, one) = (mean_of(values, {"return_lse": True}) for values in ([1] * 4, [0]))
    out, lse = flashinfer.merge_state(ones, four, zeros, one)
    assert (float(four), float(one), float(lse)) == pytest.approx((2, 0, math.log2(5)), abs=1e-6)
    assert torch.equal(out, rows([0.8]))


def test_window_left_counts_the_keys_before_the_row():
    assert (mean_of(range(4), window_left=1) == 2.5).all()
    zeros = rows([0] * 4)
    assert (flashinfer.single_decode_with_kv_cache(zeros[0], zeros, rows(range(4)), window_left=1) == 2.5).all()


@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_mask_does_not_outlive_its_plan(route, use_cuda_graph):
    if use_cuda_graph and GPU and route == "torch":
        pytest.skip("CUDA graphs need the kernels")
    batch, buffers = Requests(BOTH_KERNELS, **SMALL), [int32([0] * size) for size in (3, 3, 9, 2)]
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        workspace(16), "NHD", use_cuda_graph, *buffers, workspace(99)
    )
    for masks in (batch.masks(), None):
        out = plan_prefill(wrapper, batch, custom_mask=flat(masks), causal=True).run(batch.q, batch.cache)
        assert_close(out, batch.expected(masks, causal=True)[0], BF16)


def test_plans_made_and_run_back_to_back_on_a_busy_stream():
    batches, wrapper = [Requests(lengths, **SMALL) for lengths in (BOTH_KERNELS, [(2, 9), (1, 200)])], None
    wanted = [batch.expected()[0] for batch in batches]
    for batch in batches:  # on the host, so that planning has nothing to wait for
        batch.qo_indptr, batch.lists = batch.qo_indptr.cpu(), [x.cpu() for x in batch.lists]
    for _ in range(2 if GPU else 1):  # the first pass compiles, during which the stream drains
        if GPU:
            torch.cuda._sleep(100_000_000)
        outs = [(wrapper := plan_prefill(wrapper, batch)).run(batch.q, batch.cache) for batch in batches]
    for out, want in zip(outs, wanted, strict=True):
        assert_close(out, want, BF16)


def test_option_at_run_that_contradicts_the_plan_is_applied_in_full_and_for_that_run_alone():
    wrapper, cache = decoder(range(40), window_left=1)
    q = rows([0])
    assert (wrapper.run(q, cache, window_left=20) == 29).all()
    assert (wrapper.run(q, cache, window_left=-1) == 19.5).all()
    assert (wrapper.forward(q, cache, window_left=3) == 37.5).all()
    assert (wrapper.run(q, cache) == 38.5).all()
    with pytest.raises(ValueError, match="q_len_per_req must be the plan's"):
        wrapper.run(q, cache, q_len_per_req=2)

    batch, options = Requests(BOTH_KERNELS, **SMALL), {"causal": True, "logits_soft_cap": 1.5, "sm_scale": 0.3}
    assert_close(plan_prefill(None, batch).forward(batch.q, batch.cache, **options), batch.expected(**options)[0], BF16)


def test_wide_heads_and_many_tokens_need_no_more_than_a_small_workspace():
    tokens = 8192 if GPU else 8
    batch = Requests([(tokens, tokens)], heads=(64, 4), dim=256)
    wrapper = plan_prefill(flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(1 << 20)), batch, causal=True)
    assert_close(wrapper.run(batch.q, batch.cache)[-8:], attend(batch.q[-8:], batch.k, batch.v, causal=True)[0], BF16)


@pytest.mark.parametrize("shape", [(10, 15), (20, 10), (150,), (1, 10, 20)])
def test_mask_of_the_wrong_shape_is_refused(shape):
    batch, mask = Requests([(10, 20)], **SMALL), torch.ones(shape, dtype=torch.bool, device=DEVICE)
    with pytest.raises(ValueError, match="custom_mask must have shape"):
        ops.single_prefill_with_kv_cache(batch.q, batch.k, batch.v, custom_mask=mask)
    with pytest.raises(ValueError, match="custom_mask must have shape"):
        plan_prefill(None, batch, custom_mask=mask)
    packed = flashinfer.packbits(mask.flatten()[:150], "little")
    with pytest.raises(ValueError, match=r"packed_custom_mask must have shape \[25\]"):
        ops.single_prefill_with_kv_cache(batch.q, batch.k, batch.v, packed_custom_mask=packed)


def test_sizes_that_are_numpy_integers_are_served_and_checked():
    wrapper, cache = decoder(range(4))
    wrapper.plan(int32([0, 1]), int32([0]), int32([4]), *np.array([2, 1, 64, 16]), q_data_type=BF16)
    assert (wrapper.run(rows([0], heads=2), cache) == 1.5).all()
    with pytest.raises(ValueError, match="q must have shape"):
        wrapper.run(rows([0]), cache)
    with pytest.raises(ValueError, match="the key cache must have shape"):
        wrapper.run(rows([0], heads=2), [pages[:, :8] for pages in cache])


@pytest.mark.parametrize("keys", [1, 1024])
def test_sink_counts_once_however_the_keys_are_split(keys):
    assert (mean_of([1] * keys, {"sinks": torch.tensor([math.log(keys)], device=DEVICE)}) == 0.5).all()


@pytest.mark.parametrize(("scale", "value", "stored", "read"), [(4.0, 8, 2, 8), (1.0, 10000, 448, 448)])
def test_fp8_divides_by_its_scale_and_saturates(scale, value, stored, read):
    wrapper, cache = decoder([0], kv_dtype=E4M3)
    ops.reshape_and_cache_flash(rows([0]), rows([value]), *cache, int32([0]), "fp8", 1.0, scale)
    assert (cache[1][0, 0].float() == stored).all()
    assert (wrapper.run(rows([0]), cache, v_scale=scale) == read).all()


def test_fp8_weights_do_not_vanish_over_a_long_context(route):
    assert (mean_of([1] * (131072 if GPU or route == "torch" else 2048), kv_dtype=E4M3) == 1).all()
