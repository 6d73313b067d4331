"""Takes the pieces of `kvattn.kernels.decode`. A program is one warp, which waits for no other."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvattn.kernels.hopper import units
from kvattn.kernels.hopper.compact import products, stream
from kvattn.kernels.hopper.compact.products import SUMS
from kvattn.kernels.hopper.registers import by_row, sum_in_thread
from kvattn.kernels.hopper.store import store_piece
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options, launch
from kvattn.kernels.runtime.overlap import await_inputs, read_early, start_next
from kvattn.kernels.runtime.tuning import DecodeSettings
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Result, matrix_row, row_starts
from kvattn.kernels.schedule import pieces, records
from kvattn.kernels.schedule.records import Piece, Schedule, header, read_piece, read_rule
from kvattn.kernels.tiles import scores, softmax, visibility
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.formats import compact
from kvattn.kernels.tiles.parts import Parts
from kvattn.kernels.tiles.picks import OUTGROWN, Picks
from kvattn.kernels.tiles.softmax import NEVER, SLACK, State
from kvattn.kernels.tiles.visibility import Rule, Sight


def decode(
    gpu: Gpu,
    v: Variant,
    settings: DecodeSettings,
    schedule: Schedule,
    inputs: Inputs,
    result: Result,
    parts: Parts,
    picks: Picks | None,
    beside: bool,
) -> None:
    grid, arguments = (settings.columns, settings.workers, 1), (schedule, inputs, result, parts, picks, int(beside))
    launch(_hopper_decode, gpu, grid, Options(num_warps=1), *arguments, v, settings.low)


@gluon.jit
def _hopper_decode(
    schedule: Schedule,
    inputs: Inputs,
    result: Result,
    parts: Parts,
    picks: Picks,
    beside: int,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    _, first_head = pieces.column_heads(gl.program_id(0), V, T)
    if beside:
        start_next(V.overlap)
    read_early(V.overlap)
    chain, buffers = gl.program_id(1), stream.make_buffers(V, T)
    rule, chains, piece = read_rule(schedule, V), header(schedule, records.CHAINS), read_piece(schedule, chain)
    if (beside == 0) & (chain < chains):
        if picks is None:
            stream.prefetch(inputs, piece, first_head // V.group, V)
        await_inputs(V.overlap)
    while chain < chains:
        _attend(buffers, schedule, rule, inputs, result, parts, picks, piece, first_head, V, T)
        chain, piece = pieces.next_piece(schedule, piece, chain, chains)
    if (gl.program_id(0) == 0) & (gl.program_id(1) == gl.num_programs(1) - 1):
        await_inputs(V.overlap)


@gluon.jit
def _attend(
    buffers: gl.tuple,
    schedule: Schedule,
    rule: Rule,
    inputs: Inputs,
    result: Result,
    parts: Parts,
    picks: Picks,
    piece: Piece,
    first_head: gl.tensor,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    AHEAD: gl.constexpr = stream.STAGES - 1
    kv_head, listing, picked = first_head // V.group, matrix_row(inputs.table, piece.request.index), -1
    if picks is not None:
        piece, listing, picked = pieces.with_picks(schedule, piece, picks, inputs.table, kv_head, V, T)
    sparse = picked >= 0
    found: gl.tuple = ()
    for i in gl.static_range(AHEAD + 1):
        found = found + (stream.find_boxes(listing, sparse, piece.begin + i * T.keys, piece.end, V, T),)
    row = gl.arange(0, T.rows, gl.SliceLayout(1, SUMS))
    new, head, live = pieces.find_rows(piece, first_head, row, 2**31 - 1, V, T)
    sight = pieces.any_sight(schedule, rule, inputs, piece, new, live)
    q = _load_queries(inputs, sight, head, V)
    for i in gl.static_range(AHEAD):
        stream.request(buffers, i, inputs.cache.k, found[i], kv_head, V)
    boxes, stage, spare = found[AHEAD], 0, AHEAD

    q, size = units.fit_queries(q, piece.begin, V, FIRST_LANE_BIT=4)
    queries, scale = products.query_operands(q, V), gl.convert_layout(size, row.type.layout, True)
    scale *= inputs.scoring.scale * compact.GAIN
    unit, offset = scores.unit(scale, inputs.scoring, V), gl.full_like(scale, NEVER)
    sums, totals = products.no_sums(V, T), gl.full([T.rows, 8], 0, gl.float32, SUMS)
    inner, outer = visibility.seen_by_all(rule, inputs.masks, piece.request, 0, piece.request.q_len - 1)
    outer = gl.minimum(outer, piece.end)

    for start in range(piece.begin, piece.end, T.keys):
        stream.request(buffers, spare, inputs.cache.k, boxes, kv_head, V)
        boxes = stream.find_boxes(listing, sparse, start + (AHEAD + 1) * T.keys, piece.end, V, T)
        tile = stream.receive(buffers, stage)
        key_steps, value_steps = products.read_steps(tile, V)
        logits = scores.cap(products.score(queries, tile, V, T) * key_steps, scale[:, None], V)
        column = gl.arange(0, T.keys, gl.SliceLayout(0, SUMS))[None, :]
        base, column = start + (column & 6), column & ~6  # so that the columns are constants
        if inputs.scoring.slopes is not None:
            distance = visibility.key_positions(sight, inputs.masks, base + column) - sight.position[:, None]
            logits = scores.add_bias(logits, scale[:, None], inputs.scoring, head, distance, V)
        if (start < inner) | (start + T.keys > outer):
            logits = visibility.hide(logits, sight, inputs.masks, base, column, V)
            owned = column < piece.end - base  # the rest of a page may hold any steps, and 0 x NaN is NaN
            if V.windowed:
                owned &= column >= visibility.first_owned(rule, piece.request) - base
            value_steps = gl.where(owned, value_steps, 0.0)
        tops = logits if V.bf16 else compact.lift(logits, unit[:, None], value_steps)
        slope, floor, fade, offset = softmax.advance(gl.max(tops, 1), unit, offset, SLACK)
        if gl.max((fade != 1).to(gl.int32), 0):
            sums, totals = [plane * fade[:, None] for plane in sums], totals * fade[:, None]
        weights = gl.exp2(logits * slope[:, None] - floor[:, None])
        totals += sum_in_thread(weights, SUMS)
        sums = products.add_values(sums, weights * value_steps, tile, V)
        stage, spare = gl.where(stage == AHEAD, 0, stage + 1), stage
    stream.drain()

    total = gl.where(picked == OUTGROWN, float("nan"), gl.sum(totals, 1))
    values = units.unrotate(products.join_sums(sums), piece.begin, V, FIRST_LANE_BIT=3)
    state = State(values, softmax.settle(offset, unit), total)
    store_piece(result, parts, state, compact.GAIN, schedule, piece, new, head, sight, 0, V)


@gluon.jit
def _load_queries(inputs: Inputs, sight: Sight, head: gl.tensor, V: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = products.runs(4 * products.key_planes(V))
    starts = by_row(row_starts(inputs.q, sight.token, head), layout)
    channel = gl.arange(0, V.head_dim, gl.SliceLayout(0, layout))[None, :]
    return gl.load(starts + channel, by_row(sight.live, layout), other=0.0)
