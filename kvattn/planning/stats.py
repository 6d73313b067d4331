"""How much of the cache a step reads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PlanStats:
    """Counts of keys, for one layer and KV head.

    Attributes:
        keys_needed: The sum, over the requests with new tokens, of the keys that any of their rows may see.
        keys_read: The same, but a shared range counts once for each group that reads it together, and a request
            under summary decode counts its budget for each new token.
    """

    keys_needed: int
    keys_read: int
