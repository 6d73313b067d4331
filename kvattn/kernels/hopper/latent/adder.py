"""A warpgroup that adds up one half of each row's values, and stores it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvattn.kernels.hopper.compat import barrier
from kvattn.kernels.hopper.latent import jobs, products
from kvattn.kernels.hopper.latent.channels import WARPS, Channels, as_matrix
from kvattn.kernels.hopper.mail import collect
from kvattn.kernels.hopper.ring import acquire, release, tile_of
from kvattn.kernels.hopper.store import store_piece
from kvattn.kernels.runtime.views import Result, row_starts
from kvattn.kernels.schedule import pieces
from kvattn.kernels.schedule.records import NONE, Schedule, read_rule
from kvattn.kernels.tiles import fp8, softmax
from kvattn.kernels.tiles.attention import Inputs, as_output
from kvattn.kernels.tiles.parts import Parts, part_starts, store_mass
from kvattn.kernels.tiles.softmax import State

_EACH_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [WARPS.value, ], [0]))  # holds all the rows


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
    LONG: gl.constexpr,
    LISTED: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = V.value_dim // 2
    layout: gl.constexpr = products.zeros(T.rows, WIDTH).type.layout
    per_row: gl.constexpr = gl.SliceLayout(1, layout)
    turn, n = 0, 0
    piece, first_head = collect(channels.pieces, turn, WARPS)
    while piece.end >= 0:
        values = products.zeros(T.rows, WIDTH)
        for _tile in range(jobs.count_tiles(piece, T)):
            acquire(channels.weights, n)
            if gl.max((channels.fade.load(_EACH_WARP) != 1).to(gl.int32), 0):
                values *= channels.fade.load(per_row)[:, None]
            weights, half = tile_of(channels.weights, n), as_matrix(tile_of(channels.k, n, HALF))
            if not V.knobs[4]:
                values = products.multiply((weights,), (half,), values, ADDS=True)
            barrier()
            release(channels.k, n)
            release(channels.weights, n)
            n += 1

        rule = read_rule(schedule, V)
        new, head, sight = jobs.find_rows(schedule, rule, inputs, piece, first_head, layout, V, T, LONG, LISTED)
        gain = 1.0 if V.fp8 is None else fp8.scale_of(inputs.cache.v, first_head // V.group)
        acquire(channels.masses, turn)
        offset, total = tile_of(channels.masses, turn, 0).load(per_row), tile_of(channels.masses, turn, 1).load(per_row)
        barrier()
        release(channels.masses, turn)
        store_piece(result, parts, State(values, offset, total), gain, schedule, piece, new, head, sight, HALF * WIDTH, V)
        turn += 1
        piece, first_head = collect(channels.pieces, turn, WARPS)
