"""How a tile of tokens is stored: all that the portable kernels know of formats. `kvattn.formats` is its twin.

Attention calls the first six in order. Each leaves the work to `floats`, which serves fp8 too, to `compact` or to
`latent`.
"""

import triton
import triton.language as tl

from kvattn.kernels.runtime.views import Cache, Pages
from kvattn.kernels.tiles.formats import compact, floats, latent


@triton.jit
def fit_queries(
    q: tl.tensor, scale: tl.tensor, keys: Pages, kv_head: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The queries as `products` takes them, and each row's scale for those products."""
    if V.latent:
        q, scale = latent.fit_queries(q, scale, keys, kv_head, V)
    elif V.compact is None:
        q, scale = floats.fit_queries(q, scale, keys, kv_head, V)
    else:
        q, scale = compact.fit_queries(q, scale, V)
    return q, scale


@triton.jit
def load(
    cache: Cache,
    page: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    present: tl.tensor,
    V: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """A tile's keys and its values, in the form that suits `ROWS` queries. One that is not `present` is zeros."""
    if V.latent:
        k = latent.load(cache, page, row, head, present, V)
        v = k[0]
    elif V.compact is None:
        k, v = floats.load(cache, page, row, head, present, V, ROWS)
    else:
        k, v = compact.load(cache.k, page, row, head, present, V)
    return k, v


@triton.jit
def products(q: tl.tensor, k: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """float32 `[rows, keys]`."""
    if V.latent:
        sums = latent.products(q, k, V)
    elif V.compact is None:
        sums = tl.dot(q, tl.trans(k), input_precision="ieee")
    else:
        sums = compact.products(q, k, V)
    return sums


@triton.jit
def top(scores: tl.tensor, unit: tl.tensor, v: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """For each row, the score that should get a weight of about 1."""
    return tl.max(scores if V.compact is None or V.fp32 else compact.lift(scores, unit[:, None], v.step[None, :]), 1)


@triton.jit
def add_values(sums: tl.tensor, fade: tl.tensor, weights: tl.tensor, v: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """`sums * fade + weights @ v`, in the format's own units."""
    if V.latent:
        sums = latent.add_values(sums, fade, weights, v)
    elif V.compact is None:
        sums = floats.add_values(sums, fade, weights, v, V)
    else:
        sums = compact.add_values(sums, fade, weights, v, V)
    return sums


@triton.jit
def restore(sums: tl.tensor, values: Pages, kv_head: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """From those units to plain ones."""
    return floats.restore(sums, values, kv_head, V) if V.compact is None else compact.restore(sums, V)


@triton.jit
def read_keys(
    keys: Pages, starts: tl.tensor, live: tl.tensor, head: tl.tensor, channel: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """As `cache.read` gives them. `starts` and `live` are columns. A compact key is read whole, or not at all."""
    if V.compact is None:
        k = floats.read_keys(keys, starts, live, head, channel, V)
    else:
        k = compact.read_keys(starts.reshape(starts.shape[0]), live.reshape(live.shape[0]), V)
    return k
