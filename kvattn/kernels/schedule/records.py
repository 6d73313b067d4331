"""The layout of a schedule: one int32 tensor that `schedule.py` fills and every other kernel reads.

After a header come three tables of eight-word records. Each record begins with a `Request`:

- live: the requests that have new tokens, in order, each with the partial results it needs merged, and its kind.
- long: the requests for the prefill kernel, costliest first, each with its first work item, the number of ranges
  that its keys are split into, its section (see `find_item`) and its first spare row of `Parts`.
- pieces: the decode kernel's work, each a range of one request's keys. For a sparse request those are
  the keys it will pick, and `kv_len` is their number. In a schedule for scoring, it is the request's place in `live`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import Pointer

HEADER_WORDS = tl.constexpr(16)
RECORD_WORDS = tl.constexpr(8)

# Words of the header.
TOKENS = tl.constexpr(0)
LIVE_COUNT = tl.constexpr(1)
LONG_COUNT = tl.constexpr(2)
ITEM_COUNT = tl.constexpr(3)
LEFT = tl.constexpr(4)  # the row at position p sees keys p - left to p + right
RIGHT = tl.constexpr(5)
HAS_MASK = tl.constexpr(6)
HAS_SLOTS = tl.constexpr(7)
HAS_POSITIONS = tl.constexpr(8)
BROKEN = tl.constexpr(9)  # query_start makes no sense, so there is no work and the output is NaN
LONGEST_SHORT = tl.constexpr(10)  # the longest query that the decode kernel has
TICKET = tl.constexpr(11)  # a persistent kernel's next item; 0 between launches
SPLIT_END = tl.constexpr(12)  # no long request from this one on is split
PROGRAMS = tl.constexpr(13)  # the most programs of a persistent kernel that take items; the rest make way for decode

# The tables.
LIVE = tl.constexpr(0)
LONG = tl.constexpr(1)
PIECES = tl.constexpr(2)

# The kinds of request, for summary decode.
DENSE = tl.constexpr(0)
SHORT = tl.constexpr(1)  # dense, unless the caller selects its blocks
SPARSE = tl.constexpr(2)

NONE = tl.constexpr(-1)  # as a part, a next piece, or the part count of a request whose lengths make no sense


class Schedule(NamedTuple):
    data: Pointer
    capacity: int  # records in each of the first two tables


class Budget(NamedTuple):
    """`SummaryDecode`, with its defaults worked out."""

    blocks: int
    block_size: int
    local_window: int
    longest_dense: int


class Request(NamedTuple):
    index: tl.tensor  # its row of the block table
    first_token: tl.tensor
    q_len: tl.tensor
    kv_len: tl.tensor


class Item(NamedTuple):
    """Prefill work: some consecutive new tokens of one request, for a pack of query heads and a range of keys."""

    request: Request
    start: tl.tensor  # among the request's new tokens
    pack: tl.tensor
    split: tl.tensor  # which range, of `splits`
    splits: tl.tensor
    part: tl.tensor  # as `part_starts` takes it; NONE if there is one range


@triton.jit
def header(schedule: Schedule, WORD: tl.constexpr) -> tl.tensor:
    return tl.load(schedule.data + WORD)


@triton.jit
def record(schedule: Schedule, TABLE: tl.constexpr, index: tl.tensor) -> tl.tensor:
    return schedule.data + HEADER_WORDS + (TABLE * schedule.capacity + index) * RECORD_WORDS


@triton.jit
def read_request(at: tl.tensor) -> Request:
    return Request(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3))


@triton.jit
def read_details(at: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    return tl.load(at + 4), tl.load(at + 5), tl.load(at + 6), tl.load(at + 7)


@triton.jit
def write_record(at: tl.tensor, request: Request, details: tl.tuple, live: tl.tensor) -> None:
    for word in tl.static_range(4):
        tl.store(at + word, request[word], live)
        tl.store(at + 4 + word, details[word], live)


@triton.jit
def search(
    schedule: Schedule, TABLE: tl.constexpr, WORD: tl.constexpr, count: tl.tensor, value: tl.tensor
) -> tl.tensor:
    """The last of a table's `count` records whose `WORD` is at most `value`."""
    low = count * 0
    while count - low > 1:
        middle = (low + count) >> 1
        reached = tl.load(record(schedule, TABLE, middle) + WORD) <= value
        low = tl.where(reached, middle, low)
        count = tl.where(reached, count, middle)
    return record(schedule, TABLE, low)


@triton.jit
def find_item(schedule: Schedule, number: tl.tensor, PACKS: tl.constexpr, ITEM_TOKENS: tl.constexpr) -> Item:
    """A request's items go by sections of heads whose keys fit in L2, and there from its last token back.

    Under a causal rule that is costliest first, so the launch ends on small items.
    """
    at = search(schedule, LONG, 4, header(schedule, LONG_COUNT), number)
    request = read_request(at)
    first_item, splits, section, first_part = read_details(at)
    number, split, part = number - first_item, 0, NONE
    if splits > 1:
        number, split = number // splits, number % splits
        part = first_part + split
    tiles = tl.cdiv(request.q_len, ITEM_TOKENS)
    first_pack = number // (section * tiles) * section
    number -= first_pack * tiles
    width = tl.minimum(section, PACKS - first_pack)
    return Item(request, (tiles - 1 - number // width) * ITEM_TOKENS, first_pack + number % width, split, splits, part)


@triton.jit
def split_keys(item: Item, low: tl.tensor, high: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The item's share of the keys from `low` to `high`, cut between tiles. The schedule leaves no share empty."""
    if item.splits > 1:
        first = low // TILE
        tiles = tl.cdiv(high, TILE) - first
        each, spare = tiles // item.splits, tiles % item.splits
        begin = first + item.split * each + tl.minimum(item.split, spare)
        low, high = tl.maximum(low, begin * TILE), tl.minimum(high, (begin + each + (item.split < spare)) * TILE)
    return low, high
