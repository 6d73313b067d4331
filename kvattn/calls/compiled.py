"""The backend's calls as `torch.library` operators, which is how `torch.compile` sees them.

Each operator declares that it changes the cache's handle. That keeps a write from being dropped and
orders it against later reads, without showing the compiler a cache that it might decide to copy.
"""

from typing import Any

import torch
from torch import Tensor

from kvattn.calls.arguments import Arguments, Ragged, out_dtype
from kvattn.common import checks
from kvattn.common.handles import Handled, resolve
from kvattn.common.slabs import Heads
from kvattn.metadata import Vector


@torch.library.custom_op("kvattn::attend", mutates_args=("cache", "out"))
def _attend(
    backend: Tensor,
    cache: Tensor,
    plan: Tensor,
    layer: int,
    q: list[Tensor],
    k: list[Tensor],
    v: Tensor | None,
    sinks: Tensor | None,
    slopes: Tensor | None,
    selected: Tensor | None,
    picked: Tensor | None,
    out_scale: Tensor | None,
    out: Tensor,
    return_lse: bool,
) -> Tensor:
    kv = (_heads(k), v) if k else None
    checked = resolve(backend)._cache_for(resolve(cache))  # tracing could not check it
    given = Arguments(
        layer, _heads(q), kv, resolve(plan), checked, sinks, slopes, out, out_scale, return_lse, picked, selected
    )
    result = resolve(backend)._run(given)
    return result[1] if return_lse else out.new_empty(0, dtype=torch.float32)


@torch.library.custom_op("kvattn::attend_ragged", mutates_args=("out",))
def _attend_ragged(
    backend: Tensor,
    plan: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    slopes: Tensor | None,
    out_scale: Tensor | None,
    out: Tensor,
    return_lse: bool,
) -> Tensor:
    result = resolve(backend)._run_ragged(Ragged(q, k, v, resolve(plan), sinks, slopes, out, out_scale, return_lse))
    return result[1] if return_lse else out.new_empty(0, dtype=torch.float32)


def _lse_shape(*arguments: Any) -> Tensor:
    *_, out, return_lse = arguments
    return out.new_empty(out.shape[:2] if return_lse else 0, dtype=torch.float32)


_attend.register_fake(_lse_shape)
_attend_ragged.register_fake(_lse_shape)


@torch.library.custom_op("kvattn::write", mutates_args=("cache",))
def _write(
    backend: Tensor,
    cache: Tensor,
    plan: Tensor | None,
    layer: int,
    k: list[Tensor],
    v: Tensor | None,
    slots: Tensor | None,
    positions: Tensor | None,
) -> None:
    places = {"slot_mapping": slots, "positions": positions}
    resolve(backend).write(layer, _heads(k), v, resolve(plan), cache=resolve(cache), **places)


def attend(backend: Any, given: Arguments) -> Tensor | tuple[Tensor, Tensor]:
    if given.return_selection:
        raise ValueError("return_selection cannot be compiled: call summary_decode outside torch.compile for it")
    q, (k, v) = _listed("q", given.q), given.kv or (None, None)
    out = _out(backend, given, q[0])
    lists = [None if ids is None else torch.as_tensor(ids) for ids in (given.selected, given.picked)]
    inputs = q, _listed("k", k) if given.kv else [], *_detached(v, given.sinks, given.slopes)
    handles = backend._handle, given.cache._handle, given.plan._handle
    lse = _attend(*handles, given.layer, *inputs, *lists, given.out_scale, out, given.return_lse)
    return (out, lse) if given.return_lse else out


def attend_ragged(backend: Any, given: Ragged) -> Tensor | tuple[Tensor, Tensor]:
    out, inputs = _out(backend, given, given.q), _detached(given.q, given.k, given.v, given.sinks, given.slopes)
    lse = _attend_ragged(backend._handle, given.plan._handle, *inputs, given.out_scale, out, given.return_lse)
    return (out, lse) if given.return_lse else out


def write(
    backend: Handled,
    cache: Handled,
    layer: int,
    k: Heads,
    v: Tensor | None,
    plan: Handled | None,
    slots: Vector | None,
    positions: Vector | None,
) -> None:
    arrays = [None if array is None else torch.as_tensor(array) for array in (slots, positions)]
    planned = None if plan is None else plan._handle
    _write(backend._handle, cache._handle, planned, layer, _listed("k", k), *_detached(v), *arrays)


def _out(backend: Any, given: Arguments | Ragged, q: Tensor) -> Tensor:
    """The caller's, or a new one: an operator only fills it."""
    if given.out is not None:
        return given.out
    return q.new_empty(*q.shape[:2], backend.spec.value_dim, dtype=out_dtype(backend.spec.dtype, given.out_scale))


def _listed(name: str, heads: Any) -> list[Tensor]:
    """One tensor, or a latent pair. `_heads` undoes this."""
    tensors = heads if isinstance(heads, (tuple, list)) and len(heads) > 1 else [heads]
    for tensor in tensors:
        checks.instance(name, tensor, Tensor)
    return _detached(*tensors)


def _heads(tensors: Any) -> Heads:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _detached(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.detach() for tensor in tensors]
