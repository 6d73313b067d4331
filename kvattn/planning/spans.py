"""Spans, from each request's positions to one list of the step's tokens.

The list is int32 `[2, entries]`: first tokens in ascending order, from 0, and for each the furthest end of any span
that has begun by then. So one search tells a token how far ahead it sees, however the spans overlap.
"""

from typing import NamedTuple

import numpy as np
import torch

from kvattn.common import checks
from kvattn.planning import arrays
from kvattn.planning.arrays import Array

Tensor = torch.Tensor

UNUSED = checks.MAX_TOKENS  # as a first token


class Spans(NamedTuple):
    """As the caller gave them."""

    bounds: Array  # [spans, 2], request after request
    owners: Array | None  # [spans]: each one's request, if they were ragged
    most: int  # of any one request

    @classmethod
    def read(cls, given: object, requests: int, device: torch.device) -> "Spans":
        if isinstance(given, (list, tuple)):
            if len(given) != requests:
                raise ValueError(f"spans must have a list for each of {requests} requests, got {len(given)}")
            rows = [_read_row(f"spans[{request}]", row) for request, row in enumerate(given)]
            flat, counts = np.concatenate([np.zeros((0, 2), np.int64), *rows]), list(map(len, rows))
            owners = np.arange(requests).repeat(counts)
            spans = cls(Array(flat, None, flat.shape), Array(owners, None, owners.shape), max(counts, default=0))
        else:
            cube = arrays.read("spans", given, [requests, "count", 2], device)
            host, resident = (None if x is None else x.reshape(-1, 2) for x in cube[:2])
            spans = cls(Array(host, resident, (requests * cube.shape[1], 2)), None, cube.shape[1])  # type: ignore[arg-type]
        checks.integer("the number of spans", spans.bounds.shape[0], 0, checks.MAX_SPANS)
        if (bounds := spans.bounds.host) is not None and (bad := (bounds[:, 0] < bounds[:, 1].clip(max=0))).any():
            raise ValueError(f"a span must be empty or start at 0 or later, got {bounds[bad.argmax()].tolist()}")
        return spans

    def listed(self, query_start: Array, kv_lens: Array, device: torch.device) -> Array:
        given = self.bounds, self.owners, query_start, kv_lens
        return arrays.derive(lambda *tensors: [_list(self.most, *tensors)], device, torch.int64, *given)[0]


def ahead(listed: Tensor, tokens: Tensor) -> Tensor:
    """How many later tokens each token's spans show it; negative if it is in none."""
    entry = torch.searchsorted(listed[0], tokens.int().contiguous(), right=True) - 1
    return listed[1, entry] - 1 - tokens


def _read_row(name: str, row: object) -> np.ndarray:
    if isinstance(row, Tensor):
        raise TypeError("spans must be one tensor or a list of lists, got a list of tensors")
    pairs = arrays.rows_of(name, row.tolist() if isinstance(row, np.ndarray) else row)
    if pairs is None or any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"{name} must be a list of [start, end) pairs, got {row!r}")
    return np.array(pairs, np.int64).reshape(-1, 2)


def _list(each: int, bounds: Tensor, owners: Tensor | None, query_start: Tensor, kv_lens: Tensor) -> Tensor:
    if owners is None:
        owners = torch.arange(len(bounds), device=bounds.device) // max(each, 1)
    starts = query_start.clamp(0, checks.MAX_TOKENS)
    first, q_len = starts[owners, None], starts.diff().clamp(min=0)[owners, None]
    cached = kv_lens.clamp(0, checks.MAX_CONTEXT)[owners, None] - q_len
    begin, end = (first + (bounds.clamp(0, checks.MAX_CONTEXT) - cached).clamp(min=0).minimum(q_len)).unbind(1)
    begin, order = begin.where(begin < end, UNUSED).sort()
    return torch.nn.functional.pad(torch.stack([begin, end[order].cummax(0).values]), (1, 0)).int()
