"""New latent queries and keys, which come in two slabs and turn their last channels."""

from typing import NamedTuple

import triton
import triton.language as tl

from kvattn.common.slabs import Slabs
from kvattn.kernels.runtime.views import Rows, load_rows, row_starts
from kvattn.kernels.tiles.rotary import Rotation, cos_sin_by


class SlabRows(NamedTuple):
    main: Rows
    tail: Rows | None

    @classmethod
    def of(cls, slabs: Slabs) -> "SlabRows":
        return cls(Rows.of(slabs.main), Rows.of(slabs.tail) if slabs.tail.shape[2] else None)


@triton.jit
def load_turned(
    heads: SlabRows,
    token: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    angles: Rotation,
    position: tl.tensor,
    V: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """One token's heads as `[heads, width]`, for each slab."""
    main = row_starts(heads.main, token, head)
    tail = row_starts(heads.tail, token, head) if V.tail_dim else main
    slabs = (load_rows(main, live, V.value_dim, V.value_width),)
    if P is not None and P.dim > V.tail_dim:
        slabs = (_turn(slabs[0], 0, V.value_dim, main, tail, live, angles, position, V, P),)
    if V.tail_dim:
        last = load_rows(tail, live, V.tail_dim, V.tail_width)
        if P is not None:
            last = _turn(last, V.value_dim, V.head_dim, main, tail, live, angles, position, V, P)
        slabs = slabs[0], last  # type: ignore[assignment]
    return slabs


@triton.jit
def _turn(
    slab: tl.tensor,
    BEGIN: tl.constexpr,
    END: tl.constexpr,
    main: tl.tensor,
    tail: tl.tensor,
    live: tl.tensor,
    angles: Rotation,
    position: tl.tensor,
    V: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    """The channels from `BEGIN` to `END`, in float32. Each loads its partner, which may be in the other slab."""
    FIRST: tl.constexpr = V.head_dim - P.dim
    channel = BEGIN + tl.arange(0, slab.shape[1])[None, :]
    own, turns = channel - FIRST, (channel >= FIRST) & (channel < END)
    partner = FIRST + (own ^ 1 if P.interleaved else (own + P.pairs) % P.dim)
    at = tl.where(partner < V.value_dim, main[:, None] + partner, tail[:, None] + (partner - V.value_dim))
    partners = tl.load(at, live[:, None] & turns, other=0.0).to(tl.float32)
    cos, sin = cos_sin_by(tl.load(angles.data + own, turns, other=0), position, angles.gain, V)
    return tl.where(turns, slab.to(tl.float32) * cos + partners * sin, slab.to(tl.float32))
