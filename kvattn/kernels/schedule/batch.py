"""A step's lengths as the schedule reads them on the device, where they may be anything."""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.common import checks
from kvattn.kernels.runtime.tuning import Policy
from kvattn.kernels.runtime.views import Pointer
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.records import Budget, Request

AT_ONCE = tl.constexpr(256)  # requests read at a time
MAX_ITEMS = tl.constexpr(1 << 30)
_MAX_TOKENS = tl.constexpr(checks.MAX_TOKENS)


class Batch(NamedTuple):
    """The lengths, and what the host knows about them."""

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


class Load(NamedTuple):
    """What some requests ask for."""

    request: Request
    broken: tl.tensor
    kind: tl.tensor
    keys: tl.tensor  # that its pieces cover
    first_granule: tl.tensor
    granules: tl.tensor  # int64; 0 unless the decode kernel takes it
    tiles: tl.tensor  # int64; 0 unless a prefill kernel takes it


@triton.jit
def measure(batch: Batch, policy: Policy, index: tl.tensor) -> Load:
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
    return Load(request, broken, kind, keys, first, granules.to(tl.int64), tiles.to(tl.int64))


@triton.jit
def reach_of(request: Request, batch: Batch) -> tl.tensor:
    """How many keys its queries see between them."""
    return tl.minimum(request.kv_len, request.q_len + batch.left)
