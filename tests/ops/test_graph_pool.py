"""What a standalone function keeps for later calls must not come from a CUDA graph's pool. See `route.lasting`."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import kvattn.compat.flashinfer as flashinfer
from kvattn import ops
from kvattn.ops import route as routing
from tests.support.harness import BF16, DEVICE, E4M3, assert_same_bits, int32, randn

pytestmark = pytest.mark.usefixtures("seeded")


def prefill(**options):
    return lambda q, k, v: flashinfer.single_prefill_with_kv_cache(q, k, v, causal=True, **options)


def decode_on_fp8():
    return lambda q, k, v: flashinfer.single_decode_with_kv_cache(q[0], k.to(E4M3), v.to(E4M3)).expand_as(q).clone()


def rope():
    return lambda q, k, v: flashinfer.apply_rope_pos_ids(q, k, torch.arange(len(q), device=DEVICE))[0]


def wrapper_with_options_of_its_own():
    wrapper, indptr = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(randn(1)), int32([0, 20])
    wrapper.plan(indptr, indptr, 2, 2, 64, q_data_type=BF16)
    return lambda q, k, v: wrapper.forward(q, k, v, pos_encoding_mode="ALIBI", window_left=5)


def gather():
    selected, sizes = int32([[[1, 0]]]), {"raw_block_size": 4, "local_window_tokens": 9, "local_alignment_tokens": 4}
    workspace = {}

    def call(q, k, v):
        heads_first = (x.transpose(0, 1)[None] for x in (k, v))
        return q + ops.fused_summary_decode_gather(*heads_first, selected, **sizes, workspace=workspace)[0][
            0
        ].transpose(0, 1)

    return call


CALLS = {
    "prefill": prefill,
    "prefill with rotary": lambda: prefill(pos_encoding_mode="ROPE_LLAMA"),
    "decode": decode_on_fp8,
    "rope": rope,
    "wrapper": wrapper_with_options_of_its_own,
    "gather": gather,
}


@pytest.fixture(params=CALLS)
def first_call(request, monkeypatch):
    """A function of q, k and v, which has yet to make anything that it keeps."""
    monkeypatch.setattr(routing, "_PROVIDERS", {})
    monkeypatch.setattr(routing, "_TURNS", {})
    return CALLS[request.param]()


class Pool(TorchDispatchMode):
    """Watches the memory that this thread makes, as a graph's pool does."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        is_new = not any(each.alias_info for each in operator._schema.returns) or "lift_fresh" in str(operator)
        if isinstance(result, torch.Tensor) and is_new:
            self.made.append((operator, StorageWeakRef(result.untyped_storage())))
        return result


def test_nothing_that_the_calling_thread_makes_outlives_the_call(route, first_call):
    qkv = randn(3, 20, 2, 64)
    with Pool() as pool:
        first_call(*qkv)
    gc.collect()
    assert pool.made
    assert [operator for operator, storage in pool.made if not storage.expired()] == []


def test_first_call_in_inference_mode_does_not_spoil_later_ones(first_call):
    qkv = randn(3, 20, 2, 64)
    with torch.inference_mode():
        want = first_call(*qkv)
    assert_same_bits(first_call(*qkv), want)


@pytest.mark.gpu
def test_first_call_inside_a_custom_op_under_reduce_overhead(first_call):
    operator = torch.library.custom_op(
        "kvattn_tests::call", first_call, mutates_args=(), schema="(Tensor q, Tensor k, Tensor v) -> Tensor"
    )
    operator.register_fake(lambda q, k, v: torch.empty_like(q))
    torch.compiler.reset()
    compiled = torch.compile(lambda q, k, v: operator(q * 2, k, v) * 2, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # a warm-up, a capture and two replays
        q, k, v = (randn(20, 2, 64) for _ in "qkv")
        assert_same_bits(compiled(q, k, v).clone(), first_call(q * 2, k, v) * 2)
    torch.compiler.reset()
