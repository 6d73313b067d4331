"""From `q . k` to a score: the scale, the soft cap and ALiBi."""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import Pointer
from kvattn.kernels.tiles import softmax
from kvattn.kernels.tiles.softmax import LOG2_E


class Scoring(NamedTuple):
    scale: float
    slopes: Pointer | None  # float32 [q_heads]


@triton.jit
def cap(products: tl.tensor, scale: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Under a cap, scores are in units of it."""
    if V.soft_cap is not None:
        products = softmax.cap_scores(products, scale, V.soft_cap, V.fp32)
    return products


@triton.jit
def add_bias(
    capped: tl.tensor, scale: tl.tensor, scoring: Scoring, head: tl.tensor, distance: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """ALiBi, which leaves natural logits. `distance` is the key's position less the row's."""
    slope = tl.load(scoring.slopes + head)[:, None]
    return capped * (scale if V.soft_cap is None else V.soft_cap) + slope * distance.to(tl.float32)


@triton.jit
def unit(scale: tl.tensor, scoring: Scoring, V: tl.constexpr) -> tl.tensor:
    """What turns those scores into base-2 logits, in the shape of `scale`."""
    if scoring.slopes is not None:
        scale = tl.where(scale > 0, 1.0, 1.0)
    elif V.soft_cap is not None:
        scale = tl.where(scale > 0, V.soft_cap, V.soft_cap)
    return scale * LOG2_E
