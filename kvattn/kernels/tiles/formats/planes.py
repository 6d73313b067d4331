"""A tile as a tuple of 1, 2 or 4 planes: of `n`, plane `i` has channels `i`, `i + n`, `i + 2n` and so on.

That is how codes come out of the words that hold them. A product can take each plane as it is.
"""

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import load_rows


@triton.jit
def split(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    if COUNT == 1:
        planes = (x,)
    elif COUNT == 2:
        planes = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
    else:
        even, odd = tl.split(x.reshape(x.shape[0], x.shape[1] // 4, 2, 2))
        a, c = tl.split(even)
        b, d = tl.split(odd)
        planes = a, b, c, d  # type: ignore[assignment]
    return planes


@triton.jit
def join(planes: tl.tuple) -> tl.tensor:
    if len(planes) == 1:
        x = planes[0]
    elif len(planes) == 2:
        x = tl.interleave(planes[0], planes[1])
    else:
        x = tl.interleave(tl.interleave(planes[0], planes[2]), tl.interleave(planes[1], planes[3]))
    return x


@triton.jit
def load_words(
    starts: tl.tensor, present: tl.tensor, WORDS: tl.constexpr, WIDTH: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Bytes as uint16, which is all that shared memory can transpose."""
    if ALIGNED:
        words = load_rows(starts.to(tl.pointer_type(tl.uint16)), present, WORDS, WIDTH)
    else:
        low, high = split(load_rows(starts, present, 2 * WORDS, 2 * WIDTH).to(tl.uint16), 2)
        words = low | (high << 8)
    return words
