"""Unpacking codes, which on an NVIDIA GPU is assembly that takes several at once. None may touch its neighbour."""

from dataclasses import dataclass

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from kvattn.kernels.runtime import gpu, launch
from kvattn.kernels.runtime.overlap import await_inputs
from kvattn.kernels.tiles.formats import planes
from tests.support.harness import DEVICE


@dataclass(frozen=True)
class Case:
    cuda: bool
    overlap: bool
    shift: int
    mask: int
    count: int


@triton.jit
def unpack(words, onto, out, V: tl.constexpr):
    await_inputs(V.overlap)
    at = tl.arange(0, V.count)
    bits = planes.field(tl.load(words + at), V.shift, V.mask, tl.load(onto + at), V)
    tl.store(out + at, planes.widen(bits, V).to(tl.int32))


@pytest.mark.parametrize("count", [16, 4096], ids=["one to a thread", "many"])
@pytest.mark.parametrize(
    ("dtype", "shift", "mask"),
    [(torch.uint8, *field) for field in ((0, 0xFF), (0, 63), (2, 0x30), (6, 3))]
    + [(torch.uint16, *field) for field in ((0, 0xFFFF), (4, 15), (8, 0xFF), (12, 15))],
)
def test_each_word_gives_its_own_field(dtype, shift, mask, count):
    card = gpu.find(torch.device(DEVICE))
    words, onto = torch.randint(torch.iinfo(dtype).max + 1, (2, count), generator=torch.Generator().manual_seed(0))
    out = torch.zeros(count, dtype=torch.int32, device=DEVICE)
    given = (x.to(dtype).to(DEVICE) for x in (words, onto))
    case = Case(card.backend == "cuda", card.at_least(90), shift, mask, count)
    launch.launch(unpack, card, (1, 1, 1), launch.Options(), *given, out, case)
    assert out.tolist() == ((words >> shift & mask) ^ onto).tolist()
