"""The settings of summary decode."""

from dataclasses import KW_ONLY, dataclass

from kvattn.common import checks

MAX_BLOCK_SIZE = 128
MAX_DRAFTS = 15
# Scoring and selecting cost about as much as dense attention to this many keys of a lone request.
_BREAK_EVEN = 16384

# How a summary is fitted to a block, for `cache/summaries.py` and its kernel alike.
STEP = 0.95 / 4  # of the farthest key's distance from the centre, which is then just beyond the outer level
STEP_RANGE = (2.0**-14, 57344.0 / 4)  # a normal e5m2, even at four times the size


@dataclass(frozen=True)
class SummaryDecode:
    """Decode from the blocks of keys that their summaries rank highest. This is an approximation.

    Args:
        budget: Tokens attended for each request and KV head, rounded up to whole blocks. It includes
            the first block and the local window, which are always attended.
        block_size: Tokens in a block. A page must hold a whole number of blocks.
        local_window: The latest tokens. The window is widened to start on a block.
        dense_below: A request no longer than this, or than the budget, gets dense attention. The
            default is about where summaries start to be faster, and at most four times the budget.
        max_drafts: A request with up to this many more new tokens than one is sparse too, and each gets what
            decoding it alone would. A step that is not causal, or has a mask, parents or spans, keeps them dense.
    """

    budget: int
    _: KW_ONLY
    block_size: int = 16
    local_window: int = 64
    dense_below: int | None = None
    max_drafts: int = 0

    def __post_init__(self) -> None:
        bounds = {"budget": (1, checks.MAX_CONTEXT), "block_size": (1, MAX_BLOCK_SIZE)}
        bounds |= {"local_window": (1, checks.MAX_CONTEXT), "max_drafts": (0, MAX_DRAFTS)}
        if self.dense_below is not None:
            bounds["dense_below"] = (0, checks.MAX_PAGES)
        for name, (low, high) in bounds.items():
            object.__setattr__(self, name, checks.integer(name, getattr(self, name), low, high))
        if budget_blocks(self) < (forced := 1 + window_blocks(self)):
            raise ValueError(
                f"budget must hold the first block and a local_window of {self.local_window}, which take up to "
                f"{forced} blocks of {self.block_size} tokens, got {self.budget}"
            )


def budget_blocks(summary: SummaryDecode) -> int:
    return -(-summary.budget // summary.block_size)


def window_blocks(summary: SummaryDecode) -> int:
    """The most blocks that the local window can touch."""
    return -(-(summary.local_window + summary.block_size - 1) // summary.block_size)


def longest_dense(summary: SummaryDecode) -> int:
    """The longest request that gets dense attention whatever else is true of it."""
    below = summary.dense_below
    if below is None:
        below = min(summary.budget + _BREAK_EVEN, 4 * summary.budget)
    return max(below, budget_blocks(summary) * summary.block_size)


def summary_shape(block_size: int, head_dim: int) -> tuple[int, int]:
    """Rows, and bytes in a row, of one block's summary for one KV head. `cache/summaries.py` has their meaning."""
    return 2 + -(-block_size // 4), -(-head_dim // 16) * 16
