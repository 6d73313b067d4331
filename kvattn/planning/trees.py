"""Draft trees, from each token's parent to three numbers that say at once who descends from whom.

A depth-first walk numbers a request's new tokens as it enters them. A token's `enter` is its number, and its `exit`
is the first number that is not in its subtree. So `n` is `t` or an ancestor of it if `enter[n] <= enter[t] < exit[n]`.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvattn.common import checks

Tensor = torch.Tensor


def check(parents: NDArray[Any], query_start: NDArray[Any] | None) -> None:
    """Refuse a parent that is not an earlier token of its request, as far as the host can see."""
    earlier = np.arange(len(parents))
    if query_start is not None:
        parents = parents[: query_start[-1]]
        earlier = earlier[: len(parents)] - query_start[:-1].repeat(np.diff(query_start))
    if (bad := (parents < -1) | (parents >= earlier)).any():
        token = bad.argmax()
        raise ValueError(
            f"parents[{token}] must be -1 or an earlier new token of the same request, counted from that request's "
            f"first, so from -1 to {earlier[token] - 1}, got {parents[token]}"
        )


def build(parents: Tensor, query_start: Tensor, kv_lens: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """Each token's `(depth, enter, exit)` as int32, and its position as int64. No shape depends on a value.

    A token with a bad parent has depth -1, as do its descendants. A padding token has depth 0 and position 0.
    The numbers mean nothing for a request with over `longest` new tokens.
    """
    tokens, requests = len(parents), len(kv_lens)
    token, starts = torch.arange(tokens, device=parents.device), query_start.long().clamp(0, tokens)
    request = torch.searchsorted(starts[1:], token, right=True)  # `requests` for padding
    live, first = request < requests, starts[request]
    has_parent = live & (parents >= 0) & (parents < token - first)
    bad = live & ~has_parent & (parents != -1)

    # What is left of the walk from each move on: the tokens to enter, and the levels to climb.
    level = torch.where(bad, 2 * checks.MAX_TOKENS, 1)  # a bad token puts its subtree deeper than any real one
    ahead = token.new_zeros(2 * tokens + 1, 2)
    ahead[:tokens, 0], ahead[:tokens, 1], ahead[tokens:-1, 1] = 1, -level, level
    following = _walk((first + parents).where(has_parent, 2 * tokens + request))
    for _ in range((2 * min(longest, tokens) - 1).bit_length()):  # Wyllie's list ranking: each round doubles the reach
        ahead += ahead.index_select(0, following)
        following = following.index_select(0, following)

    depth = ahead[tokens:-1, 1] - 1
    depth = depth.where(depth < checks.MAX_TOKENS, -1)
    q_len = starts[(request + 1).clamp(max=requests)] - first
    tree = torch.stack([depth, q_len - ahead[:tokens, 0], q_len - ahead[tokens:-1, 0]], 1) * live[:, None]
    cached = torch.nn.functional.pad(kv_lens, (0, 1))[request] - q_len
    return tree.int(), cached + tree[:, 0].clamp(min=0)


def _walk(family: Tensor) -> Tensor:
    """The move that follows each move. Move `t` enters token `t`, move `tokens + t` leaves it, and the last is the end.

    Siblings have the same `family`: their parent, or for a request's roots a number from `2 * tokens` up.
    """
    tokens = len(family)
    end, (family, order) = 2 * tokens, family.sort(stable=True)
    token = torch.arange(tokens, device=family.device)
    eldest = torch.searchsorted(family, token).clamp(max=tokens - 1)
    following = token.new_full((end + 1,), end)
    following[:tokens] = order[eldest].where(family[eldest] == token, tokens + token)
    has_younger = (family.roll(-1) == family) & (token < tokens - 1)
    return following.index_copy_(0, tokens + order, order.roll(-1).where(has_younger, (tokens + family).clamp(max=end)))
