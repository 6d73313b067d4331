"""The rotation of `kvattn.formats.hadamard`, with the same roundings, on float32 `[rows, a power of two]`."""

import triton
import triton.language as tl

from kvattn.formats.hadamard import SIGN_SEED

_SEED = tl.constexpr(SIGN_SEED)


@triton.jit
def rotate(x: tl.tensor) -> tl.tensor:
    return _butterflies(x * gains(tl.arange(0, x.shape[1])))


@triton.jit
def restore(x: tl.tensor) -> tl.tensor:
    return _butterflies(x) * gains(tl.arange(0, x.shape[1]))


@triton.jit
def gains(channels: tl.tensor) -> tl.tensor:
    """As a row, for all of a head's channels."""
    SIZE: tl.constexpr = channels.shape[0]
    return tl.where(flips(channels[None, :]), -(SIZE**-0.5), SIZE**-0.5)


@triton.jit
def flips(channel: tl.tensor) -> tl.tensor:
    return channel.to(tl.uint32) * channel.to(tl.uint32) * _SEED >> 31 != 0


@triton.jit
def _butterflies(x: tl.tensor) -> tl.tensor:
    """A pair's bits, summed, less a channel's own, are its partner's. Unlike a split, a sum keeps the layout."""
    ROWS: tl.constexpr = x.shape[0]
    SIZE: tl.constexpr = x.shape[1]
    for stage in tl.static_range(_log2(SIZE)):
        bits = x.to(tl.int32, bitcast=True).reshape(ROWS, SIZE >> stage + 1, 2, 1 << stage)
        partner = (tl.sum(bits, 2, keep_dims=True) - bits).reshape(ROWS, SIZE).to(tl.float32, bitcast=True)
        x = partner + tl.where((tl.arange(0, SIZE) >> stage & 1 != 0)[None, :], -x, x)
    return x


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1
