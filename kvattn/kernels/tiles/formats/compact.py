"""Tiles in a compact format. Its own file packs and unpacks codes, which count from 0, and this one does the rest.

The products take levels, and never a key or a value. A key's step multiplies its scores, and a value's its weights.
A rotation is applied to the queries and undone on the sums, so once for each row.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import Pages, load_rows, slot_starts, store_rows
from kvattn.kernels.tiles import fp8
from kvattn.kernels.tiles.formats import hadamard, int8, k6v4, planes

KEYS, VALUES = tl.constexpr(0), tl.constexpr(1)
GAIN = tl.constexpr(512.0)  # what `levels` leaves out
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it makes the adder round to a whole number, in the sum's low bits


class Heads(NamedTuple):
    """A tile's keys, or its values."""

    codes: tl.tuple  # see `planes.py`
    step: tl.tensor


@triton.jit
def fit_queries(q: tl.tensor, scale: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if V.rotated:
        q = hadamard.rotate(q.to(tl.float32))
    if not V.fp32 and q.dtype != tl.float16:
        q, size = fp8.fit_queries(q)
        scale *= size
    return q, scale * GAIN


@triton.jit
def load(
    rows: Pages, page: tl.tensor, row: tl.tensor, head: tl.tensor, present: tl.tensor, V: tl.constexpr
) -> tuple[Heads, Heads]:
    starts = slot_starts(rows, page, row, head)
    return _load_keys(starts, present, V, rows.aligned), _load_values(starts, present, V, rows.aligned)


@triton.jit
def products(q: tl.tensor, k: Heads, V: tl.constexpr) -> tl.tensor:
    operands = _operands(k, q.shape[0], V, KEYS)
    queries, sums = planes.split(q, len(operands)), tl.zeros([q.shape[0], k.step.shape[0]], tl.float32)
    for i in tl.static_range(len(operands)):
        sums = tl.dot(queries[i], tl.trans(operands[i]), sums, input_precision="ieee")
    return sums * k.step[None, :]


@triton.jit
def lift(scores: tl.tensor, unit: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Add each value's step to its scores, as a power of two. `unit` is a column, and `step` a row.

    A weight times its step must fit float16, so the largest of those is to be about 1, not the largest weight.
    The floor keeps the weights' total within float32.
    """
    exponent = tl.maximum((step.to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127, -90)
    return scores + exponent.to(tl.float32) * (1.0 / unit)


@triton.jit
def add_values(sums: tl.tensor, fade: tl.tensor, weights: tl.tensor, v: Heads, V: tl.constexpr) -> tl.tensor:
    operands = _operands(v, sums.shape[0], V, VALUES)
    weights = (weights * v.step[None, :]).to(operands[0].dtype)
    before, after = planes.split(sums, len(operands)), ()
    for i in tl.static_range(len(operands)):
        after = after + (tl.dot(weights, operands[i], before[i] * fade[:, None], input_precision="ieee"),)  # type: ignore[assignment]
    return planes.join(after)


@triton.jit
def restore(sums: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return (hadamard.restore(sums) if V.rotated else sums) * GAIN


@triton.jit
def read_keys(starts: tl.tensor, live: tl.tensor, V: tl.constexpr) -> tl.tensor:
    k = _load_keys(starts, live, V, False)
    return restore(_levels(planes.join(k.codes), V, KEYS).to(tl.float32), V) * k.step[:, None]


@triton.constexpr_function
def byte_planes(v: tl.constexpr, side: int) -> int:
    """A head's codes lie in so many runs of bytes. The same stretch of each gives one stretch of channels."""
    return 3 if (v.compact.name, side) == ("k6v4", KEYS.value) else 1


@triton.jit
def unpack(packed: tl.tuple, V: tl.constexpr, SIDE: tl.constexpr) -> tl.tuple:
    """From such stretches to planes of codes."""
    if V.compact.name == "int8":
        codes = int8.unpack(packed[0], V)
    elif SIDE == KEYS:
        codes = k6v4.unpack_keys(packed[0], packed[1], packed[2], V)
    else:
        codes = k6v4.unpack_values(packed[0], V)
    return codes


@triton.jit
def levels(
    codes: tl.tensor, DTYPE: tl.constexpr, V: tl.constexpr, SIDE: tl.constexpr, TIMES: tl.constexpr = 1
) -> tl.tensor:
    """Divided by `GAIN`, and exact, from codes that come multiplied by `TIMES`.

    A byte's bits are a 16-bit float that is so many of the smallest, so two levels take one multiply-add.
    """
    SMALLEST: tl.constexpr = 2.0**-24 if DTYPE == tl.float16 else 2.0**-133
    return planes.widen(codes, V).to(DTYPE, bitcast=True) * (1 / (SMALLEST * GAIN * TIMES)) - _centre(V, SIDE) / GAIN


@triton.jit
def value_levels(words: tl.tensor, DTYPE: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """From a value's bytes, as uint16, to planes."""
    if V.compact.name == "int8":
        codes = int8.unpack_words(words, V)
        found = levels(codes[0], DTYPE, V, VALUES), levels(codes[1], DTYPE, V, VALUES)
    else:  # a high nibble needs no shift
        found = ()  # type: ignore[assignment]
        for plane in tl.static_range(4):
            codes = planes.field(words, plane // 2 * 8, 15 << plane % 2 * 4, 0, V)
            found = found + (levels(codes, DTYPE, V, VALUES, 1 << plane % 2 * 4),)  # type: ignore[assignment]
    return found


@triton.jit
def store(starts: tl.tensor, live: tl.tensor, k: tl.tensor, v: tl.tensor, V: tl.constexpr) -> None:
    """Whole rows, from whole heads whose padding is zeros."""
    k, k_step = _round(k.to(tl.float32), V, KEYS)
    v, v_step = _round(v.to(tl.float32), V, VALUES)
    if V.compact.name == "int8":
        int8.store(starts, live, k, v, V)
    else:
        k6v4.store(starts, live, k, v, V)
    byte = tl.arange(0, 16)[None, :]
    word = tl.where(byte < 4, k_step, tl.where(byte < 8, v_step, 0.0)).to(tl.int32, bitcast=True)
    store_rows(starts + V.compact.steps_at, live, (word >> byte % 4 * 8).to(tl.uint8), 16)


@triton.jit
def _load_keys(starts: tl.tensor, present: tl.tensor, V: tl.constexpr, ALIGNED: tl.constexpr) -> Heads:
    if V.compact.name == "int8":
        codes = int8.load_keys(starts, present, V)
    else:
        codes = k6v4.load_keys(starts, present, V)
    return Heads(codes, _load_step(starts + V.compact.steps_at, present, ALIGNED))


@triton.jit
def _load_values(starts: tl.tensor, present: tl.tensor, V: tl.constexpr, ALIGNED: tl.constexpr) -> Heads:
    if V.compact.name == "int8":
        codes = int8.load_values(starts + V.compact.values_at, present, V, ALIGNED)
    else:
        codes = k6v4.load_values(starts + V.compact.values_at, present, V, ALIGNED)
    return Heads(codes, _load_step(starts + (V.compact.steps_at + 4), present, ALIGNED))


@triton.jit
def _load_step(at: tl.tensor, present: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    if ALIGNED:
        step = tl.load(at.to(tl.pointer_type(tl.float32)), present, other=0.0)
    else:
        shifted = load_rows(at, present, 4, 4).to(tl.int32) << 8 * tl.arange(0, 4)[None, :]
        step = tl.sum(shifted, 1).to(tl.float32, bitcast=True)
    return step


@triton.jit
def _operands(heads: Heads, ROWS: tl.constexpr, V: tl.constexpr, SIDE: tl.constexpr) -> tl.tuple:
    """A low tile's products read registers, a plane at a time. A taller one's want a single operand."""
    if ROWS == 16 and not V.fp32:
        operands = [_levels(codes, V, SIDE) for codes in heads.codes]
    else:
        operands = (_levels(planes.join(heads.codes), V, SIDE),)  # type: ignore[assignment]
    return operands


@triton.jit
def _levels(codes: tl.tensor, V: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    return levels(codes, tl.float16, V, SIDE).to(tl.float32 if V.fp32 else tl.float16)


@triton.jit
def _round(heads: tl.tensor, V: tl.constexpr, SIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Codes, and a column of steps."""
    TOP: tl.constexpr = V.compact.tops[SIDE]
    if V.rotated:
        heads = hadamard.rotate(heads)
    # Compared as integers, NaN is the largest.
    largest = tl.max(heads.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True).to(tl.float32, bitcast=True)
    step = tl.div_rn(largest, TOP)
    scaled = tl.where((step > 0) & (step < float("inf")), tl.div_rn(heads, step), 0.0)
    scaled = tl.minimum(tl.maximum(scaled, -TOP), TOP)
    CENTRE: tl.constexpr = _centre(V, SIDE)
    # A centre that is a whole number joins the rounder, since a sum of its own would round the level once more.
    rounded = scaled + (CENTRE + _ROUNDER) if CENTRE % 1 == 0 else scaled + CENTRE + _ROUNDER
    return rounded.to(tl.int32, bitcast=True).to(tl.uint8), step


@triton.constexpr_function
def _centre(v: tl.constexpr, side: int) -> float:
    """The code of level 0. Whole levels leave the lowest code unused."""
    top = v.compact.tops[side]
    return top + 1 if top % 1 == 0 else top
