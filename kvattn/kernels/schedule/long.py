"""Deals the long requests to the prefill kernel: how finely to split their keys, and on how many processors.

A few pieces can keep some processors busy long after the rest, as a short chunk of a long request does, unless their
keys are split. And decode waits on memory where prefill waits on arithmetic, so a persistent prefill kernel may leave
some processors to decode from the start. Each limit on a piece's keys is tried with each number of processors, against
a model of the step's time.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.schedule import policy as policies
from kvattn.kernels.schedule.batch import FEWER_AT_ONCE, Batch, Load, measure, one_pass
from kvattn.kernels.schedule.ledger import Ledger, Room, read_account
from kvattn.kernels.schedule.policy import Policy
from kvattn.kernels.schedule.records import Long, Schedule, write_long
from kvattn.kernels.tiles import visibility

_SPLIT_KEYS = tl.constexpr(policies.SPLIT_KEYS)
_TRIED = tl.constexpr(32)  # limits. The first splits nothing, and the last is a sixth of a processor's share.
_SHARES = tl.constexpr(64)  # of the processors, that are tried for prefill
_BUCKETS = tl.constexpr(16)  # by cost, two to an octave
_EDGE_KEYS = tl.constexpr(128)
_UNLIMITED = tl.constexpr(2**30)


class Division(NamedTuple):
    """What was decided for prefill."""

    limit: tl.tensor  # on the keys of a piece
    programs: tl.tensor  # that take pieces
    first_free: tl.tensor  # when the first of them is done, and the last, in the unit of `Costs`
    last_free: tl.tensor  # 0 if decode starts only then


class _Pieces(NamedTuple):
    """Sums over some pieces, for each limit. Over `time`, the next two are a typical and a small piece's time."""

    time: tl.tensor
    squares: tl.tensor
    lows: tl.tensor
    longest: tl.tensor
    split: tl.tensor  # how many leave parts


@one_pass
def divide(batch: Batch, policy: Policy, room: Room, work: tl.tensor, decode_keys: tl.tensor) -> Division:
    """`work` is that of prefill unsplit. `decode_keys`, for each KV head, are those that can be attended meanwhile."""
    costs, processors = policy.costs, policy.processors
    decode_keys *= policy.kv_heads
    least = tl.maximum(work + decode_keys * costs.decode, decode_keys * costs.memory) / processors
    tried = tl.arange(0, _TRIED)
    limits = tl.minimum(least * tl.exp2(1.0 - tried * (3.6 / _TRIED)), _UNLIMITED).to(tl.int32)
    limits = tl.where((tried == 0) | (room.split_pieces == 0), _UNLIMITED, tl.maximum(limits, _SPLIT_KEYS))

    # Like pieces go in whole rounds. Unlike ones go largest first, so the programs end within a small one's time.
    every = _weigh(batch, policy, limits, tl.zeros([_TRIED], tl.float32))
    large = _weigh(batch, policy, limits, 0.6 * every.squares / every.time)
    programs = tl.cdiv(processors * (_SHARES - tl.arange(0, _SHARES)), _SHARES)[:, None]
    typical, mean = large.squares / large.time, every.time / programs
    in_rounds = tl.ceil((large.time / typical - 0.01) / programs) * typical
    last = tl.minimum(in_rounds, large.time / programs + large.lows / large.time)
    last = tl.maximum(last, mean + 0.5 * (every.squares - large.squares) / tl.maximum(every.time - large.time, 1.0))
    last = tl.maximum(last, every.longest)

    # Decode does what it can on the free processors, and the rest on all of them.
    free = (processors - programs) * policy.per_processor // policy.columns * policy.columns / policy.per_processor
    rest = decode_keys - (costs.first + mean) * tl.minimum(free / costs.decode, processors / costs.memory)
    after = mean + costs.first + rest * tl.maximum(costs.memory, costs.decode) / processors
    times = tl.maximum(last, tl.where(rest > 0, after, 0.0))
    times += costs.caution * last + tl.where(every.split > 0, costs.part, 0.0)
    times = tl.where(every.split <= room.split_pieces, times, float("inf"))

    number = tl.arange(0, _SHARES)[:, None] + tried[None, :] * _SHARES
    best = number == tl.min(tl.where(times <= tl.min(times), number, _SHARES * _TRIED - 1))
    first = tl.minimum(tl.maximum(2 * mean - last, large.lows / large.time), last)  # so that their mean is right
    return Division(
        tl.sum(tl.where(best, limits, 0)),
        tl.sum(tl.where(best, programs, 0)),
        costs.first + tl.sum(tl.where(best, first, 0.0)),
        tl.where(decode_keys > 0, costs.first + tl.sum(tl.where(best, last, 0.0)), 0.0),
    )


