"""From a summary's bytes to its block's mass: the arithmetic that the Triton and the Gluon kernels share."""

import triton
import triton.language as tl

from kvattn.kernels.tiles import fp8, softmax
from kvattn.kernels.tiles.softmax import LOG2_E, NEVER


@triton.jit
def split_queries(rows: tl.tensor, second: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each query comes twice, to be two terms: itself rounded, and `second` what that lost.

    In fp8 they keep eight bits. Return the terms, and what each row was divided by.
    """
    rows = rows.to(tl.float32)
    size = fp8.row_sizes(rows) / 128
    rows *= (1.0 / size)[:, None]
    return tl.where(second[:, None], rows - rows.to(DTYPE).to(tl.float32), rows).to(DTYPE), size


@triton.jit
def add_terms(products: tl.tensor) -> tl.tensor:
    rounded, lost = tl.split(tl.reshape(products, [products.shape[0], products.shape[1] // 2, 2]))
    return rounded + lost


@triton.jit
def offsets(codes: tl.tensor, steps: tl.tensor, TOKEN: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """One token's offsets from the centres, as the bytes of e5m2."""
    if V.cuda:  # four channels at a time: no sum carries into the next byte
        MASK: tl.constexpr = 0x88888888 >> TOKEN
        FACTOR: tl.constexpr = 1 << TOKEN
        ASM: tl.constexpr = f"and.b32 $0, $1, {MASK}; mad.lo.u32 $0, $0, {FACTOR}, $2;"
        signed = tl.inline_asm_elementwise(ASM, "=&r,r,r", [codes, steps], tl.uint8, True, 4)
    else:
        signed = ((codes << TOKEN) & 0x88) + steps
    return signed


@triton.jit
def logit(centre: tl.tensor, offset: tl.tensor, scale: tl.tensor, token: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """In base 2, from a query's products with the centres and with that token's offsets."""
    if V.soft_cap is None:
        logits = tl.fma(offset, (scale * LOG2_E).broadcast_to(offset.shape), centre * (scale * LOG2_E))
    else:
        logits = softmax.cap_scores(centre + offset, scale, V.soft_cap, False) * (V.soft_cap * LOG2_E)
    return logits if V.block_size % 4 == 0 else tl.where(token < V.block_size, logits, NEVER)


@triton.jit
def add_logits(mass: tl.tuple, logits: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """A mass is an offset and a total, as in `softmax.py`. Adding several at once saves exponentials."""
    top = mass[0]
    for token in tl.static_range(len(logits)):
        top = tl.maximum(top, logits[token])
    total = mass[1] * tl.exp2(mass[0] - top)
    for token in tl.static_range(len(logits)):
        total += tl.exp2(logits[token] - top)
    return top, total


@triton.jit
def log_of(mass: tl.tuple, V: tl.constexpr) -> tl.tensor:
    if V.cuda:  # tl.log2 is a long polynomial
        log = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [mass[1]], tl.float32, True, 1)
    else:
        log = tl.log2(mass[1])
    return mass[0] + log
