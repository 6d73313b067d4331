"""The backend's calls as `torch.library` operators, which is how `torch.compile` sees them.

Each operator declares that it changes the cache's handle. That keeps a write from being dropped and
orders it against later reads, without showing the compiler a cache that it might decide to copy.
"""

from typing import Any

import torch
from torch import Tensor

from kvattn.calls.arguments import Arguments
from kvattn.common import checks
from kvattn.common.handles import Handled, resolve
from kvattn.metadata import Vector


@torch.library.custom_op("kvattn::attend", mutates_args=("cache", "out"))
def _attend(
    backend: Tensor,
    cache: Tensor,
    plan: Tensor,
    layer: int,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    sinks: Tensor | None,
    slopes: Tensor | None,
    selected: Tensor | None,
    out: Tensor,
    return_lse: bool,
) -> Tensor:
    kv: Any = None if k is None and v is None else (k, v)
    checked = resolve(backend)._cache_for(resolve(cache))  # tracing could not check it
    given = Arguments(layer, q, kv, resolve(plan), checked, sinks, slopes, out, return_lse, selected)
    result = resolve(backend)._run(given)
    return result[1] if return_lse else q.new_empty(0, dtype=torch.float32)


@_attend.register_fake
def _lse_shape(*arguments: Any) -> Tensor:
    *_, out, return_lse = arguments
    return out.new_empty(out.shape[:2] if return_lse else 0, dtype=torch.float32)


@torch.library.custom_op("kvattn::write", mutates_args=("cache",))
def _write(
    backend: Tensor,
    cache: Tensor,
    plan: Tensor | None,
    layer: int,
    k: Tensor,
    v: Tensor,
    slots: Tensor | None,
    positions: Tensor | None,
) -> None:
    resolve(backend).write(layer, k, v, resolve(plan), slot_mapping=slots, positions=positions, cache=resolve(cache))


def attend(backend: Any, given: Arguments) -> Tensor | tuple[Tensor, Tensor]:
    if given.return_selection:
        raise ValueError("return_selection cannot be compiled: call summary_decode outside torch.compile for it")
    q, kv, out = given.q, given.kv, given.out
    selected = None if given.selected is None else torch.as_tensor(given.selected)
    if out is None:
        out = q.new_empty(*q.shape[:2], backend.spec.value_dim)
    if kv is not None:  # to the operator, no k and v means that there is nothing to write
        checks.instance("k", kv[0], Tensor)
    inputs = [None if x is None else x.detach() for x in (q, *(kv or (None, None)), given.sinks, given.slopes)]
    handles = backend._handle, given.cache._handle, given.plan._handle
    lse = _attend(*handles, given.layer, *inputs, selected, out, given.return_lse)
    return (out, lse) if given.return_lse else out


def write(
    backend: Handled,
    cache: Handled,
    layer: int,
    k: Tensor,
    v: Tensor,
    plan: Handled | None,
    slots: Vector | None,
    positions: Vector | None,
) -> None:
    arrays = [None if array is None else torch.as_tensor(array) for array in (slots, positions)]
    planned = None if plan is None else plan._handle
    _write(backend._handle, cache._handle, planned, layer, k.detach(), v.detach(), *arrays)
