"""The cascade wrapper's edges. `flashinfer_programs.py` has its ordinary use."""

import pytest
import torch

import kvattn.compat.flashinfer as flashinfer
from tests.compat.flashinfer_programs import ROPE, SHARED_PREFILLS, Levels, workspace
from tests.support.harness import BF16, E4M3, assert_close, int32

pytestmark = pytest.mark.usefixtures("seeded")


def planned(batch, wrapper=None, **options):
    wrapper = wrapper or flashinfer.MultiLevelCascadeAttentionWrapper(len(batch.levels), workspace(16))
    wrapper.plan(*batch.lists, *batch.sizes, 16, q_data_type=BF16, **options)
    return wrapper


def test_level_with_no_keys_is_left_out_with_a_cap_on_an_fp8_cache(route):
    batch = Levels([(2, 20), (2, 0)], [(1, 0), (1, 7), (1, 3), (1, 0)], kv_dtype=E4M3)
    out = planned(batch, kv_data_type=E4M3, logits_soft_cap=2.0).run(batch.q, batch.cache)
    assert_close(out, batch.expected(logits_soft_cap=2.0), BF16)
    assert not out[3].any()


@pytest.mark.parametrize("options", [{"window_left": 4}, {"pos_encoding_mode": "ALIBI"}, ROPE], ids=str)
def test_positions_count_within_each_level(options):
    batch = Levels(*SHARED_PREFILLS)
    for level in batch.levels:
        level.q = batch.q
    parts = [level.expected(causal=level is batch.levels[-1], **options) for level in batch.levels]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    weights = lses.exp2() / lses.exp2().sum(0)
    assert_close(
        planned(batch, causal=True, **options).run(batch.q, batch.cache), (outs * weights[..., None]).sum(0), BF16
    )


@pytest.mark.parametrize("use_cuda_graph", [False, True])
@pytest.mark.parametrize(
    ("argument", "change", "message"),
    [
        (0, lambda lists: lists[:1], "qo_indptr_arr must have a tensor for each of 2 levels, got 1"),
        (0, lambda lists: [lists[0], int32([0, 1, 1])], r"rows of q, got \[2, 1\]"),
        (0, lambda lists: [lists[0], int32([0, 2, 1])], r"qo_indptr_arr\[1\] must not decrease"),
        (3, lambda lists: [lists[0], int32([1, 17])], r"paged_kv_last_page_len\[1\] must be at most 16"),
        (2, lambda lists: None, "paged_kv_indices_arr must be a list"),
    ],
)
def test_bad_level_is_refused_and_the_last_plan_survives_in_every_level(argument, change, message, use_cuda_graph):
    buffers = [[int32([0] * size) for size in sizes] for sizes in ((2, 3), (2, 3), (4, 4), (1, 2))]
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, workspace(16), "NHD", use_cuda_graph, *buffers)
    good, bad = Levels([(2, 40)], [(1, 5), (1, 20)]), Levels([(2, 7)], [(1, 1), (1, 1)])
    planned(good, wrapper)
    bad.lists[argument] = change(bad.lists[argument])
    with pytest.raises((ValueError, TypeError), match=message):
        planned(bad, wrapper)
    assert wrapper.is_cuda_graph_enabled == use_cuda_graph
    assert_close(wrapper.run(good.q, good.cache), good.expected(), BF16)


def test_missing_buffers_or_plan_are_named():
    with pytest.raises(TypeError, match="qo_indptr_buf_arr"):
        flashinfer.MultiLevelCascadeAttentionWrapper(2, workspace(16), use_cuda_graph=True)
    with pytest.raises(ValueError, match="call plan before run"):
        flashinfer.MultiLevelCascadeAttentionWrapper(2, workspace(16)).run(None, None)
