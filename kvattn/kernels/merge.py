"""Ends a step: merges partial results, and fills the rows that no kernel served."""

import triton
import triton.language as tl

from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options, await_inputs, launch, start_next
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Result, load_rows, row_starts, store_rows
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.records import NONE, Schedule, header, read_details, read_request, record
from kvattn.kernels.tiles import softmax
from kvattn.kernels.tiles.attention import State, empty_state, store_result
from kvattn.kernels.tiles.parts import Parts, part_starts
from kvattn.kernels.tiles.softmax import NEVER

_HEADS = tl.constexpr(4)  # one for each warp
_OPTIONS = Options(maxnreg=168)  # left to choose, ptxas saves registers by waiting for loads in turn
_PER_PROCESSOR = 3  # programs, with that many registers
_NAN = tl.constexpr(float("nan"))


def merge(
    gpu: Gpu, v: Variant, schedule: Schedule, parts: Parts, result: Result, served_len: int, masked: bool
) -> None:
    """`served_len` and `masked` say what the kernels before this one were launched for.

    A replayed graph can meet a step that needs more. The rows it cannot serve then become NaN, rather than stay stale.
    """
    requests, columns = min(schedule.capacity, result.out.tokens), -(-v.q_heads // _HEADS.value)
    # The processors that few requests leave idle share out each request's tokens.
    lanes = max(min(_PER_PROCESSOR * gpu.processors // (requests * columns), served_len), 1)
    launch(_merge, gpu, (requests, columns, lanes), _OPTIONS, schedule, parts, result, served_len, int(masked), v)


@triton.jit
def _merge(schedule: Schedule, parts: Parts, result: Result, served_len: int, masked: int, V: tl.constexpr) -> None:
    if not V.block_size:  # summary decode's scoring is slower for starting early
        start_next(V.overlap)
    rank, lane, lanes = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    program, programs = rank * lanes + lane, tl.num_programs(0) * lanes
    head = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)
    live, head = head < V.q_heads, tl.minimum(head, V.q_heads - 1)
    at = record(schedule, records.LIVE, rank)
    request = read_request(at)
    first_part, count, _, _ = read_details(at)
    tokens, live_count = header(schedule, records.TOKENS), header(schedule, records.LIVE_COUNT)
    split_end = header(schedule, records.SPLIT_END)
    unserved = header(schedule, records.LONGEST_SHORT) > served_len  # then the decode kernel may have done nothing
    broken = unserved | (header(schedule, records.BROKEN) != 0) | (header(schedule, records.HAS_MASK) > masked)
    failed = (rank < live_count) & ((count == NONE) | (request.q_len > served_len))
    in_parts = (rank < live_count) & (count > 1)
    needed = failed | in_parts | broken | (tokens != result.out.tokens) | (split_end > 0)
    if not needed and program + tl.program_id(1) > 0:  # one program stays, so that the next kernel waits for all
        return
    await_inputs(V.overlap)  # only now: the attention kernel before this one has already waited for the schedule

    if broken | (tokens > result.out.tokens):
        _fill(result, program, result.out.tokens, programs, head, live, _NAN, _NAN, V)
        return
    _fill(result, tokens + program, result.out.tokens, programs, head, live, 0.0, NEVER, V)
    if failed:
        _fill(result, request.first_token + lane, request.first_token + request.q_len, lanes, head, live, _NAN, _NAN, V)
    elif in_parts:
        for new in range(lane, request.q_len, lanes):
            state = merge_parts(parts, first_part, count, parts.parts, new, head, V)
            store_result(result, state, request.first_token + new, head, live, V)

    for long_rank in range(split_end):  # a long query has tokens enough for every program
        at = record(schedule, records.LONG, long_rank)
        request = read_request(at)
        _, count, _, first_part = read_details(at)
        if (count > 1) & (request.q_len <= served_len):
            for new in range((request.first_token + program) % programs, request.q_len, programs):
                state = merge_parts(parts, first_part, count, count, new, head, V)
                store_result(result, state, request.first_token + new, head, live, V)


@triton.jit
def merge_parts(
    parts: Parts,
    first: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    new: tl.tensor,
    head: tl.tensor,
    V: tl.constexpr,
) -> State:
    BLOCK: tl.constexpr = 2048 // V.value_width if V.value_width > 128 else 16
    state = empty_state(head.shape[0], V.value_width)
    for start in range(0, count, BLOCK):
        values_at, offset_at = part_starts(parts, first + start, stride, new, head, V)
        loaded, top = (), state.offset  # all of a block's loads are in flight before the first is needed
        for index in tl.static_range(BLOCK):
            live = tl.full(head.shape, index < count - start, tl.int1)
            weighted = load_rows(values_at + index * V.value_width, live, V.value_width, V.value_width)
            offset = tl.load(offset_at + 2 * index, live, other=NEVER)
            total = tl.load(offset_at + (2 * index + 1), live, other=0.0)
            loaded = loaded + ((weighted, offset, total),)  # type: ignore[assignment]
        for index in tl.static_range(BLOCK):
            top = tl.maximum(top, loaded[index][1])
        state = _faded(state, top)
        for index in tl.static_range(BLOCK):
            state = _add(state, _faded(State(*loaded[index]), top))
    return state


@triton.jit
def combine(a: State, b: State) -> State:
    offset = tl.maximum(a.offset, b.offset)
    return _add(_faded(a, offset), _faded(b, offset))


@triton.jit
def _faded(state: State, offset: tl.tensor) -> State:
    """The same state, against an offset that is no lower."""
    fade = tl.exp2(state.offset - softmax.or_zero(offset))
    return State(state.weighted * fade[:, None], offset, state.total * fade)


@triton.jit
def _add(a: State, b: State) -> State:
    return State(a.weighted + b.weighted, a.offset, a.total + b.total)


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
