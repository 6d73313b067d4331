"""A piece as an attention kernel uses it: where to find it, whose its rows are, and where they go."""

import triton
import triton.language as tl

from kvattn.kernels.runtime import tuning
from kvattn.kernels.runtime.views import Matrix, matrix_row
from kvattn.kernels.schedule.records import NONE, Piece, Schedule, find_long, find_rank, read_piece, read_token
from kvattn.kernels.tiles import visibility
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.parts import part_row
from kvattn.kernels.tiles.picks import Picks, picks_start, stretch
from kvattn.kernels.tiles.visibility import Masks, Request, Rule, Sight, Spans

PIECE_ROWS = tl.constexpr(tuning.PIECE_ROWS)


@triton.jit
def advance(piece: Piece, chain: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A worker's chain and piece after this one. The workers, along the grid's second axis, take the chains in turn."""
    ends = piece.following == NONE
    chain = tl.where(ends, chain + tl.num_programs(1), chain)
    return chain, tl.where(ends, chain, piece.following)


@triton.jit
def next_piece(schedule: Schedule, piece: Piece, chain: tl.tensor, chains: tl.tensor) -> tuple[tl.tensor, Piece]:
    chain, number = advance(piece, chain)
    return chain, read_piece(schedule, tl.where(chain < chains, number, 0))


@triton.jit
def column_heads(column: tl.tensor, V: tl.constexpr, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The KV head of one of a worker's programs, and its first query head."""
    COLUMNS: tl.constexpr = (V.group + T.heads - 1) // T.heads  # of a KV head: one, unless no tile holds its group
    kv_head = column // COLUMNS
    return kv_head, kv_head * V.group + column % COLUMNS * T.heads


@triton.jit
def find_long_piece(
    schedule: Schedule,
    rule: Rule,
    spans: Spans,
    number: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
    lane: tl.tensor = None,
) -> tuple[Piece, tl.tensor]:
    """A piece of prefill, and its KV head. With a warp's `lane` numbers, the search is shorter.

    A request's pieces go by sets of KV heads whose keys fit in L2, and there from its last rows back. Under a causal
    rule that is costliest first, so the launch ends on small pieces.
    """
    long = find_long(schedule, number, lane)
    number, split, part = number - long.first_piece, 0, NONE
    if long.splits > 1:
        number, split = number // long.splits, number % long.splits
        part = long.first_part + split
    row_tiles = tl.cdiv(long.request.q_len.to(tl.int64) * V.group, PIECE_ROWS).to(tl.int32)
    first_head = number // (long.kv_heads * row_tiles) * long.kv_heads
    number -= first_head * row_tiles
    heads = tl.minimum(long.kv_heads, V.kv_heads - first_head)
    first_row = (row_tiles - 1 - number // heads).to(tl.int64) * PIECE_ROWS
    start, skip = (first_row // V.group).to(tl.int32), (first_row % V.group).to(tl.int32)

    last = tl.minimum(start + (skip + PIECE_ROWS - 1) // V.group, long.request.q_len - 1)
    begin, end = visibility.seen_by_any(rule, spans, long.request, start, last)
    if long.splits > 1:
        begin, end = _split(begin, end, split, long.splits, T.keys)
    return Piece(long.request, start, skip, begin, end, part, long.splits, 0, 0, 0, NONE), first_head + number % heads


@triton.jit
def _split(
    low: tl.tensor, high: tl.tensor, split: tl.tensor, splits: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One share of the keys from `low` to `high`, cut between tiles. An empty share is from 0 to 0."""
    first = low // TILE
    tiles = tl.cdiv(high, TILE) - first
    each, spare = tiles // splits, tiles % splits
    first += split * each + tl.minimum(split, spare)
    low, high = tl.maximum(low, first * TILE), tl.minimum(high, (first + each + (split < spare)) * TILE)
    return tl.where(low < high, low, 0), tl.where(low < high, high, 0)


@triton.jit
def with_picks(
    schedule: Schedule, piece: Piece, picks: Picks, table: Matrix, kv_head: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> tuple[Piece, tl.tensor, tl.tensor]:
    """For summary decode: a sparse request is attended as a dense one whose only keys are those picked for this head.

    Return such a piece, the listing of its keys, and their number as `GivenPicks` has it. Saying here that no prefix
    is shared drops the members' lookups from the kernel.
    """
    rank, begin, end, kv_len = piece.rank, piece.begin, piece.end, piece.request.kv_len
    picked = tl.where(rank == NONE, NONE, kv_len)
    if len(picks) > 2:
        rank, planned = find_rank(schedule, piece.request.first_token), kv_len
        picked = tl.load(picks.lengths + rank * V.kv_heads + kv_head)
        kv_len = tl.where(picked >= 0, tl.minimum(picked, picks.count * V.block_size), planned)
        begin, end = stretch(begin, planned, kv_len, T.keys), stretch(end, planned, kv_len, T.keys)
    listing = picks_start(picks, rank, kv_head, V) if picked >= 0 else matrix_row(table, piece.request.index)
    request = Request(piece.request.index, piece.request.first_token, piece.request.q_len, kv_len)
    rest = piece.part, piece.parts, 0, piece.tall, piece.rank, piece.following
    return Piece(request, piece.start, piece.skip, begin, end, *rest), listing, picked


@triton.jit
def new_token(piece: Piece, row: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Each token has `T.heads` rows in turn. They share a KV head, so one load of keys serves them all."""
    return piece.start + (_row_from_start(piece, row, T) // T.heads).to(tl.int32)


@triton.jit
def _row_from_start(piece: Piece, row: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return tl.cast(piece.skip + row if T.rows % T.heads else row, tl.uint32)


@triton.jit
def find_rows(
    piece: Piece, first_head: tl.tensor, row: tl.tensor, tokens: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's new token, its query head, and whether it is real, for a q of `tokens` rows."""
    new = new_token(piece, row, T)
    head = first_head + (_row_from_start(piece, row, T) % T.heads).to(tl.int32)
    live = (new < piece.request.q_len) & (piece.request.first_token + new < tokens)
    if V.group % T.heads:
        live &= head < (first_head // V.group + 1) * V.group
        head = tl.minimum(head, V.q_heads - 1)
    return new, head, live


@triton.jit
def own_sight(rule: Rule, masks: Masks, piece: Piece, new: tl.tensor, live: tl.tensor) -> Sight:
    """For a piece that is not shared."""
    return visibility.sight_of(rule, masks, piece.request, piece.end, new, live)


@triton.jit
def listed_rows(
    rule: Rule, inputs: Inputs, piece: Piece, first_head: tl.tensor, row: tl.tensor, V: tl.constexpr, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, Sight]:
    """For a piece of a list, which has one token, and may have any of its request's keys."""
    _, head, live = find_rows(piece, first_head, row, inputs.q.tokens, V, T)
    new, request = piece.start + row * 0, piece.request
    return new, head, visibility.sight_of(rule, inputs.masks, request, request.kv_len, new, live & (row < T.heads))


@triton.jit
def any_sight(schedule: Schedule, rule: Rule, inputs: Inputs, piece: Piece, new: tl.tensor, live: tl.tensor) -> Sight:
    """Shared keys come before every member's new tokens, so only a bias needs to know where those really are."""
    shared = piece.shared != 0
    member = read_token(schedule, piece.request.first_token + new, live & shared)
    token = tl.where(shared, member.token, piece.request.first_token + new)
    live &= token < inputs.q.tokens
    cached = visibility.cached(piece.request)
    if inputs.scoring.slopes is not None:
        cached, new = tl.where(shared, visibility.cached(member.request), cached), tl.where(shared, member.new, new)
    position = cached + visibility.depth(rule, inputs.masks, token, live, new)
    return Sight(
        rule, piece.request, piece.end, token, live, position, visibility.ahead(rule, inputs.masks.spans, token)
    )


@triton.jit
def any_part(
    schedule: Schedule, piece: Piece, new: tl.tensor, head: tl.tensor, live: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """The row of `Parts` for each of the piece's rows."""
    member = read_token(schedule, piece.request.first_token + new, live & (piece.shared != 0))
    own = part_row(piece.part, piece.parts, new, head, V)
    return tl.where(piece.shared != 0, part_row(member.part + piece.part, member.parts, 0, head, V), own)
