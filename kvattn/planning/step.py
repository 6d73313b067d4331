"""Metadata that has been checked and brought to the device."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvattn.common import checks
from kvattn.metadata import AttentionMetadata
from kvattn.planning import arrays, tables, trees
from kvattn.planning.arrays import Array
from kvattn.planning.spans import Spans
from kvattn.spec import AttentionSpec

UNBOUNDED = 2 * checks.MAX_CONTEXT  # further than any key can be from any row
DERIVED = -1  # as a count of slots or positions: none were given


class Limits(NamedTuple):
    """The largest step that a static plan takes."""

    requests: int
    tokens: int
    kv_len: int
    query_len: int
    spans: int = 0  # for each request


class Lengths(NamedTuple):
    """The exact lengths of a step whose metadata the host could read."""

    query_start: NDArray[np.int64]
    q_lens: NDArray[np.int64]
    kv_lens: NDArray[np.int64]
    overfull: int | None  # a request with keys, but fewer than its new tokens: it can attend and not write

    @classmethod
    def of(cls, query_start: NDArray[Any], kv_lens: NDArray[Any]) -> "Lengths":
        query_start, kv_lens = query_start.astype(np.int64), kv_lens.astype(np.int64)
        q_lens = query_start[1:] - query_start[:-1]
        (short,) = (kv_lens < q_lens).nonzero()
        overfull = short[kv_lens[short] > 0] if short.size else short
        return cls(query_start, q_lens, kv_lens, overfull.item(0) if overfull.size else None)


@dataclass(slots=True)
class Step:
    """One step as the providers see it. The row at position `p` sees keys `p - left` to `p + right`.

    Spans extend that to the right, and a chunk narrows it on both sides.
    """

    query_start: torch.Tensor  # int32 [requests + 1]
    kv_lens: torch.Tensor  # int32 [requests]
    block_table: torch.Tensor  # int32 [at least requests, pages]
    slots: torch.Tensor | None  # int64 [at least slot_count]
    positions: torch.Tensor | None  # int64 [at least position_count]
    mask: torch.Tensor | None  # bool [at least mask_shape]
    slot_count: int
    position_count: int
    mask_shape: tuple[int, int]
    left: int
    right: int
    max_query_len: int  # as declared, since a graph may replay any step within it
    max_kv_len: int
    lengths: Lengths | None
    pages_needed: int  # the smallest cache that holds every page the host saw in use
    # int32 [requests]: each one's row of a table of one column, from which its pages run on. Never in a static plan.
    table_rows: torch.Tensor | None = None
    # A packed mask over all keys, as `visibility.Bits`. Only for a step with `lengths`.
    bits: tuple[torch.Tensor, torch.Tensor] | None = None
    force_dense: torch.Tensor | None = None  # bool [requests]; read only while planning
    # int32 [at least parent_count, 3], contiguous: each new token's (depth, enter, exit), as in `trees.py`.
    # A row's position is then the cached length plus its depth. Depth -1 marks a row whose output is NaN.
    tree: torch.Tensor | None = None
    parent_count: int = DERIVED
    q_lens: NDArray[np.int64] | None = None  # if the host could read `query_start`, though perhaps not `kv_lens`
    host_table: tables.Table | None = None  # if the host could read it; read only while planning
    chunk: int | None = None
    spans: torch.Tensor | None = None  # as `spans.py` lists them
    sparse_len: int = 1  # the most new tokens that a request under summary decode may have
    # As `unpaged.key_places` gives them, for rotary. Only for a step with `lengths`, and never in a static plan.
    key_places: tuple[torch.Tensor, torch.Tensor] | None = None

    @property
    def max_tokens(self) -> int:
        """The most tokens for which every per-token array has an entry."""
        mask_rows = DERIVED if self.mask is None else self.mask_shape[0]
        counts = (self.slot_count, self.position_count, self.parent_count, mask_rows)
        return min((count for count in counts if count != DERIVED), default=checks.MAX_TOKENS)


def make_step(
    metadata: AttentionMetadata, spec: AttentionSpec, page_size: int, device: torch.device, limits: Limits | None
) -> Step:
    """Check everything that the host can see, then upload. Never waits for the device."""
    kv_lens = arrays.read("kv_lens", metadata.kv_lens, ["requests"], device)
    drafts = spec.summary.max_drafts if spec.summary else 0
    most_requests = limits.requests if limits else max_requests(spec)
    requests = checks.integer("the number of requests", kv_lens.shape[0], 0, most_requests)
    query_start = arrays.read("query_start", metadata.query_start, [requests + 1], device)
    if unpaged := page_size == checks.UNPAGED:
        _check_unpaged(metadata, spec)
    table = tables.Table.unpaged(kv_lens) if unpaged else tables.Table.read(metadata.block_table, requests, device)
    slots, positions = read_tokens(metadata.slot_mapping, metadata.positions, spec, device)
    mask = None
    if metadata.mask is not None:
        mask = arrays.read("mask", metadata.mask, ["tokens", "max_query_len"], device, boolean=True)
    force_dense = None
    if metadata.force_dense is not None:
        force_dense = arrays.read("force_dense", metadata.force_dense, [requests], device, boolean=True)
    causal = spec.causal if metadata.causal is None else metadata.causal
    checks.instance("causal", causal, bool)
    parents = None if metadata.parents is None else _read_parents(metadata.parents, mask, causal, device)
    spans = None if metadata.spans is None else _read_spans(metadata, requests, limits, device)

    max_query_len = limits.query_len if limits else checks.MAX_TOKENS
    max_kv_len = limits.kv_len if limits else checks.MAX_CONTEXT
    if metadata.max_query_len is not None:
        max_query_len = min(max_query_len, checks.integer("max_query_len", metadata.max_query_len, 0))
    if metadata.max_kv_len is not None:
        max_kv_len = min(max_kv_len, checks.integer("max_kv_len", metadata.max_kv_len, 0))
    left = min(spec.window or UNBOUNDED + 1, spec.chunk or UNBOUNDED + 1, UNBOUNDED + 1) - 1

    q_lens: NDArray[Any] | None = None
    lengths, pages_needed = None, pages_for_slots(slots, page_size)
    if query_start.host is not None:
        if kv_lens.host is not None:
            lengths = Lengths.of(query_start.host, kv_lens.host)
        q_lens = lengths.q_lens if lengths else np.diff(query_start.host.astype(np.int64))
        _check_query_start(query_start.host, q_lens, max_query_len, limits.tokens if limits else checks.MAX_TOKENS)
        _check_token_arrays(query_start.host, slot_mapping=slots, positions=positions, mask=mask, parents=parents)
    if mask:
        _check_mask_width(mask, metadata.max_query_len, query_start.host)
    if kv_lens.host is not None:
        bounds = {"max_kv_len": max_kv_len, "what block_table's width holds": table.width * page_size}
        if spec.rotary and positions is None and parents is None:
            bounds["rotary.max_positions"] = spec.rotary.max_positions
        _check_range("kv_lens", kv_lens.host, bounds)
    if lengths and unpaged:
        pages_needed = int(lengths.kv_lens.sum())
    elif lengths and table.ids.host is not None:
        new, behind = lengths.q_lens, left
        if spec.chunk:  # what each request's first row sees before itself counts as new
            new, behind = new + (new > 0) * np.minimum((lengths.kv_lens - new) % spec.chunk, left), 0
        pages_needed = max(pages_needed, table.pages_in_use(new, lengths.kv_lens, behind, page_size))
    tree = None
    if parents:
        longest = arrays.extent(lengths.q_lens)[1] if lengths else max_query_len
        tree, by_depth = _tree(parents, query_start, kv_lens, longest, device)
        if spec.rotary and positions is None:
            positions = by_depth
            if by_depth.host is not None:
                bounds = {"rotary.max_positions - 1": spec.rotary.max_positions - 1}
                _check_range("the tree's positions", by_depth.host.clip(0), bounds)

    tensors = arrays.upload(
        device,
        (query_start, torch.int32),
        (kv_lens, torch.int32),
        (table.ids, torch.int32),
        (slots, torch.int64),
        (positions, torch.int64),
        (mask, torch.bool),
        (force_dense if spec.summary else None, torch.bool),
        (tree, torch.int32),
        (table.rows, torch.int32),
        (spans and spans.listed(query_start, kv_lens, device), torch.int32),
    )
    if (row_bounds := tensors[8]) is not None and lengths is None:
        tensors[1] = tables.within_rows(tensors[1], row_bounds, page_size)
    return Step(
        query_start=tensors[0],
        kv_lens=tensors[1],
        block_table=tensors[2],
        slots=tensors[3],
        positions=tensors[4],
        mask=tensors[5],
        slot_count=slots.shape[0] if slots else DERIVED,
        position_count=positions.shape[0] if positions else DERIVED,
        mask_shape=(mask.shape[0], mask.shape[1]) if mask else (0, 0),
        left=left,
        right=0 if causal and mask is None else left,
        max_query_len=min(max_query_len, mask.shape[1]) if mask else max_query_len,
        max_kv_len=min(max_kv_len, table.width * page_size),
        lengths=lengths,
        pages_needed=pages_needed,
        table_rows=None if row_bounds is None else row_bounds[:-1],
        force_dense=tensors[6],
        q_lens=q_lens,
        host_table=None if table.ids.host is None else table,
        tree=tensors[7],
        parent_count=parents.shape[0] if parents else DERIVED,
        chunk=spec.chunk,
        spans=tensors[9],
        sparse_len=1 + drafts if causal and not (mask or parents or spans) else 1,
    )


def max_requests(spec: AttentionSpec) -> int:
    """Under summary decode, each draft that a request may have counts as another."""
    return checks.MAX_REQUESTS // (1 + spec.summary.max_drafts) if spec.summary else checks.MAX_REQUESTS


def read_tokens(
    slot_mapping: object, positions: object, spec: AttentionSpec, device: torch.device
) -> tuple[Array | None, Array | None]:
    """Read the optional slot and rotary position of each token."""
    slots = None if slot_mapping is None else arrays.read("slot_mapping", slot_mapping, ["tokens"], device)
    if positions is None:
        return slots, None
    if spec.rotary is None:
        raise ValueError("positions affects only rotary, and spec.rotary is None")
    places = arrays.read("positions", positions, ["tokens"], device)
    if places.host is not None:
        _check_range("positions", places.host, {"rotary.max_positions - 1": spec.rotary.max_positions - 1})
    return slots, places


def pages_for_slots(slots: Array | None, page_size: int) -> int:
    """The smallest cache that has all of these slots, as far as the host can see."""
    return 0 if slots is None or slots.host is None else max(arrays.extent(slots.host)[1], -1) // page_size + 1


def _read_parents(parents: object, mask: Array | None, causal: bool, device: torch.device) -> Array:
    if mask:
        raise ValueError("parents and mask each say which new tokens a row sees: pass only one")
    if not causal:
        raise ValueError("parents cannot be combined with causal=False: a draft sees no token after itself")
    array = arrays.read("parents", parents, ["tokens"], device)
    checks.integer("the length of parents", array.shape[0], 0, checks.MAX_TOKENS)
    return array


def _read_spans(
    metadata: AttentionMetadata, requests: int, limits: Limits | None, device: torch.device
) -> Spans | None:
    """None if there are none."""
    spans = Spans.read(metadata.spans, requests, device)
    if not spans.bounds.shape[0]:
        return None
    if metadata.mask is not None or metadata.parents is not None:
        raise ValueError("spans cannot be combined with mask or parents: each says which new tokens a row sees")
    if limits and spans.most > limits.spans:
        raise ValueError(f"spans must be at most the static plan's max_spans ({limits.spans}) each, got {spans.most}")
    return spans


def _check_unpaged(metadata: AttentionMetadata, spec: AttentionSpec) -> None:
    if metadata.slot_mapping is not None:
        raise ValueError("slot_mapping needs a block_table: a step without one stores nothing")
    if spec.rotary and (metadata.positions is not None or metadata.parents is not None):
        raise ValueError(
            "positions and parents need a block_table under rotary, which turns an unpaged key by its place in its "
            "request: rotate q and k yourself, for a spec with rotary=None"
        )


def _tree(parents: Array, query_start: Array, kv_lens: Array, longest: int, device: torch.device) -> list[Array]:
    """The tree and its positions."""
    if parents.host is not None:
        trees.check(parents.host, query_start.host)
    return arrays.derive(partial(trees.build, longest=longest), device, torch.int32, parents, query_start, kv_lens)


def _check_range(name: str, values: NDArray[Any], bounds: dict[str, int]) -> None:
    """`bounds` holds each upper bound under the name of its source."""
    lowest, highest = arrays.extent(values)
    for source, high in bounds.items():
        if lowest < 0 or highest > high:
            index = next(index for index, value in enumerate(values.tolist()) if not 0 <= value <= high)
            raise ValueError(f"{name}[{index}] must be from 0 to {high} ({source}), got {values[index]}")


def _check_query_start(starts: NDArray[Any], q_lens: NDArray[Any], max_query_len: int, max_tokens: int) -> None:
    if starts.item(0) != 0:
        raise ValueError(f"query_start must begin with 0, got {starts[0]}")
    shortest, longest = arrays.extent(q_lens)  # no difference that wrapped around can pass this
    if shortest >= 0 and longest <= max_query_len and starts.item(-1) <= max_tokens:
        return
    if (falls := starts[1:] < starts[:-1]).any():
        index = int(falls.argmax())
        raise ValueError(f"query_start must not decrease, got {starts[index]} then {starts[index + 1]}")
    checks.integer("the number of tokens, query_start[-1],", int(starts[-1]), 0, max_tokens)
    _check_range("query_start's lengths", q_lens, {"max_query_len": max_query_len})


def _check_token_arrays(starts: NDArray[Any], **per_token: Array | None) -> None:
    for name, array in per_token.items():
        if array and array.shape[0] < starts[-1]:
            raise ValueError(f"{name} must cover {starts[-1]} tokens, got shape {list(array.shape)}")


def _check_mask_width(mask: Array, max_query_len: int | None, starts: NDArray[Any] | None) -> None:
    """A wider mask is refused too: it was probably meant to have a column for every key."""
    if max_query_len is None and starts is not None:
        max_query_len = int(np.diff(starts).max(initial=0))
    if max_query_len and mask.shape[1] != max_query_len:
        raise ValueError(f"mask must have max_query_len ({max_query_len}) columns, got shape {list(mask.shape)}")
