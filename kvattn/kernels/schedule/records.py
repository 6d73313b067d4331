"""The schedule: one int32 tensor that `deal.py` fills and every other kernel reads.

After a header come four tables. Each kind of record is a named tuple with one word for each field, and has one writer
and one reader, here.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import Pointer, search, search_in_lanes
from kvattn.kernels.tiles.visibility import PLAIN, ChunkedRule, Request, Rule

# Words of the header.
TOKENS = tl.constexpr(0)
BROKEN = tl.constexpr(1)  # query_start makes no sense, so there is no work and the output is NaN
LONGEST = tl.constexpr(2)  # query; more than any can be, if some request's lengths make no sense
RULE = tl.constexpr(3)  # and the next two
HAS_SLOTS, HAS_POSITIONS = tl.constexpr(6), tl.constexpr(7)
LIVE_COUNT, LONG_COUNT, TOKEN_COUNT = tl.constexpr(8), tl.constexpr(9), tl.constexpr(10)  # the last: to be merged
MOST_PARTS = tl.constexpr(11)  # of any one token
CHAINS = tl.constexpr(12)  # of decode's pieces. Chain `c` begins with piece `c`, so one load finds it.
LONG_PIECES = tl.constexpr(13)
PROGRAMS = tl.constexpr(14)  # of a persistent prefill kernel that take pieces; the rest make way for decode
TICKET = tl.constexpr(15)  # that kernel's next piece; 0 between launches
KEYS_NEEDED, KEYS_READ = tl.constexpr(16), tl.constexpr(18)  # int64, as `PlanStats` has them
GROUPS = tl.constexpr(20)  # of requests that read a range together
MANY = tl.constexpr(21)  # tokens in over `FEW_PARTS` parts. They are listed first, and merged in another way.
HEADER_WORDS = tl.constexpr(32)

# The kinds of request, for summary decode.
DENSE = tl.constexpr(0)
SHORT = tl.constexpr(1)  # dense, unless the caller selects its blocks
SPARSE = tl.constexpr(2)

NONE = tl.constexpr(-1)
FEW_PARTS = tl.constexpr(8)


class Schedule(NamedTuple):
    data: Pointer
    capacity: int  # records in each of the tables of `Live` and `Long`
    tokens_at: int  # the word at which the table of `Token` starts


class Live(NamedTuple):
    """A request that has new tokens. They are listed in order."""

    request: Request
    number: tl.tensor  # its place in the batch
    broken: tl.tensor  # its lengths make no sense, so it stores nothing and its rows are NaN
    kind: tl.tensor  # DENSE, SHORT or SPARSE


class Long(NamedTuple):
    """A request for the prefill kernel. Its pieces are too many to list, so they are numbered: see `pieces.py`."""

    request: Request
    first_piece: tl.tensor
    splits: tl.tensor  # of each tile of rows, by ranges of keys
    kv_heads: tl.tensor  # that are attended at one time, since their keys fit in L2 together
    first_part: tl.tensor


class Piece(NamedTuple):
    """The unit of work: a tile of rows, over a range of keys.

    The rows are a request's, or else `shared`: then `request` is the row of the block table that they all agree with,
    and its new tokens are records of `Token`. A sparse request has only the keys that it will pick.
    """

    request: Request
    start: tl.tensor  # the new token of the first row
    skip: tl.tensor  # that token's rows which an earlier tile has
    begin: tl.tensor
    end: tl.tensor
    part: tl.tensor  # NONE if this finishes its rows. If `shared`, it counts from each token's own.
    parts: tl.tensor  # of each row
    shared: tl.tensor
    tall: tl.tensor  # the decode kernel takes it in its tall tile
    rank: tl.tensor  # of a sparse request, its place among the live; else NONE
    following: tl.tensor  # the next piece in its chain, or NONE


class Token(NamedTuple):
    """A token that is in parts. Those to be merged come first, and then again as the members of each group."""

    request: Request
    token: tl.tensor  # its row of q
    new: tl.tensor  # its place among its request's new tokens
    part: tl.tensor  # its first; as a member, the first that its group leaves
    parts: tl.tensor


def words_in(kind: type) -> tl.constexpr:
    """A record's size."""
    return word_of(kind, None)


def word_of(kind: type, field: str | None) -> tl.constexpr:
    """Where a field is in its record."""
    own: tuple[str, ...] = kind._fields  # type: ignore[attr-defined]
    fields = [name for outer in own for name in (Request._fields if outer == "request" else (outer,))]
    return tl.constexpr(len(fields) if field is None else fields.index(field))


LIVE_WORDS, LONG_WORDS, PIECE_WORDS, TOKEN_WORDS = map(words_in, (Live, Long, Piece, Token))
_REQUEST_WORDS, _RULE_WORDS = words_in(Request), words_in(Rule)
_FIRST_TOKEN, _FIRST_PIECE = word_of(Live, "first_token"), word_of(Long, "first_piece")


@triton.jit
def header(schedule: Schedule, WORD: tl.constexpr) -> tl.tensor:
    return tl.load(schedule.data + WORD)


