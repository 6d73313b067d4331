"""Deals a step's work to fixed grids, on the device, so that planning never waits and can be captured.

Short queries go to the decode kernel. Their keys, counted in granules, are laid end to end and cut into
one equal share for each worker, as in Stream-K (arXiv 2301.03598). If a slightly larger share lets every
request start on a worker of its own, that is used instead, which saves restarts and merges.

Longer queries go to a prefill kernel as numbered items: see `records.find_item`. If a few of them would keep some
processors busy long after the rest, as a short chunk of a long request does, their keys are split too.

Decode waits on memory and prefill on arithmetic, so a step with much of each runs them side by side. A persistent
prefill kernel keeps its share of the processors. Decode is cut finer, for more workers than fit, which start as
processors come free.

Summary decode has a second schedule, which deals out the keys to be scored in the same way.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvattn import checks
from kvattn.kernels import records, tuning
from kvattn.kernels.gpu import Gpu
from kvattn.kernels.launch import Options, await_inputs, launch
from kvattn.kernels.records import NONE, Budget, Request, Schedule, record, write_record
from kvattn.kernels.tuning import Policy
from kvattn.kernels.views import Pointer

_BLOCK = tl.constexpr(256)  # requests read at a time
_MAX_TOKENS = tl.constexpr(checks.MAX_TOKENS)
_MAX_ITEMS = tl.constexpr(1 << 30)
_ITEM_ROWS, _SPLIT_KEYS = tl.constexpr(tuning.ITEM_ROWS), tl.constexpr(tuning.SPLIT_KEYS)
_PIECE_KEYS, _INVARIANT_PIECES = tl.constexpr(tuning.PIECE_KEYS), tl.constexpr(tuning.INVARIANT_PIECES)
_ITEM_START = tl.constexpr(128)  # starting an item takes as long as this many keys


class Batch(NamedTuple):
    """A step's lengths, which may be anything, and what the host knows about them."""

    query_start: Pointer
    kv_lens: Pointer
    requests: int
    max_tokens: int
    max_query_len: int
    max_kv_len: int
    left: int
    right: int
    has_mask: int
    has_slots: int
    has_positions: int
    spare_items: int  # how many items' partial results the scratch holds: twice the processors, or 0
    first_spare: int
    table_rows: Pointer | None = None
    budget: Budget | None = None
    force_dense: Pointer | None = None  # bool; given with a budget, and read if the next is set
    has_force_dense: int = 0


