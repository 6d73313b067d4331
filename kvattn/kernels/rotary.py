"""Rotary embedding from exact integer phases, with no table. `kvattn.rotary.Turns` has the formula."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.views import Pointer, load_rows

_RADIANS = tl.constexpr(2 * math.pi / 2**32)


@dataclass(frozen=True)
class Pairing:
    """Which channels rotate, and with whom. Kernels call it `P`; None means no rotary."""

    dim: int
    interleaved: bool


class Rotation(NamedTuple):
    steps: Pointer  # int64 [pairing.dim]
    gain: float


@triton.jit
def load_pairs(starts: tl.tensor, live: tl.tensor, V: tl.constexpr, P: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each channel of some heads, and its partner. With no rotation, a channel is its own partner."""
    own = load_rows(starts, live, V.head_dim, V.head_width)
    if P is None:
        partner = own
    elif P.interleaved:
        even, odd = tl.split(tl.reshape(own, [own.shape[0], V.head_width // 2, 2]))
        partner = tl.reshape(tl.join(odd, even), own.shape)
    else:
        HALF: tl.constexpr = P.dim // 2
        channel = tl.arange(0, V.head_width)[None, :]
        second = tl.load(starts[:, None] + HALF + channel, live[:, None] & (channel < HALF), other=0.0)
        first = tl.load(
            starts[:, None] - HALF + channel, live[:, None] & (channel >= HALF) & (channel < 2 * HALF), other=0.0
        )
        partner = tl.where(channel < HALF, second, first)
    return own, partner


@triton.jit
def cos_sin(rotation: Rotation, position: tl.tensor, V: tl.constexpr, P: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    channel = tl.arange(0, V.head_width)
    steps = tl.load(rotation.steps + channel, channel < P.dim, other=0)
    angle = ((steps * position.to(tl.int64)) >> 32).to(tl.int32).to(tl.float32) * _RADIANS
    if V.cuda:  # from -pi to pi, where these angles lie, the one-instruction versions are within 5e-7
        cos = tl.inline_asm_elementwise("cos.approx.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
        sin = tl.inline_asm_elementwise("sin.approx.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
    else:
        cos, sin = tl.cos(angle), tl.sin(angle)
    return cos * rotation.gain, sin * rotation.gain


@triton.jit
def rotate(pairs: tl.tuple, turn: tl.tuple, P: tl.constexpr) -> tl.tensor:
    """Rotate `[heads, channels]` in float32."""
    own, partner = pairs[0].to(tl.float32), pairs[1].to(tl.float32)
    rotated = own * turn[0][None, :] + partner * turn[1][None, :]
    if P.dim < own.shape[1]:
        rotated = tl.where(tl.arange(0, own.shape[1])[None, :] < P.dim, rotated, own)
    return rotated
