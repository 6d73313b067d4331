"""Estimates how much attention each block would get, from its summary. It runs at the speed of reading them."""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels import fp8, records, softmax
from kvattn.kernels.attention import Inputs
from kvattn.kernels.gpu import Gpu
from kvattn.kernels.launch import await_inputs, launch
from kvattn.kernels.records import NONE, Schedule, read_details, read_request, record
from kvattn.kernels.softmax import LOG2_E, NEVER
from kvattn.kernels.summary.views import TILE, Scores, Summaries, masses_start, plane_start, summary_starts
from kvattn.kernels.tuning import Scorer
from kvattn.kernels.variant import Variant
from kvattn.kernels.views import Matrix, Rows, load_rows, matrix_row, row_starts


class _Probe(NamedTuple):
    """Some query heads of one request, ready for the tensor cores."""

    operand: tl.tensor  # [channels, columns]: each head rounded, and beside it what the rounding lost
    scale: tl.tensor  # [1, heads]: from a product to a score


def score(
    gpu: Gpu, v: Variant, scorer: Scorer, inputs: Inputs, work: Schedule, summaries: Summaries, scores: Scores
) -> None:
    """`work` is a schedule whose pieces are ranges of keys to score."""
    grid = (v.kv_heads * -(-v.group // scorer.shape.heads), scorer.policy.workers, 1)
    arguments = inputs.q, inputs.table, inputs.scoring.scale, work, summaries, scores
    launch(_score, gpu, grid, scorer.options, *arguments, v, scorer.shape)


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
    await_inputs(V.overlap)
    PACKS: tl.constexpr = (V.group + S.heads - 1) // S.heads
    kv_head, first_member = tl.program_id(0) // PACKS, tl.program_id(0) % PACKS * S.heads
    member = first_member + tl.arange(0, S.heads)
    head, live = kv_head * V.group + member, member < V.group
    piece = tl.program_id(1)
    while piece != NONE:
        at = record(work, records.PIECES, piece)
        request = read_request(at)
        begin, end, row, piece = read_details(at)
        if (request.q_len > 0) & (request.first_token < q.tokens) & (row < scores.rows):
            probe = _load_probe(q, request.first_token, kv_head * V.group + first_member, scale, V, S)
            shares_at, masses_at = plane_start(scores, row, kv_head, member, V), masses_start(scores, row, head, V)
            end //= V.block_size
            for tile in range(begin // (V.block_size * TILE), tl.cdiv(end, TILE)):
                block = tile * TILE + tl.arange(0, TILE)
                column = block // (V.page_size // V.block_size)
                page = tl.load(matrix_row(table, request.index) + column, block < end, other=-1)
                present = page.to(tl.uint32) < tl.cast(summaries.pages, tl.uint32)
                masses = _estimate(summary_starts(summaries, page, block, kv_head, V), present, probe, V, S)

                masses = tl.where((block < end)[:, None], masses, NEVER)
                top = tl.max(masses, 0)
                weights = tl.exp2(masses - top[None, :])
                total = tl.sum(weights, 0)
                tl.store(shares_at[None, :] + block[:, None], weights * (1.0 / total)[None, :], live[None, :])
                tl.store(masses_at + tile, top + tl.log2(total), live)


@triton.jit
def _load_probe(
    q: Rows, token: tl.tensor, first_head: tl.tensor, scale: tl.tensor, V: tl.constexpr, S: tl.constexpr
) -> _Probe:
    """Two terms keep eight bits of q even in fp8, and use columns that a product has to spare."""
    COLUMNS: tl.constexpr = max(2 * S.heads, 16 if S.fp8 else 8)  # Triton takes wgmma only from 16 columns up
    DTYPE: tl.constexpr = tl.float8e4nv if S.fp8 else tl.float16
    column = tl.arange(0, COLUMNS)
    head = first_head + column // 2 % S.heads
    rows = load_rows(row_starts(q, token, head), head < V.q_heads, V.head_dim, S.width).to(tl.float32)
    exponent = tl.max(tl.abs(rows), 1).to(tl.int32, bitcast=True) & 0x7F800000
    size = tl.maximum(exponent.to(tl.float32, bitcast=True), 2.0**-60) / 128
    rows *= (1.0 / size)[:, None]
    terms = tl.where(column[:, None] % 2 == 0, rows, rows - rows.to(DTYPE).to(tl.float32)).to(DTYPE)
    sizes = tl.max(tl.max(tl.reshape(size, [COLUMNS // (2 * S.heads), S.heads, 2]), 2), 0)
    return _Probe(tl.trans(terms), (sizes * scale)[None, :])


@triton.jit
def _estimate(starts: tl.tensor, present: tl.tensor, probe: _Probe, V: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The log2 of each block's mass, `[TILE, heads]`. Each product takes one token of every block."""
    centres = load_rows(starts, present, V.summary_width, S.width)
    centres = centres.to(tl.float8e4nv, bitcast=True) if S.fp8 else fp8.widen_e4m3(centres, V)
    block = _multiply(centres, probe), load_rows(starts + V.summary_width, present, V.summary_width, S.width)
    state = tl.full([TILE, S.heads], NEVER, tl.float32), tl.full([TILE, S.heads], 0, tl.float32)
    ROWS: tl.constexpr = V.summary_rows
    if S.unrolled:
        for row in tl.static_range(2, ROWS):
            state = _add_four(state, block, starts, present, row, probe, V, S)
    else:
        for row in range(2, ROWS):
            state = _add_four(state, block, starts, present, row, probe, V, S)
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
        products = centre_products + _multiply(_decode(codes, steps, token, V, S), probe)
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
        ASM: tl.constexpr = f"shl.b32 $0, $1, {TOKEN}; and.b32 $0, $0, 0x88888888; add.u32 $0, $0, $2;"
        offsets = tl.inline_asm_elementwise(ASM, "=&r,r,r", [codes, steps], tl.uint8, True, 4)
    else:
        offsets = ((codes << TOKEN) & 0x88) + steps
    return offsets.to(tl.float8e5, bitcast=True) if S.fp8 else fp8.widen_e5m2(offsets)


@triton.jit
def _multiply(keys: tl.tensor, probe: _Probe) -> tl.tensor:
    products = tl.dot(keys, probe.operand)
    HEADS: tl.constexpr = probe.scale.shape[1]
    if products.shape[1] > 2 * HEADS:
        products, _ = tl.split(tl.permute(tl.reshape(products, [TILE, 2, 2 * HEADS]), 0, 2, 1))
    rounded, lost = tl.split(tl.reshape(products, [TILE, HEADS, 2]))
    return rounded + lost
