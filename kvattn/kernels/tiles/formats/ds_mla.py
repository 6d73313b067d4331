"""The rows of `kvattn.formats.ds_mla`. A token's scales differ along the product's sum, so its tile is scaled whole."""

import triton
import triton.language as tl

from kvattn.formats import ds_mla as layout
from kvattn.kernels.runtime.views import load_rows, store_rows
from kvattn.kernels.tiles import fp8, softmax

_MAIN, _TAIL, GROUP = map(tl.constexpr, (layout.MAIN, layout.TAIL, layout.GROUP))
_SCALES_AT, _TAIL_AT, _GROUPS = map(tl.constexpr, (layout.SCALES_AT, layout.TAIL_AT, layout.MAIN // layout.GROUP))
_LARGEST, _LEAST_SCALE = map(tl.constexpr, (layout.LARGEST, layout.LEAST_SCALE))
ROW_BYTES = tl.constexpr(layout.ROW_BYTES)


@triton.jit
def scales_of(starts: tl.tensor) -> tl.tensor:
    return (starts + _SCALES_AT).to(tl.pointer_type(tl.float32))


@triton.jit
def tail_of(starts: tl.tensor) -> tl.tensor:
    return (starts + _TAIL_AT).to(tl.pointer_type(tl.bfloat16))


@triton.jit
def load(starts: tl.tensor, present: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Both slabs, in the queries' type."""
    KEYS: tl.constexpr = starts.shape[0]
    DTYPE: tl.constexpr = tl.float32 if V.fp32 else tl.bfloat16 if V.bf16 else tl.float16
    codes = fp8.widen_e4m3(load_rows(starts, present, _MAIN, _MAIN), V).reshape(KEYS, _GROUPS, GROUP)
    scales = load_rows(scales_of(starts), present, _GROUPS, _GROUPS)
    main = (codes.to(tl.float32) * scales[:, :, None]).to(DTYPE).reshape(KEYS, _MAIN)
    tail = load_rows(tail_of(starts), present, _TAIL, _TAIL)
    return main, tail if V.bf16 else tail.to(tl.float32).to(DTYPE)


@triton.jit
def store(starts: tl.tensor, live: tl.tensor, main: tl.tensor, tail: tl.tensor) -> None:
    HEADS: tl.constexpr = starts.shape[0]
    groups = main.to(tl.float32).reshape(HEADS, _GROUPS, GROUP)
    # Compared as integers, NaN is the largest.
    least = tl.max(groups.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2).to(tl.float32, bitcast=True) * (1 / _LARGEST)
    scales = tl.where(least < float("inf"), softmax.round_up(tl.maximum(least, _LEAST_SCALE)), least)
    codes = fp8.narrow(tl.div_rn(groups, scales[:, :, None]).reshape(HEADS, _MAIN), E4M3=True)
    store_rows(starts, live, codes, _MAIN)
    store_rows(scales_of(starts), live, scales, _GROUPS)
    store_rows(tail_of(starts), live, tail.to(tl.float32), _TAIL)
