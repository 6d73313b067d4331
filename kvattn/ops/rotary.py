"""Rotary embedding of queries and keys, outside a backend."""

import math

import torch

from kvattn.common import checks
from kvattn.ops import arguments, route
from kvattn.providers.torch import arithmetic
from kvattn.rotary import Turns

Tensor = torch.Tensor


@route.eager
def rotary_embedding_neox(
    out_query: Tensor, out_key: Tensor, positions: Tensor, query: Tensor, key: Tensor, cos_sin_cache: Tensor
) -> None:
    """Rotate `query` and `key` into the two outputs, which may be the inputs. The arguments are early vLLM's.

    `query` and `key` are `[tokens, heads * head_size]`, and may differ in heads. `cos_sin_cache` is
    `[max_positions, head_size]`, cosines then sines. Channel `c` pairs with `c + head_size / 2`.
    Arithmetic is in float32. On a GPU, a position that the table lacks gives NaN.
    """
    check_table(cos_sin_cache)
    named = {"query": query, "key": key, "out_query": out_query, "out_key": out_key}
    rotate({name: as_heads(name, x, cos_sin_cache.shape[1]) for name, x in named.items()}, positions, cos_sin_cache)


def check_table(table: Tensor) -> None:
    arguments.rows("cos_sin_cache", table, ("max_positions", "rotary_dim"), checks.FLOATS)
    if table.shape[1] % 2 or not table.numel():
        raise ValueError(f"cos_sin_cache must have rows, of as many sines as cosines, got shape {list(table.shape)}")


def as_heads(name: str, x: Tensor, head_size: int) -> Tensor:
    """`[tokens, heads * head_size]` as a view `[tokens, heads, head_size]`."""
    checks.tensor(name, x, ("tokens", "heads * head_size"), checks.FLOATS, None)
    if x.shape[1] % head_size:
        raise ValueError(f"{name} must have whole heads of {head_size} channels, got shape {list(x.shape)}")
    return x.unflatten(1, (x.shape[1] // head_size, head_size))


def check_heads(names: tuple[str, str], q: Tensor, k: Tensor) -> None:
    arguments.rows(names[0], q, ("tokens", "heads", "head_dim"), checks.FLOATS)
    arguments.rows(names[1], k, (q.shape[0], "heads", q.shape[2]), (q.dtype,), q.device)
    for name, x in zip(names, (q, k), strict=True):
        checks.integer(f"the number of heads in {name}", x.shape[1])


def rotate(named: dict[str, Tensor], positions: object, angles: Turns | Tensor, interleaved: bool = False) -> None:
    """Check and rotate. `named` holds q, k and their outputs, in that order, each `[tokens, heads, dim]`.

    `angles` is either exact turns, or a table whose channels pair as `interleaved` says.
    """
    names, (q, k, q_out, k_out) = list(named), named.values()
    check_heads((names[0], names[1]), q, k)
    arguments.rows(names[2], q_out, q.shape, (q.dtype,), q.device, written=True)
    arguments.rows(names[3], k_out, k.shape, (q.dtype,), q.device, written=True)
    limits: tuple[int, ...] = ()
    if isinstance(angles, Tensor):
        checks.tensor("cos_sin_cache", angles, angles.shape, checks.FLOATS, q.device)
        checks.integer("the width of cos_sin_cache", angles.shape[1], 2, q.shape[2])
        limits = (0, angles.shape[0] - 1)
    places = arguments.integers("positions", positions, (q.shape[0],), q.device, *limits)
    _rotate([(q, q_out), (k, k_out)], places, angles, interleaved)


def rotated(x: Tensor, positions: Tensor, turns: Turns) -> Tensor:
    """One tensor that has been checked, rotated into a new one."""
    out = x.new_empty(x.shape)
    _rotate([(x, out)], positions, turns, turns.interleaved)
    return out


def _rotate(moves: list[tuple[Tensor, Tensor]], positions: Tensor, angles: Turns | Tensor, interleaved: bool) -> None:
    if gpu := route.gpu_for(positions.device):
        from kvattn.kernels.standalone import unplanned

        unplanned.rotate(gpu, positions, angles, interleaved, *moves)
    else:
        with torch.no_grad():
            for source, target in moves:
                target.copy_(_in_torch(source, positions, angles, interleaved))


def _in_torch(x: Tensor, positions: Tensor, angles: Turns | Tensor, interleaved: bool) -> Tensor:
    if isinstance(angles, Turns):
        return arithmetic.rotate(x, positions, angles)
    listed = positions.clamp(0, len(angles) - 1)
    cos, sin = angles[listed].float().where((listed == positions)[:, None], math.nan)[:, None].chunk(2, -1)
    dim, rotated = angles.shape[1], x.to(torch.float32, copy=True)
    first, second = (rotated[..., 0:dim:2], rotated[..., 1:dim:2]) if interleaved else rotated[..., :dim].chunk(2, -1)
    first[...], second[...] = first * cos - second * sin, second * cos + first * sin
    return rotated
