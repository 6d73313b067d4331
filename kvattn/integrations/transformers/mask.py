"""Stands in for the `[batch, 1, queries, keys]` mask that transformers would build for each step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

_ENTRIES = 1 << 24  # of a mask, compared at a time


class _MaskUsedError(ValueError, AttributeError):
    """An AttributeError too, so that `hasattr` still answers."""

    def __init__(self, use: object) -> None:
        super().__init__(f"kvattn builds no mask tensor, and this model computes with the mask itself ({use})")


class Pattern(NamedTuple):
    """Which keys a row sees, as in `AttentionSpec`."""

    causal: bool = True
    window: int | None = None
    chunk: int | None = None


BOTH_WAYS = Pattern(causal=False)
Spans = tuple[tuple[tuple[int, int], ...], ...]


@dataclass(frozen=True, eq=False)
class Mask:
    """A column is a place in the padded batch."""

    real: torch.Tensor  # bool [batch, columns], on the host: which columns are not padding, the new ones included
    patterns: tuple[Pattern, ...] = (Pattern(),)  # those that give this mask: several, while rows are short
    spans: Spans | None = None  # for each row, counted back from its end, which holds if its first keys are dropped
    scratch: dict[Any, Any] = field(default_factory=dict)  # what layers keep for as long as the step lasts

    def pattern(self, window: int | None) -> Pattern:
        """For a layer that says it has this window."""
        return next((each for each in self.patterns if each.window == window), self.patterns[0])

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
    **others: Any,
) -> Mask:
    """Raises ValueError for any pattern but padding, causality, a sliding window, chunks and spans."""
    both_ways = mask_function is bidirectional_mask_function or "allow_is_bidirectional_skip" in others
    columns = kv_length + int(kv_offset) if both_ways else int(q_offset) + q_length
    real = torch.ones(batch_size, columns, dtype=torch.bool) if attention_mask is None else attention_mask.bool().cpu()
    if real.shape != (batch_size, columns):
        raise ValueError(f"attention_mask must have shape {[batch_size, columns]}, got {list(real.shape)}")
    if kv_length > columns:
        raise ValueError('kvattn needs a DynamicCache (cache_implementation="dynamic"), got a static one')
    if mask_function in (causal_mask_function, bidirectional_mask_function):
        return Mask(real.clone(), (Pattern(not both_ways),))

    window, on_device = local_size or getattr(config, "sliding_window", None), real.to(device)
    if not both_ways:
        patterns = [Pattern(window=local_size)] if local_size else [Pattern(), Pattern(window=window)]
        if local_size and local_size == getattr(config, "attention_chunk_size", None):
            patterns.insert(0, Pattern(chunk=local_size))
        joined = _joined(mask_function, on_device, q_length)
        if found := _that_give(mask_function, patterns, on_device, q_length, joined):
            return Mask(real.clone(), found, None if joined is None else _spans(joined.cpu(), real))
    if columns == int(q_offset) + q_length:  # or the queries are another sequence's, and have no distance from a key
        # Families differ on whether a window counts the row's own token.
        patterns = [BOTH_WAYS, *(Pattern(False, window + own) for own in (0, 1) if window)]
        if found := _that_give(mask_function, patterns, on_device, q_length, None):
            return Mask(real.clone(), found)
    raise ValueError(
        "kvattn serves attention that is causal or not, with image spans, and with a sliding window or a chunk that "
        "spans no padding. This step has another pattern, such as packed sequences."
    )


def _joined(sees: Callable[..., torch.Tensor], real: torch.Tensor, new: int) -> torch.Tensor | None:
    """bool `[batch, columns]`: which columns are in one span with the column before. None if none is."""
    if new < 2:
        return None
    rows = torch.arange(len(real), device=real.device)[:, None]
    later = torch.arange(real.shape[1] - new + 1, real.shape[1], device=real.device)
    joined = torch.zeros_like(real)
    joined[:, later] = sees(rows, rows.new_zeros(()), later - 1, later) & real[:, later] & real[:, later - 1]
    return joined if joined.any() else None


def _spans(joined: torch.Tensor, real: torch.Tensor) -> Spans:
    from_end = real.cumsum(1) - 1 - real.sum(1, keepdim=True)
    goes_on = joined.roll(-1, 1)  # no row's first column is joined
    return tuple(
        tuple(zip(places[first].tolist(), (places[last] + 1).tolist(), strict=True))
        for places, first, last in zip(from_end, goes_on & ~joined, joined & ~goes_on, strict=True)
    )


def _that_give(
    sees: Callable[..., torch.Tensor],
    patterns: list[Pattern],
    real: torch.Tensor,
    new: int,
    joined: torch.Tensor | None,
) -> tuple[Pattern, ...]:
    """Those that show the last `new` columns the keys that `sees` does, once the padding is left out."""
    batch, columns = real.shape
    rows, keys = torch.arange(batch, device=real.device)[:, None, None], torch.arange(columns, device=real.device)
    j = real.cumsum(1, dtype=torch.int32)[:, None, :] - 1
    span = None if joined is None else (~joined).cumsum(1)
    for queries in keys[columns - new :].split(max(_ENTRIES // real.numel(), 1)):
        theirs, p = sees(rows, rows.new_zeros(()), queries[:, None], keys), j[:, 0, queries, None]
        counts = real[:, queries, None] & real[:, None, :]
        causal = j <= p if span is None else (j <= p) | (span[:, queries, None] == span[:, None, :])
        patterns = [each for each in patterns if not ((_visible(each, p, j, causal) != theirs) & counts).any()]
    return tuple(patterns)


def _visible(pattern: Pattern, p: torch.Tensor, j: torch.Tensor, causal: torch.Tensor) -> torch.Tensor:
    visible = causal if pattern.causal else torch.ones_like(causal)
    if pattern.window:
        visible = visible & ((p - j if pattern.causal else (p - j).abs()) < pattern.window)
    return visible & (p // pattern.chunk == j // pattern.chunk) if pattern.chunk else visible
