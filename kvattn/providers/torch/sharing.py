"""Reads a shared prefix once for all the requests that begin with it. The twin of `kernels/schedule/sharing.py`.

The host finds the groups. Each member's softmax then starts from its sinks, runs over its groups' ranges from the
outermost in, and is finished by the request's own tail.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from kvattn.common import prefixes
from kvattn.planning import arrays
from kvattn.planning.arrays import Array
from kvattn.planning.step import Lengths
from kvattn.planning.tables import Table
from kvattn.providers.base import Call
from kvattn.providers.torch import arithmetic, paging, visibility
from kvattn.providers.torch.arithmetic import Keys, Softmax
from kvattn.providers.torch.visibility import Rule, Viewers
from kvattn.spec import AttentionSpec

_SHORT_ROWS = 64  # for one KV head. A longer query has enough rows of its own to pay for reading its keys.


class Group(NamedTuple):
    requests: list[int]
    keys: range


class Member(NamedTuple):
    seat: int  # of its first new token, among those of all members
    tail: int  # the first key that it reads alone


class Sharing(NamedTuple):
    groups: list[Group]  # each after any that it is within
    members: dict[int, Member]  # by request
    seats: tuple[torch.Tensor, ...]  # for each group, those of its requests' new tokens
    seated: torch.Tensor  # [3, seats, 1]: the first fields of `Viewers`

    @property
    def keys_saved(self) -> int:
        return sum((len(group.requests) - 1) * len(group.keys) for group in self.groups)


def plan(spec: AttentionSpec, lengths: Lengths, table: Table, page_size: int, device: torch.device) -> Sharing | None:
    """None if no prefix pays. Never waits for the device."""
    short_len = max(_SHORT_ROWS * spec.num_kv_heads // spec.num_q_heads, 1)
    (short,) = ((lengths.q_lens > 0) & (lengths.q_lens <= short_len)).nonzero()
    cached = dict(zip(short.tolist(), (lengths.kv_lens - lengths.q_lens)[short].tolist(), strict=True))

    def pages(request: int, begin: int, end: int) -> bytes:
        return table.row(request)[begin // page_size : -(-end // page_size)].tobytes()

    if not (groups := list(find_groups(cached, pages))):
        return None
    tails = {request: group.keys.stop for group in groups for request in group.requests}
    starts, q_lens = lengths.query_start.tolist(), lengths.q_lens.tolist()
    members: dict[int, Member] = {}
    seated: list[tuple[int, int, int]] = []
    for request, tail in tails.items():
        members[request] = Member(len(seated), tail)
        seated += [(starts[request] + new, starts[request], cached[request]) for new in range(q_lens[request])]
    seats = [[members[each].seat + new for each in group.requests for new in range(q_lens[each])] for group in groups]
    on_host = np.concatenate(seats), np.array(seated).T[..., None]
    every_seat, viewers = arrays.upload(device, *((Array(x, None, x.shape), torch.int64) for x in on_host))
    return Sharing(groups, members, every_seat.split(list(map(len, seats))), viewers)


def find_groups(cached: dict[int, int], pages: Callable[[int, int, int], bytes]) -> Iterator[Group]:
    """Walk the forest of tables from its roots, and end a range wherever a branch splits, if that range pays.

    `cached` is how many keys each request may share, and `pages(request, begin, end)` names some of them.
    Each stride of a table is looked at once at most.
    """
    branches = [(list(cached), 0, 0, 0)]  # requests, the keys on which they agree, those in groups, and in how many
    while branches:
        requests, end, begin, levels = branches.pop()
        forks, further = defaultdict(list), end + prefixes.STRIDE
        for request in requests:
            if further <= cached[request]:
                forks[pages(request, end, further)].append(request)
        splits = max(map(len, forks.values()), default=0) < len(requests)
        if splits and prefixes.pays(len(requests), begin, end):
            yield Group(requests, range(begin, end))
            begin, levels = end, levels + 1
        if levels < prefixes.LEVELS:
            branches += [(fork, further, begin, levels) for fork in forks.values() if len(fork) > 1]


def attend(spec: AttentionSpec, call: Call, sharing: Sharing, page_size: int, block_elements: int) -> Softmax:
    """Every seat's softmax, over all the keys before its request's tail."""
    step, (token, first_token, cached) = call.step, sharing.seated
    q, softmax = call.q[token[:, 0]], Softmax.begin(spec, call.sinks, call.q.device).for_rows(spec, len(token))
    position = visibility.position(step, Viewers(token, first_token, cached, cached, Rule.of(step)))
    for group, seats in zip(sharing.groups, sharing.seats, strict=True):
        per_key = max(len(seats) * spec.num_q_heads, spec.num_kv_heads * max(spec.head_dim, spec.value_dim))
        keys = torch.arange(group.keys.start, group.keys.stop, device=q.device)
        chunks = (
            _gather(spec, call, group, some, position[seats], page_size)
            for some in keys.split(max(block_elements // per_key, prefixes.STRIDE))
        )
        softmax.put(seats, arithmetic.accumulate(spec, q[None, seats], chunks, softmax.rows(seats), call.slopes))
    return softmax


def _gather(
    spec: AttentionSpec, call: Call, group: Group, keys: torch.Tensor, position: torch.Tensor, page_size: int
) -> Keys:
    """With no window, nothing hides a cached key: masks and trees speak only of new ones."""
    slots = paging.slots_of(call.step, group.requests[0], keys, page_size)
    k, v = paging.load_layer(call.layer, spec._format, slots[None])
    distance = None if call.slopes is None else (keys - position)[None]
    return Keys(k, v, keys.new_ones(1, 1, 1, 1, dtype=torch.bool), distance)
