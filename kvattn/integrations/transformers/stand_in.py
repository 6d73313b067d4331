"""What a paged layer returns in place of all of its keys, or all of its values."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_LOOKS = (
    torch.Tensor.size,
    torch.Tensor.dim,
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
)


class StandIn(torch.Tensor):
    """Has a shape and no memory. kvattn reads the pages instead, and other code that uses it gets the real thing."""

    source: Any  # its `new` and `whole()` are pairs of tensors
    part: int  # 0 for keys, 1 for values

    @classmethod
    def of(cls, source: Any, part: int, columns: int) -> "StandIn":
        batch, heads, _, dim = (new := source.new[part]).shape
        made = new.new_empty(()).expand(batch, heads, columns, dim).as_subclass(cls)
        made.source, made.part = source, part
        return made

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _LOOKS:
            return super().__torch_function__(func, types, args, kwargs)
        if func is torch.Tensor.to and isinstance(this := args[0], cls):
            new = this.source.new[this.part]
            if new.to(*args[1:], **kwargs) is new:
                return this
        return func(*resolve(args), **resolve(kwargs))


def source_of(key: torch.Tensor, value: torch.Tensor) -> Any:
    """What these are the keys and the values of, if both are stand-ins for it."""
    are_pair = isinstance(key, StandIn) and isinstance(value, StandIn) and (key.part, value.part) == (0, 1)
    return key.source if are_pair and key.source is value.source else None  # type: ignore[attr-defined]


def resolve(tensors: Any) -> Any:
    """The same nest of tensors, with the real thing for each stand-in."""
    return tree_map_only(StandIn, lambda each: each.source.whole()[each.part], tensors)
