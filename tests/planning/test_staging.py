"""Host metadata on its way to the device: what is accepted, and what arrives."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvattn import AttentionMetadata
from kvattn.planning import arrays
from kvattn.planning.step import make_step
from tests.support.harness import DEVICE, make_spec, resident

PAGE_SIZE = 4
TARGET = torch.empty(0, device=DEVICE).device


def on_host(values):
    return arrays.Array(values, None, values.shape)


def test_host_arrays_arrive_aligned_in_one_buffer():
    random = np.random.default_rng(0)
    wanted = [
        (random.integers(0, 99, 3), torch.int32),
        (random.integers(0, 2, (3, 7)).astype(bool), torch.bool),
        (random.integers(0, 99, 5, np.int32), torch.int64),
        (np.zeros((2, 0), np.int64), torch.int32),
        (random.integers(0, 99, (5, 6), np.int32).T[::2], torch.int32),
        (random.integers(0, 99, (2, 3, 5)), torch.int32),
        (np.zeros(0, np.int64), torch.int64),
    ]
    tensors = arrays.upload(TARGET, *((on_host(values), dtype) for values, dtype in wanted))
    for tensor, (values, dtype) in zip(tensors, wanted, strict=True):
        assert (tensor.dtype, tensor.device, tensor.shape) == (dtype, TARGET, values.shape)
        assert tensor.tolist() == values.tolist()
        assert tensor.is_contiguous()
        assert tensor.data_ptr() % 16 == 0
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1


def test_host_arrays_are_copied_and_device_ones_borrowed():
    values, there = np.arange(3, dtype=np.int32), resident([4, 5])
    borrowed, absent, copied = arrays.upload(
        TARGET,
        (arrays.Array(None, there, there.shape), torch.int32),
        (None, torch.bool),
        (on_host(values), torch.int32),
    )
    values[:] = -1
    assert borrowed is there
    assert absent is None
    assert copied.tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_empty_array_arrives_alone(dtype):
    tensor = on_host(np.zeros(0, np.int64)).on(TARGET, dtype)
    assert (tensor.shape, tensor.dtype) == ((0,), dtype)


@pytest.mark.parametrize(("wild", "narrowed"), [(2**32 + 1, 2**31 - 1), (-(2**32), -(2**31))])
def test_narrowing_saturates(wild, narrowed):
    assert on_host(np.array([7, wild])).on(TARGET, torch.int32).tolist() == [7, narrowed]


@pytest.mark.parametrize("kv_lens_on_host", [True, False])
@pytest.mark.parametrize(
    "query_start",
    [(torch.arange(257) << 24).int(), torch.tensor([0, 2**63 - 1, -2, 0])],
    ids=["int32", "int64"],
)
def test_query_start_that_wraps_around_is_refused(as_if_on_device, query_start, kv_lens_on_host):
    kv_lens = [0] * (len(query_start) - 1)
    metadata = AttentionMetadata(query_start, kv_lens if kv_lens_on_host else resident(kv_lens), [[0]] * len(kv_lens))
    with pytest.raises(ValueError, match="must not decrease"):
        make_step(metadata, make_spec(), PAGE_SIZE, TARGET, None)


@st.composite
def requests(draw):
    """Each one's new tokens, keys and row of the table."""
    width = draw(st.integers(0, 4))
    row = st.lists(st.integers(-2, 30) | st.just(2**31 - 1), min_size=width, max_size=width)
    return draw(st.lists(st.tuples(st.integers(0, 5), st.integers(0, width * PAGE_SIZE), row), min_size=1, max_size=4))


@settings(max_examples=500, deadline=None)
@given(requests(), st.none() | st.integers(1, 9), st.sampled_from([torch.int32, torch.int64]), st.booleans())
def test_only_the_pages_in_use_are_checked_and_counted(batch, window, dtype, transposed):
    q_lens, kv_lens, rows = zip(*batch, strict=True)
    table = torch.tensor(rows, dtype=dtype)
    metadata = AttentionMetadata(np.cumsum([0, *q_lens]), kv_lens, table.T.contiguous().T if transposed else table)
    used = [
        (request, key // PAGE_SIZE)
        for request, (q_len, kv_len, _) in enumerate(batch)
        for key in range(kv_len)
        if q_len and (window is None or kv_len - q_len - key < window)
    ]
    arguments = metadata, make_spec(window=window), PAGE_SIZE, TARGET, None
    if bad := [(request, column) for request, column in used if rows[request][column] < 0]:
        with pytest.raises(ValueError, match=rf"block_table\[{bad[0][0]}\]\[{bad[0][1]}\] must be a page id"):
            make_step(*arguments)
    else:
        highest = max((rows[request][column] for request, column in used), default=-1)
        assert make_step(*arguments).pages_needed == highest + 1
