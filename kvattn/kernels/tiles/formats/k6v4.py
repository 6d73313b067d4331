"""The codes of `kvattn.formats.k6v4`."""

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import load_rows, store_rows
from kvattn.kernels.tiles.formats import planes


@triton.jit
def load_keys(starts: tl.tensor, present: tl.tensor, V: tl.constexpr) -> tl.tuple:
    PLANE: tl.constexpr = V.head_dim // 4
    a = load_rows(starts, present, PLANE, PLANE)
    b = load_rows(starts + PLANE, present, PLANE, PLANE)
    c = load_rows(starts + 2 * PLANE, present, PLANE, PLANE)
    return unpack_keys(a, b, c, V)


@triton.jit
def unpack_keys(a: tl.tensor, b: tl.tensor, c: tl.tensor, V: tl.constexpr) -> tl.tuple:
    fourth = planes.field(a, 6, 0x03, planes.field(b, 4, 0x0C, planes.field(c, 2, 0x30, 0, V), V), V)
    return planes.field(a, 0, 63, 0, V), planes.field(b, 0, 63, 0, V), planes.field(c, 0, 63, 0, V), fourth


@triton.jit
def load_values(starts: tl.tensor, present: tl.tensor, V: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tuple:
    words = planes.load_words(starts, present, V.value_dim // 4, V.value_dim // 4, ALIGNED)
    return [planes.field(words, shift, 15, 0, V) for shift in (0, 4, 8, 12)]


@triton.jit
def unpack_values(packed: tl.tensor, V: tl.constexpr) -> tl.tuple:
    return planes.field(packed, 0, 15, 0, V), planes.field(packed, 4, 15, 0, V)


@triton.jit
def store(starts: tl.tensor, live: tl.tensor, k: tl.tensor, v: tl.tensor, V: tl.constexpr) -> None:
    PLANE: tl.constexpr = V.head_dim // 4
    keys = planes.split(k, 4)
    for i in tl.static_range(3):
        store_rows(starts + i * PLANE, live, keys[i] | (keys[3] >> 2 * i << 6), PLANE)
    low, high = planes.split(v, 2)
    store_rows(starts + V.compact.values_at, live, low | (high << 4), V.value_dim // 2)
