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

    First come float32 planes `[rows, kv_heads, group + 1, blocks]`: the log2 of each block's mass for each
    query head, and a spare plane. Then the log2 of the mass of each piece that was scored, for each token
    from its request's last back: `[parts, sparse_len, q_heads]`.
    """

    data: Pointer
    first: int  # the rank of its first row among the live requests, which may be negative
    rows: int
    tiles: int  # of blocks, in a plane
    aligned: bool

    @classmethod
    def for_turns(cls, lives: int, max_kv_len: int, parts: int, v: Variant, device: torch.device) -> list["Scores"]:
        """They share their memory."""
        tiles, margin, each = _tiles(max_kv_len, v), v.sparse_len - 1, min(turn_rows(max_kv_len, v), lives)
        size = (margin + each) * _row_floats(max_kv_len, v) + parts * v.sparse_len * v.q_heads
        data = torch.empty(size, dtype=torch.float32, device=device)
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
def part_mass(scores: Scores, part: tl.tensor, back: tl.tensor, head: tl.tensor, V: tl.constexpr) -> tl.tensor:
    planes = tl.cast(scores.rows, tl.int64) * scores.tiles * ((V.q_heads + V.kv_heads) * TILE)
    return scores.data + planes + ((part * V.sparse_len + back) * V.q_heads + head)


@triton.jit
def scatter(pointers: tl.tensor, words: tl.tensor, live: tl.tensor, V: tl.constexpr) -> None:
    """Store 32-bit values from wherever they are. `tl.store` would first rearrange them through shared memory.

    The next kernel reads them, so they should outlast the summaries that stream through L2.
    """
    if V.cuda:
        POLICY: tl.constexpr = "{ .reg .b64 keep; createpolicy.fractional.L2::evict_last.b64 keep, 1.0; .reg .pred p;"
        ASM: tl.constexpr = POLICY + "setp.ne.b32 p, $3, 0; @p st.global.L2::cache_hint.b32 [$1], $2, keep; } // $0"
        arguments = [pointers.to(tl.int64), words.to(tl.int32, bitcast=True), live.to(tl.int32)]
        tl.inline_asm_elementwise(ASM, "=r,l,r,r", arguments, tl.int32, False, 1)
    else:
        tl.store(pointers, words, live)
