"""Which keys may this row see? The twin of `kernels/tiles/visibility.py`.

A key is named by its index in its request. That is also its position, unless it is a draft in a tree.
"""

from typing import NamedTuple, TypeVar

import torch

from kvattn.planning import spans
from kvattn.planning.step import Step

Tensor = torch.Tensor
_Position = TypeVar("_Position", int, Tensor)

_DEPTH, _ENTER, _EXIT = range(3)  # the columns of `Step.tree`


class Rule(NamedTuple):
    """The twin of the kernels' `Rule`: what a replayed graph may find changed, and so must read from the device."""

    right: Tensor | int
    has_mask: Tensor | bool
    has_tree: Tensor | bool

    @classmethod
    def of(cls, step: Step) -> "Rule":
        return cls(step.right, step.mask is not None, step.tree is not None)


class Viewers(NamedTuple):
    """Some rows of q. Each tensor is `[rows, 1]`, and an int holds for all of them."""

    token: Tensor  # the row's number in the step
    first_token: Tensor | int  # of its request
    cached: Tensor | int  # how many of its request's keys are not new
    kv_len: Tensor | int
    rules: Rule


class Reach(NamedTuple):
    """No row sees a key whose index is further than this from its own."""

    behind: int
    ahead: int

    @classmethod
    def of(cls, step: Step, tokens: range) -> "Reach":
        """For a request with these new tokens. A draft's window starts from its depth, which lags behind its index."""
        lag, ahead = 0, step.right
        if step.tree is not None and tokens:
            lag = len(tokens) - 1
            if step.tree.is_cpu:  # where looking costs no wait
                lag = int((torch.arange(len(tokens)) - step.tree[tokens.start : tokens.stop, _DEPTH].clamp(0)).max())
        if step.spans is not None and tokens:
            shown = len(tokens) - 1
            if step.spans.is_cpu:
                shown = int(spans.ahead(step.spans, torch.arange(tokens.start, tokens.stop)).max())
            ahead = max(ahead, shown)
        return cls(step.left + lag, ahead)

    def keys(self, own: range, kv_len: int) -> range:
        """The keys that the rows at these indices may see between them."""
        return range(max(own.start - self.behind, 0), min(own.stop + self.ahead, kv_len))


def lowest(step: Step, position: _Position) -> _Position:
    """No row at this position sees an earlier key. It may be negative."""
    if step.chunk is None:
        return position - step.left
    behind = position % step.chunk
    return position - (min(behind, step.left) if isinstance(behind, int) else behind.clamp(max=step.left))


def first_key(step: Step, rows: Viewers) -> Tensor:
    return lowest(step, position(step, rows)).clamp(min=0)


def widest(step: Step, longest_query: int) -> int:
    """How many keys from `first_key` on hold all that a row may see, whatever the `Rule` turn out to be."""
    return step.left + 1 + max(step.left, 0 if step.tree is None and step.spans is None else longest_query)


def position(step: Step, rows: Viewers) -> Tensor:
    index = rows.token - rows.first_token
    if (node := _nodes(step, rows.token)) is not None:
        index = _either(rows.rules.has_tree, node[..., _DEPTH].clamp(min=0), index)
    return rows.cached + index


def is_lost(step: Step, token: Tensor, rules: Rule) -> Tensor:
    """Whether a token's line of parents leads to no root, so that nothing can be said of what it sees."""
    node = _nodes(step, token)
    return torch.zeros_like(token, dtype=torch.bool) if node is None else (node[..., _DEPTH] < 0) & rules.has_tree


def sees(step: Step, rows: Viewers, keys: Tensor) -> tuple[Tensor, Tensor]:
    """For keys `[keys]` or `[rows, keys]`: whether each row sees each, and the key's position less the row's."""
    new, visible, places = keys - rows.cached, (keys >= 0) & (keys < rows.kv_len), keys
    if (own := _nodes(step, rows.token)) is not None and (node := _nodes(step, rows.first_token + new)) is not None:
        is_draft = (new >= 0) & rows.rules.has_tree
        is_ancestor = (node[..., _ENTER] <= own[..., _ENTER]) & (own[..., _ENTER] < node[..., _EXIT])
        visible, places = visible & (is_ancestor | ~is_draft), keys.where(~is_draft, rows.cached + node[..., _DEPTH])
    if (mask := step.mask) is not None and mask.numel():
        allowed = mask[rows.token.clamp(max=len(mask) - 1), new.clamp(0, mask.shape[1] - 1)]
        visible = visible & (allowed | ~((new >= 0) & rows.rules.has_mask))
    if step.bits is not None and len(packed := step.bits[0]):
        bit = step.bits[1][rows.token] + keys
        visible = visible & ((packed[(bit >> 3).clamp(0, len(packed) - 1)] >> (bit & 7)) & 1 != 0)
    own_place = position(step, rows)
    distance = places - own_place
    in_reach = distance <= rows.rules.right
    if step.spans is not None:
        in_reach = in_reach | (distance <= spans.ahead(step.spans, rows.token))
    if step.chunk is not None:
        in_reach = in_reach & (places // step.chunk == own_place // step.chunk)
    return visible & (distance >= -step.left) & in_reach, distance


def _nodes(step: Step, tokens: Tensor) -> Tensor | None:
    return step.tree[tokens.clamp(0, len(step.tree) - 1)] if step.tree is not None and len(step.tree) else None


def _either(condition: Tensor | bool, chosen: Tensor, otherwise: Tensor) -> Tensor:
    return chosen.where(condition, otherwise) if isinstance(condition, Tensor) else chosen if condition else otherwise
