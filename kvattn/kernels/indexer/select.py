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
from kvattn.kernels.tiles.softmax import NEVER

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
    strips: int  # of a segment, end to end. Each has a warp, which lists it without waiting for the others.
    step: int  # scores of each strip at a time
    stages: int


class _Strips(NamedTuple):
    scores: tl.tensor  # where a segment's start
    size: tl.tensor
    length: tl.tensor  # of each strip


class _Cut(NamedTuple):
    """A score is in if it is at least `high`. So are the first `ties` of those that are `low`."""

    low: tl.tensor
    high: tl.tensor
    ties: tl.tensor
    before: tl.tensor  # for each strip, the scores of earlier ones that reach `high`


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
        strips = _Strips(this.source.data + source + start, size, tl.cdiv(size, S.strips * S.step) * S.step)
        cut = _Cut(NEVER, NEVER, 0, tl.minimum(tl.arange(0, S.strips) * strips.length, size))  # which keeps them all
        if size > count:
            if S.size == S.small or size <= S.small:
                cut = _search(strips, count, S.small, S)
            else:
                cut = _search(strips, count, S.size, S)
        _list(strips, cut, this, this.source.positions + source + start, start, listed, this.target.data + target, last, S, G)
        for first in range(size, tl.where(last, count, 0), S.small):
            tl.store(out + first + tl.arange(0, S.small), -1, first + tl.arange(0, S.small) < count)


@triton.jit
def _load(strips: _Strips, strip: tl.tensor, first: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The places and the scores of one step of each strip, or of several steps. -inf stands for none."""
    place = strip * strips.length + first + tl.arange(0, S.step)
    end = tl.where(first < strips.length, strips.size, 0)
    scores = tl.load(strips.scores + place, place < tl.cdiv(end, 4) * 4)  # a row has room for whole vectors
    return place, tl.where(place < end, scores, NEVER)


@triton.jit
def _search(strips: _Strips, count: tl.tensor, SIZE: tl.constexpr, S: tl.constexpr) -> _Cut:
    firsts = tl.arange(0, SIZE // (S.strips * S.step))[None, :, None] * S.step
    _, scores = _load(strips, tl.arange(0, S.strips)[:, None, None], firsts, S)
    least = tl.min(tl.min(tl.where(scores > NEVER, scores, float("inf")), 1))
    low, high, ties = _find_cut(scores, strips.size, count, _rank(least), _rank(tl.max(tl.max(scores, 1))) + 1)
    kept = tl.sum(_reaching(scores, high), 1)
    return _Cut(low, high, ties, tl.cumsum(kept, 0) - kept)


@triton.jit
def _reaching(scores: tl.tensor, bar: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(scores >= bar, 1.0, 0.0), 1).to(tl.int32)  # floats add in an idle pipe


@triton.jit
def _list(
    strips: _Strips,
    cut: _Cut,
    this: Round,
    positions: tl.tensor,
    start: tl.tensor,
    listed: tl.tensor,
    listed_scores: tl.tensor,
    last: tl.tensor,
    S: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """In a loop, since an instruction that runs only once costs more to fetch than to run."""
    strip = tl.arange(0, S.strips)[:, None]
    done, ties = cut.before, tl.zeros_like(cut.before)
    if cut.ties > 0:
        for first in range(0, strips.length, S.step):
            ties += tl.sum((_load(strips, strip, first, S)[1] == cut.low).to(tl.int32), 1)
        earlier = tl.minimum(tl.cumsum(ties, 0) - ties, cut.ties)
        done, ties = done + earlier, cut.ties - earlier
    for first in tl.range(0, strips.length, S.step, num_stages=S.stages):
        place, scores = _load(strips, strip, first, S)
        earlier_round = (this.number > 0) & (place < tl.cdiv(strips.size, 4) * 4)
        position = tl.where(this.number > 0, tl.load(positions + place, earlier_round), start + place)
        kept = (scores >= cut.high) & (scores > NEVER)
        if cut.ties > 0:
            tied = (scores == cut.low).to(tl.int32)
            kept |= (tied != 0) & (tl.cumsum(tied, 1) <= ties[:, None])
            ties -= tl.sum(tied, 1)
        entry = done[:, None] - 1 + tl.cumsum(kept.to(tl.int32), 1)
        scatter(listed + entry, position, kept, G)
        if not last:
            scatter(listed_scores + entry, scores, kept, G)
        done += tl.sum(kept.to(tl.int32), 1)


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
        reached = tl.sum(_reaching(scores, _unrank(middle)))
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
