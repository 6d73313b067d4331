"""Where a program's pieces come from: decode's chains, prefill's pieces if `LONG`, or lists of picked keys.

Workers lie along the grid's second axis. Along its first, programs take the same keys for other rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvattn.kernels.runtime.tuning import LATENT_TILE, PIECE_ROWS
from kvattn.kernels.schedule import lists as listed
from kvattn.kernels.schedule import pieces, records
from kvattn.kernels.schedule.lists import Lists
from kvattn.kernels.schedule.records import NONE, Piece, Schedule, header, read_piece
from kvattn.kernels.tiles import visibility
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.visibility import Rule, Sight

HALVES = gl.constexpr(PIECE_ROWS // LATENT_TILE)  # programs to a piece of prefill


@gluon.jit
def count_chains(schedule: Schedule, inputs: Inputs, lists: Lists, LONG: gl.constexpr) -> gl.tensor:
    """Only decode's have more than one piece."""
    if lists is not None:
        count = inputs.q.tokens * lists.cuts
    else:
        count = header(schedule, records.LONG_PIECES if LONG else records.CHAINS)
    return count


@gluon.jit
def find(
    schedule: Schedule,
    rule: Rule,
    inputs: Inputs,
    lists: Lists,
    number: gl.tensor,
    V: gl.constexpr,
    T: gl.constexpr,
    LONG: gl.constexpr,
) -> tuple[Piece, gl.tensor]:
    """A piece, and the head of its first row. Its `end` is negative if this program has no rows in it."""
    if LONG:
        whole, kv_head = pieces.find_long_piece(schedule, rule, inputs.masks.spans, number, V, T)
        # The halves change places from round to round, since a short request leaves the second empty.
        half = (gl.program_id(0) + number // gl.num_programs(1)) % HALVES
        first_head, row = kv_head * V.group, whole.skip + half * T.rows
        start, begin = whole.start + row // V.group, whole.begin // T.keys * T.keys
        end, rest = gl.where(start < whole.request.q_len, whole.end, NONE), (whole.part, whole.parts, 0, 0, 0, NONE)
        piece = Piece(whole.request, start, row % V.group, begin, end, *rest)
    else:
        _, first_head = pieces.column_heads(gl.program_id(0), V, T)
        if lists is None:
            piece = read_piece(schedule, number)
        else:
            piece = listed.find_piece(schedule, lists, number, inputs.q.tokens, V, T)
    return piece, first_head


@gluon.jit
def count_tiles(piece: Piece, T: gl.constexpr) -> gl.tensor:
    """With no keys there is one, all hidden."""
    return gl.maximum(gl.cdiv(piece.end - piece.begin, T.keys), 1)


@gluon.jit
def fits(piece: Piece, T: gl.constexpr) -> gl.tensor:
    """Whether so low a tile holds the rows of a piece of decode."""
    return (piece.request.q_len - piece.start) * T.heads <= T.rows


@gluon.jit
def is_whole(rule: Rule, piece: Piece, start: gl.tensor, V: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """Whether all of a tile's keys are the request's."""
    whole = start + T.keys <= piece.end
    if V.windowed:
        whole &= start >= visibility.first_owned(rule, piece.request)
    return whole


@gluon.jit
def find_rows(
    schedule: Schedule,
    rule: Rule,
    inputs: Inputs,
    piece: Piece,
    first_head: gl.tensor,
    LAYOUT: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
    LONG: gl.constexpr,
    LISTED: gl.constexpr,
    first: gl.tensor = 0,
) -> tuple[gl.tensor, gl.tensor, Sight]:
    """Each row's new token and its query head, and what it sees. `LAYOUT` is that of a tile with these rows."""
    row = first + gl.arange(0, T.rows, gl.SliceLayout(1, LAYOUT))
    if LISTED:
        new, head, sight = pieces.listed_rows(rule, inputs, piece, first_head, row, V, T)
    elif LONG:
        new, head, live = pieces.find_rows(piece, first_head, row, inputs.q.tokens, V, T)
        sight = pieces.own_sight(rule, inputs.masks, piece, new, live)
    else:
        new, head, live = pieces.find_rows(piece, first_head, row, 2**31 - 1, V, T)
        sight = pieces.any_sight(schedule, rule, inputs, piece, new, live)
    return new, head, sight
