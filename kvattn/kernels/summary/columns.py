"""The queries that one pass over the summaries scores, each a column of its products.

A request has a column for each of a KV head's query heads, and for each of its tokens from the last back. The requests
that share a range of blocks lie side by side.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import Rows, row_starts
from kvattn.kernels.schedule.records import Piece, Schedule, find_rank, read_live, read_token
from kvattn.kernels.summary.views import Scores, in_turn, plane_start
from kvattn.kernels.tiles.ranking import scatter
from kvattn.kernels.tiles.softmax import NEVER


class Columns(NamedTuple):
    live: tl.tensor
    query: tl.tensor  # where its row of q starts
    plane: tl.tensor  # where its masses go
    blocks: tl.tensor  # that it scores: all of its token's but the last


@triton.jit
def find_columns(
    work: Schedule, piece: Piece, q: Rows, scores: Scores, kv_head: tl.tensor, column: tl.tensor, V: tl.constexpr
) -> Columns:
    """Reads only the plan."""
    new, back, member = (
        piece.start + column // (V.group * V.sparse_len),
        column // V.group % V.sparse_len,
        column % V.group,
    )
    live, rank = new < piece.request.q_len, piece.rank + column * 0
    if piece.shared != 0:
        rank = find_rank(work, read_token(work, piece.request.first_token + new, live).token)
    last = read_live(work, rank)
    token, row = last.request.first_token, rank - scores.first
    live &= (back <= last.number % V.sparse_len) & (token < q.tokens) & in_turn(scores, row, V)
    query = row_starts(q, token - back, kv_head * V.group + member)
    blocks = (last.request.kv_len - 1 - back) // V.block_size
    return Columns(live, query, plane_start(scores, row - back, kv_head, member, V), blocks)


@triton.jit
def any_live(columns: Columns) -> tl.tensor:
    return tl.max(columns.live.to(tl.int32), 0) > 0


@triton.jit
def store_masses(columns: Columns, block: tl.tensor, masses: tl.tensor, V: tl.constexpr) -> None:
    """`masses` is `[blocks, columns]`. Planes are written in whole tiles, so that selection's loads can be vectors."""
    masses = tl.where(block[:, None] < columns.blocks[None, :], masses, NEVER)
    scatter(columns.plane[None, :] + block[:, None], masses, columns.live[None, :], V)
