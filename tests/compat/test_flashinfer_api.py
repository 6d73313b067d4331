"""`kvattn.compat.flashinfer` against the oracle, and against the real FlashInfer where that is installed."""

import importlib
import inspect
import math
import re
from pathlib import Path

import pytest
import torch

import kvattn.compat.flashinfer as ours
from tests.compat.flashinfer_programs import (
    DECODES,
    PREFILLS,
    PROGRAMS,
    ROPE,
    Requests,
    attend,
    flat,
    outcomes,
    workspace,
)
from tests.support.harness import (
    BF16,
    DEVICE,
    E4M3,
    E5M2,
    FP16,
    FP32,
    GPU,
    ROUNDED_WEIGHTS,
    assert_close,
    assert_same_bits,
    int32,
    needs_flashinfer,
    randn,
    resident,
)

pytestmark = pytest.mark.usefixtures("seeded")


def check(results, lse_slack=3e-4):
    for kind, got, want in results:
        if kind == "exact":
            assert_same_bits(got, want)
        elif kind == "lse":
            assert got.dtype == FP32
            torch.testing.assert_close(got.double(), want.double(), atol=lse_slack, rtol=1e-5)
        else:
            assert_close(got, want.double(), got.dtype)


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_gives_what_the_oracle_does(route, name):
    if GPU and route == "torch" and ("cuda_graph" in name or "disable_split_kv" in PROGRAMS[name].keywords):
        with pytest.raises(NotImplementedError, match="without Triton"):
            PROGRAMS[name](ours)
    else:
        # Now and then a rotated q or k rounds the other way than the oracle's.
        check(PROGRAMS[name](ours), lse_slack=5e-3 if name.endswith("rope") else 3e-4)


@pytest.mark.gpu
@needs_flashinfer
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_gives_the_same_on_the_real_flashinfer(name):
    runs = []
    for library in (ours, importlib.import_module("flashinfer")):
        torch.manual_seed(0)
        runs.append(PROGRAMS[name](library))
    for mine, theirs in zip(*runs, strict=True):
        assert mine.got.dtype == theirs.got.dtype
        check([mine._replace(want=theirs.got)], lse_slack=ROUNDED_WEIGHTS[BF16] * math.log2(math.e))


def parameters(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


@needs_flashinfer
@pytest.mark.parametrize("name", ours.__all__)
def test_signature_and_submodule_are_the_installed_flashinfers(name):
    real = importlib.import_module("flashinfer")
    if not real.__version__.startswith("0.7.8"):
        pytest.skip(f"the signatures are 0.7.8's, and this is {real.__version__}")
    mine, theirs = getattr(ours, name), getattr(real, name)
    home = getattr(theirs, "func", theirs).__module__.split(".")[1]
    assert getattr(getattr(ours, home), name) is mine
    if not inspect.isclass(mine):
        assert [each for each in parameters(mine) if each[0] != "allow_fp16_qk_reduction"] == parameters(theirs)
        return
    methods = {"plan", "begin_forward", "run", "run_return_lse", "forward", "forward_return_lse"}
    if "Cascade" in name:
        methods -= {"run_return_lse", "forward_return_lse"}
    for method in ("__init__", *(("plan", "run") if "MLA" in name else ("reset_workspace_buffer", *methods))):
        got, want = parameters(getattr(mine, method)), parameters(getattr(theirs, method))
        if want[-1][0] == "kwargs":  # decode's plan passes its options on, and keeps their order in a list
            assert got[:8] == want[:8]
            assert {each[::2] for each in got} == {each[::2] for each in parameters(theirs._plan_impl)}
            by_position = [each[0] for each in got[8:] if each[1] != inspect.Parameter.KEYWORD_ONLY]
            assert by_position == list(real.decode._BATCH_DECODE_PLAN_LEGACY_POS_ARGS)
        else:
            assert got == want, method


def test_docs_list_every_name():
    page = (Path(__file__).parents[2] / "docs/flashinfer.md").read_text(encoding="utf-8")
    assert set(ours.__all__) <= set(re.findall(r"`(\w+)`", page))


def planned_prefill(batch, page_size=16, wrapper=None, **options):
    wrapper = wrapper or ours.BatchPrefillWithPagedKVCacheWrapper(workspace(16))
    wrapper.plan(batch.qo_indptr, *batch.lists, *batch.sizes, page_size, **{"q_data_type": BF16} | options)
    return wrapper


@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "dims", "options"),
    [
        (FP16, FP16, (192, 128), {"causal": True, "window_left": 0}),
        (FP32, FP32, (24, 24), {"window_left": 5, "pos_encoding_mode": "ALIBI", "logits_soft_cap": 3.0}),
        (BF16, E5M2, (64, 64), {"causal": True}),
    ],
)
@pytest.mark.parametrize("lengths", [(20, 33), (20, 7), (2, 0), (0, 5)], ids=str)
def test_single_prefill_of_any_shape_dtype_and_strides(route, dtype, kv_dtype, dims, options, lengths):
    q = randn(lengths[0], 4, 3 + dims[0], dtype=dtype)[..., 3:]
    k, v = randn(lengths[1], 1, sum(dims), dtype=kv_dtype).split(dims, 2)
    result = ours.single_prefill_with_kv_cache_return_lse(q, k, v, allow_fp16_qk_reduction=True, **options)
    check(outcomes(result, attend(q, k, v, **options)))


