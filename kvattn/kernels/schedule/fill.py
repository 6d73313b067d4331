"""Deals a step's work to fixed grids, on the device, so that planning never waits and can be captured.

Short queries go to the decode kernel as pieces, and longer ones to a prefill kernel as numbered items. `balance.py`
sizes them, and `records.py` says how they are listed.

Summary decode has a second schedule, which deals out the keys to be scored in the same way.
"""

import torch
import triton
import triton.language as tl

from kvattn.kernels.runtime import tuning
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options, await_inputs, launch
from kvattn.kernels.runtime.tuning import Policy
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.balance import choose_share, section_of, share_of, splits_of, weigh
from kvattn.kernels.schedule.batch import AT_ONCE, MAX_ITEMS, Batch, Load, measure
from kvattn.kernels.schedule.records import NONE, Request, Schedule, record, write_record

_ITEM_ROWS = tl.constexpr(tuning.ITEM_ROWS)


def allocate(requests: int, policy: Policy, device: torch.device) -> Schedule:
    capacity = max(requests, 1)
    pieces = policy.workers + capacity * (tuning.INVARIANT_PIECES if policy.invariant else 1)
    words = records.HEADER_WORDS.value + (2 * capacity + pieces) * records.RECORD_WORDS.value
    return Schedule(torch.empty(words, dtype=torch.int32, device=device), capacity)


def most_parts(requests: int, policy: Policy) -> int:
    """How many partial results the pieces can leave."""
    parts = requests * tuning.INVARIANT_PIECES if policy.invariant else 2 * policy.workers
    return parts + requests if policy.scoring else parts


def fill(gpu: Gpu, schedule: Schedule, batch: Batch, policy: Policy) -> None:
    launch(_schedule, gpu, (max(batch.requests, 1), 1, 1), Options(), schedule, batch, policy, gpu.at_least(90))


@triton.jit
def _schedule(schedule: Schedule, batch: Batch, policy: Policy, OVERLAP: tl.constexpr) -> None:
    """One program for each request. Each looks at the whole batch, so none waits for another."""
    await_inputs(OVERLAP)
    index = tl.program_id(0)
    own = measure(batch, policy, index)
    cost, workers, programs = weigh(batch, policy)
    share, whole = choose_share(batch, policy, workers)

    # Each pair is a total over the batch, and over the requests placed ahead of this one.
    zero = tl.zeros([2], tl.int64)
    lives, shorts, longs, line, tiles, split_tiles = zero, zero, zero, zero, zero, zero
    everyone = (tl.arange(0, 2) == 0)[:, None]
    for start in range(0, batch.requests, AT_ONCE):
        others = start + tl.arange(0, AT_ONCE)
        load = measure(batch, policy, others)
        earlier = everyone | (others < index)[None, :]
        longer = load.request.kv_len > own.request.kv_len
        costlier = everyone | (longer | ((load.request.kv_len == own.request.kv_len) & (others < index)))[None, :]
        lives += _count(earlier, load.request.q_len > 0)
        shorts += _count(earlier, load.granules > 0)
        longs += _count(costlier, load.tiles > 0)
        splits = splits_of(load, batch, cost)
        tiles += _count(costlier, load.tiles * splits)
        split_tiles += _count(costlier, tl.where(splits > 1, load.tiles * splits, 0))
        pieces = tl.cdiv(load.granules, share_of(load, policy, share))
        line += _count(earlier, tl.where(whole, pieces, load.granules + (load.granules > 0)))
    live_count, live_rank = tl.split(lives)
    long_count, long_rank = tl.split(longs)
    tile_count, first_tile = tl.split(tiles)

    first_part, parts = _write_pieces(
        schedule, policy, own, share_of(own, policy, share), whole, line, shorts, live_rank
    )
    details = (first_part, tl.where(own.broken, NONE, parts), own.kind, 0)
    write_record(record(schedule, records.LIVE, live_rank), own.request, details, own.request.q_len > 0)
    split_count, first_split = tl.split(split_tiles)
    own_splits = splits_of(own, batch, cost)
    first_spare = batch.first_spare + first_split * policy.item_packs * _ITEM_ROWS
    details = (first_tile * policy.item_packs, own_splits, section_of(own.request, batch, policy), first_spare)
    write_record(record(schedule, records.LONG, long_rank), own.request, details, own.tiles > 0)
    if (own_splits > 1) & (first_split + own.tiles * own_splits == split_count):
        tl.store(schedule.data + records.SPLIT_END, long_rank + 1)
    if index == 0:
        tl.store(schedule.data + records.SPLIT_END, 0, split_count == 0)
        length, _ = tl.split(line)
        _idle_workers(schedule, policy, tl.where(whole, length, tl.cdiv(length, share)))
        _write_header(schedule, batch, policy, live_count, long_count, tile_count * policy.item_packs)
        tl.store(schedule.data + records.PROGRAMS, programs)


