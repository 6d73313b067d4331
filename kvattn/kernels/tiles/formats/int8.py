"""The codes of `kvattn.formats.int8`. Flipping a signed byte's top bit makes it count from 0, with level 0 at 128."""

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import load_rows, store_rows
from kvattn.kernels.tiles.formats import planes


@triton.jit
def load_keys(starts: tl.tensor, present: tl.tensor, V: tl.constexpr) -> tl.tuple:
    return unpack(load_rows(starts, present, V.compact.values_at, V.head_width), V)


@triton.jit
def unpack(signed: tl.tensor, V: tl.constexpr) -> tl.tuple:
    return (planes.field(signed, 0, 0xFF, 0x80, V),)


@triton.jit
def load_values(starts: tl.tensor, present: tl.tensor, V: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tuple:
    BYTES: tl.constexpr = V.compact.steps_at - V.compact.values_at
    if V.value_width == 16:  # half of it would not fill a matrix product
        codes = (load_rows(starts, present, BYTES, 16) ^ 0x80,)
    else:
        codes = unpack_words(planes.load_words(starts, present, BYTES // 2, V.value_width // 2, ALIGNED), V)
    return codes


@triton.jit
def unpack_words(words: tl.tensor, V: tl.constexpr) -> tl.tuple:
    words = planes.field(words, 0, 0xFFFF, 0x8080, V)
    return planes.field(words, 0, 0xFF, 0, V), planes.field(words, 8, 0xFF, 0, V)


@triton.jit
def store(starts: tl.tensor, live: tl.tensor, k: tl.tensor, v: tl.tensor, V: tl.constexpr) -> None:
    store_rows(starts, live, k ^ 0x80, V.compact.values_at)
    store_rows(starts + V.compact.values_at, live, v ^ 0x80, V.compact.steps_at - V.compact.values_at)
