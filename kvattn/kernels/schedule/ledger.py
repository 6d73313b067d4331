"""The notes that planning keeps between its passes. No attention kernel reads them."""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.common import prefixes
from kvattn.kernels.runtime.views import Pointer, search
from kvattn.kernels.schedule.records import flatten, load_words, nest, store_words, word_of, words_in
from kvattn.kernels.tiles.visibility import Request

LEVELS = tl.constexpr(prefixes.LEVELS)


class Room(NamedTuple):
    """What the host set aside for a step, beyond a record for each request."""

    members: int  # tokens of requests that share, each counted once and then again for each of its groups; or 0
    split_pieces: int  # of prefill, that may leave parts
    parts: int  # rows of `Parts`


class Ledger(NamedTuple):
    """Where its tables start in `data`, which is the schedule's own tensor."""

    data: Pointer
    claims_at: int  # `LEVELS` for each request
    accounts_at: int  # one for each request
    ranges_at: int  # the groups', then those of the short requests that need a tall tile, then the others'
    places_at: int  # one for each range
    shares_at: int  # even: an int64 for each worker and one more, where its share of the line starts


class Claim(NamedTuple):
    """A request's pages for the keys from `begin` to `end` are its leader's. An `end` of 0 claims nothing."""

    leader: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    seat: tl.tensor  # its first token's place among the group's, or NONE if it did not join
    tokens: tl.tensor  # this field and the next are kept in the leader's claim, for its group
    range: tl.tensor


class Account(NamedTuple):
    """Where a request's work went."""

    range: tl.tensor  # of the keys that it reads alone, if it is short
    first_token: tl.tensor  # among those to be merged
    many_before: tl.tensor  # of the tokens before that one, those in many parts
    first_part: tl.tensor
    parts: tl.tensor
    rank: tl.tensor  # as in `Piece`


class Range(NamedTuple):
    """Keys that the decode kernel reads for some rows, before they are cut into pieces. `request` is as in `Piece`."""

    request: Request
    begin: tl.tensor
    end: tl.tensor
    owner: tl.tensor  # the request's number, or NONE for a group


class Place(NamedTuple):
    """How a range was cut."""

    first_piece: tl.tensor
    cuts: tl.tensor  # ranges of keys, for each tile of rows
    first_chain: tl.tensor  # if each piece is a chain of its own; otherwise NONE, and the range is on the line
    line_low: tl.tensor  # where its keys start there: the two halves of an int64
    line_high: tl.tensor
    line_rank: tl.tensor


CLAIM_WORDS, ACCOUNT_WORDS, RANGE_WORDS, PLACE_WORDS = map(words_in, (Claim, Account, Range, Place))
SEAT, GROUP_TOKENS, GROUP_RANGE = (word_of(Claim, field) for field in ("seat", "tokens", "range"))
_FIRST_TOKEN, _FIRST_PIECE = word_of(Account, "first_token"), word_of(Place, "first_piece")


@triton.jit
def claim_at(ledger: Ledger, request: tl.tensor, level: tl.tensor) -> tl.tensor:
    return ledger.data + (ledger.claims_at + (request * LEVELS + level) * CLAIM_WORDS)


@triton.jit
def read_claim(ledger: Ledger, request: tl.tensor, level: tl.tensor, wanted: tl.tensor) -> Claim:
    return Claim(*load_words(claim_at(ledger, request, level), CLAIM_WORDS, wanted))


@triton.jit
def write_claim(ledger: Ledger, request: tl.tensor, level: tl.tensor, record: Claim) -> None:
    store_words(claim_at(ledger, request, level), record, None)


@triton.jit
def read_account(ledger: Ledger, request: tl.tensor, wanted: tl.tensor) -> Account:
    return Account(*load_words(ledger.data + (ledger.accounts_at + request * ACCOUNT_WORDS), ACCOUNT_WORDS, wanted))


@triton.jit
def write_account(ledger: Ledger, request: tl.tensor, record: Account, wanted: tl.tensor) -> None:
    store_words(ledger.data + (ledger.accounts_at + request * ACCOUNT_WORDS), record, wanted)


@triton.jit
def find_account(ledger: Ledger, requests: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The request that has this one of the tokens to be merged."""
    return search(ledger.data + (ledger.accounts_at + _FIRST_TOKEN), ACCOUNT_WORDS, requests, token)


@triton.jit
def read_range(ledger: Ledger, index: tl.tensor, wanted: tl.tensor) -> Range:
    return Range(*nest(load_words(ledger.data + (ledger.ranges_at + index * RANGE_WORDS), RANGE_WORDS, wanted)))


@triton.jit
def write_range(ledger: Ledger, index: tl.tensor, record: Range, wanted: tl.tensor) -> None:
    store_words(ledger.data + (ledger.ranges_at + index * RANGE_WORDS), flatten(record), wanted)


@triton.jit
def read_place(ledger: Ledger, index: tl.tensor, wanted: tl.tensor) -> Place:
    return Place(*load_words(ledger.data + (ledger.places_at + index * PLACE_WORDS), PLACE_WORDS, wanted))


@triton.jit
def write_place(ledger: Ledger, index: tl.tensor, record: Place, wanted: tl.tensor) -> None:
    store_words(ledger.data + (ledger.places_at + index * PLACE_WORDS), record, wanted)


@triton.jit
def find_place(ledger: Ledger, ranges: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """The range that has this piece."""
    return search(ledger.data + (ledger.places_at + _FIRST_PIECE), PLACE_WORDS, ranges, piece)


@triton.jit
def share_at(ledger: Ledger, worker: tl.tensor) -> tl.tensor:
    return (ledger.data + ledger.shares_at).to(tl.pointer_type(tl.int64)) + worker
