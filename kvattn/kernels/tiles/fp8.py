"""fp8 as bytes. Integer arithmetic serves every GPU, those with no fp8 instructions too."""

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import Pages


@triton.jit
def scale_of(pages: Pages, head: tl.tensor) -> tl.tensor:
    return tl.load(pages.scale + head * pages.scale_stride)


@triton.jit
def row_sizes(rows: tl.tensor) -> tl.tensor:
    """The power of two at or below each float32 row's largest magnitude, and never too small to divide by."""
    exponent = tl.max(tl.abs(rows), 1).to(tl.int32, bitcast=True) & 0x7F800000
    return tl.maximum(exponent.to(tl.float32, bitcast=True), 2.0**-60)


@triton.jit
def fit_queries(q: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Keys widen to float16, so bring each bfloat16 row into its range. Return the rows and their divisors."""
    size = row_sizes(q.to(tl.float32))
    return divide_queries(q, size), size


@triton.jit
def divide_queries(q: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (q.to(tl.float32) * (1.0 / size)[:, None]).to(tl.float16)


@triton.jit
def narrow(x: tl.tensor, E4M3: tl.constexpr) -> tl.tensor:
    """float32 to e4m3 or e5m2, as bytes: to nearest even, saturating, and keeping NaN."""
    MANTISSA: tl.constexpr = 3 if E4M3 else 2
    BIAS: tl.constexpr = 7 if E4M3 else 15
    LARGEST: tl.constexpr = 448.0 if E4M3 else 57344.0
    DROPPED: tl.constexpr = 23 - MANTISSA
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED) - ((127 - BIAS) << MANTISSA)
    # Adding 2^23 makes the adder round to a whole number of subnormal steps.
    subnormal = (size * (1 << (BIAS - 1 + MANTISSA)) + 8388608.0).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(bits < ((128 - BIAS) << 23), subnormal, normal)
    return (tl.where(x != x, 0x7F, code) | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def widen(codes: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Bytes to float16, exactly. GPUs convert to that much faster than to bfloat16."""
    return widen_e5m2(codes) if V.fp8 == "e5m2" else widen_e4m3(codes, V)


@triton.jit
def widen_e5m2(codes: tl.tensor) -> tl.tensor:
    return (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)


@triton.jit
def widen_e4m3(codes: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.native_e4m3:
        half = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        size = (codes & 0x7F).to(tl.uint16)
        bits = tl.where(size == 0x7F, 0x7E00, size << 7).to(tl.uint16) | ((codes & 0x80).to(tl.uint16) << 8)
        half = bits.to(tl.float16, bitcast=True) * 256.0  # the two exponent biases differ by 8
    return half


@triton.jit
def add_product(sums: tl.tensor, fade: tl.tensor, weights: tl.tensor, pairs: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """`sums * fade + weights @ codes`, for codes that were read in pairs, as uint16."""
    even, odd = tl.split(sums.reshape(sums.shape[0], pairs.shape[1], 2))
    even = tl.dot(weights, widen_byte(pairs, 0, V), even * fade[:, None])
    odd = tl.dot(weights, widen_byte(pairs, 1, V), odd * fade[:, None])
    return tl.interleave(even, odd)


@triton.jit
def widen_byte(pairs: tl.tensor, BYTE: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    if V.fp8 != "e5m2" and V.native_e4m3:  # the compiler spends four instructions on what `prmt` does here
        SORT: tl.constexpr = "{ .reg .b16 b<2>; prmt.b32 $0, $1, 0, 0x3120; mov.b32 {b0, b1}, $0;"
        CONVERT: tl.constexpr = "cvt.rn.f16x2.e4m3x2 $0, b1; }" if BYTE else "cvt.rn.f16x2.e4m3x2 $0, b0; }"
        half = tl.inline_asm_elementwise(SORT + CONVERT, "=r,r", [pairs], tl.float16, True, 2)
    else:
        half = widen((pairs >> 8 * BYTE).to(tl.uint8), V)
    return half
