"""The online softmax (arXiv 1805.02867), in base 2. The Triton and the Gluon kernels share it.

A row's state is an `offset` and a `total`: its denominator so far is `total * 2^offset`. Scores stay
unscaled for as long as possible. `unit` converts them to base-2 logits, inside one fused multiply-add.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import Sinks, load_sinks

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
NEVER = tl.constexpr(-math.inf)  # NaN can have no such name: Triton would take it for a global that had changed

# A fused `score * unit - offset` keeps the rounding error of `offset`. Past this size that error exceeds 1,
# and could soon overflow the exponential. There `unit` gives way to a power of two, whose products are
# exact. Neighbouring float32 scores are then over a logit apart, so no meaningful weight changes.
_HUGE = tl.constexpr(2.0**24)
# Weights that may reach 2^8 before a row's offset moves leave few tiles to rescale (FlashAttention-4's idea).
SLACK = tl.constexpr(8)


class State(NamedTuple):
    """Attention so far: the weighted values `[rows, dim]`, and each row's offset and total."""

    weighted: tl.tensor
    offset: tl.tensor
    total: tl.tensor


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> State:
    return State(tl.zeros([ROWS, WIDTH], tl.float32), tl.full([ROWS], NEVER, tl.float32), tl.zeros([ROWS], tl.float32))


@triton.jit
def cap_scores(scores: tl.tensor, scale: tl.tensor, CAP: tl.constexpr, PRECISE: tl.constexpr) -> tl.tensor:
    """`tanh(scores * scale / CAP)`. The precision that GPUs promise for their own is too little, times the cap."""
    power = tl.exp2(scores * (scale * (2.0 * LOG2_E / CAP)))
    if not PRECISE and CAP <= 256.0:
        root = tl.rsqrt(0.5 * power + 0.5)  # one instruction, where a division is five
        tanh = 1.0 - root * root
    else:  # near 0 that subtraction cancels, which a large cap would magnify
        x = scores * (scale / CAP)
        square = x * x
        series = x + x * square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0)))
        tanh = tl.where(square < 0.04, series, 1.0 - 2.0 / (power + 1.0))
    return tanh


@triton.jit
def advance(
    top: tl.tensor, unit: tl.tensor, offset: tl.tensor, ALLOWED: tl.constexpr = 0
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Take in each row's top score in a new tile. Return `(slope, base, fade, offset)`.

    The tile's weights are then `exp2(score * slope - base)`, and what came before is multiplied by `fade`.
    A row's offset stays where it is unless a weight would exceed `2^ALLOWED`.
    """
    exact_unit = round_up(unit)
    new_offset = tl.maximum(offset, top * tl.where(tl.abs(top * unit) < _HUGE, unit, exact_unit))
    if ALLOWED:
        new_offset = tl.where(new_offset - offset > ALLOWED, new_offset, offset)
    base = or_zero(new_offset)
    return tl.where(tl.abs(base) < _HUGE, unit, exact_unit), base, tl.exp2(offset - base), new_offset


@triton.jit
def settle(offset: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """After the last `advance`: undo the change of unit, if there was one."""
    return tl.where(tl.abs(offset) < _HUGE, offset, offset * (unit / round_up(unit)))


@triton.jit
def finish(offset: tl.tensor, total: tl.tensor, sinks: Sinks, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The factor that normalises the weighted values, and the natural LSE. An empty row gives 0 and -inf."""
    fade = 1.0
    if sinks is not None:
        # Dividing, where multiplying would do, keeps this from being fused into the subtraction below.
        sink = load_sinks(sinks, head) / LN_2
        base = or_zero(tl.maximum(offset, sink))
        fade = tl.exp2(offset - base)
        total = total * fade + tl.exp2(sink - base)
        offset = base
    return tl.where(total == 0.0, 0.0, fade / total), (offset + tl.log2(total)) * LN_2


@triton.jit
def combine(a: State, b: State) -> State:
    """Of the same rows over disjoint keys."""
    offset = tl.maximum(a.offset, b.offset)
    return add(faded(a, offset), faded(b, offset))


@triton.jit
def combine_rows(state: State) -> State:
    """Every row becomes the combination of them all."""
    state = faded(state, tl.max(state.offset, 0, keep_dims=True).broadcast_to(state.offset.shape))
    weighted = tl.sum(state.weighted, 0, keep_dims=True).broadcast_to(state.weighted.shape)
    return State(weighted, state.offset, tl.sum(state.total, 0, keep_dims=True).broadcast_to(state.total.shape))


@triton.jit
def faded(state: State, offset: tl.tensor) -> State:
    """The same state, against an offset that is no lower."""
    fade = tl.exp2(state.offset - or_zero(offset))
    return State(state.weighted * fade[:, None], offset, state.total * fade)


@triton.jit
def add(a: State, b: State) -> State:
    """Of two states with the same offset."""
    return State(a.weighted + b.weighted, a.offset, a.total + b.total)


@triton.jit
def or_zero(offset: tl.tensor) -> tl.tensor:
    """An offset that is safe to subtract from -inf."""
    return tl.where(offset == NEVER, 0.0, offset)


@triton.jit
def round_up(x: tl.tensor) -> tl.tensor:
    """To a power of two."""
    return ((x.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