@pytest.mark.parametrize("masked", [False, True])
def test_window_without_the_causal_rule_limits_only_the_left_however_keys_are_split(route, masked):
    batch = Requests([(3, 700), (20, 25)])
    masks = batch.masks() if masked else None
    result = planned_prefill(batch, custom_mask=flat(masks), window_left=400).run(batch.q, batch.cache, return_lse=True)
    check(outcomes(result, batch.expected(masks, window_left=400)))


def test_packed_masks_start_each_request_on_a_byte(route):
    batch = Requests([(3, 7), (0, 4), (2, 0), (18, 21)])
    masks = batch.masks()
    masks[0][1] = False
    packed, _ = ours.segment_packbits(flat(masks), int32([0, 21, 21, 21, 399]), "little")
    result = planned_prefill(batch, packed_custom_mask=packed).run(batch.q, batch.cache, return_lse=True)
    check(outcomes(result, batch.expected(masks)))


def test_cache_with_pages_of_one_token_may_lack_that_axis(route):
    batch = Requests(DECODES[:3], page_size=1)
    wrapper = ours.BatchDecodeWithPagedKVCacheWrapper(workspace(16))
    wrapper.plan(*batch.lists, *batch.sizes, 1, q_data_type=None, data_type=BF16, seq_lens=int32([70, 1, 16]))
    want = wrapper.run(batch.q, batch.cache)
    assert_close(want, batch.expected()[0], BF16)
    assert_same_bits(wrapper.run(batch.q, batch.cache[:, :, 0]), want)
    assert_same_bits(wrapper.run(batch.q, batch.cache[:, :, 0].unbind(1)), want)


@pytest.mark.parametrize("options", [{}, ROPE], ids=["", "rope"])
def test_empty_batch(route, options):
    batch = Requests([])
    out, lse = planned_prefill(batch, **options).run(batch.q, batch.cache, return_lse=True)
    assert (out.shape, lse.shape) == (batch.q.shape, batch.q.shape[:2])


@pytest.mark.parametrize("kv_dtype", [BF16, E4M3])
@pytest.mark.parametrize("lengths", [[(2, 0), (3, 21), (0, 0), (1, 4), (0, 0)], [(2, 0)]], ids=["some keys", "no keys"])
def test_rope_counts_positions_within_each_request_and_leaves_its_inputs_alone(route, lengths, kv_dtype):
    batch, options = Requests(lengths, 5, kv_dtype), {"causal": True, "window_left": 9, **ROPE}
    before = batch.q.clone(), batch.cache.clone()
    paged = planned_prefill(batch, 5, kv_data_type=kv_dtype)
    ragged = ours.BatchPrefillWithRaggedKVCacheWrapper(workspace(16))
    ragged.plan(batch.qo_indptr, batch.kv_indptr, *batch.sizes, q_data_type=BF16, kv_data_type=kv_dtype)
    for wrapper, keys in ((paged, [batch.cache]), (ragged, [batch.k, batch.v])):
        check(outcomes(wrapper.forward_return_lse(batch.q, *keys, **options), batch.expected(**options)), 5e-3)
    assert_same_bits(batch.q, before[0])
    assert_same_bits(batch.cache, before[1])


