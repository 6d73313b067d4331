"""Rotary and the write to the cache."""

import math

import pytest
import torch

from kvattn import AttentionMetadata, Rotary
from tests.support.harness import (
    BF16,
    DEVICE,
    E4M3,
    E5M2,
    FP16,
    FP32,
    assert_same_bits,
    make_backend,
    make_batch,
    make_spec,
)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_write_by_slot_copies_bits_and_touches_nothing_else(provider, dtype):
    backend = make_backend(provider, make_spec((3, 3), 40, dtype, value_dim=24), num_pages=3, page_size=5)
    k, v = (
        torch.randint(256, (6, 3, dim * dtype.itemsize), dtype=torch.uint8, device=DEVICE).view(dtype)
        for dim in (40, 24)
    )
    backend.write(0, k, v, slot_mapping=[14, -1, 0, 7])  # the last two rows have no slot
    for pages, new in ((backend.cache.key(0), k), (backend.cache.value(0), v)):
        want = torch.zeros_like(pages).flatten(0, 1)
        want[[14, 0, 7]] = new[[0, 2, 3]]
        assert_same_bits(pages.flatten(0, 1), want)


def test_slot_mapping_in_a_plan_overrides_the_table_and_padding_is_never_stored(provider):
    backend = make_backend(provider, make_spec((1, 1)))
    k = torch.ones(4, 1, 64, dtype=BF16, device=DEVICE)
    backend.write(0, k, k, backend.plan(AttentionMetadata([0, 3], [3], [[0]], slot_mapping=[20, -1, 99, 50])))
    assert backend.cache.key(0).flatten(0, 1)[:, 0, 0].nonzero().flatten().tolist() == [20, 99]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dim", "rotated"), [(64, None), (128, 32), (80, 20), (96, None), (7, 2)])
def test_partial_and_interleaved_rotary(provider, dim, rotated, interleaved):
    spec = make_spec((6, 3), dim, FP32, rotary=Rotary(5e5, 1 << 24, dim=rotated, interleaved=interleaved))
    batch = make_batch(provider, [(3, 40), (1, 7)], spec)
    positions = torch.tensor([0, 1, 131071, (1 << 24) - 1])
    batch.backend.write(0, batch.k, batch.v, batch.backend.plan(batch.metadata(positions=positions)))
    batch.check_stored(positions)


def test_write_by_slot_rotates_as_a_plan_does(provider):
    planned, slotted = (make_batch(provider, [(5, 20)], make_spec(rotary=Rotary(1e4, 64))) for _ in range(2))
    planned.backend.write(0, planned.k, planned.v, planned.backend.plan(planned.metadata()))
    page, row = slotted.index(0, 15, 20)
    slotted.backend.write(
        0, slotted.k, slotted.v, slot_mapping=(page * 16 + row).int().to(DEVICE), positions=range(15, 20)
    )
    assert_same_bits(slotted.pages[0], planned.pages[0])


def test_many_wide_heads_are_split_over_programs(provider):
    make_batch(provider, [(1, 3)], make_spec((72, 24), 256, rotary=Rotary(1e4, 64))).forward_and_check()


@pytest.mark.parametrize("kv_dtype", [E4M3, E5M2])
@pytest.mark.parametrize("scale", [1.0, 0.37])
def test_fp8_rounds_every_fp16_value_as_torch_does(provider, kv_dtype, scale):
    backend = make_backend(provider, make_spec((16, 16), 256, FP16, kv_dtype=kv_dtype), num_pages=1)
    backend.cache.set_scales(0, scale, scale)
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=DEVICE).view(FP16).view(16, 16, 256)
    backend.write(0, values, values, slot_mapping=range(16))
    largest = torch.finfo(kv_dtype).max
    want = (values.float().cpu() / torch.tensor([scale])).clamp(-largest, largest).to(kv_dtype)
    torch.testing.assert_close(backend.cache.key(0)[0].float().cpu(), want.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kv_dtype", [E4M3, E5M2])
def test_fp8_reads_every_code_exactly(provider, kv_dtype):
    backend = make_backend(provider, make_spec((1, 1), 256, FP16, kv_dtype=kv_dtype), num_pages=1)
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(kv_dtype)
    backend.cache.value(0)[0, 0, 0] = codes
    out = backend.attend(
        0, torch.zeros(1, 1, 256, dtype=FP16, device=DEVICE), backend.plan(AttentionMetadata([0, 1], [1], [[0]]))
    )
    finite = codes.float().abs() < math.inf
    assert torch.equal(out[0, 0, finite], codes.half()[finite])
    assert not out[0, 0, ~finite].isfinite().any()
