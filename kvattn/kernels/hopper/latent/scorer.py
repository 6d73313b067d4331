"""The warpgroup that turns a tile of keys into weights, while the adders are busy with the tile before."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from kvattn.kernels.hopper.compat import barrier
from kvattn.kernels.hopper.latent import jobs
from kvattn.kernels.hopper.latent.channels import WARPS, Channels
from kvattn.kernels.hopper.mail import collect
from kvattn.kernels.hopper.ring import acquire, announce, release, reserve, slot, tile_of
from kvattn.kernels.schedule import pieces
from kvattn.kernels.schedule.records import Schedule, read_rule
from kvattn.kernels.tiles import fp8, scores, softmax, visibility
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.softmax import NEVER, SLACK


@gluon.jit
def score(
    channels: Channels,
    schedule: Schedule,
    inputs: Inputs,
    V: gl.constexpr,
    T: gl.constexpr,
    LONG: gl.constexpr,
    LISTED: gl.constexpr,
) -> None:
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, T.keys, 16])
    rule, turn, n = read_rule(schedule, V), 0, 0
    piece, first_head = collect(channels.pieces, turn, WARPS)
    while piece.end >= 0:
        _, head, sight = jobs.find_rows(schedule, rule, inputs, piece, first_head, layout, V, T, LONG, LISTED)
        last = gl.minimum(pieces.new_token(piece, T.rows - 1, T), piece.request.q_len - 1)
        inner, outer = visibility.seen_by_all(rule, inputs.masks, piece.request, piece.start, last)
        scale = inputs.scoring.scale
        if V.fp8 is not None:
            scale *= fp8.scale_of(inputs.cache.k, first_head // V.group)
        unit = scores.unit(scale, inputs.scoring, V)
        offset = gl.full([T.rows], NEVER, gl.float32, gl.SliceLayout(1, layout))
        total, tiles = gl.zeros_like(offset), jobs.count_tiles(piece, T)

        acquire(channels.q, turn)
        for tile in range(tiles):
            logits = _multiply(channels, n, layout, V, T)
            if tile == tiles - 1:
                barrier()
                release(channels.q, turn)
            logits = scores.cap(logits, scale, V)
            if LISTED:
                base, column = 0, channels.keys.index(slot(channels.k, n)).load(gl.SliceLayout(0, layout))[None, :]
                edge = True
            else:  # with the two bits that differ between threads moved to the base, the columns are constants
                start, column = piece.begin + tile * T.keys, gl.arange(0, T.keys, gl.SliceLayout(0, layout))[None, :]
                base, column = start + (column & 6), column & ~6
                edge = (start < inner) | (start + T.keys > gl.minimum(outer, piece.end))
            if inputs.scoring.slopes is not None:
                distance = visibility.key_positions(sight, inputs.masks, base + column) - sight.position[:, None]
                logits = scores.add_bias(logits, scale, inputs.scoring, head, distance, V)
            if edge:
                logits = visibility.hide(logits, sight, inputs.masks, base, column, V)
            slope, floor, fade, offset = softmax.advance(gl.max(logits, 1), unit, offset, SLACK)
            weights = gl.exp2(logits * slope[:, None] - floor[:, None])

            full = reserve(channels.weights, n)
            tile_of(channels.weights, n).store(weights.to(channels.weights.tiles.dtype))
            channels.fade.store(fade)
            fence_async_shared()
            announce(full)
            total = total * fade + gl.sum(weights, 1)
            n += 1

        full = reserve(channels.masses, turn)
        tile_of(channels.masses, turn, 0).store(softmax.settle(offset, unit))
        tile_of(channels.masses, turn, 1).store(total)
        announce(full)
        turn += 1
        piece, first_head = collect(channels.pieces, turn, WARPS)


@gluon.jit
def _multiply(channels: Channels, n: gl.tensor, LAYOUT: gl.constexpr, V: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    acquire(channels.k, n)
    fence_async_shared()
    # This is 0. Were the queries' address known to be constant, those of all their slices would take registers.
    first = n >> 31
    sums = gl.full([T.rows, T.keys], 0, gl.float32, LAYOUT)
    for half in gl.static_range(2):
        q, k = channels.q.tiles.index(first + half), tile_of(channels.k, n, half)
        sums = warpgroup_mma(q, k.permute((1, 0)), sums, use_acc=half > 0, is_async=True)
    if V.tail_dim:
        q_tail, k_tail = channels.q_tail.index(first), channels.k_tails.index(slot(channels.k, n))
        sums = warpgroup_mma(q_tail, k_tail.permute((1, 0)), sums, is_async=True)
    return warpgroup_mma_wait(0, deps=(sums,))
