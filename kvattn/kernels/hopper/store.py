"""The last step in a piece. Plain stores, since TMA could not stop at the request's last row."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvattn.kernels.hopper.channels import ROWS
from kvattn.kernels.hopper.registers import by_row
from kvattn.kernels.runtime.views import Result, row_starts
from kvattn.kernels.schedule import pieces
from kvattn.kernels.schedule.records import NONE, Piece, Schedule
from kvattn.kernels.tiles import softmax
from kvattn.kernels.tiles.attention import as_output
from kvattn.kernels.tiles.parts import Parts, part_row, part_starts, store_mass
from kvattn.kernels.tiles.softmax import State
from kvattn.kernels.tiles.visibility import Sight


@gluon.jit
def store(
    result: Result,
    parts: Parts,
    state: State,
    gain: gl.tensor,
    piece: Piece,
    kv_head: gl.tensor,
    HALF: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """`gain` is what widening left out of the values."""
    value_layout: gl.constexpr = state.weighted.type.layout
    per_row: gl.constexpr = state.offset.type.layout
    new, head, live = find_rows(piece, kv_head, result, per_row, HALF, V, T)
    if piece.part == NONE:
        factor, lse = softmax.finish(state.offset, state.total, result.sinks, head)
        if result.lse is not None:
            gl.store(result.lse + (piece.request.first_token + new).to(gl.int64) * V.q_heads + head, lse, live)
        out = as_output(state.weighted * by_row(factor * gain, value_layout), result, V).to(
            result.out.data.dtype.element_ty
        )
        # Rearranged, a thread stores 16 bytes at a time. That takes shared memory, which the largest tiles use up.
        CROWDED: gl.constexpr = V.head_width > 128 and (V.widens or T.keys > 64)
        layout: gl.constexpr = value_layout if CROWDED else gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
        own, heads, stored = find_rows(piece, kv_head, result, gl.SliceLayout(1, layout), HALF, V, T)
        starts = row_starts(result.out, piece.request.first_token + own, heads)
        _store_rows(starts, stored, gl.convert_layout(out, layout), V.value_dim)
    else:
        store_mass(parts, part_row(piece.part, piece.parts, new, head, V), live, state, V)
        first, members, left = find_rows(piece, kv_head, result, gl.SliceLayout(1, value_layout), HALF, V, T)
        values, _ = part_starts(parts, part_row(piece.part, piece.parts, first, members, V), V)
        _store_rows(values, left, state.weighted * gain, V.value_width)


@gluon.jit
def store_piece(
    result: Result,
    parts: Parts,
    state: State,
    gain: gl.tensor,
    schedule: Schedule,
    piece: Piece,
    new: gl.tensor,
    head: gl.tensor,
    sight: Sight,
    FIRST: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """As `store`, for any piece, straight from the registers. The state has the channels from `FIRST` on."""
    layout: gl.constexpr = state.weighted.type.layout
    if piece.part == NONE:
        factor, lse = softmax.finish(state.offset, state.total, result.sinks, head)
        if FIRST == 0 and result.lse is not None:
            gl.store(result.lse + sight.token.to(gl.int64) * V.q_heads + head, lse, sight.live)
        out = as_output(state.weighted * by_row(factor * gain, layout), result, V)
        _store_rows(row_starts(result.out, sight.token, head) + FIRST, sight.live, out, out.shape[1])
    else:
        row = pieces.any_part(schedule, piece, new, head, sight.live, V)
        if FIRST == 0:
            store_mass(parts, row, sight.live, state, V)
        _store_rows(part_starts(parts, row, V)[0] + FIRST, sight.live, state.weighted * gain, state.weighted.shape[1])


@gluon.jit
def find_rows(
    piece: Piece,
    kv_head: gl.tensor,
    result: Result,
    LAYOUT: gl.constexpr,
    HALF: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """`pieces.find_rows` for one consumer's."""
    return pieces.find_rows(piece, kv_head * V.group, HALF * ROWS + gl.arange(0, ROWS, LAYOUT), result.out.tokens, V, T)


@gluon.jit
def _store_rows(starts: gl.tensor, live: gl.tensor, rows: gl.tensor, DIM: gl.constexpr) -> None:
    layout: gl.constexpr = rows.type.layout
    channel, inside = gl.arange(0, rows.shape[1], gl.SliceLayout(0, layout))[None, :], by_row(live, layout)
    if DIM < rows.shape[1]:
        inside = inside & (channel < DIM)
    gl.store(by_row(starts, layout) + channel, rows, inside)
