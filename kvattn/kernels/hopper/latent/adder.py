"""A warpgroup that adds up one half of each row's values, and stores it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from kvattn.kernels.hopper.compat import barrier
from kvattn.kernels.hopper.latent import jobs
from kvattn.kernels.hopper.latent.channels import WARPS, Channels
from kvattn.kernels.hopper.mail import collect
from kvattn.kernels.hopper.ring import acquire, release, tile_of
from kvattn.kernels.hopper.store import store_rows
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
    # ptxas allows no instruction more registers than a thread starts with, so a product has at most 128 columns.
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, 128, 16])
    per_row: gl.constexpr = gl.SliceLayout(1, layout)
    turn, n = 0, 0
    piece, first_head = collect(channels.pieces, turn, WARPS)
    while piece.end >= 0:
        values = gl.full([T.rows, WIDTH], 0, gl.float32, layout)
        for _tile in range(jobs.count_tiles(piece, T)):
            acquire(channels.weights, n)
            if gl.max((channels.fade.load(_EACH_WARP) != 1).to(gl.int32), 0):
                values *= channels.fade.load(per_row)[:, None]
            values = warpgroup_mma(tile_of(channels.weights, n), tile_of(channels.k, n, HALF), values)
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
        if piece.part == NONE:
            factor, lse = softmax.finish(offset, total, result.sinks, head)
            if HALF == 0 and result.lse is not None:
                gl.store(result.lse + sight.token.to(gl.int64) * V.q_heads + head, lse, sight.live)
            out = as_output(values * (factor * gain)[:, None], result, V)
            store_rows(row_starts(result.out, sight.token, head) + HALF * WIDTH, sight.live, out, WIDTH)
        else:
            row = pieces.any_part(schedule, piece, new, head, sight.live, V)
            if HALF == 0:
                store_mass(parts, row, sight.live, State(values, offset, total), V)
            store_rows(part_starts(parts, row, V)[0] + HALF * WIDTH, sight.live, values * gain, WIDTH)
        turn += 1
        piece, first_head = collect(channels.pieces, turn, WARPS)
