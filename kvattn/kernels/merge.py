"""Ends a step: merges the decode kernel's parts, and fills the rows that no kernel served."""

import triton
import triton.language as tl

from kvattn.kernels import records, softmax
from kvattn.kernels.attention import State, empty_state, store_result
from kvattn.kernels.decode import Parts, part_starts
from kvattn.kernels.gpu import Gpu
from kvattn.kernels.launch import Options, await_inputs, launch
from kvattn.kernels.records import NONE, Schedule, header, read_details, read_request, record
from kvattn.kernels.softmax import NEVER
from kvattn.kernels.variant import Variant
from kvattn.kernels.views import Result, row_starts, store_rows

_HEADS = tl.constexpr(4)  # one for each warp, so that the sum over parts stays within a thread
_NAN = tl.constexpr(float("nan"))


def merge(
    gpu: Gpu, v: Variant, schedule: Schedule, parts: Parts, result: Result, served_len: int, masked: bool
) -> None:
    """`served_len` and `masked` say what the kernels before this one were launched for.

    A replayed graph can meet a step that needs more. Its rows then become NaN rather than stay stale.
    """
    grid = (min(schedule.capacity, result.out.tokens), -(-v.q_heads // _HEADS.value), 1)
    launch(_merge, gpu, grid, Options(), schedule, parts, result, served_len, int(masked), v)


@triton.jit
def _merge(schedule: Schedule, parts: Parts, result: Result, served_len: int, masked: int, V: tl.constexpr) -> None:
    await_inputs(V.overlap)
    rank, ranks = tl.program_id(0), tl.num_programs(0)
    head = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)
    live, head = head < V.q_heads, tl.minimum(head, V.q_heads - 1)
    at = record(schedule, records.LIVE, rank)
    request = read_request(at)
    first_part, count, _, _ = read_details(at)
    tokens, live_count = header(schedule, records.TOKENS), header(schedule, records.LIVE_COUNT)

    broken = (header(schedule, records.BROKEN) != 0) | (header(schedule, records.HAS_MASK) > masked)
    if broken | (tokens > result.out.tokens):
        _fill(result, rank, result.out.tokens, ranks, head, live, _NAN, _NAN, V)
        return
    _fill(result, tokens + rank, result.out.tokens, ranks, head, live, 0.0, NEVER, V)
    if rank < live_count:
        if (count == NONE) | (request.q_len > served_len):
            _fill(result, request.first_token, request.first_token + request.q_len, 1, head, live, _NAN, _NAN, V)
        elif count > 1:
            for new in range(request.q_len):
                state = merge_parts(parts, first_part, count, new, head, V)
                store_result(result, state, request.first_token + new, head, live, V)


@triton.jit
def merge_parts(
    parts: Parts, first: tl.tensor, count: tl.tensor, new: tl.tensor, head: tl.tensor, V: tl.constexpr
) -> State:
    BLOCK: tl.constexpr = 2048 // V.value_width if V.value_width > 64 else 32
    state = empty_state(head.shape[0], V.value_width)
    for start in range(0, count, BLOCK):
        part = start + tl.arange(0, BLOCK)[:, None]
        values_at, offset_at = part_starts(parts, first + part, new, head[None, :], V)
        values = tl.load(values_at[:, :, None] + tl.arange(0, V.value_width), (part < count)[:, :, None], other=0.0)
        offset = tl.load(offset_at, part < count, other=NEVER)
        state = combine(state, State(values, offset, tl.load(offset_at + 1, part < count, other=0.0)))
    return state


@triton.jit
def combine(state: State, more: State) -> State:
    """Take in several states at once: `more` has a leading axis of parts."""
    offset = tl.maximum(state.offset, tl.max(more.offset, 0))
    base = softmax.or_zero(offset)
    fade, weights = tl.exp2(state.offset - base), tl.exp2(more.offset - base[None, :])
    values = state.weighted * fade[:, None] + tl.sum(more.weighted * weights[:, :, None], 0)
    return State(values, offset, state.total * fade + tl.sum(more.total * weights, 0))


@triton.jit
def _fill(
    result: Result,
    begin: tl.tensor,
    end: tl.tensor,
    stride: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    OUT: tl.constexpr,
    LSE: tl.constexpr,
    V: tl.constexpr,
) -> None:
    for index in range(begin, end, stride):
        token = tl.full(head.shape, index, tl.int64)
        rows = tl.full([head.shape[0], V.value_width], OUT, tl.float32)
        store_rows(row_starts(result.out, token, head), live, rows, V.value_dim)
        if result.lse is not None:
            tl.store(result.lse + token * V.q_heads + head, LSE, live)
