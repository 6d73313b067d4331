"""Attention for few rows over many keys: decodes, drafts, and the requests that share a prefix."""

import triton
import triton.language as tl

from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import launch
from kvattn.kernels.runtime.overlap import await_inputs, read_early, start_next
from kvattn.kernels.runtime.tuning import DecodeSettings
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Result
from kvattn.kernels.schedule import pieces, records
from kvattn.kernels.schedule.records import NONE, Piece, Schedule, header, read_piece, read_rule
from kvattn.kernels.tiles import attention
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.parts import Parts, store_part
from kvattn.kernels.tiles.picks import OUTGROWN, Picks, find_slots
from kvattn.kernels.tiles.prefetch import prefetch
from kvattn.kernels.tiles.softmax import State
from kvattn.kernels.tiles.visibility import Rule


def decode(
    gpu: Gpu,
    v: Variant,
    settings: DecodeSettings,
    schedule: Schedule,
    inputs: Inputs,
    result: Result,
    parts: Parts,
    picks: Picks | None,
    beside: bool,
) -> None:
    """Finish the rows that are in one piece, and leave the others' parts for `merge`.

    `beside` says that the launch before this one is prefill, so that the two may run together.
    """
    # Neighbouring programs take the heads of the same keys, which lie together in memory.
    grid = (settings.columns, settings.workers, 1)
    tiles = settings.low, settings.tall
    launch(_decode, gpu, grid, settings.options, schedule, inputs, result, parts, picks, int(beside), v, *tiles)


@triton.jit
def _decode(
    schedule: Schedule,
    inputs: Inputs,
    result: Result,
    parts: Parts,
    picks: Picks,
    beside: int,
    V: tl.constexpr,
    LOW: tl.constexpr,
    TALL: tl.constexpr,
) -> None:
    kv_head, first_head = pieces.column_heads(tl.program_id(0), V, LOW)
    worker = tl.program_id(1)
    if beside:
        start_next(V.overlap)
    read_early(V.overlap)
    rule, chains, piece = read_rule(schedule, V), header(schedule, records.CHAINS), read_piece(schedule, worker)
    chain = worker
    if (beside == 0) & (chain < chains):
        if V.overlap:
            end = piece.end if picks is None else tl.where(piece.rank == NONE, piece.end, 0)  # picks are not known yet
            prefetch(inputs, piece.request.index, piece.begin, end, kv_head, V)
        await_inputs(V.overlap)

    # Tall pieces come first. Each height has a branch of its own, or what is hoisted out of both would be spilled.
    if TALL is not None and piece.tall != 0:
        # Many short tails may follow a shared prefix, and the low tile starts on one faster. It can if registers allow.
        LOWERS: tl.constexpr = LOW.keys == TALL.keys and not V.windowed and V.fp8 is None and picks is None
        while (chain < chains) & (piece.tall != 0 if LOWERS else True):
            _attend(schedule, rule, inputs, result, parts, picks, piece, first_head, V, TALL)
            chain, piece = pieces.next_piece(schedule, piece, chain, chains)
        if LOWERS:
            _attend_rest(schedule, rule, inputs, result, parts, picks, piece, chain, chains, first_head, V, LOW)
    else:
        _attend_rest(schedule, rule, inputs, result, parts, picks, piece, chain, chains, first_head, V, LOW)
    # The last to start does the waiting, so that it keeps no other program from a processor.
    if (tl.program_id(0) == 0) & (worker == tl.num_programs(1) - 1):
        await_inputs(V.overlap)


@triton.jit
def _attend_rest(
    schedule: Schedule,
    rule: Rule,
    inputs: Inputs,
    result: Result,
    parts: Parts,
    picks: Picks,
    piece: Piece,
    chain: tl.tensor,
    chains: tl.tensor,
    first_head: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    while chain < chains:
        chain, following = pieces.next_piece(schedule, piece, chain, chains)  # on its way while this one is attended
        _attend(schedule, rule, inputs, result, parts, picks, piece, first_head, V, T)
        piece = following


@triton.jit
def _attend(
    schedule: Schedule,
    rule: Rule,
    inputs: Inputs,
    result: Result,
    parts: Parts,
    picks: Picks,
    piece: Piece,
    first_head: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    kv_head = first_head // V.group
    if picks is not None:
        piece, listing, picked = pieces.with_picks(schedule, piece, picks, inputs.table, kv_head, V, T)

    new, head, live = pieces.find_rows(piece, first_head, tl.arange(0, T.rows), 2**31 - 1, V, T)
    sight = pieces.any_sight(schedule, rule, inputs, piece, new, live)
    query, state = attention.load_query(inputs, sight, head, kv_head, V), attention.start_state(V, T)
    if picks is None:
        state = attention.attend_range(state, query, inputs, piece.begin, piece.end, V, T, EDGE=True)
    else:
        for start in range(piece.begin, piece.end, T.keys):
            pages, rows = find_slots(listing, picked >= 0, start, piece.end, V, T)
            state = attention.attend_tile(state, query, inputs, start, pages, rows, V, EDGE=True)
        state = State(state.weighted, state.offset, tl.where(picked == OUTGROWN, float("nan"), state.total))

    state = attention.settle(state, query, inputs, V)
    if piece.part == NONE:
        token = piece.request.first_token + new
        attention.store_result(result, state, token, head, live & (token < inputs.q.tokens), V, KEEP=True)
    else:
        store_part(parts, pieces.any_part(schedule, piece, new, head, live, V), live, state, V)
