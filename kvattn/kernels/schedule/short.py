"""Cuts the decode kernel's ranges into pieces, and chains them so that all its workers end together.

The ranges, counted in tiles, are laid end to end on a line, and each worker takes a share of it, as in Stream-K (arXiv
2301.03598). Workers that start late, after a piece of prefill or of a wide group, take a smaller share.

Some ranges stay off the line, and each of their pieces is a chain of its own:

- A wide group, which has several tiles of rows. These are cut alike and run at the same time, so L2 serves all but one.
- Every range, if a slightly larger share allows that. It saves restarts and merges.
- Every range under batch invariance, where it is cut by its own length alone.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import search
from kvattn.kernels.schedule import policy as policies
from kvattn.kernels.schedule.batch import AT_ONCE, FEWER_AT_ONCE, one_pass, run_on
from kvattn.kernels.schedule.ledger import (
    Ledger,
    Place,
    Range,
    find_place,
    read_account,
    read_place,
    read_range,
    share_at,
    write_place,
)
from kvattn.kernels.schedule.long import Division
from kvattn.kernels.schedule.policy import Policy
from kvattn.kernels.schedule.records import NONE, Piece, Schedule, write_piece
from kvattn.kernels.tiles.visibility import Request

_INVARIANT_PARTS = tl.constexpr(policies.INVARIANT_PARTS)
_TRIED = tl.constexpr(16)  # limits on a piece's tiles
_WIDE_START = tl.constexpr(3.0)  # tiles: starting a piece of a wide group, and leaving its parts


class Shares(NamedTuple):
    """What was decided for decode."""

    limit: tl.tensor  # on the tiles of a piece that is off the line
    whole: tl.tensor  # bool: every range is
    workers: tl.tensor  # that have a share of the line, which the ledger lists


class _Starts(NamedTuple):
    """When the workers come to the line, in tiles: some at once, and the others evenly from `first` to `last`."""

    early: tl.tensor
    first: tl.tensor
    last: tl.tensor


class Line(NamedTuple):
    """The totals, once every range has its place."""

    pieces: tl.tensor
    first_chain: tl.tensor  # those before it are off the line
    chains: tl.tensor
    ranges: tl.tensor  # on it


@one_pass
def choose_shares(ledger: Ledger, policy: Policy, ranges: tl.tensor, prefill: Division) -> Shares:
    narrow, restarts, wide = tl.zeros([], tl.int64), tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for start in range(0, ranges, AT_ONCE):
        tiles, row_tiles = _size(ledger, policy, start + tl.arange(0, AT_ONCE), ranges)
        narrow += tl.sum(tl.where(row_tiles == 1, tiles, 0))
        restarts += tl.sum((row_tiles == 1).to(tl.int64)) * policy.restart
        wide += tl.sum(tl.where(row_tiles > 1, tiles * row_tiles, 0))

    early, limit = tl.cast(policy.workers, tl.int32), tl.zeros([], tl.int64)
    first, last = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    if wide > 0:
        limit, early, first = _fit_wide(ledger, policy, ranges, wide, narrow + restarts)
        last = first
    elif prefill.last_free > 0:
        free = policy.processors - prefill.programs
        early = tl.minimum(free * policy.per_processor // policy.columns, policy.workers)
        per_key = tl.maximum(policy.costs.decode, policy.costs.memory * free / policy.processors)
        per_tile = per_key * policy.per_processor * policy.tile
        first, last = prefill.first_free / per_tile, prefill.last_free / per_tile
        if early == 0:
            first, last = 0.0, last - first

    workers, share, delay = _fill_line(ledger, policy, narrow + restarts, _Starts(early, first, last))
    whole = tl.full([], policy.invariant, tl.int1)
    if (wide == 0) & (delay <= share // 16):
        limit = _fit_whole(ledger, policy, ranges, narrow, tl.maximum(workers, early))
        whole |= limit <= share + share // 16 + 1
    return Shares(limit, whole, workers)


@triton.jit
def _fill_line(
    ledger: Ledger, policy: Policy, length: tl.tensor, starts: _Starts
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """List shares that end together, for as many workers as then have enough to do.

    Return how many those are, the share of the first, and the delay of the last.
    """
    workers, delays, their_delays = tl.full([], 1, tl.int32), tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for start in range(0, policy.workers, AT_ONCE):
        worker = start + tl.arange(0, AT_ONCE)
        delay = _delay(policy, starts, worker)
        before, delays = run_on(delays, delay)
        busy = (worker < policy.workers) & (length + before > worker * (delay + policy.min_share))
        workers = tl.maximum(workers, tl.max(tl.where(busy, worker + 1, 0)))
        their_delays = tl.maximum(their_delays, tl.max(tl.where(busy, before + delay, 0)))
    last = _delay(policy, starts, workers - 1)
    end, position = tl.maximum(tl.cdiv(length + their_delays, workers), last + policy.min_share), tl.zeros([], tl.int64)
    for start in range(0, workers + 1, AT_ONCE):
        worker = start + tl.arange(0, AT_ONCE)
        begin, position = run_on(position, end - _delay(policy, starts, worker))
        tl.store(share_at(ledger, worker), begin, worker <= workers)
    tl.debug_barrier()
    return workers, end, last


@triton.jit
def _delay(policy: Policy, starts: _Starts, worker: tl.tensor) -> tl.tensor:
    """A worker starts with the last of its programs."""
    late = (worker + 1 - starts.early) / tl.maximum(policy.workers - starts.early, 1)
    return tl.where(late > 0, starts.first + (starts.last - starts.first) * late, 0.0).to(tl.int64)


@triton.jit
def _fit_whole(ledger: Ledger, policy: Policy, ranges: tl.tensor, total: tl.tensor, workers: tl.tensor) -> tl.tensor:
    """The least limit near an even share under which the pieces do not outnumber the workers, or a huge one."""
    least = tl.maximum(tl.cdiv(total, workers), policy.min_share)
    limits = least + tl.arange(0, 8) * tl.cdiv(least, 64)
    needed = tl.zeros([8], tl.int64)
    for start in range(0, ranges, AT_ONCE):
        tiles, row_tiles = _size(ledger, policy, start + tl.arange(0, AT_ONCE), ranges)
        needed += tl.sum(row_tiles[:, None] * _cuts(tiles[:, None], limits[None, :]), 0)
    return tl.min(tl.where(needed <= workers, limits, 2**62))


@triton.jit
def _fit_wide(
    ledger: Ledger, policy: Policy, ranges: tl.tensor, wide: tl.tensor, line: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The best limit for wide groups; how many workers then have one piece of them fewer; and that piece's time."""
    workers, cost, tried = policy.workers, policy.costs.wide, tl.arange(0, _TRIED)
    even = (wide + line / cost) / workers
    limits = tl.maximum(tl.ceil(even * tl.exp2(1.0 - tried * (2.0 / _TRIED))).to(tl.int64), policy.min_share)
    pieces, longest = tl.zeros([_TRIED], tl.int64), tl.zeros([_TRIED], tl.float32)
    for start in range(0, ranges, FEWER_AT_ONCE):
        tiles, row_tiles = _size(ledger, policy, start + tl.arange(0, FEWER_AT_ONCE), ranges)
        tiles, row_tiles = tiles[:, None], tl.where(row_tiles > 1, row_tiles, 0)[:, None]
        cuts = _cuts(tiles, limits[None, :])
        pieces += tl.sum(row_tiles * cuts, 0)
        longest = tl.maximum(longest, tl.max(tl.where(row_tiles > 0, tiles.to(tl.float32) / cuts, 0.0), 0))
    each = longest * cost + _WIDE_START
    times = tl.maximum(tl.cdiv(pieces, workers) * each, (pieces * each + line) / workers)
    best = tried == tl.argmin(times, 0)
    early = workers - tl.sum(tl.where(best, pieces, 0)) % workers
    delay = tl.where(early < workers, tl.sum(tl.where(best, each, 0.0)), 0.0)
    return tl.sum(tl.where(best, limits, 0)), early.to(tl.int32), delay


