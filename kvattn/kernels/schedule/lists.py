"""The pieces of a call whose tokens each have a list of keys.

Every list is as long as the next, so the host can deal them evenly, and the schedule is asked only whose a token is.
A piece is one token's heads over a stretch of its list. If the tokens are too few to fill the GPU, the lists are cut.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvattn.kernels.runtime.tuning import DecodeSettings
from kvattn.kernels.runtime.views import Matrix, matrix_row
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.records import NONE, Piece, Schedule, find_live, header, step_fails
from kvattn.kernels.tiles.parts import part_row
from kvattn.kernels.tiles.visibility import Request

_LEAST_KEYS = 128  # that are worth a part
SERVED, PADDING, FAILED = (tl.constexpr(status) for status in range(3))


class Lists(NamedTuple):
    ids: Matrix  # int32 [tokens, length]
    length: int
    cuts: int  # pieces to a list
    rule_kind: int  # as for `merge`

    @classmethod
    def of(cls, picked: torch.Tensor, tokens: int, settings: DecodeSettings, room: int, rule_kind: int) -> "Lists":
        """`room` is the most pieces that may leave parts."""
        length = picked.shape[1]
        cuts = min(min(settings.workers, room) // tokens, length // _LEAST_KEYS)
        return cls(Matrix.of(picked), length, max(cuts, 1), rule_kind)


@triton.jit
def find_owner(
    schedule: Schedule, lists: Lists, token: tl.tensor, rows: int, V: tl.constexpr
) -> tuple[tl.tensor, Request]:
    """A token's status and, if it is served, its request. q has so many `rows`."""
    own, live = find_live(schedule, token), token < header(schedule, records.TOKENS)
    failed = step_fails(schedule, rows, lists.rule_kind, V) | (live & (own.broken != 0))
    return tl.where(failed, FAILED, tl.where(live, SERVED, PADDING)), own.request


@triton.jit
def find_piece(
    schedule: Schedule, lists: Lists, number: tl.tensor, rows: int, V: tl.constexpr, T: tl.constexpr
) -> Piece:
    """Its `begin` and `end` are places in the list. `end` is negative if its token is not served."""
    token, cut, zero = number // lists.cuts, number % lists.cuts, number * 0
    status, request = find_owner(schedule, lists, token, rows, V)
    share = tl.cdiv(lists.length, lists.cuts * T.keys) * T.keys
    end = tl.where(status == SERVED, tl.minimum((cut + 1) * share, lists.length), NONE)
    part = tl.where(lists.cuts > 1, part_row(cut, lists.cuts, request.first_token, 0, V), NONE)
    return Piece(request, token - request.first_token, zero, cut * share, end, part, lists.cuts, zero, zero, zero, NONE)


@triton.jit
def load_keys(lists: Lists, piece: Piece, place: tl.tensor) -> tl.tensor:
    """As listed, so of any value."""
    return tl.load(matrix_row(lists.ids, piece.request.first_token + piece.start) + place, place < piece.end, other=-1)


@triton.jit
def find_pages(table: Matrix, request: Request, key: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The keys and their pages. One that is not the request's becomes a key that no row sees, in page -1."""
    owned = key.to(tl.uint32) < request.kv_len.to(tl.uint32)
    page = tl.load(matrix_row(table, request.index) + (key.to(tl.uint32) // V.page_size).to(tl.int32), owned, other=-1)
    return tl.where(owned, key, request.kv_len), page
