"""How finely the schedule cuts a step's work, so that all processors end together.

Decode's keys, counted in granules, are laid end to end and cut into one equal share for each worker, as in Stream-K
(arXiv 2301.03598). If a slightly larger share lets every request start on a worker of its own, that is used instead,
which saves restarts and merges.

If a few items of prefill would keep some processors busy long after the rest, as a short chunk of a long request
does, their keys are split too.

Decode waits on memory and prefill on arithmetic, so a step with much of each runs them side by side. A persistent
prefill kernel keeps its share of the processors. Decode is cut finer, for more workers than fit, which start as
processors come free.
"""

import triton
import triton.language as tl

from kvattn.kernels.runtime import tuning
from kvattn.kernels.runtime.tuning import Policy
from kvattn.kernels.schedule.batch import AT_ONCE, MAX_ITEMS, Batch, Load, measure, reach_of
from kvattn.kernels.schedule.records import Request

_SPLIT_KEYS, _PIECE_KEYS = tl.constexpr(tuning.SPLIT_KEYS), tl.constexpr(tuning.PIECE_KEYS)
_INVARIANT_PIECES = tl.constexpr(tuning.INVARIANT_PIECES)
_ITEM_START = tl.constexpr(128)  # starting an item takes as long as this many keys


@triton.jit
def weigh(batch: Batch, policy: Policy) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The keys that all items reach, the workers for decode, and the most programs for prefill."""
    zero = tl.zeros([AT_ONCE], tl.int64)
    tiles, reached, hidden, granules = zero, zero, zero, zero
    may_prefill = (batch.max_query_len > policy.short_len) & (policy.scoring == 0)
    for start in range(0, tl.where(may_prefill, batch.requests, 0), AT_ONCE):
        load = measure(batch, policy, start + tl.arange(0, AT_ONCE))
        reach = reach_of(load.request, batch)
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

    left = tl.maximum(1.0 - programs / tl.maximum(policy.processors, 1), 0.1)
    at_once = 0.97 * left * policy.resident  # with no room to spare, a few programs would make a round of their own
    most = tl.minimum(tl.maximum(decode_keys // _PIECE_KEYS, policy.resident), policy.workers)
    workers = tl.maximum((tl.floor(most / at_once) * at_once).to(tl.int64), 1)
    return tl.where(together, workers, policy.resident), tl.where(together, programs, MAX_ITEMS)


@triton.jit
def choose_share(batch: Batch, policy: Policy, workers: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Granules for each worker, and whether every request starts on a worker of its own."""
    granules, starts = tl.zeros([AT_ONCE], tl.int64), tl.zeros([AT_ONCE], tl.int64)
    for start in range(0, batch.requests, AT_ONCE):
        load = measure(batch, policy, start + tl.arange(0, AT_ONCE))
        granules += load.granules
        starts += load.granules > 0  # starting on a request costs a worker about one granule
    least = tl.maximum(tl.cdiv(tl.sum(granules), workers), policy.min_share)
    streamed = tl.maximum(tl.cdiv(tl.sum(granules + starts), workers), policy.min_share)

    shares = least + tl.arange(0, 8) * tl.cdiv(least, 64)
    needed = tl.zeros([8], tl.int64)
    for start in range(0, batch.requests, AT_ONCE):
        load = measure(batch, policy, start + tl.arange(0, AT_ONCE))
        needed += tl.sum(tl.cdiv(load.granules[None, :], shares[:, None]), 1)
    worthwhile = streamed + streamed // 16 + 1
    best = tl.min(tl.where(needed <= workers, shares, worthwhile + 1))
    return tl.where(best <= worthwhile, best, streamed), (best <= worthwhile) | policy.invariant


@triton.jit
def share_of(load: Load, policy: Policy, share: tl.tensor) -> tl.tensor:
    """A batch-invariant request is cut by its own length alone."""
    if policy.invariant:
        share = tl.maximum(tl.cdiv(load.granules, _INVARIANT_PIECES), 8)
    return share


@triton.jit
def splits_of(load: Load, batch: Batch, cost: tl.tensor) -> tl.tensor:
    """Ranges of keys for each item: as many as make one a processor's share of the cost, or half if that is faster.

    So the split items of a batch never outnumber `spare_items`.
    """
    splits = tl.full(load.tiles.shape, 1, tl.int64)
    if (cost > 0) & (batch.spare_items > 0):
        halves = reach_of(load.request, batch).to(tl.int64) * batch.spare_items // cost
        worthwhile = tl.minimum(load.request.kv_len - load.request.q_len, batch.left) // _SPLIT_KEYS
        wanted = tl.where((halves % 2 == 1) & (halves < 10), halves, halves // 2)
        splits = tl.where(load.tiles > 0, tl.maximum(tl.minimum(wanted, worthwhile), 1), 1)
    return splits


@triton.jit
def section_of(request: Request, batch: Batch, policy: Policy) -> tl.tensor:
    """Packs of query heads whose keys fit in L2 together. A power of two keeps the sections even."""
    fit = tl.maximum(policy.l2_keys // tl.maximum(reach_of(request, batch), 1), 1)
    kv_heads = (fit.to(tl.float32).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.minimum(kv_heads.to(tl.int64) * policy.packs_per_kv_head, policy.item_packs)
