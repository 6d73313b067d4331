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
def field(words: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr, onto: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """`(words >> SHIFT & MASK) ^ onto`, for uint8 or uint16. The mask must drop the bits that the shift brings in."""
    BITS: tl.constexpr = words.dtype.primitive_bitwidth
    tl.static_assert(MASK << SHIFT < 1 << BITS)
    onto = tl.cast(onto, words.dtype)
    if V.cuda:  # a whole register at a time, where the compiler would take each apart
        MASKS: tl.constexpr = MASK * (0xFFFFFFFF // ((1 << BITS) - 1))
        ASM: tl.constexpr = f"shr.u32 $0, $1, {SHIFT}; and.b32 $0, $0, {MASKS}; xor.b32 $0, $0, $2;"
        bits = tl.inline_asm_elementwise(ASM, "=&r,r,r", [words, onto], words.dtype, True, 32 // BITS)
    else:
        bits = (words >> SHIFT & MASK) ^ onto
    return bits


@triton.jit
def widen(codes: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """To uint16."""
    if V.cuda and codes.dtype == tl.uint8:  # the compiler spends six instructions on these two
        ASM: tl.constexpr = "prmt.b32 $0, $2, 0, 0x4140; prmt.b32 $1, $2, 0, 0x4342;"
        words = tl.inline_asm_elementwise(ASM, "=&r,=r,r", [codes], tl.uint16, True, 4)
    else:
        words = codes.to(tl.uint16)
    return words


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
