"""Stands in for the `[batch, 1, queries, keys]` mask that transformers would build for each step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

_ENTRIES = 1 << 24  # of a mask, compared at a time


class _MaskUsedError(ValueError, AttributeError):
    """An AttributeError too, so that `hasattr` still answers."""

    def __init__(self, use: object) -> None:
        super().__init__(f"kvattn builds no mask tensor, and this model computes with the mask itself ({use})")


@dataclass(frozen=True, eq=False)
class Mask:
    """A column is a place in the padded batch."""

    real: torch.Tensor  # bool [batch, columns], on the host: which columns are not padding, the new ones included
    windows: tuple[int | None, ...] = (None,)  # the sliding windows that give this mask: several, while rows are short
    causal: bool = True
    scratch: dict[Any, Any] = field(default_factory=dict)  # what layers keep for as long as the step lasts

    def last(self, columns: int) -> torch.Tensor:
        """`real` for a layer that has this many keys. A windowed cache drops the earliest."""
        if columns > (known := self.real.shape[1]):
            raise ValueError(f"kvattn cannot serve a layer that adds keys of its own: {columns} for {known} tokens")
        return self.real[:, -columns:]

    def __getitem__(self, index: Any) -> "Mask":
        """Layers that share a cache may attend from the last few queries alone, whose mask is no different."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice) and part.stop is part.step is None for part in parts):
            raise _MaskUsedError(f"index {index}")
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise _MaskUsedError(name)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], *_: Any, **__: Any) -> NoReturn:
        raise _MaskUsedError(func.__name__)


@torch.compiler.disable
def describe(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., torch.Tensor] = causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    config: Any = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask:
    """Raises ValueError for any pattern but padding, causality and a causal sliding window."""
    causal = mask_function is not bidirectional_mask_function
    columns = int(q_offset) + q_length if causal else kv_length + int(kv_offset)
    real = torch.ones(batch_size, columns, dtype=torch.bool) if attention_mask is None else attention_mask.bool().cpu()
    if real.shape != (batch_size, columns):
        raise ValueError(f"attention_mask must have shape {[batch_size, columns]}, got {list(real.shape)}")
    if kv_length > columns:
        raise ValueError('kvattn needs a DynamicCache (cache_implementation="dynamic"), got a static one')
    if mask_function is causal_mask_function or not causal:
        return Mask(real.clone(), causal=causal)
    candidates = [local_size] if local_size else [None, getattr(config, "sliding_window", None)]
    windows = tuple(window for window in candidates if _gives(window, mask_function, real.to(device), q_length))
    if not windows:
        raise ValueError(
            "kvattn serves causal attention, with or without a sliding window that spans no padding. This step has "
            "another pattern, such as packed sequences, chunked attention, a window that reaches both ways, or image "
            "tokens that see each other."
        )
    return Mask(real.clone(), windows)


def _gives(window: int | None, sees: Callable[..., torch.Tensor], real: torch.Tensor, new: int) -> bool:
    """Whether kvattn, which does not store padding, would show the last `new` columns the keys that `sees` does."""
    batch, columns = real.shape
    rows, keys = torch.arange(batch, device=real.device)[:, None, None], torch.arange(columns, device=real.device)
    positions = real.cumsum(1, dtype=torch.int32)
    for queries in keys[columns - new :].split(max(_ENTRIES // real.numel(), 1)):
        distance = positions[:, queries, None] - positions[:, None, :]
        ours = (distance >= 0) & (distance < (window or columns))
        theirs = sees(rows, rows.new_zeros(()), queries[:, None], keys)
        if ((ours != theirs) & real[:, queries, None] & real[:, None, :]).any():
            return False
    return True
