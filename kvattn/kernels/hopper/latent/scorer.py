"""The warpgroup that turns a tile of keys into weights, while the adders are busy with the tile before."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from kvattn.kernels.hopper.compat import barrier
from kvattn.kernels.hopper.latent import jobs, products
from kvattn.kernels.hopper.latent.channels import WARPS, Channels, as_matrix, key_slabs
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
    layout: gl.constexpr = products.zeros(T.rows, T.keys).type.layout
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
        # With few rows, the keys are spread over the warps. With a total for each key, they need not meet to add.
        totals = gl.full([T.rows, 1 if T.rows == 64 else T.keys], 0, gl.float32, layout)
        tiles = jobs.count_tiles(piece, T)

        acquire(channels.q, turn)
        for tile in range(tiles):
            logits = _multiply(channels, n, V, T)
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
            if V.knobs[3] < 2:
                fence_async_shared()
            announce(full)
            totals = totals * fade[:, None] + (gl.sum(weights, 1)[:, None] if T.rows == 64 else weights)
            n += 1

        full = reserve(channels.masses, turn)
        tile_of(channels.masses, turn, 0).store(softmax.settle(offset, unit))
        tile_of(channels.masses, turn, 1).store(gl.sum(totals, 1))
        announce(full)
        turn += 1
        piece, first_head = collect(channels.pieces, turn, WARPS)


@gluon.jit
def _multiply(channels: Channels, n: gl.tensor, V: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    acquire(channels.k, n)
    if not V.knobs[3]:
        fence_async_shared()
    # This is 0. Were the queries' address known to be constant, those of all their slices would take registers.
    first = n >> 31
    k = key_slabs(channels, n)
    queries = channels.q.tiles.index(first), channels.q.tiles.index(first + 1)
    keys = as_matrix(k[0]).permute((1, 0)), as_matrix(k[1]).permute((1, 0))
    if V.tail_dim:
        queries, keys = queries + (channels.q_tail.index(first),), keys + (as_matrix(k[2]).permute((1, 0)),)
    return products.zeros(T.rows, T.keys) if V.knobs[4] else products.multiply(queries, keys, products.zeros(T.rows, T.keys), ADDS=False)