@triton.jit
def _weigh(batch: Batch, policy: Policy, limits: tl.tensor, floor: tl.tensor) -> _Pieces:
    """Those of the requests whose mean piece takes `floor` or longer."""
    zero = tl.zeros([FEWER_AT_ONCE, _TRIED], tl.float32)
    time, squares, lows, longest, split = zero, zero, zero, zero, zero
    for start in range(0, batch.requests, FEWER_AT_ONCE):
        load = measure(batch, policy, start + tl.arange(0, FEWER_AT_ONCE))
        fewest, mean, most = visibility.row_reach(batch.rule, load.request)
        splits = _splits(most[:, None], limits[None, :]).to(tl.float32)
        extra = _overhead(load, batch, policy)[:, None] + tl.where(splits > 1, policy.costs.part, 0.0)
        each = mean[:, None] / splits + extra
        pieces = tl.where(each >= floor[None, :], load.pieces[:, None].to(tl.float32) * splits, 0.0)
        time += pieces * each
        squares += pieces * each * each
        lows += pieces * each * (fewest[:, None] / splits + extra)
        longest = tl.maximum(longest, tl.where(pieces > 0, most[:, None] / splits + extra, 0.0))
        split += tl.where(splits > 1, pieces, 0.0)
    return _Pieces(tl.sum(time, 0), tl.sum(squares, 0), tl.sum(lows, 0), tl.max(longest, 0), tl.sum(split, 0))


@triton.jit
def _overhead(load: Load, batch: Batch, policy: Policy) -> tl.tensor:
    """Of each piece. Under a window it has a partly hidden tile at both ends."""
    return policy.costs.start + tl.where(batch.rule.left < load.request.kv_len, _EDGE_KEYS, 0)


@triton.jit
def work_of(load: Load, batch: Batch, policy: Policy) -> tl.tensor:
    mean = visibility.row_reach(batch.rule, load.request)[1]
    return load.pieces.to(tl.float32) * (mean + _overhead(load, batch, policy))


@triton.jit
def splits_of(load: Load, batch: Batch, limit: tl.tensor) -> tl.tensor:
    return _splits(_widest(load, batch), limit)


@one_pass
def list_long(
    schedule: Schedule, ledger: Ledger, batch: Batch, policy: Policy, limit: tl.tensor, widest: tl.tensor
) -> tl.tensor:
    """List them roughly costliest first, by a counting sort. Return the number of pieces."""
    requests, pieces = tl.zeros([_BUCKETS], tl.int32), tl.zeros([_BUCKETS], tl.int32)
    for start in range(0, batch.requests, FEWER_AT_ONCE):
        load = measure(batch, policy, start + tl.arange(0, FEWER_AT_ONCE))
        counts = _by_bucket(load, batch, limit, widest)
        requests += tl.sum((counts > 0).to(tl.int32), 0)
        pieces += tl.sum(counts, 0)
    total = tl.sum(pieces)
    requests, pieces = tl.cumsum(requests, 0) - requests, tl.cumsum(pieces, 0) - pieces

    for start in range(0, batch.requests, FEWER_AT_ONCE):
        index = start + tl.arange(0, FEWER_AT_ONCE)
        load = measure(batch, policy, index)
        counts = _by_bucket(load, batch, limit, widest)
        ones = (counts > 0).to(tl.int32)
        rank = tl.sum(ones * (requests[None, :] + tl.cumsum(ones, 0) - 1), 1)
        first_piece = tl.sum(ones * (pieces[None, :] + tl.cumsum(counts, 0) - counts), 1)
        requests += tl.sum(ones, 0)
        pieces += tl.sum(counts, 0)
        first_part = read_account(ledger, index, load.pieces > 0).first_part
        record = Long(
            load.request, first_piece, splits_of(load, batch, limit), _kv_heads(load, batch, policy), first_part
        )
        write_long(schedule, rank, record, load.pieces > 0)
    return total


@triton.jit
def _widest(load: Load, batch: Batch) -> tl.tensor:
    """About the most keys that one of a request's pieces has, unsplit."""
    return visibility.row_reach(batch.rule, load.request)[2]


@triton.jit
def _splits(widest: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.cdiv(widest, limit), 1)


@triton.jit
def _by_bucket(load: Load, batch: Batch, limit: tl.tensor, widest: tl.tensor) -> tl.tensor:
    """`[requests, buckets]`: each request's pieces, in its own bucket. A float's bits rise as its logarithm does."""
    splits = splits_of(load, batch, limit)
    own = (_widest(load, batch) // splits).to(tl.float32).to(tl.int32, bitcast=True)
    top = tl.minimum(widest, limit).to(tl.float32).to(tl.int32, bitcast=True)
    bucket = tl.minimum(tl.maximum(top - own, 0) >> 22, _BUCKETS - 1)
    return tl.where(bucket[:, None] == tl.arange(0, _BUCKETS)[None, :], (load.pieces * splits).to(tl.int32)[:, None], 0)


@triton.jit
def _kv_heads(load: Load, batch: Batch, policy: Policy) -> tl.tensor:
    """How many have keys that fit in L2 together. A power of two keeps the sets even."""
    fit = tl.maximum(policy.l2_keys // tl.maximum(visibility.reach(batch.rule, load.request), 1), 1)
    power = (fit.to(tl.float32).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.minimum(power.to(tl.int32), policy.kv_heads)
