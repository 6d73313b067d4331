"""A warpgroup that adds up one half of each row's values, and stores it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvattn.kernels.hopper.compat import barrier
from kvattn.kernels.hopper.latent import codes, jobs, products
from kvattn.kernels.hopper.latent.channels import WARPS, Channels, as_matrix, in_codes, own_rows
from kvattn.kernels.hopper.mail import collect
from kvattn.kernels.hopper.registers import EACH_WARP
from kvattn.kernels.hopper.ring import acquire, release, slot, tile_of
from kvattn.kernels.hopper.store import store_piece
from kvattn.kernels.runtime.views import Result
from kvattn.kernels.schedule.records import Piece, Schedule, read_rule
from kvattn.kernels.tiles import fp8
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.parts import Parts
from kvattn.kernels.tiles.softmax import State

_BY_ROW = gl.constexpr(gl.BlockedLayout([1, 4], [2, 16], [WARPS.value, 1], [1, 0]))


@gluon.jit
def add(
    channels: Channels,
    schedule: Schedule,
    inputs: Inputs,
    result: Result,
    parts: Parts,
    HALF: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
    LOW: gl.constexpr,
    LONG: gl.constexpr,
    LISTED: gl.constexpr,
) -> None:
    turn, n = 0, 0
    piece, first_head = collect(channels.pieces, turn, WARPS)
    while piece.end >= 0:
        if LOW is not None and jobs.fits(piece, LOW):
            _add_piece(
                channels, schedule, inputs, result, parts, piece, first_head, turn, n, HALF, V, LOW, LONG, LISTED
            )
        else:
            _add_piece(channels, schedule, inputs, result, parts, piece, first_head, turn, n, HALF, V, T, LONG, LISTED)
        turn, n = turn + 1, n + jobs.count_tiles(piece, T)
        piece, first_head = collect(channels.pieces, turn, WARPS)


@gluon.jit
def _add_piece(
    channels: Channels,
    schedule: Schedule,
    inputs: Inputs,
    result: Result,
    parts: Parts,
    piece: Piece,
    first_head: gl.tensor,
    turn: gl.tensor,
    n: gl.tensor,
    HALF: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
    LONG: gl.constexpr,
    LISTED: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = V.value_dim // 2
    sums = products.zeros(T.rows, WIDTH)
    for tile in range(n, n + jobs.count_tiles(piece, T)):
        sums = _add_tile(channels, tile, sums, HALF, V, T)

    if T.rows < 64:  # transposed, a thread would store a number at a time
        values = gl.convert_layout(codes.in_order(sums) if in_codes(V, T) else sums, _BY_ROW)
    else:
        values = sums
    layout: gl.constexpr = values.type.layout
    rule = read_rule(schedule, V)
    new, head, sight = jobs.find_rows(schedule, rule, inputs, piece, first_head, layout, V, T, LONG, LISTED)
    gain = 1.0 if V.fp8 is None else fp8.scale_of(inputs.cache.v, first_head // V.group)
    acquire(channels.masses, turn)
    offset = own_rows(tile_of(channels.masses, turn, 0), T).load(gl.SliceLayout(1, layout))
    total = own_rows(tile_of(channels.masses, turn, 1), T).load(gl.SliceLayout(1, layout))
    barrier()
    release(channels.masses, turn)
    store_piece(result, parts, State(values, offset, total), gain, schedule, piece, new, head, sight, HALF * WIDTH, V)


@gluon.jit
def _add_tile(
    channels: Channels, n: gl.tensor, sums: gl.tensor, HALF: gl.constexpr, V: gl.constexpr, T: gl.constexpr
) -> gl.tensor:
    if in_codes(V, T):
        acquire(channels.k, n)
        values = codes.load_values(channels, n, HALF, V, T)
    acquire(channels.weights, n)
    weights = own_rows(tile_of(channels.weights, n), T)
    fade = own_rows(channels.fades.index(slot(channels.weights, n)), T)
    if gl.max((fade.load(EACH_WARP) != 1).to(gl.int32), 0):
        sums *= fade.load(gl.SliceLayout(1, sums.type.layout))[:, None]
    if in_codes(V, T):
        sums = codes.add_values(sums, weights, values)
    else:
        pending = products.start((weights,), (as_matrix(tile_of(channels.k, n, HALF)),), sums, ADDS=True)
        sums = products.finish(pending, T.rows)
    barrier()
    release(channels.k, n)
    release(channels.weights, n)
    return sums
