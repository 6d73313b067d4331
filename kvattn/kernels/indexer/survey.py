"""Finds the keys that each token may pick, and counts the work of scoring them. The other kernels trust the result."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.indexer.views import TURN, Seeker, Seekers, write_seeker
from kvattn.kernels.runtime.overlap import await_inputs, read_early
from kvattn.kernels.runtime.views import Pointer
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.records import Schedule, find_live, header
from kvattn.kernels.tiles.visibility import Request


class Owners(NamedTuple):
    """Each token's request, for a plan that has no schedule: int32 `[tokens]` each, and zeros for a token with none."""

    table_row: Pointer
    first_token: Pointer
    q_len: Pointer
    kv_len: Pointer


class Asked(NamedTuple):
    tokens: int
    turn_tokens: int
    count: int  # type: ignore[assignment]
    max_kv_len: int  # that the scores have room for
    limits: Pointer | None  # int32 [tokens]


@dataclass(frozen=True)
class Stepping:
    """A step of scoring is this many tokens against this many keys."""

    tokens: int
    keys: int


@triton.jit
def _survey_tokens(
    schedule: Schedule, owners: Owners, asked: Asked, seekers: Seekers, T: tl.constexpr, G: tl.constexpr
) -> None:
    """One program for each turn."""
    TOKENS: tl.constexpr = T.tokens
    first = tl.program_id(0) * asked.turn_tokens
    stop = tl.minimum(first + asked.turn_tokens, asked.tokens)
    token = first + tl.arange(0, TURN)
    if schedule is not None:
        read_early(G.overlap)
        request = _find_request(schedule, token, asked.tokens)
    await_inputs(G.overlap)
    if schedule is None:
        request = _load_request(owners, tl.minimum(token, stop - 1))

    leads = (token < stop) & ((token - tl.maximum(request.first_token, first)) % TOKENS == 0)
    members = tl.minimum(tl.minimum(request.first_token + request.q_len, stop) - token, TOKENS)
    end = _end(request, token, token < stop, asked)
    reach = end
    for member in tl.static_range(1, TOKENS):
        reach = tl.maximum(reach, _end(request, token + member, member < members, asked))
    steps = tl.where(leads & (reach > asked.count), tl.cdiv(reach, T.keys), 0)  # or else all are picked
    write_seeker(seekers, token, Seeker(request.index, end, members, reach), token < stop)
    tl.store(seekers.steps_through + token, tl.cumsum(steps, 0), token < stop)


@triton.jit
def _find_request(schedule: Schedule, token: tl.tensor, rows: tl.tensor) -> Request:
    """Padding has no keys, and nor has any token if q is too short for the step. A broken request has none already."""
    request, tokens = find_live(schedule, token).request, header(schedule, records.TOKENS)
    live = (token < tokens) & (tokens <= rows)
    return Request(
        request.index, request.first_token, tl.where(live, request.q_len, 0), tl.where(live, request.kv_len, 0)
    )


@triton.jit
def _load_request(owners: Owners, token: tl.tensor) -> Request:
    first_token, q_len = tl.load(owners.first_token + token), tl.load(owners.q_len + token)
    return Request(tl.load(owners.table_row + token), first_token, q_len, tl.load(owners.kv_len + token))


@triton.jit
def _end(request: Request, token: tl.tensor, wanted: tl.tensor, asked: Asked) -> tl.tensor:
    if asked.limits is None:
        end = request.kv_len - request.q_len + token - request.first_token + 1
    else:
        end = tl.load(asked.limits + token, wanted, other=0)
    return tl.where(wanted, tl.maximum(tl.minimum(end, tl.minimum(request.kv_len, asked.max_kv_len)), 0), 0)
