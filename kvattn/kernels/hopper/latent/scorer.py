"""The warpgroup that turns a tile of keys into weights, while the adders are busy with the tile before."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from kvattn.kernels.hopper.compat import barrier
from kvattn.kernels.hopper.latent import codes, jobs, products
from kvattn.kernels.hopper.latent.channels import WARPS, Channels, as_matrix, in_codes, key_slabs, own_rows
from kvattn.kernels.hopper.mail import collect
from kvattn.kernels.hopper.registers import EACH_WARP, by_row, sum_in_thread
from kvattn.kernels.hopper.ring import acquire, announce, release, reserve, slot, tile_of
from kvattn.kernels.schedule import pieces
from kvattn.kernels.schedule.records import Piece, Schedule, read_rule
from kvattn.kernels.tiles import fp8, scores, softmax, visibility
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.softmax import NEVER, SLACK
from kvattn.kernels.tiles.visibility import Rule


@gluon.jit
def score(
    channels: Channels,
    schedule: Schedule,
    inputs: Inputs,
    V: gl.constexpr,
    T: gl.constexpr,
    LOW: gl.constexpr,
    LONG: gl.constexpr,
    LISTED: gl.constexpr,
    BOXED: gl.constexpr,
) -> None:
    """`BOXED` says that TMA brings the tiles that `jobs.is_whole` names."""
    rule, turn, n = read_rule(schedule, V), 0, 0
    piece, first_head = collect(channels.pieces, turn, WARPS)
    while piece.end >= 0:
        if LOW is not None and jobs.fits(piece, LOW):
            _score_piece(channels, schedule, rule, inputs, piece, first_head, turn, n, V, LOW, LONG, LISTED, BOXED)
        else:
            _score_piece(channels, schedule, rule, inputs, piece, first_head, turn, n, V, T, LONG, LISTED, BOXED)
        turn, n = turn + 1, n + jobs.count_tiles(piece, T)
        piece, first_head = collect(channels.pieces, turn, WARPS)


@gluon.jit
def _score_piece(
    channels: Channels,
    schedule: Schedule,
    rule: Rule,
    inputs: Inputs,
    piece: Piece,
    first_head: gl.tensor,
    turn: gl.tensor,
    n: gl.tensor,
    V: gl.constexpr,
    T: gl.constexpr,
    LONG: gl.constexpr,
    LISTED: gl.constexpr,
    BOXED: gl.constexpr,
) -> None:
    layout: gl.constexpr = products.zeros(T.rows, T.keys).type.layout
    folded: gl.constexpr = products.layout(8) if T.rows == 64 else layout  # totals meet only when the piece ends
    last = piece.start if LISTED else gl.minimum(pieces.new_token(piece, T.rows - 1, T), piece.request.q_len - 1)
    inner, outer = visibility.seen_by_all(rule, inputs.masks, piece.request, piece.start, last)
    gain = 1.0 if V.fp8 is None else fp8.scale_of(inputs.cache.k, first_head // V.group)
    offset = gl.full([T.rows], NEVER, gl.float32, gl.SliceLayout(1, layout))
    totals, tiles = gl.full([T.rows, 8 if T.rows == 64 else T.keys], 0, gl.float32, folded), jobs.count_tiles(piece, T)

    acquire(channels.q, turn)
    size = gl.full_like(offset, 1)
    if in_codes(V, T):
        size = gl.convert_layout(codes.fit_queries(channels, V, T), offset.type.layout)
    else:
        fence_async_shared()
    scale = size * (inputs.scoring.scale * gain)
    unit = scores.unit(scale, inputs.scoring, V)
    slope, floor, bound = unit, gl.zeros_like(offset), offset  # no offset need move for a score within its `bound`

    for tile in range(tiles):
        start = piece.begin + tile * T.keys
        # This is 0. Were the queries' address known to be constant, those of all their slices would take registers.
        first = n >> 31
        acquire(channels.k, n)
        if not in_codes(V, T):
            if not (BOXED and jobs.is_whole(rule, piece, start, V, T)):
                fence_async_shared()
            pending = _start_products(channels, n, first, V, T)
        if LISTED:
            listed = channels.keys.index(slot(channels.k, n))
            keys = listed.load(EACH_WARP)
            edge = (gl.max(((keys < inner) | (keys >= outer)).to(gl.int32), 0) != 0) | (inputs.masks.tree is not None)
        else:
            edge = (start < inner) | (start + T.keys > gl.minimum(outer, piece.end))
        logits = codes.score(channels, n, first, size, V, T) if in_codes(V, T) else products.finish(pending, T.rows)
        if tile == tiles - 1:
            barrier()
            release(channels.q, turn)

        logits = scores.cap(logits, scale[:, None], V)
        if inputs.scoring.slopes is not None:
            _, head, sight = jobs.find_rows(schedule, rule, inputs, piece, first_head, layout, V, T, LONG, LISTED)
            base, column = _find_keys(channels, n, start, layout, T, LISTED)
            distance = visibility.key_positions(sight, inputs.masks, base + column) - sight.position[:, None]
            logits = scores.add_bias(logits, scale[:, None], inputs.scoring, head, distance, V)
        if edge:  # `first` keeps what only this needs out of the registers
            rows = jobs.find_rows(schedule, rule, inputs, piece, first_head, layout, V, T, LONG, LISTED, first)[2]
            origin, columns = _find_keys(channels, n, start, layout, T, LISTED)
            logits = visibility.hide(logits, rows, inputs.masks, origin, columns, V)
        fade = gl.full_like(offset, 1)
        # With few rows, maxima are spread over the warps, and it is quicker to ask whether any matters.
        if T.rows == 64 or gl.max((logits > bound[:, None]).to(gl.int32).reshape([T.rows * T.keys]), 0):
            slope, floor, fade, offset = softmax.advance(gl.max(logits, 1), unit, offset, SLACK)
            bound, totals = (offset + (SLACK - 1)) / slope, totals * by_row(fade, folded)
        weights = gl.exp2(logits * slope[:, None] - floor[:, None])

        full = reserve(channels.weights, n)
        own_rows(tile_of(channels.weights, n), T).store(weights.to(channels.weights.tiles.dtype))
        own_rows(channels.fades.index(slot(channels.weights, n)), T).store(fade)
        fence_async_shared()
        announce(full)
        if in_codes(V, T):
            release(channels.k, n)
        totals += sum_in_thread(weights, folded) if T.rows == 64 else weights
        n += 1

    full = reserve(channels.masses, turn)
    own_rows(tile_of(channels.masses, turn, 0), T).store(softmax.settle(offset, unit))
    own_rows(tile_of(channels.masses, turn, 1), T).store(gl.sum(totals, 1))
    announce(full)


@gluon.jit
def _start_products(channels: Channels, n: gl.tensor, first: gl.tensor, V: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    slabs = key_slabs(channels, n)
    queries = channels.q.tiles.index(first), channels.q.tiles.index(first + 1)
    keys = as_matrix(slabs[0]).permute((1, 0)), as_matrix(slabs[1]).permute((1, 0))
    if V.tail_dim:
        queries, keys = queries + (channels.q_tail.index(first),), keys + (as_matrix(slabs[2]).permute((1, 0)),)  # type: ignore[assignment]
    return products.start(queries, keys, products.zeros(T.rows, T.keys), ADDS=False)


@gluon.jit
def _find_keys(
    channels: Channels, n: gl.tensor, start: gl.tensor, LAYOUT: gl.constexpr, T: gl.constexpr, LISTED: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """As `visibility.hide` takes them."""
    if LISTED:
        base, column = start * 0, channels.keys.index(slot(channels.k, n)).load(gl.SliceLayout(0, LAYOUT))[None, :]
    else:  # with the two bits that differ between threads moved to the base, 64 rows' columns are constants
        column = gl.arange(0, T.keys, gl.SliceLayout(0, LAYOUT))[None, :]
        base, column = start + (column & 6), column & ~6
    return base, column
