"""Estimates how much attention each block would get, from its summary."""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import launch
from kvattn.kernels.runtime.overlap import await_inputs, read_early
from kvattn.kernels.runtime.tuning import ScoreSettings
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Matrix, Rows, load_rows, matrix_row, row_starts
from kvattn.kernels.schedule import pieces, records
from kvattn.kernels.schedule.records import Schedule, header, read_live, read_piece
from kvattn.kernels.summary.views import (
    TILE,
    Scores,
    Summaries,
    in_turn,
    part_mass,
    plane_start,
    scatter,
    summary_starts,
)
from kvattn.kernels.tiles import fp8, softmax
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.softmax import LOG2_E, NEVER


class _Probe(NamedTuple):
    """Some query heads of one request's tokens, ready for the tensor cores.

    The operand is `[2 x channels, 2 x heads x terms]`, and block-diagonal: it multiplies two tokens side by side,
    which halves the waits. The terms are q rounded and what that lost, which keep eight bits of q even in fp8.
    """

    operand: tl.tensor
    scale: tl.tensor  # [1, heads]: from a product to a score


def score(
    gpu: Gpu, v: Variant, settings: ScoreSettings, inputs: Inputs, work: Schedule, summaries: Summaries, scores: Scores
) -> None:
    """`work` is a schedule whose pieces are ranges of keys to score."""
    grid = (v.kv_heads * -(-v.group * v.sparse_len // settings.shape.heads), settings.workers, 1)
    arguments = inputs.q, inputs.table, inputs.scoring.scale, work, summaries, scores
    launch(_score, gpu, grid, settings.options, *arguments, v, settings.shape)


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
    HEADS: tl.constexpr = S.heads
    PACKS: tl.constexpr = (V.group * V.sparse_len + S.heads - 1) // S.heads
    kv_head, first_member = tl.program_id(0) // PACKS, tl.program_id(0) % PACKS * S.heads
    back, member = _place(first_member + tl.arange(0, S.heads), V)
    read_early(V.overlap)
    chains, chain, number = header(work, records.CHAINS), tl.program_id(1), tl.program_id(1)
    while chain < chains:
        piece = read_piece(work, number)
        chain, number = pieces.advance(piece, chain)
        request, row, pages = piece.request, piece.rank - scores.first, matrix_row(table, piece.request.index)
        first_tile, end = piece.begin // (V.block_size * TILE), piece.end // V.block_size
        tokens, due = 1, True
        if V.sparse_len > 1:  # an earlier token's last block may be earlier too
            last = read_live(work, piece.rank)
            tokens, ends = last.number % V.sparse_len + 1, (last.request.kv_len - 1 - back) // V.block_size
            due = first_member < tokens * V.group
        await_inputs(V.overlap)
        if (request.first_token < q.tokens) & in_turn(scores, row, V) & due:
            probe = _load_probe(q, request.first_token, tokens, kv_head, first_member, scale, V, S)
            planes = plane_start(scores, row - back, kv_head, member, V)[None, :]
            live = member < V.group if V.sparse_len == 1 else back < tokens
            mass = softmax.no_mass([TILE, HEADS])
            for tile in range(first_tile, tl.cdiv(end, TILE)):
                starts, present = _find_tile(summaries, pages, tile, end, kv_head, V)
                masses = _estimate(starts, present, probe, V, S)
                block = tile * TILE + tl.arange(0, TILE)[:, None]
                masses = tl.where(block < (end if V.sparse_len == 1 else ends[None, :]), masses, NEVER)
                scatter(planes + block, masses, live[None, :], V)
                mass = softmax.add_mass(mass, masses)
            tl.store(part_mass(scores, piece.part, back, kv_head * V.group + member, V), softmax.log_mass(mass), live)
    await_inputs(V.overlap)


@triton.jit
def _place(column: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A KV head's group is scored for each token, from its request's last back. Return how far back, and the member."""
    return (0, column) if V.sparse_len == 1 else (column // V.group, column % V.group)


@triton.jit
def _find_tile(
    summaries: Summaries, pages: tl.tensor, tile: tl.tensor, end: tl.tensor, kv_head: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where each block's summary is, and whether it can be read."""
    block = tile * TILE + tl.arange(0, TILE)
    page = tl.load(pages + block // (V.page_size // V.block_size), block < end, other=-1)
    return summary_starts(summaries, page, block, kv_head, V), page.to(tl.uint32) < tl.cast(summaries.pages, tl.uint32)


@triton.jit
def _load_probe(
    q: Rows,
    last: tl.tensor,
    tokens: tl.tensor,
    kv_head: tl.tensor,
    first: tl.tensor,
    scale: tl.tensor,
    V: tl.constexpr,
    S: tl.constexpr,
) -> _Probe:
    DTYPE: tl.constexpr = tl.float8e4nv if S.fp8 else tl.float16
    column, channel = tl.arange(0, 4 * S.heads), tl.arange(0, 2 * S.width)[None, :]
    back, member = _place(first + column // 2 % S.heads, V)
    token, head = last - back, kv_head * V.group + member
    diagonal = (column // (2 * S.heads))[:, None] == channel // S.width
    live = (
        diagonal
        & (head < V.q_heads if V.sparse_len == 1 else back < tokens)[:, None]
        & (channel % S.width < V.head_dim)
    )
    rows = tl.load(row_starts(q, token, head)[:, None] + channel % S.width, live, other=0.0).to(tl.float32)
    size = fp8.row_sizes(rows) / 128
    rows *= (1.0 / size)[:, None]
    terms = tl.where(column[:, None] % 2 == 0, rows, rows - rows.to(DTYPE).to(tl.float32))
    sizes = tl.max(tl.max(tl.reshape(size, [2, S.heads, 2]), 2), 0)
    return _Probe(tl.trans(terms.to(DTYPE)), (sizes * scale)[None, :])


@triton.jit
def _estimate(starts: tl.tensor, present: tl.tensor, probe: _Probe, V: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The log2 of each block's mass, `[TILE, heads]`."""
    centres = load_rows(starts, present, V.summary_width, S.width)
    centres = centres.to(tl.float8e4nv, bitcast=True) if S.fp8 else fp8.widen_e4m3(centres, V)
    centre_products, _ = _multiply(centres, centres, probe)
    block = centre_products, load_rows(starts + V.summary_width, present, V.summary_width, S.width)
    state = tl.full([TILE, S.heads], NEVER, tl.float32), tl.full([TILE, S.heads], 0, tl.float32)
    ROWS: tl.constexpr = V.summary_rows
    if S.unrolled:
        for row in tl.static_range(2, ROWS):
            state = _add_four(state, block, starts, present, row, probe, V, S)
    else:
        for row in range(2, ROWS):
            state = _add_four(state, block, starts, present, row, probe, V, S)
    if V.cuda:  # tl.log2 is a long polynomial, and this kernel is bound by its instructions
        return state[0] + tl.inline_asm_elementwise("lg2.approx.f32 $0, $1;", "=f,f", [state[1]], tl.float32, True, 1)
    return state[0] + tl.log2(state[1])


@triton.jit
def _add_four(
    state: tl.tuple,
    block: tl.tuple,
    starts: tl.tensor,
    present: tl.tensor,
    row: tl.tensor,
    probe: _Probe,
    V: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Add the tokens of one row of codes to an online log-sum-exp."""
    offset, total = state
    centre_products, steps = block
    codes = load_rows(starts + row * V.summary_width, present, V.summary_width, S.width)
    top, logits = offset, ()
    for token in tl.static_range(4):
        if token % 2 == 0:
            pair = _multiply(_decode(codes, steps, token, V, S), _decode(codes, steps, token + 1, V, S), probe)
        products = centre_products + pair[token % 2]
        if V.soft_cap is None:
            logit = products * (probe.scale * LOG2_E)
        else:
            logit = softmax.cap_scores(products, probe.scale, V.soft_cap, False) * (V.soft_cap * LOG2_E)
        if V.block_size % 4 != 0:
            logit = tl.where(4 * (row - 2) + token < V.block_size, logit, NEVER)
        top, logits = tl.maximum(top, logit), logits + (logit,)  # type: ignore[assignment]
    total *= tl.exp2(offset - top)
    for token in tl.static_range(4):
        total += tl.exp2(logits[token] - top)
    return top, total


@triton.jit
def _decode(codes: tl.tensor, steps: tl.tensor, TOKEN: tl.constexpr, V: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """One token's offsets from the centres."""
    if V.cuda:  # four channels at a time: no sum carries into the next byte
        MASK: tl.constexpr = 0x88888888 >> TOKEN
        FACTOR: tl.constexpr = 1 << TOKEN
        ASM: tl.constexpr = f"and.b32 $0, $1, {MASK}; mad.lo.u32 $0, $0, {FACTOR}, $2;"
        offsets = tl.inline_asm_elementwise(ASM, "=&r,r,r", [codes, steps], tl.uint8, True, 4)
    else:
        offsets = ((codes << TOKEN) & 0x88) + steps
    return offsets.to(tl.float8e5, bitcast=True) if S.fp8 else fp8.widen_e5m2(offsets)


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor, probe: _Probe) -> tuple[tl.tensor, tl.tensor]:
    """The products of two tokens of every block, each `[TILE, heads]`."""
    products = tl.dot(tl.reshape(tl.permute(tl.join(a, b), 0, 2, 1), [TILE, 2 * a.shape[1]]), probe.operand)
    rounded, lost = tl.split(tl.reshape(products, [TILE, 2, products.shape[1] // 4, 2]))
    return tl.split(tl.permute(rounded + lost, 0, 2, 1))