def test_rope_of_one_page_at_two_positions_and_of_one_outside_the_cache(route, as_if_on_device):
    q, cache = randn(1, 4, 64), randn(2, 2, 4, 1, 64)
    wrapper = ours.BatchDecodeWithPagedKVCacheWrapper(workspace(16))
    wrapper.plan(int32([1, 5]), resident([0, 1, 7, 0, 1, 0]), int32([3]), 4, 1, 64, 4, q_data_type=BF16, **ROPE)
    k, v = torch.cat([cache[1], cache[0] * 0, cache[0], cache[1, :, :3]], 1)
    assert_close(wrapper.run(q, cache), attend(q, k, v, **ROPE)[0], BF16)


def test_end_forward_leaves_the_plan_in_place():
    batch = Requests([(3, 20)])
    wrapper = planned_prefill(batch)
    wrapper.prewarm_paged_kv_stride_variant()
    wrapper.end_forward()
    assert_close(wrapper.run(batch.q, batch.cache), batch.expected()[0], BF16)


def test_fast_plan_keeps_the_last_dtypes_and_reads_page_ids_from_the_graphs_buffer():
    first, second = (Requests(lengths, kv_dtype=E4M3) for lengths in ([(1, 20), (1, 9)], [(1, 3), (1, 40)]))
    buffers = [int32([0] * size) for size in (3, 8, 2)]
    wrapper = ours.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace(16), *buffers)
    wrapper.plan(*first.lists, *first.sizes, 16, q_data_type=BF16, kv_data_type=E4M3, o_data_type=FP32)
    buffers[1][:4] = second.lists[1]
    ours.fast_decode_plan(wrapper, second.lists[0], int32([]), second.lists[2], *second.sizes, 16)
    out = wrapper.run(second.q, second.cache)
    assert out.dtype == FP32
    assert_close(out, second.expected()[0], BF16)


def test_tokens_past_the_last_request_are_neither_stored_nor_rotated(route):
    requests, positions = ours.get_batch_indices_positions(int32([0, 2]), int32([3]), 4)
    assert (requests.tolist(), positions.tolist()) == ([0, 0, -1, -1], [1, 2, 0, 0])
    k, cache = randn(4, 1, 64), torch.zeros(2, 2, 4, 1, 64, dtype=BF16, device=DEVICE)
    ours.append_paged_kv_cache(k, k, requests, positions, cache, int32([1]), int32([0, 1]), int32([3]))
    assert cache[:, 0].flatten(0, 1).any(-1).flatten().nonzero().flatten().tolist() == [5, 6]
    assert_same_bits(ours.apply_rope(k, k, int32([0, 2]), int32([5]))[0][2:], k[2:])


@pytest.mark.parametrize("option", [{"disable_split_kv": True}, {"fixed_split_size": 64}])
def test_controlling_splits_makes_a_request_independent_of_its_batch(option):
    batch, wrapper = (
        Requests([(1, 9000 if GPU else 300), *DECODES]),
        ours.BatchDecodeWithPagedKVCacheWrapper(workspace(16)),
    )
    (indptr, indices, last), outs = batch.lists, []
    for count in (1, len(last)):
        wrapper.plan(indptr[: count + 1], indices, last[:count], *batch.sizes, 16, q_data_type=BF16, **option)
        outs.append(wrapper.run(batch.q[:count], batch.cache))
    assert_same_bits(outs[0], outs[1][:1])


def test_wrapper_works_inside_torch_compile():
    batch = Requests(PREFILLS)
    wrapper = planned_prefill(batch, causal=True)
    layer = torch.compile(lambda q: wrapper.run(q * 1, batch.cache) * 1, backend="eager")
    assert_same_bits(layer(batch.q), wrapper.run(batch.q, batch.cache))


