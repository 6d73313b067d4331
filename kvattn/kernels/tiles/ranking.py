"""Keeps the greatest of many integer keys, in their order. Summary decode and the indexer both select so.

It is a radix select: each round tallies one digit of the keys that are still in doubt. On CUDA that takes atomics on
shared memory, which Triton offers only through PTX. A tensor of keys must give each thread at least four, or the
compiler may give two threads the same one, and both would count it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

_DIGIT, _SIDE = tl.constexpr(10), tl.constexpr(32)  # bits. The bins form a square, and a warp scans a side at once.
_BINS = _SIDE * _SIDE
_RESERVE = tl.constexpr(f"{{ .shared .align 16 .b32 bins[{_BINS.value + 1}]; mov.u32 $0, bins; }}")
_CLEAR = tl.constexpr("st.shared.b32 [$1], 0; // $0")
_COUNT = tl.constexpr("red.shared.add.u32 [$1], 1; // $0")
_READ = tl.constexpr("ld.shared.b32 $0, [$1];")
_KEEP = "{ .reg .b64 keep; createpolicy.fractional.L2::evict_last.b64 keep, 1.0; .reg .pred p;"
_SCATTER = tl.constexpr(_KEEP + "setp.ne.b32 p, $3, 0; @p st.global.L2::cache_hint.b32 [$1], $2, keep; } // $0")


class Cut(NamedTuple):
    """A key is kept if it is above `top`. So are the first `ties` of those that equal it."""

    top: tl.tensor
    ties: tl.tensor


@triton.jit
def reserve_bins(V: tl.constexpr) -> tl.tensor:
    """Once for a kernel: where its tallies are in shared memory."""
    return tl.inline_asm_elementwise(_RESERVE, "=r", [], tl.int32, False, 1) if V.cuda else 0


@triton.jit
def find_cut(
    bins: tl.tensor,
    keys: tl.tensor,
    more: tl.tensor,
    count: tl.tensor,
    wanted: tl.tensor,
    V: tl.constexpr,
    SIGNED: tl.constexpr,
) -> Cut:
    """Keep `wanted` keys, of more than that. Unless they are `SIGNED`, a negative one stands for none.

    The first are `keys`. If `more` is not None it holds the rest at their own places, of `count` in all.
    """
    side = tl.arange(0, _SIDE)
    top, passed = tl.full([], 2**31 - 1, tl.int32), tl.zeros([], tl.int32)  # so many keys are above `top`
    shift = tl.full([], 32 if SIGNED else 31, tl.int32)  # those in doubt are less than 2^shift below it
    while (passed < wanted) & (shift > 0):
        shift = tl.maximum(shift - _DIGIT, 0)
        counts, square = tl.zeros([_BINS], tl.int32), bins + 4 * (side[:, None] * _SIDE + side[None, :])
        if V.cuda:
            tl.debug_barrier()
            tl.inline_asm_elementwise(_CLEAR, "=r,r", [square], tl.int32, False, 1)
            tl.debug_barrier()
        counts = _tally(bins, counts, top - keys, shift, V)
        if more is not None:
            for start in range(keys.shape[0], count, keys.shape[0]):
                place = start + tl.arange(0, keys.shape[0])
                counts = _tally(bins, counts, top - tl.load(more + place, place < count, other=-1), shift, V)
        tl.debug_barrier()
        rows = _read(square) if V.cuda else tl.reshape(counts, [_SIDE, _SIDE])
        row, passed = _take(tl.sum(rows, 1), passed, wanted)
        last = _read(bins + 4 * (row * _SIDE + side)) if V.cuda else tl.sum(tl.where(side[:, None] == row, rows, 0), 0)
        column, passed = _take(last, passed, wanted)
        top -= (row * _SIDE + column) << shift
    return Cut(top, wanted - passed)


@triton.jit
def _tally(bins: tl.tensor, counts: tl.tensor, below: tl.tensor, shift: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A spare bin takes the keys that are not in doubt, which costs less than a branch."""
    digit = tl.minimum(below.to(tl.uint32) >> shift.to(tl.uint32), _BINS).to(tl.int32)
    if V.cuda:
        tl.inline_asm_elementwise(_COUNT, "=r,r", [bins + 4 * digit], tl.int32, False, 1)
    else:
        counts += tl.histogram(digit, _BINS, digit < _BINS)
    return counts


@triton.jit
def _read(at: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(_READ, "=r,r", [at], tl.int32, False, 1)


@triton.jit
def _take(counts: tl.tensor, passed: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many of these bins can pass whole, and how many keys have passed then."""
    fits = passed + tl.cumsum(counts) <= wanted
    return tl.sum(fits.to(tl.int32)), passed + tl.sum(tl.where(fits, counts, 0))


@triton.jit
def keep(keys: tl.tensor, cut: Cut, V: tl.constexpr) -> tuple[tl.tensor, Cut]:
    """Which of these keys are kept, and the cut for those after them."""
    kept, top, ties = keys > cut.top, cut.top, cut.ties
    if ties > 0:
        tied = keys == top
        place, count = number(tied, V)
        kept, ties = kept | (tied & (place < ties)), ties - count
    return kept, Cut(top, ties)


@triton.jit
def number(flags: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each flag, how many before it are set. Then how many are in all. A scan of their words is much shorter."""
    bit = 1 << tl.arange(0, 32)[None, :]
    words = tl.sum(tl.where(tl.reshape(flags, [flags.shape[0] // 32, 32]), bit, 0), 1)
    totals = _ones(words, V)
    before = (tl.cumsum(totals) - totals)[:, None] + _ones(words[:, None] & (bit - 1), V)
    return tl.reshape(before, flags.shape), tl.sum(totals)


@triton.jit
def _ones(words: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.cuda:
        ones = tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [words], tl.int32, True, 1)
    else:
        pairs = words - ((words >> 1) & 0x55555555)
        nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
        ones = (((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24
    return ones


@triton.jit
def scatter(pointers: tl.tensor, words: tl.tensor, live: tl.tensor, V: tl.constexpr) -> None:
    """Store 32-bit values from wherever they are. `tl.store` would first rearrange them through shared memory.

    The next kernel reads them, so they should outlast the keys that stream through L2.
    """
    if V.cuda:
        arguments = [pointers.to(tl.int64), words.to(tl.int32, bitcast=True), live.to(tl.int32)]
        tl.inline_asm_elementwise(_SCATTER, "=r,l,r,r", arguments, tl.int32, False, 1)
    else:
        tl.store(pointers, words, live)