class _Load(NamedTuple):
    """What some requests ask for."""

    request: Request
    broken: tl.tensor
    kind: tl.tensor
    keys: tl.tensor  # that its pieces cover
    first_granule: tl.tensor
    granules: tl.tensor  # int64; 0 unless the decode kernel takes it
    tiles: tl.tensor  # int64; 0 unless a prefill kernel takes it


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
    own = _measure(batch, policy, index)
    cost, workers, programs = _weigh(batch, policy)
    share, whole = _choose_share(batch, policy, workers)

    # Each pair is a total over the batch, and over the requests placed ahead of this one.
    zero = tl.zeros([2], tl.int64)
    lives, shorts, longs, line, tiles, split_tiles = zero, zero, zero, zero, zero, zero
    everyone = (tl.arange(0, 2) == 0)[:, None]
    for start in range(0, batch.requests, _BLOCK):
        others = start + tl.arange(0, _BLOCK)
        load = _measure(batch, policy, others)
        earlier = everyone | (others < index)[None, :]
        longer = load.request.kv_len > own.request.kv_len
        costlier = everyone | (longer | ((load.request.kv_len == own.request.kv_len) & (others < index)))[None, :]
        lives += _count(earlier, load.request.q_len > 0)
        shorts += _count(earlier, load.granules > 0)
        longs += _count(costlier, load.tiles > 0)
        splits = _splits(load, batch, cost)
        tiles += _count(costlier, load.tiles * splits)
        split_tiles += _count(costlier, tl.where(splits > 1, load.tiles * splits, 0))
        pieces = tl.cdiv(load.granules, _share_of(load, policy, share))
        line += _count(earlier, tl.where(whole, pieces, load.granules + (load.granules > 0)))
    live_count, live_rank = tl.split(lives)
    long_count, long_rank = tl.split(longs)
    tile_count, first_tile = tl.split(tiles)

    first_part, parts = _write_pieces(
        schedule, policy, own, _share_of(own, policy, share), whole, line, shorts, live_rank
    )
    details = (first_part, tl.where(own.broken, NONE, parts), own.kind, 0)
    write_record(record(schedule, records.LIVE, live_rank), own.request, details, own.request.q_len > 0)
    split_count, first_split = tl.split(split_tiles)
    own_splits = _splits(own, batch, cost)
    first_spare = batch.first_spare + first_split * policy.item_packs * _ITEM_ROWS
    details = (first_tile * policy.item_packs, own_splits, _section(own.request, batch, policy), first_spare)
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
def _measure(batch: Batch, policy: Policy, index: tl.tensor) -> _Load:
    """Read requests, so that nothing after this can be led out of bounds."""
    inside = index < batch.requests
    begin = tl.minimum(tl.maximum(tl.load(batch.query_start + index, inside, other=0), 0), _MAX_TOKENS)
    end = tl.minimum(tl.maximum(tl.load(batch.query_start + index + 1, inside, other=0), begin), _MAX_TOKENS)
    q_len = tl.maximum(tl.minimum(end, batch.max_tokens) - begin, 0)
    kv_len = tl.load(batch.kv_lens + index, inside, other=0)
    broken = (kv_len < 0) | (kv_len > batch.max_kv_len) | (q_len > batch.max_query_len)
    kv_len = tl.where(broken, 0, kv_len)

    short = ~broken & (q_len > 0) & (q_len <= policy.short_len)
    kind, keys = tl.zeros_like(kv_len), kv_len
    if batch.budget is not None:
        forced = tl.load(batch.force_dense + index, inside & (batch.has_force_dense != 0), other=0) != 0
        kind = tl.where(kv_len > batch.budget.longest_dense, records.SPARSE, records.SHORT)
        kind = tl.where(short & (q_len == 1) & ~forced, kind, records.DENSE)
        size = batch.budget.block_size
        if policy.scoring:  # every block but the last, which may be unfinished
            keys, short = (kv_len - 1) // size * size, kind == records.SPARSE
        else:
            keys = tl.where(kind == records.SPARSE, (batch.budget.blocks - 1) * size + (kv_len - 1) % size + 1, kv_len)

    first = tl.maximum(keys - q_len - batch.left, 0) // policy.granule
    granules = tl.maximum(tl.cdiv(keys, policy.granule) - first, 1)  # with no keys, the zeros must still be written
    granules = tl.where(short, granules, 0)
    tiles = tl.where(~broken & (q_len > policy.short_len), tl.cdiv(q_len, policy.item_tokens), 0)
    row = index if batch.table_rows is None else tl.load(batch.table_rows + index, inside, other=0)
    request = Request(row, begin, q_len, kv_len)
    return _Load(request, broken, kind, keys, first, granules.to(tl.int64), tiles.to(tl.int64))


@triton.jit
def _count(among: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(among, values.to(tl.int64)[None, :], 0), 1)