@pytest.mark.parametrize(
    "option",
    [
        {"prefix_len_ptr": torch.zeros(1)},
        {"token_pos_in_items_len": 3},
        {"block_tables": torch.zeros(1)},
        {"use_token_head_sf": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_unsupported_option_of_plan_is_refused_by_name(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        planned_prefill(Requests([(1, 3)]), **option)


def test_unsupported_options_elsewhere_are_refused_by_name():
    batch = Requests([(1, 3)])
    run = lambda *args, **option: planned_prefill(batch).run(batch.q, batch.cache, *args, **option)  # noqa: E731
    for name, call in {
        "backend": lambda: ours.BatchDecodeWithPagedKVCacheWrapper(workspace(16), backend="trtllm-gen"),
        "jit_args": lambda: ours.BatchPrefillWithRaggedKVCacheWrapper(workspace(16), jit_args=[]),
        "args": lambda: run(batch.q),
        "kv_cache_sf": lambda: run(kv_cache_sf=batch.q),
        "k_scale": lambda: run(k_scale=torch.ones(2)),
        "scale_q": lambda: ours.single_prefill_with_kv_cache(batch.q, batch.k, batch.v, batch.q),
    }.items():
        with pytest.raises(NotImplementedError, match=name):
            call()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"qo_indptr": [1, 3, 5]}, "qo_indptr must begin with 0"),
        ({"qo_indptr": [0, 5, 3]}, "qo_indptr must not decrease"),
        ({"qo_indptr": [0, 5]}, "qo_indptr must have shape"),
        ({"paged_kv_indptr": [0, 2, 9]}, "paged_kv_indptr must be at most 3"),
        ({"paged_kv_indices": [0, -1, 2]}, "paged_kv_indices must be at least 0"),
        ({"paged_kv_last_page_len": [17, 1]}, "paged_kv_last_page_len must be at most 16"),
        ({"paged_kv_last_page_len": [1.0, 1.0]}, "paged_kv_last_page_len"),
        ({"num_qo_heads": 3, "num_kv_heads": 2}, "multiple"),
        ({"kv_data_type": FP16}, "kv_dtype"),
        ({"q_data_type": "half_float"}, "data type"),
        ({"pos_encoding_mode": "alibi"}, "pos_encoding_mode"),
        ({"window_left": -2}, "window_left"),
        ({"sm_scale": 0.0}, "sm_scale"),
        ({"seq_lens": [20, 8]}, r"seq_lens\[1\] must be 9"),
        ({"max_sequence_kv": 19}, "max_sequence_kv"),
        ({"uniform_q_len": 3}, "uniform_q_len"),
        ({"custom_mask": [True] * 77}, r"custom_mask must have shape \[78\]"),
        ({"custom_mask": [0.0] * 78}, "custom_mask.dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_plan_is_refused_and_the_last_one_survives(change, message):
    batch = Requests([(3, 20), (2, 9)])
    wrapper = planned_prefill(batch)
    names = list(inspect.signature(wrapper.plan).parameters)
    given = dict(zip(names, (batch.qo_indptr, *batch.lists, *batch.sizes, 16), strict=False)) | {"q_data_type": BF16}
    with pytest.raises((ValueError, TypeError), match=message):
        wrapper.plan(**given | {name: torch.tensor(x) if isinstance(x, list) else x for name, x in change.items()})
    assert_close(wrapper.run(batch.q, batch.cache), batch.expected()[0], BF16)


def test_bad_run_is_refused_before_anything_is_written():
    batch = Requests([(3, 20), (2, 9)], spare_pages=0)
    batch.lists = [x.cpu() for x in batch.lists]
    wrapper, out = planned_prefill(batch), torch.zeros_like(batch.q)
    for change, message in [
        ({"q": batch.q[:4]}, "q must have shape"),
        ({"q": batch.q.half()}, "q.dtype"),
        ({"paged_kv_cache": batch.cache[:2]}, "the plan's 3 pages"),
        ({"paged_kv_cache": batch.cache[:, :, :8]}, "key cache"),
        ({"paged_kv_cache": (batch.cache[:, 0], batch.cache[:2, 1])}, "value cache"),
        ({"paged_kv_cache": batch.cache[:, :1]}, "paged_kv_cache"),
        ({"lse": torch.zeros(5, device=DEVICE)}, "lse must have shape"),
        ({"lse_base": "e"}, "lse_base"),
        ({"sinks": torch.zeros(3, device=DEVICE)}, "sinks"),
        ({"v_scale": -1.0}, "v_scale"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            wrapper.run(**{"q": batch.q, "paged_kv_cache": batch.cache, "out": out} | change)
    assert not out.any()
    ragged = ours.BatchPrefillWithRaggedKVCacheWrapper(workspace(16))
    with pytest.raises(ValueError, match="call plan before run"):
        ragged.run(batch.q, batch.k, batch.v)
    ragged.plan(batch.qo_indptr, batch.kv_indptr, *batch.sizes, q_data_type=BF16)
    with pytest.raises(ValueError, match="the plan's 29 tokens"):
        ragged.run(batch.q, batch.k[:28], batch.v[:28])


@pytest.mark.parametrize("position", [8, -1])
def test_token_outside_its_requests_pages_is_never_stored(route, position):
    k, cache = randn(1, 1, 64), torch.zeros(4, 2, 4, 1, 64, dtype=BF16, device=DEVICE)
    arguments = k, k, int32([0]), int32([position]), cache, int32([0, 1, 2]), int32([0, 2, 3]), int32([4, 4])
    if GPU:
        ours.append_paged_kv_cache(*arguments)
    else:
        with pytest.raises(ValueError, match="must be in a page that its request has"):
            ours.append_paged_kv_cache(*arguments)
    assert not cache.any()


def graph_wrapper(**options):
    buffers = (int32([0] * size) for size in (3, 3, 4, 2))
    return ours.BatchPrefillWithPagedKVCacheWrapper(workspace(16), "NHD", True, *buffers, **options)


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([(1, 5)], {}, "2 requests"),
        ([(4, 20), (2, 9)], {}, "takes 5 rows"),
        ([(1, 70), (1, 9)], {}, "paged_kv_indices_buf must have 6 entries"),
        ([(1, 2), (1, 2)], {"custom_mask": torch.ones(4, dtype=torch.bool)}, "custom_mask_buf"),
    ],
)
def test_plan_beyond_the_graph_buffers_is_refused_and_the_last_one_survives(lengths, options, message):
    batch = Requests([(3, 20), (2, 9)])
    wrapper = planned_prefill(batch, wrapper=graph_wrapper())
    with pytest.raises(ValueError, match=message):
        planned_prefill(Requests(lengths), wrapper=wrapper, **options)
    assert_close(wrapper.run(batch.q, batch.cache), batch.expected()[0], BF16)


@pytest.mark.gpu
def test_graph_follows_each_plan_with_the_options_of_forward_and_refuses_what_it_cannot_serve():
    first, second = Requests([(20, 20), (2, 9)]), Requests([(1, 9), (21, 30)])
    wrapper, options = planned_prefill(first, wrapper=graph_wrapper()), {"causal": True, "window_left": 4}
    wrapper.forward(first.q, first.cache, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(ValueError, match="once before capturing"):
            wrapper.forward(second.q, second.cache, window_left=7)
        out = wrapper.forward(second.q, second.cache, **options)
    planned_prefill(second, wrapper=wrapper)
    graph.replay()
    assert_close(out, second.expected(**options)[0], BF16)
    with pytest.raises(ValueError, match="a CUDA graph was captured with"):
        planned_prefill(second, wrapper=wrapper, logits_soft_cap=5.0)


@pytest.mark.gpu
def test_single_prefill_can_be_captured():
    q, k, v = randn(3, 200, 2, 128)
    want = ours.single_prefill_with_kv_cache(q, k, v, causal=True, pos_encoding_mode="ROPE_LLAMA")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ours.single_prefill_with_kv_cache(q, k, v, causal=True, pos_encoding_mode="ROPE_LLAMA")
    graph.replay()
    assert_same_bits(out, want)
