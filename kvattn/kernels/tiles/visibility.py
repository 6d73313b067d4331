"""Which keys may this row see? The schedule and every attention kernel ask here.

A row at position `p` sees the band of keys from `p - left` to `p + right`. A span extends that to the right, and a
chunk cuts both sides. A mask or a tree then hides some of its request's new tokens, and packed bits may hide any key.
`kvattn.providers.torch.visibility` is the twin.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import Matrix, Pointer, matrix_row, search
from kvattn.kernels.tiles.softmax import NEVER

# What rules a step's new tokens, besides the band.
PLAIN, MASK, TREE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_DEPTH, _ENTER, _EXIT, _TREE_WORDS = (tl.constexpr(word) for word in range(4))


class Request(NamedTuple):
    index: tl.tensor  # its row of the block table
    first_token: tl.tensor
    q_len: tl.tensor
    kv_len: tl.tensor


class Rule(NamedTuple):
    """The same for a whole step. It is read from the schedule, since a graph may be replayed under another."""

    left: tl.tensor
    right: tl.tensor
    kind: tl.tensor  # PLAIN, MASK or TREE


class ChunkedRule(NamedTuple):
    """A `Rule` for layers with chunks. It is a type of its own, since Triton cannot return a field that is None."""

    left: tl.tensor
    right: tl.tensor
    kind: tl.tensor
    chunk: tl.tensor


class Spans(NamedTuple):
    """As `kvattn.planning.spans` lists them."""

    data: Pointer  # int32 [2, entries]
    entries: int


class Bits(NamedTuple):
    """A packed mask over all keys: token `t` may see key `j` if bit `starts[t] + j` is set."""

    data: Pointer  # uint8, least significant bit first
    starts: Pointer  # int64 [tokens]


class Masks(NamedTuple):
    """The tensors that a rule may need. A kernel is compiled for those that are there."""

    mask: Matrix | None  # [tokens, new tokens]
    tree: Pointer | None  # as `Step.tree`
    bits: Bits | None
    spans: Spans | None


class Sight(NamedTuple):
    """Some rows, and the keys that they are asked about: their request's, up to `end`."""

    rule: Rule
    request: Request
    end: tl.tensor
    token: tl.tensor  # from here on, one for each row
    live: tl.tensor
    position: tl.tensor
    ahead: tl.tensor  # the width of its band to the right; one for all, without spans


@triton.jit
def cached(request: Request) -> tl.tensor:
    """The keys before its new tokens."""
    return request.kv_len - request.q_len


@triton.jit
def sight_of(rule: Rule, masks: Masks, request: Request, end: tl.tensor, new: tl.tensor, live: tl.tensor) -> Sight:
    """Of some of a request's new tokens."""
    token = request.first_token + new
    position = cached(request) + depth(rule, masks, token, live, new)
    return Sight(rule, request, end, token, live, position, ahead(rule, masks.spans, token))


@triton.jit
def ahead(rule: Rule, spans: Spans, token: tl.tensor) -> tl.tensor:
    """No token's band ends before that of an earlier token of its request, since a span that passes it holds it."""
    width = rule.right
    if spans is not None:
        end = tl.load(spans.data + spans.entries + search(spans.data, 1, spans.entries, token))
        width = tl.maximum(end - 1 - token, width)
    return width


@triton.jit
def _lowest(rule: Rule, position: tl.tensor) -> tl.tensor:
    low = position - rule.left
    if len(rule) > 3:
        low = tl.maximum(low, _chunk_start(rule, position))
    return low


@triton.jit
def _highest(rule: Rule, position: tl.tensor, width: tl.tensor) -> tl.tensor:
    high = position + width
    if len(rule) > 3:
        high = tl.minimum(high, _chunk_start(rule, position) + rule.chunk - 1)
    return high


