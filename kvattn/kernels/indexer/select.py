"""Lists each token's best keys, in rounds.

A program holds one segment of a token's candidates in registers, searches for the score that just `count` of them
reach, and lists those in order. The segments' lists, end to end, are the next round's candidates. The round in which a
token has only one segment is its last. Order is kept throughout, so ties go to the earlier key.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.indexer.views import Candidates, Seekers, Turn, read_seeker
from kvattn.kernels.runtime.overlap import await_inputs
from kvattn.kernels.runtime.views import Pointer
from kvattn.kernels.summary.views import scatter

_GUESSES = tl.constexpr(20)  # after these, the search bisects, which ends within 32 more


class Round(NamedTuple):
    number: int
    source: Candidates
    target: Candidates  # unused in the last round
    out: Pointer  # int32 [tokens, count], contiguous
    count: int  # type: ignore[assignment]


@dataclass(frozen=True)
class Segments:
    """Lengths are on the device, so the kernel has a smaller size too, and chooses there."""

    size: int
    small: int


@triton.jit
def _select_keys(this: Round, seekers: Seekers, turn: Turn, S: tl.constexpr, G: tl.constexpr) -> None:
    await_inputs(G.overlap)
    row, count = tl.program_id(0), this.count
    length = read_seeker(seekers, turn.first + row).end
    for _ in range(this.number):  # -1 for a token that an earlier round finished
        length = tl.where(length <= S.size, -1, length // S.size * count + tl.minimum(length % S.size, count))
    last = length <= S.size
    source, out = row * this.source.width, this.out + (turn.first + row).to(tl.int64) * count

    for segment in range(tl.program_id(1), tl.where(last, length >= 0, tl.cdiv(length, S.size)), tl.num_programs(1)):
        start, size = segment * S.size, tl.minimum(length - segment * S.size, S.size)
        target = row * this.target.width + segment * count
        listed = out if last else this.target.positions + target
        if size > count:
            if S.size == S.small or size <= S.small:
                _list_best(this.source.data + source + start, size, count, listed, S.small, G)
            else:
                _list_best(this.source.data + source + start, size, count, listed, S.size, G)
            tl.debug_barrier()
        # So far the list holds places in the segment. Fetching what is there costs less than carrying it along.
        for first in range(0, count, S.small // 2):
            entry = first + tl.arange(0, S.small // 2)
            live = entry < tl.minimum(size, count)
            place = start + tl.where(size > count, tl.load(listed + entry, live & (size > count), other=0), entry)
            earlier = tl.load(this.source.positions + source + place, live & (this.number > 0), other=0)
            score = tl.load(this.source.data + source + place, live & ~last, other=0.0)
            position = tl.where(live, tl.where(this.number > 0, earlier, place), -1)
            tl.store(listed + entry, position, live | (last & (entry < count)))
            tl.store(this.target.data + target + entry, score, live & ~last)


@triton.jit
def _list_best(
    at: tl.tensor, size: tl.tensor, count: tl.tensor, listed: tl.tensor, SIZE: tl.constexpr, G: tl.constexpr
) -> None:
    """Of `size` finite scores, list the places of the best `count`."""
    place = tl.arange(0, SIZE)
    scores = tl.load(at + place, place < tl.cdiv(size, 4) * 4, other=0.0)  # a row has room for whole vectors
    least = tl.min(tl.where(place < size, scores, float("inf")))
    scores = tl.where(place < size, scores, float("-inf"))
    low, high, ties = _find_cut(scores, size, count, _rank(least), _rank(tl.max(scores)) + 1)
    if ties > 0:
        tied = scores == low
        scores = tl.where(tied & (tl.cumsum(tied.to(tl.int32), 0) <= ties), high, scores)
    kept = scores >= high
    scatter(listed - 1 + tl.cumsum(kept.to(tl.int32), 0), place, kept, G)


@triton.jit
def _find_cut(
    scores: tl.tensor, size: tl.tensor, count: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Narrow the bounds, which are ranks, until just `count` scores reach `high`, or only equal ones lie between.

    Return both as scores, and how many of those equal ones are wanted. The log odds of reaching a score are nearly
    linear in it, so this interpolates by the Pegasus method (Dowell and Jarratt, 1972), in some ten passes.
    """
    passed = tl.zeros_like(count)
    over, under = _miss(size, size, count), _miss(passed, size, count)  # at `low`, and at `high`
    tries, fitted = 0, passed > 0
    while (passed < count) & (low + 1 < high):
        guess = _rank(_unrank(low) + (_unrank(high) - _unrank(low)) * (over / (over - under)))
        middle = tl.where(tries < _GUESSES, guess, (low >> 1) + (high >> 1))
        middle = tl.minimum(tl.maximum(middle, low + 1), high - 1)
        reached = tl.sum(tl.where(scores >= _unrank(middle), 1.0, 0.0)).to(tl.int32)  # floats add in an idle pipe
        fits, miss = reached <= count, _miss(reached, size, count)
        moved = tl.where(fits, under, over)
        damping = tl.where((fits == fitted) & (tries > 0), moved / (moved + miss), 1.0)  # for a bound that is stuck
        low, over = tl.where(fits, low, middle), tl.where(fits, over * damping, miss)
        high, under = tl.where(fits, middle, high), tl.where(fits, miss, under * damping)
        passed, fitted, tries = tl.where(fits, reached, passed), fits, tries + 1
    return _unrank(low), _unrank(high), count - passed


@triton.jit
def _miss(reached: tl.tensor, size: tl.tensor, count: tl.tensor) -> tl.tensor:
    return (_log_odds(reached, size) - _log_odds(count, size)).to(tl.float32)


@triton.jit
def _log_odds(some: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Roughly, in some unit: a float's bits rise as its logarithm does."""
    return _bits(some + 0.5) - _bits(size - some + 0.5)


@triton.jit
def _rank(score: tl.tensor) -> tl.tensor:
    """Number the floats in order. Both zeros are 0."""
    return tl.where(score < 0, -(_bits(score) & 0x7FFFFFFF), _bits(score) & 0x7FFFFFFF)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _unrank(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank < 0, -rank | -(2**31), rank).to(tl.float32, bitcast=True)
