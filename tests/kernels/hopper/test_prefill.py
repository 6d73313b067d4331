"""The Gluon prefill kernel's tightest variants, and what it assumes of the hardware beyond what is documented."""

import pytest
import torch

from tests.support.harness import E4M3, HOPPER, make_batch, make_spec, per_head

if not HOPPER:
    pytest.skip("needs a Hopper GPU", allow_module_level=True)

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvattn.kernels.hopper.registers import rough_tanh


@gluon.jit
def tanh_in_place(data):
    at = data + gl.program_id(0) * 1024 + gl.arange(0, 1024, gl.BlockedLayout([8], [32], [4], [0]))
    gl.store(at, rough_tanh(gl.load(at)))


@pytest.mark.parametrize("sign", [1, -1])
def test_rough_tanh_is_within_1e_5(sign):
    """On every float32 from 2^-8 to 32. Below that, the documented precision is enough."""
    x = sign * torch.arange(0x3B800000, 0x42000000, dtype=torch.int32, device="cuda").view(torch.float32)
    want = x.tanh()
    tanh_in_place[(len(x) // 1024,)](x)
    assert (x - want).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("spec", "sight"),
    [
        (make_spec((7, 1), 192, value_dim=128), None),
        (make_spec((7, 1), 192, value_dim=128, kv_dtype=E4M3), "parents"),
        (make_spec((8, 2), 256, kv_dtype=E4M3, soft_cap=5.0), None),
        (make_spec((8, 2), 256, window=300), "mask"),
        (make_spec((8, 2), 128, kv_dtype=E4M3, soft_cap=5.0), None),
    ],
)
def test_each_program_takes_many_pieces_in_the_tightest_variants(spec, sight):
    batch = make_batch("hopper", [(300 + 7 * index, 900 + 31 * index) for index in range(24)] + [(1, 700)], spec)
    options = {sight: getattr(batch, f"random_{sight}")(), "alibi_slopes": per_head(spec)[1]} if sight else {}
    batch.attend_and_check(**options)
