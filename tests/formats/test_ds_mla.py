"""`fp8_ds_mla`, whose bytes are vLLM's."""

import math
import struct

import pytest
import torch

from kvattn import AttentionBackend, AttentionMetadata, PagedKVCache, Rotary
from tests.support import format_oracle
from tests.support.harness import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    GPU,
    MIXED,
    Batch,
    assert_close,
    make_batch,
    make_spec,
    randn,
)


def ds_mla(dtype=BF16, **options):
    return make_spec((4, 1), 576, dtype, value_dim=512, latent=True, scale=0.03, kv_format="fp8_ds_mla", **options)


def wrapped(provider, spec, skip=0):
    rows = torch.zeros(8, 16, 1, 672, dtype=torch.uint8, device=DEVICE)[..., skip : skip + 656]
    return AttentionBackend.from_cache(spec, PagedKVCache.wrap_rows(spec, [rows]), provider), rows


def test_each_group_gets_the_least_power_of_two_that_holds_it(provider):
    backend, rows = wrapped(provider, ds_mla())
    k = torch.zeros(1, 1, 576, dtype=BF16, device=DEVICE)
    k[0, 0, [0, 1, 128, 129, 256, 512, 575]] = k.new_tensor([448, -1.6, 450, 3, 0.5, 1, -2])
    backend.write(0, k, None, slot_mapping=[0])
    want = bytearray(512) + struct.pack("<4f", 1, 2, 2**-9, 2**-13) + b"\x80\x3f" + bytes(124) + b"\x00\xc0"
    want[0], want[1], want[128], want[129], want[256] = 0x7E, 0xBD, 0x76, 0x3C, 0x78
    assert (backend.spec.row_bytes, bytes(rows[0, 0, 0].tolist())) == (656, want)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_any_bytes_are_read_as_documented(provider, seeded, dtype):
    """Other writers' scales are no powers of two."""
    backend, rows = wrapped(provider, ds_mla(dtype))
    codes = torch.randint(0, 0x7F, (512,)) | torch.randint(0, 2, (512,)) << 7
    row = (
        bytes(codes.tolist()) + struct.pack("<4f", 0.011, 0.3, 1e-3, 0.07) + bytes(randn(64).view(torch.uint8).tolist())
    )
    rows[2, 0, 0] = torch.tensor(list(row), dtype=torch.uint8)
    k, v = (x.to(DEVICE) for x in format_oracle.parse(backend.spec, row))
    for got, want in zip(backend.cache.read(0, [32]), (k, v), strict=True):
        torch.testing.assert_close(got[0, 0], want.float())
    q = randn(1, 4, 576, dtype=dtype)
    out, lse = backend.attend(0, q, backend.plan(AttentionMetadata([0, 1], [1], [[2]])), return_lse=True)
    assert_close(out[0], v.expand(4, -1), dtype)
    assert_close(lse, q.double() @ k * 0.03, dtype)


@pytest.mark.parametrize("turned", [64, 96])
def test_attention_is_over_what_is_read(provider, turned):
    spec = ds_mla(rotary=Rotary(1e4, 1 << 16, dim=turned, interleaved=True))
    batch = make_batch(provider, MIXED if GPU else [(1, 70), (6, 20)], spec)
    batch.forward_and_check(return_lse=False)
    batch.forward_and_check(return_lse=False, picked=batch.random_picks(24))


def test_rows_need_only_start_on_four_bytes(provider):
    Batch(wrapped(provider, ds_mla(), skip=4)[0], [(2, 30)]).forward_and_check(return_lse=False)
    with pytest.raises(ValueError, match=r"start on whole torch\.float32"):
        wrapped(provider, ds_mla(), skip=2)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_key_that_is_not_finite_stays_so(provider, bad):
    backend, _ = wrapped(provider, ds_mla())
    k = torch.ones(1, 1, 576, dtype=BF16, device=DEVICE)
    k[..., 130] = bad
    backend.write(0, k, None, slot_mapping=[0])
    read = backend.cache.read(0, [0])[0][0, 0]
    assert not read[130].isfinite() and (read[:128] == 1).all() and (read[256:] == 1).all()
