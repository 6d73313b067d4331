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
from kvattn.kernels.tiles import ranking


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
    row, count, bins = tl.program_id(0), this.count, ranking.reserve_bins(G)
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
                _list_best(bins, this.source.data + source + start, size, count, listed, S.small, G)
            else:
                _list_best(bins, this.source.data + source + start, size, count, listed, S.size, G)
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
    bins: tl.tensor,
    at: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    listed: tl.tensor,
    SIZE: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """Of `size` finite scores, list the places of the best `count`."""
    place = tl.arange(0, SIZE)
    scores = tl.load(at + place, place < tl.cdiv(size, 4) * 4, other=0.0)  # a row has room for whole vectors
    keys = tl.where(place < size, _rank(scores), -(2**31))
    kept, _ = ranking.keep(keys, ranking.find_cut(bins, keys, None, size, count, G, SIGNED=True), G)
    ranking.scatter(listed + ranking.number(kept, G)[0], place, kept, G)


@triton.jit
def _rank(score: tl.tensor) -> tl.tensor:
    """Number the floats in order. Both zeros are 0."""
    size = score.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.where(score < 0, -size, size)