@one_pass
def place_ranges(ledger: Ledger, policy: Policy, ranges: tl.tensor, shares: Shares) -> Line:
    pieces, chains, lined = tl.zeros([], tl.int32), tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    length = tl.zeros([], tl.int64)
    for start in range(0, ranges, AT_ONCE):
        index = start + tl.arange(0, AT_ONCE)
        tiles, row_tiles = _size(ledger, policy, index, ranges)
        on_line = (row_tiles == 1) & ~shares.whole
        low, length = run_on(length, tl.where(on_line, tiles + policy.restart, 0))
        low += policy.restart
        limit = tl.maximum(tl.cdiv(tiles, _INVARIANT_PARTS), 8) if policy.invariant else shares.limit
        cuts = _cuts(tiles, limit)
        if not shares.whole:
            cuts = tl.where(on_line, _worker(ledger, shares, low + tiles - 1) - _worker(ledger, shares, low) + 1, cuts)
        first_piece, pieces = run_on(pieces, row_tiles * cuts)
        first_chain, chains = run_on(chains, tl.where(on_line, 0, row_tiles * cuts))
        rank, lined = run_on(lined, on_line)
        place = Place(first_piece, cuts, tl.where(on_line, NONE, first_chain), low & 0x7FFFFFFF, low >> 31, rank)
        write_place(ledger, index, place, index < ranges)
    workers = tl.where(lined > 0, _worker(ledger, shares, length - 1) + 1, 0).to(tl.int32)
    return Line(pieces, chains, chains + workers, lined)


