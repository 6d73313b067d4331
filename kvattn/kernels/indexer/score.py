"""Scores a turn's tokens against their keys.

Keys are the rows of the product, and the heads of a few tokens its columns. So the sum over heads stays nearly all
within a thread, and a tile of keys is read once for those tokens. Each program takes an equal share of the steps.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.indexer.survey import Stepping
from kvattn.kernels.indexer.views import TURN, Candidates, Seeker, Seekers, Turn, read_seeker
from kvattn.kernels.runtime.overlap import await_inputs
from kvattn.kernels.runtime.views import Matrix, Pages, Pointer, Rows, load_rows, matrix_row, row_starts, slot_starts
from kvattn.kernels.tiles import fp8

_LARGEST = tl.constexpr(3.4028234663852886e38)


class KeyScales(NamedTuple):
    """float32 `[pages, page_size]`."""

    data: Pointer
    page_stride: int
    row_stride: int


class Operands(NamedTuple):
    q: Rows  # fp8 is typed uint8, as in `Pages`
    weights: Matrix
    keys: Pages
    scales: KeyScales | None
    table: Matrix


@dataclass(frozen=True)
class Scorer:
    """The constants of scoring. Kernels call it `S`."""

    heads: int
    dim: int
    head_width: int  # the two above, padded to what a matrix product takes
    width: int
    page_size: int
    q_e5m2: bool  # if not, bytes are e4m3
    k_e5m2: bool
    in_fp8: bool  # the tensor cores take both as they are
    stages: int
    step: Stepping


@triton.jit
def _score_keys(
    x: Operands, seekers: Seekers, turn: Turn, scores: Candidates, S: tl.constexpr, G: tl.constexpr
) -> None:
    await_inputs(G.overlap)
    total = tl.load(seekers.steps_through + turn.first + turn.tokens - 1)
    share = tl.cdiv(total, tl.num_programs(0))
    step = tl.program_id(0) * share
    stop = tl.minimum(step + share, total)
    while step < stop:
        row, through = _find_leader(seekers, turn, step)
        leader = read_seeker(seekers, turn.first + row)
        first = through - tl.cdiv(leader.reach, S.step.keys)
        _score_tile(x, leader, turn.first + row, row, step - first, tl.minimum(through, stop) - first, scores, S, G)
        step = through


@triton.jit
def _find_leader(seekers: Seekers, turn: Turn, step: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The place in the turn of the token whose tile has this step, and the step after that tile's last."""
    row = tl.arange(0, TURN)
    through = tl.load(seekers.steps_through + turn.first + row, row < turn.tokens, other=2**31 - 1)
    found = tl.sum((through <= step).to(tl.int32))
    return found, tl.load(seekers.steps_through + turn.first + found)


@triton.jit
def _score_tile(
    x: Operands,
    leader: Seeker,
    token: tl.tensor,
    row: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    scores: Candidates,
    S: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """Whole tiles of keys are scored. What lies past a token's own end may be anything, and is never read."""
    TOKENS: tl.constexpr = S.step.tokens
    KEYS: tl.constexpr = S.step.keys
    column = tl.arange(0, TOKENS * S.head_width)
    member, head = column // S.head_width, column % S.head_width
    live = (member < leader.members) & (head < S.heads)
    # Transposed in the loop, q would be copied to shared memory at every step by Triton 3.9.
    q = tl.trans(_load_operand(row_starts(x.q, token + member, head), live, S.q_e5m2, S, G))
    weights = tl.load(matrix_row(x.weights, token + member) + head, live, other=0.0).to(tl.float32)
    pages = matrix_row(x.table, leader.table_row)
    members = tl.arange(0, TOKENS)[None, :]
    targets = scores.data + (row + members) * scores.width + tl.arange(0, KEYS)[:, None]

    for tile in tl.range(begin, end, num_stages=S.stages):
        page, within = _find_keys(pages, tile, leader.reach, S)
        present = page.to(tl.uint32) < tl.cast(x.keys.count, tl.uint32)
        keys = _load_operand(slot_starts(x.keys, page, within, tl.zeros([], tl.int32)), present, S.k_e5m2, S, G)
        products = tl.dot(keys.to(q.dtype), q)
        terms = tl.maximum(products, 0.0, tl.PropagateNan.ALL) * weights[None, :]
        sums = tl.sum(tl.reshape(terms, [KEYS, TOKENS, S.head_width]), 2)
        if x.scales is not None:
            at = x.scales.data + page.to(tl.int64) * x.scales.page_stride + within.to(tl.int64) * x.scales.row_stride
            sums *= tl.load(at, present, other=0.0)[:, None]
        sums = tl.where(sums > -_LARGEST, tl.minimum(sums, _LARGEST), -_LARGEST)  # so NaN is the lowest
        tl.store(targets + tile * KEYS, sums, members < leader.members)


@triton.jit
def _find_keys(pages: tl.tensor, tile: tl.tensor, reach: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The page of each key in a tile, and its row there."""
    KEYS: tl.constexpr = S.step.keys
    if S.page_size % KEYS == 0:
        page = tl.load(pages + tile // (S.page_size // KEYS)) + tl.zeros([KEYS], tl.int32)
        within = tile % (S.page_size // KEYS) * KEYS + tl.arange(0, KEYS)
    else:
        key = tile * KEYS + tl.arange(0, KEYS)
        page, within = tl.load(pages + key // S.page_size, key < reach, other=-1), key % S.page_size
    return page, within


@triton.jit
def _load_operand(
    starts: tl.tensor, live: tl.tensor, E5M2: tl.constexpr, S: tl.constexpr, G: tl.constexpr
) -> tl.tensor:
    if S.in_fp8:
        rows = load_rows(starts.to(tl.pointer_type(tl.float8e4nv)), live, S.dim, S.width)
    else:
        rows = load_rows(starts, live, S.dim, S.width)
        if rows.dtype == tl.uint8:
            rows = fp8.widen_e5m2(rows) if E5M2 else fp8.widen_e4m3(rows, G)
    return rows
