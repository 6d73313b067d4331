"""What one step of an engine looks like."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch

Vector = torch.Tensor | Sequence[int]
Matrix = torch.Tensor | Sequence[Sequence[int]]
Cube = torch.Tensor | Sequence[Sequence[Sequence[int]]]


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """The requests of one step, as lists or as int32/int64 tensors on the host or the device.

    Attributes:
        query_start: `[requests + 1]`. Request `r` has rows `query_start[r]:query_start[r + 1]` of q.
        kv_lens: `[requests]`, counting the new tokens too.
        block_table: `[requests, pages]`. Lists may be ragged. Unused entries may hold anything.
            None plans a step with no cache, for `attend_ragged`.
        slot_mapping: `[tokens]`, `page * page_size + row` for each new token. A negative slot is
            not stored. By default the new tokens are the last of their request.
        positions: `[tokens]`, for rotary alone. By default, each token's place in its request.
        max_query_len: An upper bound on any request's new tokens. It lets a plan skip launches.
        max_kv_len: An upper bound on `kv_lens`.
        causal: Overrides the spec's for this step.
        mask: bool `[tokens, max_query_len]`. Row `t` says which of its request's new tokens token
            `t` sees, in place of the causal rule. Cached tokens stay visible.
        parents: `[tokens]`, for drafts in a tree: an earlier new token of the same request, counted from
            that request's first, or -1. A token sees the cached tokens, its ancestors and itself, and its
            position is the cached length plus its depth. An ordinary request is a chain: -1, 0, 1, ...
        spans: `[requests, count, 2]`, each `[start, end)` and unused if empty. Lists may be ragged. A token in a
            span also sees the later tokens of that span, as those of an image do.
        force_dense: bool `[requests]`. Turns summary decode off for these requests, as the one-token
            chunk of a prompt needs if others may reuse its results.
    """

    query_start: Vector
    kv_lens: Vector
    block_table: Matrix | None
    _: KW_ONLY
    slot_mapping: Vector | None = None
    positions: Vector | None = None
    max_query_len: int | None = None
    max_kv_len: int | None = None
    causal: bool | None = None
    mask: Matrix | None = None
    parents: Vector | None = None
    spans: Cube | None = None
    force_dense: Vector | None = None