@triton.jit
def _chunk_start(rule: ChunkedRule, position: tl.tensor) -> tl.tensor:
    """A row before its request's first key is in a chunk that has none."""
    return tl.where(position < 0, -rule.chunk, position // rule.chunk * rule.chunk)


@triton.jit
def first_owned(rule: Rule, request: Request) -> tl.tensor:
    """Keys before this one are left of every window, and may hold anything."""
    return tl.maximum(_lowest(rule, cached(request)), 0)


@triton.jit
def reach(rule: Rule, request: Request) -> tl.tensor:
    """How many keys its rows may see between them."""
    return request.kv_len - first_owned(rule, request)


@triton.jit
def row_reach(rule: Rule, request: Request) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """About the fewest keys that one of its rows sees, the mean, and the most."""
    keys, band = reach(rule, request), rule.left + rule.right + 1
    hidden = tl.where(rule.right == 0, tl.minimum(request.q_len, keys), 0)
    return tl.minimum(keys - hidden, band), tl.minimum(keys - hidden // 2, band), tl.minimum(keys, band)


@triton.jit
def seen_by_any(
    rule: Rule, spans: Spans, request: Request, first: tl.tensor, last: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The range of keys outside which the new tokens from `first` to `last` see none."""
    low = tl.maximum(_lowest(rule, cached(request) + tl.where(rule.kind == TREE, 0, first)), 0)
    high = _highest(rule, cached(request) + last, ahead(rule, spans, request.first_token + last))
    return low, tl.maximum(tl.minimum(high + 1, request.kv_len), low)


@triton.jit
def seen_by_all(
    rule: Rule, masks: Masks, request: Request, first: tl.tensor, last: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A range of keys that each of those tokens sees whole, so that a tile within it needs no `hide`."""
    high = tl.minimum(_highest(rule, cached(request) + first, rule.right) + 1, request.kv_len)
    if masks.mask is not None or masks.tree is not None:
        high = tl.minimum(high, tl.where(rule.kind == PLAIN, high, cached(request)))
    if masks.bits is not None:
        high = tl.minimum(high, 0)
    return _lowest(rule, cached(request) + last), high


@triton.jit
def depth(rule: Rule, masks: Masks, token: tl.tensor, live: tl.tensor, new: tl.tensor) -> tl.tensor:
    """How far past the cached keys a request's `new`-th new token is placed."""
    if masks.tree is not None:
        in_tree = live & (rule.kind == TREE)
        new = tl.where(in_tree, _node(masks, token, _DEPTH, in_tree), new)
    return new


@triton.jit
def key_positions(sight: Sight, masks: Masks, keys: tl.tensor) -> tl.tensor:
    """A key's position is its index, unless it is a draft in a tree."""
    if masks.tree is not None:
        new = keys - cached(sight.request)
        is_new = (new >= 0) & (keys < sight.end)
        keys += depth(sight.rule, masks, sight.request.first_token + new, is_new, new) - new
    return keys


@triton.jit
def hide(
    scores: tl.tensor, sight: Sight, masks: Masks, base: tl.tensor, column: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Make `[rows, keys]` scores -inf where the row does not see the key.

    The keys are `base + column`, each `[1, keys]` or a scalar. Columns that are constants need no registers.
    """
    rule, position = sight.rule, sight.position[:, None]
    last = _highest(rule, position, sight.ahead if masks.spans is None else sight.ahead[:, None])
    if masks.tree is not None:  # an ancestor may be stored anywhere among the drafts
        last = tl.where(rule.kind == TREE, sight.end, last)
    visible = column <= tl.minimum(last, sight.end - 1) - base
    if V.windowed:
        visible &= column >= _lowest(rule, position) - base

    keys, token, live = base + column, sight.token[:, None], sight.live[:, None]
    new = keys - cached(sight.request)
    if masks.mask is not None:
        ruled = live & (new >= 0) & (rule.kind == MASK)
        visible &= tl.load(matrix_row(masks.mask, token) + new, ruled & visible, other=1) != 0
    if masks.tree is not None:
        is_draft = (new >= 0) & (keys < sight.end) & (rule.kind == TREE)
        draft, live = sight.request.first_token + new, live & (rule.kind == TREE)
        own = _node(masks, token, _ENTER, live)
        ancestor = (_node(masks, draft, _ENTER, is_draft) <= own) & (own < _node(masks, draft, _EXIT, is_draft))
        if V.windowed:
            ancestor &= key_positions(sight, masks, keys) >= _lowest(rule, position)
        visible &= ancestor | ~is_draft
    if masks.bits is not None:
        bit = tl.load(masks.bits.starts + token, live, other=0) + keys
        byte = tl.load(masks.bits.data + (bit >> 3), live & visible, other=0)
        visible &= (byte >> (bit & 7).to(tl.uint8)) & 1 != 0

    scores = tl.where(visible, scores, NEVER)
    if masks.tree is not None:  # a token whose parent makes no sense
        scores = tl.where(_node(masks, token, _DEPTH, live) < 0, float("nan"), scores)
    return scores


@triton.jit
def _node(masks: Masks, token: tl.tensor, WORD: tl.constexpr, live: tl.tensor) -> tl.tensor:
    return tl.load(masks.tree + (token * _TREE_WORDS + WORD), live, other=0)
