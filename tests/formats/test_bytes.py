"""What a write leaves in a row. Pages outlive a process, so these bytes may never change."""

import hashlib
import math

import pytest
import torch

from kvattn import AttentionBackend, PagedKVCache, Rotary
from tests.support import format_oracle, oracle
from tests.support.harness import BF16, DEVICE, E4M3, E5M2, FP16, FP32, assert_same_bits, make_spec, randn

pytestmark = pytest.mark.usefixtures("seeded")
each_format = pytest.mark.parametrize("kv_format", ["int8", "k6v4"])


def written(provider, spec, k, v, **options):
    """The rows `[tokens, kv_heads, row_bytes]` that these tokens leave in dirty memory, and what they read as."""
    rows = torch.full((len(k), 1, spec.num_kv_heads, spec.row_bytes), 255, dtype=torch.uint8, device=DEVICE)
    backend = AttentionBackend.from_cache(spec, PagedKVCache.wrap_rows(spec, [rows]), provider)
    backend.write(0, k, v, slot_mapping=range(len(k)), **options)
    return rows[:, 0].cpu(), backend.cache.read(0, range(len(k)))


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, [256, 512, 1024]),
        ({"dtype": FP32}, [512, 1024, 2048]),
        ({"kv_dtype": E4M3}, [128, 256, 512]),
        ({"kv_format": "int8"}, [144, 272, 528]),
        ({"kv_format": "k6v4"}, [96, 176, 336]),
    ],
)
def test_row_bytes(options, sizes):
    assert [make_spec(dim=dim, **options).row_bytes for dim in (64, 128, 256)] == sizes


@pytest.mark.parametrize(
    ("kv_format", "dims", "digest"),
    [
        ("int8", (128, 128), "1df7a580a7297834"),
        ("int8", (24, 5), "a67cc1d7a4b22816"),
        ("k6v4", (128, 128), "bf42f2ae67f52b2d"),
        ("k6v4", (64, 256), "cd63fe121041ae22"),
    ],
)
def test_bytes_are_pinned_and_as_documented(provider, kv_format, dims, digest):
    spec = make_spec((3, 3), dims[0], value_dim=dims[1], kv_format=kv_format)
    k, v = (((torch.arange(6 * dim) ** 2 * 7 + dim) % 251 / 16 - 8).view(2, 3, dim).to(DEVICE, BF16) for dim in dims)
    rows, read = written(provider, spec, k, v)
    format_oracle.check_rounded(kv_format, read, (k, v))
    for row, *heads in zip(*(x.flatten(0, 1).cpu() for x in (rows, *read)), strict=True):
        for got, want in zip(heads, format_oracle.parse(spec, bytes(row.tolist())), strict=True):
            torch.testing.assert_close(got.double(), want, atol=1e-5, rtol=0)
    assert hashlib.sha256(bytes(rows.flatten().tolist())).hexdigest()[:16] == digest


@pytest.mark.parametrize("options", [{}, {"dtype": FP16}, {"dtype": FP32}, {"kv_dtype": E4M3}, {"kv_dtype": E5M2}])
def test_a_row_of_floats_is_the_key_and_then_the_value(options):
    spec = make_spec(dim=32, value_dim=16, **options)
    k, v = randn(3, 2, 32, dtype=spec.dtype), randn(3, 2, 16, dtype=spec.dtype)
    rows, read = written("torch", spec, k, v)
    stored = torch.cat([k, v], -1).to(spec.kv_dtype)
    assert_same_bits(rows, stored.cpu().view(torch.uint8))
    assert_same_bits(torch.cat(read, -1), stored.float())


def test_int8_rounds_and_does_not_cut(provider):
    head = torch.tensor([[[127, 1.6, -1.6, 0.4, 0.5, 1.5]]], device=DEVICE)
    for read in written(provider, make_spec((1, 1), 6, FP32, kv_format="int8"), head, head)[1]:
        assert read.flatten().tolist() == [127, 2, -2, 0, 0, 2]


@each_format
def test_zeros_constants_and_extremes_read_back_and_nan_stays_nan(provider, kv_format):
    heads = randn(1, 7, 64)
    heads[0, 0], heads[0, 1], heads[0, 4, 9], heads[0, 5, 9] = 0, 3, math.nan, math.inf
    heads[0, 2] *= 1e30
    heads[0, 3] *= 1e-30
    _, read = written(provider, make_spec((7, 7), kv_format=kv_format), heads, heads)
    finite = [0, 1, 2, 3, 6]
    format_oracle.check_rounded(kv_format, [x[:, finite] for x in read], [heads[:, finite]] * 2)
    for x in read:
        assert not x[0, 0].any()
        assert not x[0, 4:6].isfinite().any()
        assert (x[0, 1] - 3).norm() < 0.1 * 3 * 8  # unflipped, all of it would be in one channel


@pytest.mark.parametrize(("kv_format", "bounds"), [("int8", (0.0065, 0.0065)), ("k6v4", (0.025, 0.105))])
def test_error_on_gaussian_heads(kv_format, bounds):
    heads = randn(500, 2, 64)
    for read, bound in zip(written("torch", make_spec(kv_format=kv_format), heads, heads)[1], bounds, strict=True):
        assert (read - heads).norm() < bound * heads.float().norm()


@pytest.mark.parametrize(
    ("kv_format", "dim", "rotary"),
    [
        ("k6v4", 64, {}),
        ("k6v4", 128, {"dim": 48, "interleaved": True}),
        ("int8", 96, {}),
        ("int8", 80, {"dim": 20}),
    ],
)
def test_keys_are_rotated_before_they_are_rounded(provider, kv_format, dim, rotary):
    spec = make_spec((3, 3), dim, kv_format=kv_format, rotary=Rotary(1e4, 999, **rotary))
    # What lies between the heads is NaN, and a kernel's tile is wider than a head of 96.
    k, v = (torch.cat([randn(2, 3, dim), randn(2, 3, 32) * math.nan], -1)[..., :dim] for _ in "kv")
    _, read = written(provider, spec, k, v, positions=[5, 900])
    format_oracle.check_rounded(kv_format, read, (oracle.rotate(k, [5, 900], 1e4, **rotary), v))
