"""The memory for a schedule, sized on the host for the worst step within some bounds."""

from typing import NamedTuple

import torch

from kvattn.kernels.runtime.tuning import PIECE_ROWS
from kvattn.kernels.schedule import ledger, records
from kvattn.kernels.schedule.ledger import Ledger, Room
from kvattn.kernels.schedule.policy import INVARIANT_PARTS, SPLIT_KEYS, SPLIT_ROUNDS, Policy
from kvattn.kernels.schedule.records import Schedule

_LEVELS = ledger.LEVELS.value
_MEMBERS = 12  # for each request: enough for four new tokens, in two groups


class Bounds(NamedTuple):
    requests: int
    tokens: int  # new, in all
    query_len: int
    kv_len: int


class Space(NamedTuple):
    schedule: Schedule
    ledger: Ledger
    room: Room


def allocate(bounds: Bounds, policy: Policy, shares: bool, device: torch.device) -> Space:
    """It also suits a policy that differs only in having fewer workers, or larger tiles."""
    requests, workers, q_heads = max(bounds.requests, 1), policy.workers, policy.q_heads
    short_len = min(bounds.query_len, policy.short_len)
    short_tokens = min(requests * short_len, bounds.tokens)
    members = min((1 + _LEVELS) * short_tokens, max(_MEMBERS * requests, 1024)) if shares else 0
    may_split = (
        bounds.query_len > policy.short_len and bounds.kv_len > SPLIT_KEYS and not (policy.invariant or policy.scoring)
    )
    split_pieces = SPLIT_ROUNDS * policy.processors * may_split

    # Each range has a first cut. The line makes one more for each worker, and wide groups at most two.
    more_cuts = requests * (INVARIANT_PARTS - 1) if policy.invariant else 3 * workers if shares else workers
    cut_tokens = min(policy.short_len, short_tokens) if shares else short_len
    first_cuts = min(more_cuts, requests if policy.invariant else workers) * short_len
    parts = (members + first_cuts + more_cuts * cut_tokens) * q_heads + split_pieces * PIECE_ROWS

    ranges = requests + min(requests * _LEVELS, members)
    pieces = ranges + members // max(policy.short_len, 1) + more_cuts + workers + ranges
    tokens_at = records.HEADER_WORDS.value + requests * (records.LIVE_WORDS.value + records.LONG_WORDS.value)
    tokens_at += pieces * records.PIECE_WORDS.value
    claims_at = tokens_at + (parts // (2 * q_heads) + members) * records.TOKEN_WORDS.value
    accounts_at = claims_at + shares * requests * _LEVELS * ledger.CLAIM_WORDS.value
    ranges_at = accounts_at + requests * ledger.ACCOUNT_WORDS.value
    places_at = ranges_at + ranges * ledger.RANGE_WORDS.value
    shares_at = (places_at + ranges * ledger.PLACE_WORDS.value + 1) // 2 * 2
    data = torch.empty(shares_at + 2 * (workers + 1), dtype=torch.int32, device=device)
    return Space(
        Schedule(data, requests, tokens_at),
        Ledger(data, claims_at, accounts_at, ranges_at, places_at, shares_at),
        Room(members, split_pieces, parts),
    )
