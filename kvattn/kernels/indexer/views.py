"""What the indexer's kernels share: their constants, and the scratch that they pass on."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.runtime.launch import Stride
from kvattn.kernels.runtime.views import Pointer
from kvattn.kernels.schedule.records import load_words, store_words, words_in

TURN = tl.constexpr(1024)  # the most tokens whose scores are held at once


@dataclass(frozen=True)
class Target:
    """What the kernels ask of the GPU, under the names that `Variant` has for it."""

    cuda: bool
    native_e4m3: bool
    overlap: bool


class Turn(NamedTuple):
    """Some consecutive tokens of the step."""

    first: int
    tokens: int


class Seeker(NamedTuple):
    """A token that picks keys. Neighbours in a request are scored together, as a tile that the first leads."""

    table_row: tl.tensor
    end: tl.tensor  # it may pick the keys before this
    members: tl.tensor  # of the tile that it leads
    reach: tl.tensor  # the furthest `end` among those


class Seekers(NamedTuple):
    """One of each for every row of q."""

    records: Pointer  # int32 [tokens, SEEKER_WORDS]
    steps_through: Pointer  # int32 [tokens]: the steps of scoring in its turn, up to and with its own tile's


class Candidates(NamedTuple):
    """For each token of a turn, the keys that are still in the running, in order."""

    data: Pointer  # their scores: float32 [tokens, width]
    positions: Pointer  # int32, in the same shape. Unread before the first round, where a key's place is its position.
    width: Stride
    aligned: bool


SEEKER_WORDS = words_in(Seeker)


@triton.jit
def read_seeker(seekers: Seekers, token: tl.tensor) -> Seeker:
    return Seeker(*load_words(seekers.records + token * SEEKER_WORDS, SEEKER_WORDS, None))


@triton.jit
def write_seeker(seekers: Seekers, token: tl.tensor, record: Seeker, wanted: tl.tensor) -> None:
    store_words(seekers.records + token * SEEKER_WORDS, record, wanted)
