"""The radix select, beside a stable sort. On an NVIDIA GPU its tallies are assembly."""

from dataclasses import dataclass

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from kvattn.kernels.runtime import gpu, launch
from kvattn.kernels.runtime.overlap import await_inputs
from kvattn.kernels.tiles import ranking
from tests.support.harness import DEVICE

CHUNK = 1024


@dataclass(frozen=True)
class Case:
    cuda: bool
    overlap: bool
    signed: bool
    chunk: int = CHUNK


@triton.jit
def list_greatest(keys, count, wanted, out, V: tl.constexpr):
    await_inputs(V.overlap)
    place, listed = tl.arange(0, V.chunk), 0
    cut = ranking.find_cut(ranking.reserve_bins(V), tl.load(keys + place), keys, count, wanted, V, V.signed)
    for start in range(0, count, V.chunk):
        kept, cut = ranking.keep(tl.load(keys + start + place), cut, V)
        before, total = ranking.number(kept, V)
        ranking.scatter(out + listed + before, start + place, kept, V)
        listed += total


RANGES = {
    "every sign": (-(2**31), 2**31),
    "none negative": (0, 2**31),
    "apart only in the last digit": (10**9, 10**9 + 900),
    "either side of a digit's end": (2**21 - 3, 2**21 + 3),
    "the least": (-(2**31), 2 - 2**31),
    "the greatest": (2**31 - 2, 2**31),
    "all zero": (0, 1),
}


@pytest.mark.parametrize("wanted", [1, 700, 3 * CHUNK - 1])
@pytest.mark.parametrize("name", RANGES)
def test_the_greatest_are_listed_in_order_and_ties_go_to_the_earlier(name, wanted):
    card, (low, high) = gpu.find(torch.device(DEVICE)), RANGES[name]
    keys = torch.randint(low, high, (3 * CHUNK,), generator=torch.Generator().manual_seed(wanted)).int()
    out = torch.full((len(keys),), -1, dtype=torch.int32, device=DEVICE)
    case = Case(card.backend == "cuda", card.at_least(90), signed=low < 0)
    launch.launch(list_greatest, card, (1, 1, 1), launch.Options(), keys.to(DEVICE), len(keys), wanted, out, case)
    best = keys.sort(descending=True, stable=True).indices[:wanted]
    assert out.tolist() == sorted(best.tolist()) + [-1] * (len(keys) - wanted)
