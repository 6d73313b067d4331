"""A warpgroup that attends with half of a piece's rows.

Each step scores one tile of keys and adds in the values of the tile before, as in FlashAttention-3
(arXiv 2407.08608). One loop runs on from piece to piece. That carries the overlap across them, and keeps
the code small: separate first and last steps overflow the instruction cache.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from kvattn.kernels.hopper import units
from kvattn.kernels.hopper.channels import ROWS, Channels, key_tiles, slab_width, slabs, steps_of
from kvattn.kernels.hopper.compat import barrier
from kvattn.kernels.hopper.mail import collect, no_piece
from kvattn.kernels.hopper.registers import (
    by_row,
    max_in_thread,
    operand,
    pack,
    pair_up,
    rescale,
    rough_tanh,
    sum_in_thread,
    unpack,
)
from kvattn.kernels.hopper.ring import acquire, release, tile_of
from kvattn.kernels.hopper.store import find_rows, store
from kvattn.kernels.hopper.turns import await_turn, pass_turn
from kvattn.kernels.runtime.views import Cache, Result
from kvattn.kernels.schedule import pieces
from kvattn.kernels.schedule.records import Piece, Schedule, read_rule
from kvattn.kernels.tiles import fp8, scores, softmax, visibility
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.formats import compact
from kvattn.kernels.tiles.parts import Parts
from kvattn.kernels.tiles.softmax import NEVER, SLACK, State
from kvattn.kernels.tiles.visibility import Rule

_ROUGH_CAP = gl.constexpr(64.0)  # up to this cap, `rough_tanh` moves a weight by about as much as float16 rounds it


@gluon.jit
def consume(
    channels: Channels,
    schedule: Schedule,
    inputs: Inputs,
    result: Result,
    parts: Parts,
    HALF: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    score_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, T.keys, 16])
    value_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, V.value_width, 16])
    folded: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16])
    q_layout: gl.constexpr = gl.DotOperandLayout(0, score_layout, 2)
    DTYPE: gl.constexpr = channels.k.tiles.dtype
    SLAB: gl.constexpr = slab_width(V)
    # Queries in registers spare shared memory a fifth of its reads, and make way early for the next piece's.
    # A soft cap needs those registers for a second copy of the scores.
    HOLDS_Q: gl.constexpr = V.head_width <= (128 if V.soft_cap is None else 64) and V.value_width <= 128
    # Of heads of 192, the registers hold two slabs in three.
    HELD: gl.constexpr = (
        1 if HOLDS_Q else 2 * (slabs(V) == 3 and V.value_width <= 128 and V.soft_cap is None and not V.widens)
    )
    FITS_Q: gl.constexpr = inputs.q.data.dtype.element_ty != DTYPE or V.rotated
    VALUE_DTYPE: gl.constexpr = channels.v.tiles.dtype
    rule, scale = read_rule(schedule, V), inputs.scoring.scale
    if V.widens:
        scale = gl.full([ROWS], 1, gl.float32, gl.SliceLayout(1, folded))
    unit = scores.unit(scale, inputs.scoring, V)

    held: gl.tuple = ()
    for _ in gl.static_range(HELD):
        held = held + (pack(gl.full([ROWS, SLAB], 0, DTYPE, q_layout)),)
    no_scores = gl.full([ROWS, T.keys], 0, gl.float32, score_layout)
    weights = operand(no_scores, VALUE_DTYPE, value_layout)
    values = gl.full([ROWS, V.value_width], 0, gl.float32, value_layout)
    offset = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, folded))
    totals = gl.zeros([ROWS, 8], gl.float32, folded)  # added up across threads only when a piece ends
    turn, n, key, left, adding = -1, 0, 0, 0, False  # `left` counts the piece's tiles that are still to be scored
    piece, kv_head, inner, outer = no_piece(0), 0, 0, 0  # every row sees the keys from `inner` to `outer`

    if HALF == 1:
        pass_turn(HALF, V, T)
    while piece.end >= 0:
        ending, ended, ended_head, ended_offset = left == 0, piece, kv_head, offset
        key -= T.keys
        if ending:
            turn += 1
            piece, kv_head = collect(channels.pieces, turn, 4)
            key, left = key_tiles(piece, T)
            first, last = pieces.new_token(piece, HALF * ROWS, T), pieces.new_token(piece, (HALF + 1) * ROWS - 1, T)
            inner, outer = visibility.seen_by_all(rule, inputs.masks, piece.request, first, last)
            outer = gl.minimum(outer, piece.end)
            if piece.end < 0:  # the last step's scores are dropped, so none need be hidden
                inner, outer = -T.keys, T.keys
            ended_offset, offset = softmax.settle(offset, unit), gl.full_like(offset, NEVER)
            acquire(channels.q, turn)
            if V.widens:
                scale = gl.full_like(scale, inputs.scoring.scale * _gain(inputs.cache, kv_head, compact.KEYS, V))
            if HOLDS_Q:
                queries = tile_of(channels.q, turn, HALF).load(q_layout)
                if FITS_Q:
                    queries, size = units.take_queries(channels, queries, turn, V)
                held = (pack(queries),)
                barrier()
                release(channels.q, turn)
            else:
                if FITS_Q:
                    size = units.fit_in_place(channels, turn, q_layout, HALF, V)
                fence_async_shared()
                barrier()
                held = ()
                for slab in gl.static_range(HELD):
                    held = held + (pack(tile_of(channels.q, turn, HALF * slabs(V) + slab).load(q_layout)),)
            if FITS_Q:
                scale *= gl.convert_layout(size, offset.type.layout, assert_trivial=True)
            if V.widens:
                unit = scores.unit(scale, inputs.scoring, V)
        left -= 1

        # The first step has no values, and the last no keys. They multiply whatever is there, and drop the product.
        pending_scores = no_scores
        queries = [unpack(words, DTYPE, q_layout) for words in held]
        acquire(channels.k, n)
        await_turn(HALF, V, T)
        for slab in gl.static_range(slabs(V)):
            if slab < HELD:
                q = queries[slab]
            else:
                # `n >> 31` is 0. Were this address known to be constant, those of all its slices would take registers.
                q = tile_of(channels.q, turn, HALF * slabs(V) + slab + (n >> 31))
            k = tile_of(channels.k, n, slab).reshape([T.keys, SLAB]).permute((1, 0))
            pending_scores = warpgroup_mma(q, k, pending_scores, use_acc=slab > 0, is_async=True)
        acquire(channels.v, n)
        v = tile_of(channels.v, n).reshape([T.keys, V.value_width])
        pending_values = warpgroup_mma(weights, v, values, use_acc=adding, is_async=True)
        pass_turn(HALF, V, T)

        logits = warpgroup_mma_wait(1, deps=(pending_scores,))
        release(channels.k, n)
        if not HOLDS_Q:
            release(channels.q, turn, left == 0)
        edge = key + T.keys > outer
        if V.windowed:
            edge |= key < inner
        if V.compact is not None:
            logits *= _load_steps(channels, n, compact.KEYS, score_layout)
        logits = _score(logits, scale, rule, inputs, result, piece, kv_head, key, edge, HALF, V, T)
        tops = logits
        if V.compact is not None and not V.bf16:
            steps = _load_steps(channels, n, compact.VALUES, score_layout)
            tops = compact.lift(logits, by_row(unit, score_layout), steps)
        slope, base, fade, offset = softmax.advance(gl.max(max_in_thread(tops, folded), 1), unit, offset, SLACK)
        # ptxas would hoist the wait below above the search for maxima, and so undo the overlap. Waiting
        # again on a barrier that we hold passes at once, and its branch ends the basic block.
        acquire(channels.v, n)
        values, weights, slope, base = warpgroup_mma_wait(0, deps=(pending_values, weights, slope, base))
        release(channels.v, n)

        if ending:
            values = units.take_sums(channels, values, turn, V)
            state = State(values, ended_offset, gl.sum(totals, 1))
            store(
                result, parts, state, _gain(inputs.cache, ended_head, compact.VALUES, V), ended, ended_head, HALF, V, T
            )
            totals = gl.zeros_like(totals)
        # The exponentials set the pace here, so rounding and rescaling go on between them for nothing.
        exact = gl.exp2(logits * by_row(slope, score_layout) - by_row(base, score_layout))
        totals = totals * fade[:, None] + sum_in_thread(exact, folded)
        if V.compact is not None:
            exact *= _load_steps(channels, n, compact.VALUES, score_layout)
        weights = operand(exact, VALUE_DTYPE, value_layout)
        values = rescale(values, by_row(fade, value_layout))
        adding = not ending
        n += 1


@gluon.jit
def _gain(cache: Cache, kv_head: gl.tensor, SIDE: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """What widening left out of a head's keys, or of its values."""
    if V.fp8 is not None:
        gain = fp8.scale_of(cache[SIDE], kv_head)
    else:
        gain = 1.0 if V.compact is None else compact.GAIN
    return gain


