"""A step's lengths as the schedule reads them on the device, where they may be anything."""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.common import checks
from kvattn.kernels.runtime.views import Pointer
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.pieces import PIECE_ROWS
from kvattn.kernels.schedule.policy import Policy
from kvattn.kernels.tiles.visibility import Request, Rule

AT_ONCE = tl.constexpr(256)  # requests, or anything else that the schedule lists, taken at a time
FEWER_AT_ONCE = tl.constexpr(64)  # where each is tried in many ways, which takes registers and time to compile
_MAX_TOKENS = tl.constexpr(checks.MAX_TOKENS)

# A pass takes and returns only scalars. Inlined into one function, the passes would take twice as long to compile.
one_pass = triton.jit(noinline=True)


class Budget(NamedTuple):
    """`SummaryDecode`, with its defaults worked out."""

    blocks: int
    block_size: int
    local_window: int
    longest_dense: int


class Drafts(NamedTuple):
    """Under summary decode, each new token of a sparse request is scheduled as a request of its own.

    So each of the metadata's requests has several places in the batch. One that stays whole takes the first.
    """

    places: int
    sparse_len: int  # as in `Step`


class Batch(NamedTuple):
    """The lengths, and what the host knows about them."""

    query_start: Pointer
    kv_lens: Pointer
    requests: int  # or with `drafts`, their places
    max_tokens: int
    max_query_len: int
    max_kv_len: int
    rule: Rule
    has_slots: int
    has_positions: int
    table_rows: Pointer | None = None
    budget: Budget | None = None
    force_dense: Pointer | None = None  # bool; given with a budget, and read if the next is set
    has_force_dense: int = 0
    drafts: Drafts | None = None


class Load(NamedTuple):
    """What some requests ask for."""

    request: Request
    broken: tl.tensor
    kind: tl.tensor
    short: tl.tensor  # the decode kernel takes it
    keys: tl.tensor  # that its pieces of decode cover
    pieces: tl.tensor  # of prefill, before any is split: int64, and 0 unless a prefill kernel takes it
    last: tl.tensor  # it has its request's last token


@triton.jit
def measure(batch: Batch, policy: Policy, index: tl.tensor) -> Load:
    """Read requests, so that nothing after this can be led out of bounds."""
    inside = index < batch.requests
    if batch.drafts is not None:
        index, place = index // batch.drafts.places, index % batch.drafts.places
    begin = tl.minimum(tl.maximum(tl.load(batch.query_start + index, inside, other=0), 0), _MAX_TOKENS)
    end = tl.minimum(tl.maximum(tl.load(batch.query_start + index + 1, inside, other=0), begin), _MAX_TOKENS)
    q_len = tl.maximum(tl.minimum(end, batch.max_tokens) - begin, 0)
    kv_len = tl.load(batch.kv_lens + index, inside, other=0)
    broken = (kv_len < 0) | (kv_len > batch.max_kv_len) | (q_len > batch.max_query_len)
    kv_len, last = tl.where(broken, 0, kv_len), inside
    if batch.drafts is not None:
        apart = (q_len <= batch.drafts.sparse_len) & (kv_len > batch.budget.longest_dense) & (kv_len >= q_len)  # type: ignore[union-attr]
        apart &= ~_forced(batch, index, inside)
        later = tl.where(apart, q_len - 1 - place, -place)  # places that are in use after this one
        begin, kv_len, last = begin + place, kv_len - tl.maximum(later, 0), later == 0
        q_len = tl.where(later < 0, 0, tl.where(apart, 1, q_len))

    short, long = ~broken & (q_len > 0) & (q_len <= policy.short_len), ~broken & (q_len > policy.short_len)
    kind, keys = tl.zeros_like(kv_len), kv_len
    if batch.budget is not None:
        forced = _forced(batch, index, inside)
        kind = tl.where(kv_len > batch.budget.longest_dense, records.SPARSE, records.SHORT)
        kind = tl.where(short & (q_len == 1) & ~forced, kind, records.DENSE)
        size = batch.budget.block_size
        if policy.scoring:  # every block but the last, which may be unfinished
            keys, short, long = (kv_len - 1) // size * size, kind == records.SPARSE, q_len < 0
            if batch.drafts is not None:  # the last token's pieces score for all
                short &= last
        else:
            keys = tl.where(kind == records.SPARSE, (batch.budget.blocks - 1) * size + (kv_len - 1) % size + 1, kv_len)

    row_tiles = tl.cdiv(q_len.to(tl.int64) * (policy.q_heads // policy.kv_heads), PIECE_ROWS)
    row = index if batch.table_rows is None else tl.load(batch.table_rows + index, inside, other=0)
    pieces = tl.where(long, row_tiles * policy.kv_heads, 0)
    return Load(Request(row, begin, q_len, kv_len), broken, kind, short, keys, pieces, last)


@triton.jit
def given_requests(batch: Batch) -> tl.tensor:
    """How many the metadata has."""
    return batch.requests if batch.drafts is None else batch.requests // batch.drafts.places


@triton.jit
def _forced(batch: Batch, index: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(batch.force_dense + index, inside & (batch.has_force_dense != 0), other=0) != 0


@triton.jit
def run_on(total: tl.tensor, counts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Lay `counts` end to end after `total`. Return where each starts, and the new total."""
    counts = counts.to(total.dtype)
    return total + tl.cumsum(counts, 0) - counts, total + tl.sum(counts, 0)
