"""Rotary embedding, from exact integer phases (`kvattn.rotary.Turns` has the formula) or from a caller's table."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvattn.common.checks import is_aligned
from kvattn.kernels.runtime.launch import Stride
from kvattn.kernels.runtime.views import Pointer, load_rows

_RADIANS = tl.constexpr(2 * math.pi / 2**32)


@dataclass(frozen=True)
class Pairing:
    """Which channels rotate, and with whom. Kernels call it `P`; None means no rotary."""

    dim: int
    interleaved: bool
    tabled: bool = False  # the angles come from a `CosSin`, not a `Rotation`

    @property
    def pairs(self) -> int:
        return self.dim // 2

    @property
    def width(self) -> int:
        return triton.next_power_of_2(self.pairs)


class Rotation(NamedTuple):
    data: Pointer  # `Turns.steps`
    gain: float
    aligned: bool = True


class CosSin(NamedTuple):
    """`[positions, pairing.dim]`: cosines, then sines."""

    data: Pointer
    row_stride: Stride
    positions: int
    aligned: bool

    @classmethod
    def of(cls, x: torch.Tensor) -> "CosSin":
        return cls(x, x.stride(0), x.shape[0], is_aligned(x))


class Pairs(NamedTuple):
    """Some heads as `[heads, P.width]` twice. One thread holds both channels of a pair, and so one angle serves two."""

    first: tl.tensor
    second: tl.tensor


@triton.jit
def load_pairs(starts: tl.tensor, live: tl.tensor, P: tl.constexpr) -> Pairs:
    if P.interleaved:
        rows = load_rows(starts, live, P.dim, 2 * P.width)
        first, second = tl.split(tl.reshape(rows, [rows.shape[0], P.width, 2]))
    else:
        first = load_rows(starts, live, P.pairs, P.width)
        second = load_rows(starts + P.pairs, live, P.pairs, P.width)
    return Pairs(first, second)


@triton.jit
def cos_sin(angles: Rotation, position: tl.tensor, V: tl.constexpr, P: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """float32 `[1, P.width]` each, from a `Rotation` or a `CosSin`. A position that the table lacks gives NaN."""
    pair = tl.arange(0, P.width)[None, :]
    if P.tabled:
        at = angles.data + position.to(tl.int64) * angles.row_stride + pair  # type: ignore[attr-defined]
        listed = (position >= 0) & (position < angles.positions) & (pair < P.pairs)  # type: ignore[attr-defined]
        cos = tl.where(listed, tl.load(at, listed).to(tl.float32), float("nan"))
        sin = tl.load(at + P.pairs, listed, other=0.0).to(tl.float32)
    else:
        steps = tl.load(angles.data + (2 * pair + 1 if P.interleaved else P.pairs + pair), pair < P.pairs, other=0)
        cos, sin = cos_sin_by(steps, position, angles.gain, V)
    return cos, sin


@triton.jit
def cos_sin_by(steps: tl.tensor, position: tl.tensor, gain: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    angle = ((steps * position.to(tl.int64)) >> 32).to(tl.int32).to(tl.float32) * _RADIANS
    if V.cuda:  # from -pi to pi, where these angles lie, the one-instruction versions are within 5e-7
        cos = tl.inline_asm_elementwise("cos.approx.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
        sin = tl.inline_asm_elementwise("sin.approx.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
    else:
        cos, sin = tl.cos(angle), tl.sin(angle)
    return cos * gain, sin * gain


@triton.jit
def rotate(pairs: Pairs, turn: tl.tuple) -> Pairs:
    """In float32."""
    first, second = pairs.first.to(tl.float32), pairs.second.to(tl.float32)
    cos, sin = turn
    return Pairs(first * cos - second * sin, second * cos + first * sin)