@gluon.jit
def _load_steps(channels: Channels, n: gl.tensor, SIDE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """As a row. The stagers left each thread's side by side, in fours."""
    runs: gl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0])
    return gl.convert_layout(pair_up(steps_of(channels, n, SIDE).load(gl.SliceLayout(0, runs))[None, :]), LAYOUT, True)


@gluon.jit
def _score(
    logits: gl.tensor,
    scale: gl.tensor,
    rule: Rule,
    inputs: Inputs,
    result: Result,
    piece: Piece,
    kv_head: gl.tensor,
    key: gl.tensor,
    edge: gl.tensor,
    HALF: gl.constexpr,
    V: gl.constexpr,
    T: gl.constexpr,
) -> gl.tensor:
    """From products to scores. Only at an `edge` may the tile have a key that one of the rows cannot see."""
    layout: gl.constexpr = logits.type.layout
    factor = by_row(scale, layout) if V.widens else scale
    if V.soft_cap is not None and V.soft_cap <= _ROUGH_CAP:
        logits = rough_tanh(logits * (factor / V.soft_cap))
    else:
        logits = scores.cap(logits, factor, V)
    # Only these two bits of a column differ between threads. With them moved to the base, the columns are constants.
    column = gl.arange(0, T.keys, gl.SliceLayout(0, layout))[None, :]
    base, column = key + (column & 6), column & ~6
    if inputs.scoring.slopes is not None:
        own, head, biased = find_rows(piece, kv_head, result, gl.SliceLayout(1, layout), HALF, V, T)
        rows = pieces.own_sight(rule, inputs.masks, piece, own, biased)
        distance = visibility.key_positions(rows, inputs.masks, base + column) - rows.position[:, None]
        logits = scores.add_bias(logits, factor, inputs.scoring, head, distance, V)
    if edge:
        new, _, live = find_rows(piece, kv_head, result, gl.SliceLayout(1, layout), HALF, V, T)
        logits = visibility.hide(
            logits, pieces.own_sight(rule, inputs.masks, piece, new, live), inputs.masks, base, column, V
        )
    return logits