@triton.jit
def read_rule(schedule: Schedule, V: tl.constexpr) -> Rule:
    left, right, kind = load_words(schedule.data + RULE, _RULE_WORDS, None)
    return ChunkedRule(left, right, kind, V.chunk) if V.chunk else Rule(left, right, kind)  # type: ignore[return-value]


@triton.jit
def step_fails(schedule: Schedule, rows: int, rule_kind: int, V: tl.constexpr) -> tl.tensor:
    """Whether kernels that were launched for so many rows, and for that kind of rule, can serve none of the step."""
    kind = read_rule(schedule, V).kind
    unserved = (kind != PLAIN) & (kind != rule_kind)
    return unserved | (header(schedule, BROKEN) != 0) | (header(schedule, TOKENS) > rows)


@triton.jit
def write_rule(schedule: Schedule, rule: Rule) -> None:
    store_words(schedule.data + RULE, (rule.left, rule.right, rule.kind), None)


@triton.jit
def read_live(schedule: Schedule, index: tl.tensor) -> Live:
    return Live(*nest(load_words(_live_at(schedule, index), LIVE_WORDS, None)))


@triton.jit
def write_live(schedule: Schedule, index: tl.tensor, record: Live, wanted: tl.tensor) -> None:
    store_words(_live_at(schedule, index), flatten(record), wanted)


@triton.jit
def find_rank(schedule: Schedule, token: tl.tensor) -> tl.tensor:
    """Among the live requests, that of the one which has this row of q."""
    return search(_live_at(schedule, 0) + _FIRST_TOKEN, LIVE_WORDS, header(schedule, LIVE_COUNT), token)


@triton.jit
def find_live(schedule: Schedule, token: tl.tensor) -> Live:
    return read_live(schedule, find_rank(schedule, token))


@triton.jit
def find_long(schedule: Schedule, piece: tl.tensor, lane: tl.tensor) -> Long:
    firsts, count = _long_at(schedule, 0) + _FIRST_PIECE, header(schedule, LONG_COUNT)
    if lane is None:
        index = search(firsts, LONG_WORDS, count, piece)
    else:
        index = search_in_lanes(firsts, LONG_WORDS, count, piece, lane)
    return Long(*nest(load_words(_long_at(schedule, index), LONG_WORDS, None)))


@triton.jit
def write_long(schedule: Schedule, index: tl.tensor, record: Long, wanted: tl.tensor) -> None:
    store_words(_long_at(schedule, index), flatten(record), wanted)


@triton.jit
def read_piece(schedule: Schedule, index: tl.tensor) -> Piece:
    return Piece(*nest(load_words(_piece_at(schedule, index), PIECE_WORDS, None)))


@triton.jit
def write_piece(schedule: Schedule, index: tl.tensor, record: Piece, wanted: tl.tensor) -> None:
    store_words(_piece_at(schedule, index), flatten(record), wanted)


@triton.jit
def read_token(schedule: Schedule, index: tl.tensor, wanted: tl.tensor) -> Token:
    return Token(*nest(load_words(_token_at(schedule, index), TOKEN_WORDS, wanted)))


@triton.jit
def write_token(schedule: Schedule, index: tl.tensor, record: Token, wanted: tl.tensor) -> None:
    store_words(_token_at(schedule, index), flatten(record), wanted)


@triton.jit
def _live_at(schedule: Schedule, index: tl.tensor) -> tl.tensor:
    return schedule.data + (HEADER_WORDS + index * LIVE_WORDS)


@triton.jit
def _long_at(schedule: Schedule, index: tl.tensor) -> tl.tensor:
    return _live_at(schedule, schedule.capacity) + index * LONG_WORDS


@triton.jit
def _piece_at(schedule: Schedule, index: tl.tensor) -> tl.tensor:
    return _long_at(schedule, schedule.capacity) + index * PIECE_WORDS


@triton.jit
def _token_at(schedule: Schedule, index: tl.tensor) -> tl.tensor:
    return schedule.data + (schedule.tokens_at + index * TOKEN_WORDS)


@triton.jit
def load_words(at: tl.tensor, COUNT: tl.constexpr, wanted: tl.tensor) -> tl.tuple:
    """Zeros where not `wanted`, which may be None for everywhere. The compiler drops the loads of unused fields."""
    words = ()
    for word in tl.static_range(COUNT):
        words = words + (tl.load(at + word) if wanted is None else tl.load(at + word, wanted, other=0),)  # type: ignore[assignment]
    return words


@triton.jit
def store_words(at: tl.tensor, words: tl.tuple, wanted: tl.tensor) -> None:
    for word in tl.static_range(len(words)):
        tl.store(at + word, words[word], wanted)


@triton.jit
def flatten(record: tl.tuple) -> tl.tuple:
    """The words of a record that begins with a `Request`."""
    words = (record[0][0], record[0][1], record[0][2], record[0][3])
    for field in tl.static_range(1, len(record)):
        words = words + (record[field],)  # type: ignore[assignment]
    return words


@triton.jit
def nest(words: tl.tuple) -> tl.tuple:
    """The fields of such a record."""
    fields = (Request(words[0], words[1], words[2], words[3]),)
    for word in tl.static_range(_REQUEST_WORDS, len(words)):
        fields = fields + (words[word],)  # type: ignore[assignment]
    return fields
