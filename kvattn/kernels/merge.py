"""Ends a step: merges parts, and fills the rows that no kernel served."""

import triton
import triton.language as tl

from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options, launch
from kvattn.kernels.runtime.overlap import await_inputs, read_early, start_next
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Result
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.records import Schedule, header, read_live, read_token, step_fails
from kvattn.kernels.tiles import softmax
from kvattn.kernels.tiles.attention import fill_rows, store_result
from kvattn.kernels.tiles.parts import Parts, merge_parts, part_row, slices

_OPTIONS = Options(maxnreg=168)  # left to choose, ptxas saves registers by waiting for loads in turn
_PER_PROCESSOR = 3  # programs, with that many registers
_FILL_ROWS = tl.constexpr(16)


def merge(
    gpu: Gpu, v: Variant, schedule: Schedule, parts: Parts, result: Result, served_len: int, rule_kind: int
) -> None:
    """`served_len` and `rule_kind` say what the kernels before this one were launched for.

    A replayed graph can meet a step that needs more. The rows that it cannot serve then become NaN, not stale.
    """
    programs = min(_PER_PROCESSOR * gpu.processors // slices(v), result.out.tokens * v.q_heads)
    launch(_merge, gpu, (programs, 1, slices(v)), _OPTIONS, schedule, parts, result, served_len, rule_kind, v)


@triton.jit
def _merge(schedule: Schedule, parts: Parts, result: Result, served_len: int, rule_kind: int, V: tl.constexpr) -> None:
    if not V.block_size:  # summary decode's scoring is slower for starting early
        start_next(V.overlap)
    read_early(V.overlap)
    tokens = header(schedule, records.TOKENS)
    rows, many = header(schedule, records.TOKEN_COUNT) * V.q_heads, header(schedule, records.MANY) * V.q_heads
    most = header(schedule, records.MOST_PARTS)
    some_fail = header(schedule, records.LONGEST) > served_len
    if step_fails(schedule, result.out.tokens, rule_kind, V):
        _fill(result, 0, result.out.tokens, V, FAILED=True)
        return

    # As few rounds of loads as can be: many rows with few parts each, or one row with its parts over all four warps.
    turn, programs, begin = tl.program_id(0), tl.num_programs(0), 0
    while begin < rows:
        end = tl.where(begin < many, many, rows)
        if (begin >= many) & (end - begin > 4 * programs):
            turn = _merge_rows(schedule, parts, result, begin, end, turn, served_len, 16, 1, V)
        elif (begin >= many) | (most <= 16) | (end > 2 * programs):
            turn = _merge_rows(schedule, parts, result, begin, end, turn, served_len, 4, 1, V)
        else:
            turn = _merge_rows(schedule, parts, result, begin, end, turn, served_len, 1, 4, V)
        begin = end

    if tokens < result.out.tokens:
        _fill(result, tokens, result.out.tokens, V, FAILED=False)
    for rank in range(tl.where(some_fail, header(schedule, records.LIVE_COUNT), 0)):
        live = read_live(schedule, rank)
        if (live.broken != 0) | (live.request.q_len > served_len):
            _fill(result, live.request.first_token, live.request.first_token + live.request.q_len, V, FAILED=True)
    if tl.program_id(0) == 0:
        await_inputs(V.overlap)


@triton.jit
def _merge_rows(
    schedule: Schedule,
    parts: Parts,
    result: Result,
    begin: tl.tensor,
    end: tl.tensor,
    turn: tl.tensor,
    served_len: int,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """Take `ROWS` rows at a time, each with its parts dealt to `LANES` lanes. One of the two numbers is 1.

    The programs take turns, and this one has that `turn`. Return its turn for the rows after `end`.
    """
    while begin + turn * ROWS < end:
        row, lane = begin + turn * ROWS + tl.arange(0, ROWS * LANES) // LANES, tl.arange(0, ROWS * LANES) % LANES
        live, head = row < end, row % V.q_heads
        token = read_token(schedule, row // V.q_heads, live)
        count = (token.parts - lane + (LANES - 1)) // LANES
        most = tl.max(count)
        await_inputs(V.overlap)
        state = merge_parts(parts, part_row(token.part + lane, token.parts, 0, head, V), count, most, LANES, V)
        if LANES > 1:
            state = softmax.combine_rows(state)
        live &= (lane == 0) & (token.request.q_len <= served_len)
        store_result(result, state, token.token, head, live, V)
        turn += tl.num_programs(0)
    return turn - tl.cdiv(end - begin, ROWS)


@triton.jit
def _fill(result: Result, begin: tl.tensor, end: tl.tensor, V: tl.constexpr, FAILED: tl.constexpr) -> None:
    """Make the tokens from `begin` to `end` empty, or NaN, between all the programs."""
    await_inputs(V.overlap)
    begin, end = tl.cast(begin, tl.int64) * V.q_heads, tl.cast(end, tl.int64) * V.q_heads
    program, programs = (
        tl.program_id(0) * tl.num_programs(2) + tl.program_id(2),
        tl.num_programs(0) * tl.num_programs(2),
    )
    for first in range(begin + program * _FILL_ROWS, end, programs * _FILL_ROWS):
        row = first + tl.arange(0, _FILL_ROWS).to(tl.int64)
        fill_rows(result, row, row < end, FAILED, V)
