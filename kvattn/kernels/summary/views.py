"""The tuples that the summary kernels share."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvattn.kernels.runtime import tuning
from kvattn.kernels.runtime.launch import Stride
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Pointer

TILE = tl.constexpr(tuning.SCORE_TILE)
PLANE_BYTES = 256 << 20  # a step whose planes would take more is scored and selected in turns


class Summaries(NamedTuple):
    """One layer's, as `kvattn.cache.summaries` lays them out."""

    data: Pointer
    page_stride: Stride
    pages: int
    aligned: bool

    @classmethod
    def of(cls, x: torch.Tensor, aligned: bool) -> "Summaries":
        return cls(x, x.stride(0), x.shape[0], aligned)


class Scores(NamedTuple):
    """Scratch between scoring and selecting, with a row for each live request of one turn.

    A turn serves the requests whose last token is in its rows, so those begin with room for one's earlier drafts.

    It is float32 planes `[rows, kv_heads, group + 1, blocks]`: the log2 of each block's mass for each query head,
    and a spare plane.
    """

    data: Pointer
    first: int  # the rank of its first row among the live requests, which may be negative
    rows: int
    tiles: int  # of blocks, in a plane
    aligned: bool

    @classmethod
    def for_turns(cls, lives: int, max_kv_len: int, v: Variant, device: torch.device) -> list["Scores"]:
        """They share their memory."""
        tiles, margin, each = _tiles(max_kv_len, v), v.sparse_len - 1, min(turn_rows(max_kv_len, v), lives)
        data = torch.empty((margin + each) * _row_floats(max_kv_len, v), dtype=torch.float32, device=device)
        return [cls(data, at - margin, margin + min(each, lives - at), tiles, True) for at in range(0, lives, each)]


def turn_rows(max_kv_len: int, v: Variant) -> int:
    return max(PLANE_BYTES // (4 * _row_floats(max_kv_len, v)) - (v.sparse_len - 1), 1)


def _tiles(max_kv_len: int, v: Variant) -> int:
    return max(-(-max_kv_len // (v.block_size * TILE.value)), 1)


def _row_floats(max_kv_len: int, v: Variant) -> int:
    return (v.q_heads + v.kv_heads) * _tiles(max_kv_len, v) * TILE.value


@triton.jit
def in_turn(scores: Scores, row: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """For the row of a request's last token."""
    return (row >= V.sparse_len - 1) & (row < scores.rows)


@triton.jit
def summary_starts(
    summaries: Summaries, page: tl.tensor, block: tl.tensor, head: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """`block` is counted from the start of any page."""
    within = (block % (V.page_size // V.block_size) * V.kv_heads + head).to(tl.int64)
    return summaries.data + (page.to(tl.int64) * summaries.page_stride + within * (V.summary_rows * V.summary_width))


@triton.jit
def plane_start(scores: Scores, row: tl.tensor, kv_head: tl.tensor, member: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """`member` is a query head's place in its group, or `V.group` for the spare plane."""
    plane = ((row * V.kv_heads + kv_head) * (V.group + 1) + member).to(tl.int64)
    return scores.data + plane * scores.tiles * TILE


@triton.jit
def find_pages(pages: tl.tensor, block: tl.tensor, end: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """From a row of the block table. From block `end` on, the page is outside every cache."""
    return tl.load(pages + block // (V.page_size // V.block_size), block < end, other=-1)


@triton.jit
def locate(
    summaries: Summaries, page: tl.tensor, block: tl.tensor, kv_head: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where each block's summary is, and whether it can be read."""
    return summary_starts(summaries, page, block, kv_head, V), page.to(tl.uint32) < tl.cast(summaries.pages, tl.uint32)