@one_pass
def list_pieces(
    schedule: Schedule,
    ledger: Ledger,
    policy: Policy,
    ranges: tl.tensor,
    shares: Shares,
    line: Line,
    talls: tl.tensor,
    members_at: tl.tensor,
) -> None:
    """The first piece of each chain is at that chain's number. A later one always starts a range, and follows them."""
    for start in range(0, line.pieces, AT_ONCE):
        number = start + tl.arange(0, AT_ONCE)
        wanted = number < line.pieces
        index = find_place(ledger, ranges, number)
        own, place = read_range(ledger, index, None), read_place(ledger, index, None)
        tiles, row_tiles = _tiles(own, policy), tl.cdiv(own.request.q_len, policy.short_len)
        number -= place.first_piece
        cut, row_tile = number // row_tiles, number % row_tiles

        low = (place.line_high.to(tl.int64) << 31) + place.line_low
        worker, on_line = _worker(ledger, shares, low) + cut, place.first_chain == NONE
        share_begin = tl.load(share_at(ledger, worker), on_line & wanted, other=0)
        share_end = tl.load(share_at(ledger, worker + 1), on_line & wanted, other=0)
        first = tl.where(on_line, tl.maximum(share_begin - low, 0), cut * tiles // place.cuts)
        last = tl.where(on_line, share_end - low, (cut + 1) * tiles // place.cuts)
        continues = on_line & (place.line_rank > 0) & (low - policy.restart > share_begin)
        at = tl.where(on_line, line.first_chain + worker, place.first_chain + number)
        at = tl.where(continues, line.chains + place.line_rank, at)
        goes_on = on_line & (place.line_rank + 1 < line.ranges) & (last > tiles + policy.restart)
        following = tl.where(goes_on, line.chains + place.line_rank + 1, NONE)

        shared, new = own.owner == NONE, row_tile * policy.short_len
        account = read_account(ledger, own.owner, ~shared)
        q_len = tl.minimum(own.request.q_len, new + policy.short_len)
        first_token = own.request.first_token + tl.where(shared, members_at, 0)
        request = Request(own.request.index, first_token, q_len, own.request.kv_len - own.request.q_len + q_len)
        part = tl.where(shared, cut, tl.where(account.parts > 0, account.first_part + cut, NONE))
        begin, end = own.begin + first * policy.tile, tl.minimum(own.begin + last * policy.tile, own.end)
        piece = Piece(request, new, 0, begin, end, part, account.parts, shared, index < talls, account.rank, following)
        write_piece(schedule, at, piece, wanted)


@triton.jit
def _size(ledger: Ledger, policy: Policy, index: tl.tensor, ranges: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each range's tiles of keys, and of rows. Past the last range there are no rows."""
    own = read_range(ledger, index, index < ranges)
    return _tiles(own, policy), tl.cdiv(own.request.q_len, policy.short_len).to(tl.int64)


@triton.jit
def _tiles(own: Range, policy: Policy) -> tl.tensor:
    return tl.maximum(tl.cdiv(own.end - own.begin, policy.tile), 1).to(tl.int64)  # with no keys, zeros must be written


@triton.jit
def _cuts(tiles: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """In 32 bits, since a GPU divides those many times faster."""
    return tl.cdiv(tiles.to(tl.int32), tl.minimum(tl.maximum(limit, 1), 2**30).to(tl.int32)).to(tl.int64)


@triton.jit
def _worker(ledger: Ledger, shares: Shares, position: tl.tensor) -> tl.tensor:
    """Whose share has this tile of the line."""
    return search(share_at(ledger, 0), 1, shares.workers, position)
