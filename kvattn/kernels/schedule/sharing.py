"""Finds the requests whose block tables begin alike, so that the decode kernel reads those keys once for all.

The tables form a forest, and a page's count of users falls wherever it branches. So every `stride` keys, each request
signs a tally for its page. Then each reads the tallies along its own path, and ends a range wherever the count falls,
if that range pays. The requests of a branch see the same counts up to there, so they make the same claims unprompted.

The tallies are only a hint, since page ids are folded into a table of fixed size and may be anything. A request joins
a group only if its claim equals its leader's, and their tables agree entry for entry.
"""

import torch
import triton
import triton.language as tl

from kvattn.common import checks, prefixes
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options, launch
from kvattn.kernels.runtime.overlap import await_inputs
from kvattn.kernels.runtime.views import Matrix, matrix_row
from kvattn.kernels.schedule.batch import AT_ONCE, Batch, measure, one_pass, run_on
from kvattn.kernels.schedule.ledger import (
    GROUP_RANGE,
    GROUP_TOKENS,
    LEVELS,
    SEAT,
    Claim,
    Ledger,
    Range,
    Room,
    claim_at,
    read_claim,
    write_claim,
    write_range,
)
from kvattn.kernels.schedule.policy import Policy
from kvattn.kernels.schedule.records import NONE
from kvattn.kernels.tiles import visibility
from kvattn.kernels.tiles.visibility import Request

_TALLIES = tl.constexpr(1 << 18)  # each a count, and the first signer as its distance from `_LAST`
_LAST = tl.constexpr(checks.MAX_REQUESTS)
_MIN_KEYS, _MIN_SAVED, _MIN_GROWTH = map(tl.constexpr, (prefixes.MIN_KEYS, prefixes.MIN_SAVED, prefixes.MIN_GROWTH))
_COMPARED = tl.constexpr(2048)  # entries at a time
_NOWHERE = tl.constexpr(2**31 - 1)


def claim(gpu: Gpu, ledger: Ledger, batch: Batch, policy: Policy, table: Matrix, page_size: int) -> None:
    """Write every request's claims."""
    tallies = torch.zeros(2 * _TALLIES.value, dtype=torch.int32, device=ledger.data.device)
    arguments = ledger, batch, policy, table, tallies, page_size, max(policy.tile, prefixes.STRIDE)
    for signing in (1, 0):
        launch(_claim, gpu, (batch.requests, 1, 1), Options(), *arguments, signing, gpu.at_least(90))


