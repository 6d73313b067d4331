"""What the Gluon kernel assumes of the hardware, beyond what is documented."""

import pytest
import torch

from tests.support.harness import HOPPER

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