@triton.jit
def _choose_share(batch: Batch, policy: Policy, workers: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Granules for each worker, and whether every request starts on a worker of its own."""
    granules, starts = tl.zeros([_BLOCK], tl.int64), tl.zeros([_BLOCK], tl.int64)
    for start in range(0, batch.requests, _BLOCK):
        load = _measure(batch, policy, start + tl.arange(0, _BLOCK))
        granules += load.granules
        starts += load.granules > 0  # starting on a request costs a worker about one granule
    least = tl.maximum(tl.cdiv(tl.sum(granules), workers), policy.min_share)
    streamed = tl.maximum(tl.cdiv(tl.sum(granules + starts), workers), policy.min_share)

    shares = least + tl.arange(0, 8) * tl.cdiv(least, 64)
    needed = tl.zeros([8], tl.int64)
    for start in range(0, batch.requests, _BLOCK):
        load = _measure(batch, policy, start + tl.arange(0, _BLOCK))
        needed += tl.sum(tl.cdiv(load.granules[None, :], shares[:, None]), 1)
    worthwhile = streamed + streamed // 16 + 1
    best = tl.min(tl.where(needed <= workers, shares, worthwhile + 1))
    return tl.where(best <= worthwhile, best, streamed), (best <= worthwhile) | policy.invariant


@triton.jit
def _weigh(batch: Batch, policy: Policy) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The keys that all items reach, the workers for decode, and the most programs for prefill."""
    zero = tl.zeros([_BLOCK], tl.int64)
    tiles, reached, hidden, granules = zero, zero, zero, zero
    for start in range(0, tl.where(batch.max_query_len > policy.short_len, batch.requests, 0), _BLOCK):
        load = _measure(batch, policy, start + tl.arange(0, _BLOCK))
        reach = _reach(load.request, batch)
        tiles += load.tiles
        reached += load.tiles * reach
        hidden += load.tiles * tl.where(batch.right == 0, tl.minimum(load.request.q_len, reach) // 2, 0)
        granules += load.granules
    items, keys = tl.sum(tiles) * policy.item_packs, tl.sum(granules) * policy.granule
    prefill_keys = tl.sum(reached - hidden + tiles * _ITEM_START).to(tl.float32) * policy.packs_per_kv_head
    workers, programs = _divide_processors(policy, items, prefill_keys, keys)
    return tl.sum(reached) * policy.item_packs, workers, programs


@triton.jit
def _divide_processors(
    policy: Policy, items: tl.tensor, prefill_keys: tl.tensor, decode_keys: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Decode's workers and prefill's programs, each in whole rounds."""
    fair = policy.processors * prefill_keys / tl.maximum(prefill_keys + decode_keys * policy.decode_cost, 1.0)
    rounds = (items / tl.maximum(fair, 1.0)).to(tl.int64)
    programs = tl.cdiv(items, tl.maximum(rounds, 1))
    # If either has little to do, decode would lose more by its finer pieces than the overlap gains.
    together = (rounds > 0) & (fair > 0.2 * policy.processors) & (programs < 0.9 * policy.processors)

    at_once = policy.resident * tl.maximum(1.0 - programs / tl.maximum(policy.processors, 1), 0.1)
    most = tl.minimum(tl.maximum(decode_keys // _PIECE_KEYS, policy.resident), policy.workers)
    workers = tl.maximum((tl.floor(most / at_once) * at_once).to(tl.int64), 1)
    return tl.where(together, workers, policy.resident), tl.where(together, programs, _MAX_ITEMS)


@triton.jit
def _splits(load: _Load, batch: Batch, cost: tl.tensor) -> tl.tensor:
    """Ranges of keys for each item: as many as make one a processor's share of the cost, or half if that is faster.

    So the split items of a batch never outnumber `spare_items`.
    """
    splits = tl.full(load.tiles.shape, 1, tl.int64)
    if (cost > 0) & (batch.spare_items > 0):
        halves = _reach(load.request, batch).to(tl.int64) * batch.spare_items // cost
        worthwhile = tl.minimum(load.request.kv_len - load.request.q_len, batch.left) // _SPLIT_KEYS
        wanted = tl.where((halves % 2 == 1) & (halves < 10), halves, halves // 2)
        splits = tl.where(load.tiles > 0, tl.maximum(tl.minimum(wanted, worthwhile), 1), 1)
    return splits


@triton.jit
def _reach(request: Request, batch: Batch) -> tl.tensor:
    """How many keys its queries see between them."""
    return tl.minimum(request.kv_len, request.q_len + batch.left)


@triton.jit
def _share_of(load: _Load, policy: Policy, share: tl.tensor) -> tl.tensor:
    """A batch-invariant request is cut by its own length alone."""
    if policy.invariant:
        share = tl.maximum(tl.cdiv(load.granules, _INVARIANT_PIECES), 8)
    return share


@triton.jit
def _write_pieces(
    schedule: Schedule,
    policy: Policy,
    own: _Load,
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
    for start in range(0, pieces, _BLOCK):
        piece = start + tl.arange(0, _BLOCK)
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
def _section(request: Request, batch: Batch, policy: Policy) -> tl.tensor:
    """Packs of query heads whose keys fit in L2 together. A power of two keeps the sections even."""
    fit = tl.maximum(policy.l2_keys // tl.maximum(_reach(request, batch), 1), 1)
    kv_heads = (fit.to(tl.float32).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.minimum(kv_heads.to(tl.int64) * policy.packs_per_kv_head, policy.item_packs)


@triton.jit
def _idle_workers(schedule: Schedule, policy: Policy, busy: tl.tensor) -> None:
    for start in range(busy.to(tl.int32), policy.workers, _BLOCK):
        worker = start + tl.arange(0, _BLOCK)
        at = record(schedule, records.PIECES, worker)
        write_record(at, (0, 0, 0, 0), (0, 0, NONE, NONE), worker < policy.workers)


@triton.jit
def _write_header(
    schedule: Schedule, batch: Batch, policy: Policy, lives: tl.tensor, longs: tl.tensor, items: tl.tensor
) -> None:
    tokens = tl.load(batch.query_start + batch.requests)
    broken = (tl.load(batch.query_start) != 0) | (tokens > batch.max_tokens) | (items > _MAX_ITEMS)
    longest_short = 0
    for start in range(0, batch.requests, _BLOCK):
        index = start + tl.arange(0, _BLOCK)
        begin = tl.load(batch.query_start + index, index < batch.requests, other=0)
        end = tl.load(batch.query_start + index + 1, index < batch.requests, other=0)
        broken |= tl.sum((end < begin).to(tl.int32)) > 0
        load = _measure(batch, policy, index)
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