@triton.jit
def _claim(
    ledger: Ledger,
    batch: Batch,
    policy: Policy,
    table: Matrix,
    tallies: tl.tensor,
    page_size: int,
    stride: int,
    signing: int,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    index = tl.program_id(0)
    load = measure(batch, policy, index)
    pages = matrix_row(table, load.request.index)
    stops = tl.where(load.short, tl.maximum(visibility.cached(load.request), 0) // stride, 0)  # no new token is shared
    if signing:
        for start in range(0, stops, AT_ONCE):
            stop = start + tl.arange(0, AT_ONCE)
            tally = _tally(tallies, pages, stop, stops, page_size, stride)
            tl.atomic_add(tally, 1, stop < stops, sem="relaxed")
            tl.atomic_max(tally + 1, _LAST - index, stop < stops, sem="relaxed")
    else:
        begin = 0
        for level in range(LEVELS):
            end, leader = _find_end(tallies, pages, begin, stops, page_size, stride), index
            if end > 0:
                leader = _LAST - tl.load(_tally(tallies, pages, end // stride - 1, stops, page_size, stride) + 1)
                other = measure(batch, policy, leader).request
                if not _agree(pages, matrix_row(table, other.index), begin, end, other.kv_len, page_size):
                    end = 0
            write_claim(ledger, index, level, Claim(leader, begin, end, NONE, 0, 0))
            begin, stops = end, tl.where(end > 0, stops, 0)


@triton.jit
def _tally(
    tallies: tl.tensor, pages: tl.tensor, stop: tl.tensor, stops: tl.tensor, page_size: int, stride: int
) -> tl.tensor:
    """That of the last of the first `(stop + 1) * stride` keys. A page that is longer than a stride has several."""
    key = (stop + 1) * stride - 1
    page = tl.load(pages + key // page_size, stop < stops, other=0)
    return tallies + 2 * ((page * tl.cdiv(page_size, stride) + key % page_size // stride) & (_TALLIES - 1))


@triton.jit
def _find_end(
    tallies: tl.tensor, pages: tl.tensor, begin: tl.tensor, stops: tl.tensor, page_size: int, stride: int
) -> tl.tensor:
    """The first place after `begin` where the path branches and the range pays, or 0. `prefixes.pays` is the twin."""
    start, end = begin // stride, _NOWHERE
    while (start < stops) & (end == _NOWHERE):
        stop = start + tl.arange(0, AT_ONCE)
        users = tl.load(_tally(tallies, pages, stop, stops, page_size, stride), stop < stops, other=0)
        later = tl.load(_tally(tallies, pages, stop + 1, stops, page_size, stride), stop + 1 < stops, other=0)
        keys = (stop + 1) * stride - begin
        pays = (keys >= tl.maximum(_MIN_KEYS, begin // _MIN_GROWTH)) & ((users - 1).to(tl.int64) * keys >= _MIN_SAVED)
        end = tl.min(tl.where(pays & (later < users), begin + keys, _NOWHERE))
        start = tl.where(tl.max(users) > 1, start + AT_ONCE, stops)
    return tl.where(end == _NOWHERE, 0, end)


@triton.jit
def _agree(
    pages: tl.tensor, others: tl.tensor, begin: tl.tensor, end: tl.tensor, other_len: tl.tensor, page_size: int
) -> tl.tensor:
    differs, columns = tl.zeros([_COMPARED], tl.int32), tl.where(end <= other_len, tl.cdiv(end, page_size), 0)
    for start in range(begin // page_size, columns, _COMPARED):
        column = start + tl.arange(0, _COMPARED)
        own = tl.load(pages + column, column < columns, other=0)
        differs |= own ^ tl.load(others + column, column < columns, other=0)
    return (columns > 0) & (tl.max((differs != 0).to(tl.int32)) == 0)


@one_pass
def list_groups(ledger: Ledger, batch: Batch, policy: Policy, room: Room, requests: tl.tensor) -> tl.tensor:
    """Seat the requests whose claims hold, while there is room. List each group as a range, and return how many."""
    groups, taken = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for start in range(0, requests, AT_ONCE):
        index = start + tl.arange(0, AT_ONCE)
        q_len, holds, levels = measure(batch, policy, index).request.q_len, index < requests, tl.zeros_like(index)
        for level in tl.static_range(LEVELS):
            own = read_claim(ledger, index, level, holds)
            holds &= own.end > 0
            led = read_claim(ledger, own.leader, level, holds)
            holds &= (led.leader == own.leader) & (led.begin == own.begin) & (led.end == own.end)
            levels += holds
        wanted = tl.where(levels > 0, (levels + 1) * q_len, 0)
        before, taken = run_on(taken, wanted)
        for level in tl.static_range(LEVELS):
            joins = (level < levels) & (before + wanted <= room.members)
            led_at = claim_at(ledger, read_claim(ledger, index, level, joins).leader, level)
            # Seats are taken in any order. No row's bits depend on its seat, as all tiles of a group are cut alike.
            seat = tl.atomic_add(led_at + GROUP_TOKENS, q_len, joins, sem="relaxed")
            tl.store(claim_at(ledger, index, level) + SEAT, seat, joins)
    if taken > 0:
        tl.debug_barrier()
        seated = tl.zeros([], tl.int32)
        for start in range(0, requests * LEVELS, AT_ONCE):
            index, level_of = (start + tl.arange(0, AT_ONCE)) // LEVELS, tl.arange(0, AT_ONCE) % LEVELS
            own = read_claim(ledger, index, level_of, index < requests)
            # Atomics act on L2, so L1 may still have the count from before them.
            tokens = tl.load(claim_at(ledger, index, level_of) + GROUP_TOKENS, index < requests, other=0, volatile=True)
            number, groups = run_on(groups, tokens > 0)
            first, seated = run_on(seated, tokens)
            members = Request(measure(batch, policy, index).request.index, first, tokens, own.end + tokens)
            write_range(ledger, number, Range(members, own.begin, own.end, NONE), tokens > 0)
            tl.store(claim_at(ledger, index, level_of) + GROUP_RANGE, number, tokens > 0)
        tl.debug_barrier()
    return groups


@triton.jit
def find_group(
    ledger: Ledger, request: tl.tensor, level: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Whether requests are in a group at this level, and if so its range and their seats."""
    own = read_claim(ledger, request, level, wanted)
    joined = wanted & (own.seat != NONE)
    return joined, read_claim(ledger, own.leader, level, joined).range, own.seat