@triton.jit
def _count(among: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(among, values.to(tl.int64)[None, :], 0), 1)


@triton.jit
def _write_pieces(
    schedule: Schedule,
    policy: Policy,
    own: Load,
    share: tl.tensor,
    whole: tl.tensor,
    line: tl.tensor,
    shorts: tl.tensor,
    live_rank: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Write one request's pieces. Return the number of its first partial result, and how many it has.

    Worker `w` begins with piece `w`, so that it finds its work in one load, and follows links from there.
    """
    length, before = tl.split(line)
    short_count, rank = tl.split(shorts)
    begin = tl.where(whole, before * share, before)
    keys_begin = tl.where(whole, begin, begin + 1)
    end = keys_begin + own.granules
    first_worker = begin // share
    pieces = tl.where(own.granules > 0, tl.cdiv(end, share) - first_worker, 0).to(tl.int32)
    first_part = tl.where(whole, first_worker, 2 * first_worker + 1)  # a worker leaves two parts at most
    if policy.scoring:  # where every piece leaves one
        first_part = first_worker + rank
    last_word = live_rank if policy.scoring else own.keys
    request = Request(own.request.index, own.request.first_token, own.request.q_len, last_word)
    for start in range(0, pieces, AT_ONCE):
        piece = start + tl.arange(0, AT_ONCE)
        worker = first_worker + piece
        low, high = worker * share, (worker + 1) * share
        first_key = (own.first_granule + tl.maximum(low - keys_begin, 0)) * policy.granule
        end_key = tl.minimum((own.first_granule + high - keys_begin) * policy.granule, own.keys)
        next_round = tl.where(worker + policy.workers < length, worker + policy.workers, NONE)
        next_request = tl.where((high > end) & (rank + 1 < short_count), policy.workers + rank + 1, NONE)
        part = tl.where((pieces > 1) | policy.scoring, first_part + piece, NONE)
        at = record(schedule, records.PIECES, tl.where(low >= begin, worker, policy.workers + rank))
        write_record(at, request, (first_key, end_key, part, tl.where(whole, next_round, next_request)), piece < pieces)
    return first_part, pieces


@triton.jit
def _idle_workers(schedule: Schedule, policy: Policy, busy: tl.tensor) -> None:
    for start in range(busy.to(tl.int32), policy.workers, AT_ONCE):
        worker = start + tl.arange(0, AT_ONCE)
        at = record(schedule, records.PIECES, worker)
        write_record(at, (0, 0, 0, 0), (0, 0, NONE, NONE), worker < policy.workers)


@triton.jit
def _write_header(
    schedule: Schedule, batch: Batch, policy: Policy, lives: tl.tensor, longs: tl.tensor, items: tl.tensor
) -> None:
    tokens = tl.load(batch.query_start + batch.requests)
    broken = (tl.load(batch.query_start) != 0) | (tokens > batch.max_tokens) | (items > MAX_ITEMS)
    longest_short = 0
    for start in range(0, batch.requests, AT_ONCE):
        index = start + tl.arange(0, AT_ONCE)
        begin = tl.load(batch.query_start + index, index < batch.requests, other=0)
        end = tl.load(batch.query_start + index + 1, index < batch.requests, other=0)
        broken |= tl.sum((end < begin).to(tl.int32)) > 0
        load = measure(batch, policy, index)
        longest_short = tl.maximum(longest_short, tl.max(tl.where(load.granules > 0, load.request.q_len, 0)))
    tl.store(schedule.data + records.TOKENS, tl.where(broken, 0, tokens))
    tl.store(schedule.data + records.LIVE_COUNT, tl.where(broken, 0, lives))
    tl.store(schedule.data + records.LONG_COUNT, longs)
    tl.store(schedule.data + records.ITEM_COUNT, tl.where(broken, 0, items))
    tl.store(schedule.data + records.LEFT, batch.left)
    tl.store(schedule.data + records.RIGHT, batch.right)
    tl.store(schedule.data + records.HAS_MASK, batch.has_mask)
    tl.store(schedule.data + records.HAS_SLOTS, batch.has_slots)
    tl.store(schedule.data + records.HAS_POSITIONS, batch.has_positions)
    tl.store(schedule.data + records.BROKEN, broken.to(tl.int32))
    tl.store(schedule.data + records.LONGEST_SHORT, longest_short)
    tl.store(schedule.data + records.TICKET, 0)
