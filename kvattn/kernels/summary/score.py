"""Estimates how much attention each block would get, from its summary."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import launch
from kvattn.kernels.runtime.overlap import await_inputs, read_early, start_next
from kvattn.kernels.runtime.tuning import ScoreSettings
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Matrix, Rows, load_rows, matrix_row
from kvattn.kernels.schedule import pieces, records
from kvattn.kernels.schedule.records import Schedule, header, read_piece
from kvattn.kernels.summary import estimate
from kvattn.kernels.summary.columns import Columns, any_live, find_columns, store_masses
from kvattn.kernels.summary.views import TILE, Scores, Summaries, find_pages, locate
from kvattn.kernels.tiles import fp8
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.softmax import NEVER


class _Probe(NamedTuple):
    """Some columns, ready for the tensor cores.

    The operand is `[2 x channels, 2 x columns x terms]`, and block-diagonal: it multiplies two tokens side by side,
    which halves the waits.
    """

    operand: tl.tensor
    scale: tl.tensor  # [1, columns]: from a product to a score


def score(
    gpu: Gpu,
    v: Variant,
    settings: ScoreSettings,
    inputs: Inputs,
    work: Schedule,
    summaries: Summaries,
    scores: Scores,
    kernel: Any = None,
) -> None:
    """`work` is a schedule whose pieces are ranges of keys to score. Another `kernel` takes this one's arguments."""
    grid = (v.kv_heads * settings.shape.packs, settings.workers, 1)
    arguments = inputs.q, inputs.table, inputs.scoring.scale, work, summaries, scores
    launch(kernel or _score, gpu, grid, settings.options, *arguments, v, settings.shape)


@triton.jit
def _score(
    q: Rows,
    table: Matrix,
    scale: float,
    work: Schedule,
    summaries: Summaries,
    scores: Scores,
    V: tl.constexpr,
    S: tl.constexpr,
) -> None:
    kv_head, column = tl.program_id(0) // S.packs, tl.program_id(0) % S.packs * S.wide + tl.arange(0, S.wide)
    read_early(V.overlap)
    chains, chain, number = header(work, records.CHAINS), tl.program_id(1), tl.program_id(1)
    if chains == 0:
        start_next(V.overlap)
    while chain < chains:
        piece = read_piece(work, number)
        chain, number = pieces.advance(piece, chain)
        columns = find_columns(work, piece, q, scores, kv_head, column, V)
        pages, end = matrix_row(table, piece.request.index), piece.end // V.block_size
        await_inputs(V.overlap)
        if any_live(columns):
            probe = _load_probe(columns, scale, V, S)
            for tile in range(piece.begin // (V.block_size * TILE), tl.cdiv(end, TILE)):
                block = tile * TILE + tl.arange(0, TILE)
                starts, present = locate(summaries, find_pages(pages, block, end, V), block, kv_head, V)
                store_masses(columns, block, _estimate(starts, present, probe, V, S), V)
    if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        await_inputs(V.overlap)


@triton.jit
def _load_probe(columns: Columns, scale: tl.tensor, V: tl.constexpr, S: tl.constexpr) -> _Probe:
    row, channel = tl.arange(0, 4 * S.wide), tl.arange(0, 2 * S.width)[None, :]
    diagonal = (row // (2 * S.wide))[:, None] == channel // S.width
    live = diagonal & _for_each_row(columns.live)[:, None] & (channel % S.width < V.head_dim)
    rows = tl.load(_for_each_row(columns.query)[:, None] + channel % S.width, live, other=0.0)
    terms, size = estimate.split_queries(rows, row % 2 == 1, tl.float8e4nv if S.fp8 else tl.float16)
    sizes = tl.max(tl.max(tl.reshape(size, [2, S.wide, 2]), 2), 0)
    return _Probe(tl.trans(terms), (sizes * scale)[None, :])


@triton.jit
def _for_each_row(x: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(x[None, :, None], [2, x.shape[0], 2]), [4 * x.shape[0]])


@triton.jit
def _estimate(starts: tl.tensor, present: tl.tensor, probe: _Probe, V: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The log2 of each block's mass, `[TILE, columns]`."""
    centres = load_rows(starts, present, V.summary_width, S.width)
    centres = centres.to(tl.float8e4nv, bitcast=True) if S.fp8 else fp8.widen_e4m3(centres, V)
    centre_products, _ = _multiply(centres, centres, probe)
    block = centre_products, load_rows(starts + V.summary_width, present, V.summary_width, S.width)
    mass = tl.full([TILE, S.wide], NEVER, tl.float32), tl.full([TILE, S.wide], 0, tl.float32)
    ROWS: tl.constexpr = V.summary_rows
    if S.unrolled:
        for row in tl.static_range(2, ROWS):
            mass = _add_four(mass, block, starts, present, row, probe, V, S)
    else:
        for row in range(2, ROWS):
            mass = _add_four(mass, block, starts, present, row, probe, V, S)
    return estimate.log_of(mass, V)


@triton.jit
def _add_four(
    mass: tl.tuple,
    block: tl.tuple,
    starts: tl.tensor,
    present: tl.tensor,
    row: tl.tensor,
    probe: _Probe,
    V: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Add the tokens of one row of codes."""
    centre_products, steps = block
    codes, logits = load_rows(starts + row * V.summary_width, present, V.summary_width, S.width), ()
    for token in tl.static_range(4):
        if token % 2 == 0:
            pair = _multiply(_decode(codes, steps, token, V, S), _decode(codes, steps, token + 1, V, S), probe)
        logit = estimate.logit(centre_products, pair[token % 2], probe.scale, 4 * (row - 2) + token, V)
        logits = logits + (logit,)  # type: ignore[assignment]
    return estimate.add_logits(mass, logits)


@triton.jit
def _decode(codes: tl.tensor, steps: tl.tensor, TOKEN: tl.constexpr, V: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    offsets = estimate.offsets(codes, steps, TOKEN, V)
    return offsets.to(tl.float8e5, bitcast=True) if S.fp8 else fp8.widen_e5m2(offsets)


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor, probe: _Probe) -> tuple[tl.tensor, tl.tensor]:
    """The products of two tokens of every block, each `[TILE, columns]`."""
    products = tl.dot(tl.reshape(tl.permute(tl.join(a, b), 0, 2, 1), [TILE, 2 * a.shape[1]]), probe.operand)
    return tl.split(tl.permute(tl.reshape(estimate.add_terms(products), [TILE, 2, products.shape[1] // 4]), 0, 2, 1))
