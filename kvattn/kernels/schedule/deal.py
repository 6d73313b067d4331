"""Fills a schedule on the device, so that planning never waits and can be captured.

One program makes a few passes over the requests, so its time is linear in them. Short queries become ranges of keys
(`sharing.py` finds those that several have in common), which `short.py` cuts into pieces for the decode kernel.
`long.py` numbers the pieces of the others, for a prefill kernel. A row that is in several pieces gets parts to merge.

Summary decode has a second schedule, which deals out the keys to be scored in the same way.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options, launch
from kvattn.kernels.runtime.overlap import begin_plan, publish_plan
from kvattn.kernels.runtime.views import Matrix
from kvattn.kernels.schedule import long, records, sharing, short
from kvattn.kernels.schedule import policy as policies
from kvattn.kernels.schedule.batch import AT_ONCE, Batch, given_requests, measure, one_pass, run_on
from kvattn.kernels.schedule.ledger import (
    LEVELS,
    Account,
    Ledger,
    Range,
    Room,
    find_account,
    read_account,
    read_place,
    read_range,
    write_account,
    write_range,
)
from kvattn.kernels.schedule.long import Division
from kvattn.kernels.schedule.policy import Policy
from kvattn.kernels.schedule.records import Live, Schedule, Token, write_live, write_token
from kvattn.kernels.schedule.space import Space
from kvattn.kernels.tiles import visibility
from kvattn.kernels.tiles.visibility import Request

_OPTIONS = Options(num_warps=8)
_MAX_PIECES = tl.constexpr(2**29)
_INVARIANT_PARTS = tl.constexpr(policies.INVARIANT_PARTS)


class _Survey(NamedTuple):
    """Totals over the batch."""

    broken: tl.tensor
    longest: tl.tensor  # as in the header
    talls: tl.tensor  # short requests that need a tall tile
    longs: tl.tensor
    long_work: tl.tensor
    widest: tl.tensor  # the most keys that a long request reaches
    keys_needed: tl.tensor
    long_keys: tl.tensor


class _Totals(NamedTuple):
    """Once every request has its parts."""

    lives: tl.tensor
    tokens: tl.tensor  # to be merged
    many: tl.tensor  # as in the header, as is the next
    most_parts: tl.tensor
    rows: tl.tensor  # of `Parts`


def deal(gpu: Gpu, space: Space, batch: Batch, policy: Policy, table: Matrix, page_size: int, shares: bool) -> None:
    """If it `shares`, first look in the block table for shared prefixes."""
    schedule, ledger, room = space
    if shares:
        sharing.claim(gpu, ledger, batch, policy, table, page_size)
    else:
        room = room._replace(members=0)
    launch(_deal, gpu, (1, 1, 1), _OPTIONS, schedule, ledger, room, batch, policy, gpu.at_least(90))


@triton.jit
def _deal(schedule: Schedule, ledger: Ledger, room: Room, batch: Batch, policy: Policy, OVERLAP: tl.constexpr) -> None:
    begin_plan(OVERLAP)
    survey = _survey(batch, policy)
    requests, longs = tl.where(survey.broken, 0, batch.requests), tl.where(survey.broken, 0, survey.longs)
    groups = tl.zeros([], tl.int32)
    if (batch.budget is None or policy.scoring) and not policy.invariant:
        groups = sharing.list_groups(ledger, batch, policy, room, tl.where(room.members > 0, requests, 0))
    ranges, short_keys, largest = _list_ranges(ledger, batch, policy, requests, groups, survey.talls)
    talls = tl.where((survey.talls > 0) | (largest > policy.low_len), groups + survey.talls, 0)

    never = tl.zeros([], tl.float32)
    prefill = Division(tl.full([], 2**30, tl.int32), tl.cast(policy.processors, tl.int32), never, never)
    if not policy.scoring and not policy.invariant:
        if longs > 0:
            decode = short_keys + ranges * policy.restart * policy.tile
            meanwhile = tl.where((policy.side_by_side != 0) & (largest <= policy.short_len), decode, 0)
            prefill = long.divide(batch, policy, room, survey.long_work, meanwhile.to(tl.float32))
    shares = short.choose_shares(ledger, policy, ranges, prefill)
    line = short.place_ranges(ledger, policy, ranges, shares)
    tl.debug_barrier()
    totals = _open_accounts(schedule, ledger, batch, policy, requests, groups, prefill.limit)
    tl.debug_barrier()

    fits = totals.rows <= room.parts  # always, but a mistake in that sum must not write out of bounds
    broken, long_pieces = survey.broken | ~fits, tl.zeros([], tl.int32)
    if fits:
        short.list_pieces(schedule, ledger, policy, ranges, shares, line, talls, totals.tokens)
        _list_tokens(schedule, ledger, batch, policy, groups, totals)
        if not policy.scoring and longs > 0:
            long_pieces = long.list_long(schedule, ledger, batch, policy, prefill.limit, survey.widest)

    at, wide_at = schedule.data, schedule.data.to(tl.pointer_type(tl.int64))
    tl.store(at + records.TOKENS, tl.where(broken, 0, tl.load(batch.query_start + given_requests(batch))))
    tl.store(at + records.BROKEN, broken)
    tl.store(at + records.LONGEST, survey.longest)
    records.write_rule(schedule, batch.rule)
    tl.store(at + records.HAS_SLOTS, batch.has_slots)
    tl.store(at + records.HAS_POSITIONS, batch.has_positions)
    tl.store(at + records.LIVE_COUNT, tl.where(broken, 0, totals.lives))
    tl.store(at + records.LONG_COUNT, longs)
    tl.store(at + records.TOKEN_COUNT, tl.where(broken, 0, totals.tokens))
    tl.store(at + records.MANY, tl.where(broken, 0, totals.many))
    # This sets the order in which parts are added up.
    tl.store(at + records.MOST_PARTS, _INVARIANT_PARTS if policy.invariant else totals.most_parts)
    tl.store(at + records.CHAINS, tl.where(broken, 0, line.chains))
    tl.store(at + records.LONG_PIECES, long_pieces)
    tl.store(at + records.PROGRAMS, prefill.programs)
    tl.store(at + records.TICKET, 0)
    tl.store(at + records.GROUPS, groups)
    tl.store(wide_at + records.KEYS_NEEDED // 2, tl.where(broken, 0, survey.keys_needed))
    tl.store(wide_at + records.KEYS_READ // 2, tl.where(broken, 0, survey.long_keys + short_keys))
    publish_plan(OVERLAP)


@one_pass
def _survey(batch: Batch, policy: Policy) -> _Survey:
    narrow, wide = tl.zeros([AT_ONCE], tl.int32), tl.zeros([AT_ONCE], tl.int64)
    falls, longest, longs, widest, pieces, needed, long_keys = narrow, narrow, narrow, narrow, wide, wide, wide
    talls, work = narrow, tl.zeros([AT_ONCE], tl.float32)
    for start in range(0, batch.requests, AT_ONCE):
        index = start + tl.arange(0, AT_ONCE)
        begin = tl.load(batch.query_start + index, index < given_requests(batch), other=0)
        falls += tl.load(batch.query_start + index + 1, index < given_requests(batch), other=0) < begin
        load = measure(batch, policy, index)
        q_len, is_long = load.request.q_len, load.pieces > 0
        reach = tl.where(q_len > 0, visibility.reach(batch.rule, load.request), 0)
        longest = tl.maximum(longest, tl.where(load.broken & (q_len > 0), 2**31 - 1, q_len))
        talls += load.short & (q_len > policy.low_len)
        longs += is_long
        widest = tl.maximum(widest, tl.where(is_long, reach, 0))
        pieces += load.pieces
        work += long.work_of(load, batch, policy)
        needed += reach if batch.drafts is None else tl.where(load.last, reach, 0)
        long_keys += tl.where(is_long, reach, 0)
    broken = (tl.load(batch.query_start) != 0) | (tl.load(batch.query_start + given_requests(batch)) > batch.max_tokens)
    broken |= (tl.sum(falls) > 0) | (tl.sum(pieces) > _MAX_PIECES)
    return _Survey(
        broken,
        tl.max(longest),
        tl.sum(talls),
        tl.sum(longs),
        tl.sum(work),
        tl.max(widest),
        tl.sum(needed),
        tl.sum(long_keys),
    )


@one_pass
def _list_ranges(
    ledger: Ledger, batch: Batch, policy: Policy, requests: tl.tensor, groups: tl.tensor, talls: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """After the groups' ranges, list what each short request reads alone.

    Return the number of all, the keys that they read, and the most tokens in a group.
    """
    tall_end, low_end = groups, groups + tl.where(requests > 0, talls, 0)
    keys, largest = tl.zeros([AT_ONCE], tl.int64), tl.zeros([AT_ONCE], tl.int32)
    for start in range(0, groups, AT_ONCE):
        index = start + tl.arange(0, AT_ONCE)
        group = read_range(ledger, index, index < groups)
        keys += group.end - group.begin
        largest = tl.maximum(largest, group.request.q_len)
    for start in range(0, requests, AT_ONCE):
        index = start + tl.arange(0, AT_ONCE)
        load, shared_keys = measure(batch, policy, index), tl.zeros_like(index)
        for level in range(tl.where(groups > 0, LEVELS, 0)):
            joined, group_index, _ = sharing.find_group(ledger, index, level, load.short)
            shared_keys = tl.maximum(shared_keys, read_range(ledger, group_index, joined).end)
        request = Request(load.request.index, load.request.first_token, load.request.q_len, load.keys)
        begin = tl.maximum(visibility.first_owned(batch.rule, request), shared_keys)
        own_keys = load.keys - begin
        if batch.budget is not None:
            own_keys = tl.where(load.kind == records.SPARSE, batch.budget.blocks * batch.budget.block_size, own_keys)
        keys += tl.where(load.short, own_keys, 0)
        tall = request.q_len > policy.low_len
        tall_number, tall_end = run_on(tall_end, load.short & tall)
        low_number, low_end = run_on(low_end, load.short & ~tall)
        number = tl.where(tall, tall_number, low_number)
        write_range(ledger, number, Range(request, begin // policy.tile * policy.tile, load.keys, index), load.short)
        write_account(ledger, index, Account(number, 0, 0, 0, 0, 0), index < requests)
    tl.debug_barrier()
    return low_end, tl.sum(keys), tl.max(largest)


@one_pass
def _open_accounts(
    schedule: Schedule,
    ledger: Ledger,
    batch: Batch,
    policy: Policy,
    requests: tl.tensor,
    groups: tl.tensor,
    limit: tl.tensor,
) -> _Totals:
    """Give each request its parts, and list the live ones."""
    lives, tokens, most = tl.zeros([], tl.int32), tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    many, rows = tl.zeros([], tl.int32), tl.zeros([], tl.int64)
    for start in range(0, requests, AT_ONCE):
        index = start + tl.arange(0, AT_ONCE)
        load, number = measure(batch, policy, index), read_account(ledger, index, index < requests).range
        parts = tl.where(
            load.pieces > 0, long.splits_of(load, batch, limit), read_place(ledger, number, load.short).cuts
        )
        for level in range(tl.where(groups > 0, LEVELS, 0)):
            joined, group_index, _ = sharing.find_group(ledger, index, level, load.short)
            parts += read_place(ledger, group_index, joined).cuts
        parts, q_len = tl.where(parts > 1, parts, 0), load.request.q_len
        rank, lives = run_on(lives, q_len > 0)
        first_token, tokens = run_on(tokens, tl.where(parts > 0, q_len, 0))
        many_before, many = run_on(many, tl.where(_many(parts, policy), q_len, 0))
        first_part, rows = run_on(rows, parts.to(tl.int64) * q_len * policy.q_heads)
        most = tl.maximum(most, tl.max(parts))
        sparse_rank = tl.where(load.kind == records.SPARSE, rank, records.NONE)
        account = Account(number, first_token, many_before, first_part, parts, sparse_rank)
        write_account(ledger, index, account, index < requests)
        write_live(schedule, rank, Live(load.request, index, load.broken, load.kind), q_len > 0)
    return _Totals(lives, tokens, many, most, rows)


@triton.jit
def _many(parts: tl.tensor, policy: Policy) -> tl.tensor:
    """Under batch invariance every token counts as such, since the others' way depends on how many they are."""
    return parts > (0 if policy.invariant else records.FEW_PARTS)


@one_pass
def _list_tokens(
    schedule: Schedule, ledger: Ledger, batch: Batch, policy: Policy, groups: tl.tensor, totals: _Totals
) -> None:
    """A token's parts are its own range's, and then each of its groups'."""
    tokens = totals.tokens
    for start in range(0, tokens, AT_ONCE):
        number = start + tl.arange(0, AT_ONCE)
        wanted, index = number < tokens, find_account(ledger, batch.requests, number)
        load, account = measure(batch, policy, index), read_account(ledger, index, None)
        new = number - account.first_token
        token, part = load.request.first_token + new, account.first_part + new * policy.q_heads * account.parts
        place = tl.where(
            _many(account.parts, policy), account.many_before + new, totals.many + number - account.many_before
        )
        write_token(schedule, place, Token(load.request, token, new, part, account.parts), wanted)
        part += read_place(ledger, account.range, load.short).cuts
        for level in range(tl.where(groups > 0, LEVELS, 0)):
            joined, group_index, seat = sharing.find_group(ledger, index, level, wanted & load.short)
            member = tokens + read_range(ledger, group_index, joined).request.first_token + seat + new
            write_token(schedule, member, Token(load.request, token, new, part, account.parts), joined)
            part += read_place(ledger, group_index, joined).cuts
