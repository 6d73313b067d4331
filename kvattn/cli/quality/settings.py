"""The settings that are compared: how the cache stores a token, how much of it a decode reads, and what that costs."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from kvattn import AttentionBackend, AttentionSpec, SummaryDecode

PAGE_SIZE = 16
# Each format's arguments of `AttentionSpec`. The first is the exact one.
FORMATS: dict[str, dict[str, Any]] = {
    "16-bit": {},
    "fp8_e4m3": {"kv_dtype": torch.float8_e4m3fn},
    "fp8_e5m2": {"kv_dtype": torch.float8_e5m2},
    "int8": {"kv_format": "int8"},
    "k6v4": {"kv_format": "k6v4"},
}


class Allowance(NamedTuple):
    label: str  # as the user gave it
    tokens: int


class Setting(NamedTuple):
    format: str
    budget: Allowance | None  # None is dense

    @property
    def label(self) -> str:
        return f"{self.format}, {self.budget.label if self.budget else 'dense'}"

    @property
    def summary(self) -> SummaryDecode | None:
        return SummaryDecode(self.budget.tokens, dense_below=0) if self.budget else None


EXACT = Setting(next(iter(FORMATS)), None)


class LayerShape(NamedTuple):
    """What a layer hands to its cache."""

    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    window: int | None = None

    def spec(self, format: str, summary: SummaryDecode | None = None) -> AttentionSpec:
        dtype = torch.bfloat16 if self.dtype == torch.float32 else self.dtype  # what such a model is served in
        heads, options = self.kv_heads, FORMATS[format]
        return AttentionSpec(heads, heads, self.head_dim, dtype, value_dim=self.value_dim, summary=summary, **options)


def combine(formats: Iterable[str], budgets: Iterable[Allowance]) -> list[Setting]:
    """`EXACT` first, and each format's settings together. Raises if a budget is too small."""
    by_size = sorted({budget.tokens: budget for budget in budgets}.values(), key=lambda budget: -budget.tokens)
    for budget in by_size:
        try:
            SummaryDecode(budget.tokens)
        except ValueError as error:
            raise ValueError(f"a budget of {budget.label} is too small: {error}") from None
    settings = [Setting(format, budget) for format in FORMATS if format in formats for budget in (None, *by_size)]
    return list(dict.fromkeys([EXACT, *settings]))


def as_stored(format: str, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Write `[batch, heads, tokens, dim]` to a cache of this format, and read back what attention would see."""
    (batch, heads, tokens, head_dim), count = k.shape, len(k) * k.shape[2]
    spec = LayerShape(heads, head_dim, v.shape[3], k.dtype).spec(format)
    backend = _scratch(spec, 1 << (count // PAGE_SIZE).bit_length(), k.device)
    new_k, new_v = (x.transpose(1, 2).flatten(0, 1).to(spec.dtype) for x in (k, v))
    backend.write(0, new_k, new_v, slot_mapping=torch.arange(count, device=k.device))
    keys, values = (
        stored.to(given.dtype).unflatten(0, (batch, tokens)).transpose(1, 2)
        for stored, given in zip(backend.cache.read(0, range(count)), (k, v), strict=True)
    )
    return keys, values


@functools.lru_cache(maxsize=8)
def _scratch(spec: AttentionSpec, pages: int, device: torch.device) -> AttentionBackend:
    return AttentionBackend(spec, num_layers=1, num_pages=pages, page_size=PAGE_SIZE, device=device, provider="torch")


def bytes_read(setting: Setting, layers: Iterable[LayerShape], tokens: int) -> int:
    """From the cache, by one decode of a request of this length. A layer with a window has no summaries."""
    total = 0
    for layer in layers:
        spec = layer.spec(setting.format, None if layer.window else setting.summary)
        keys = -(-spec.summary.budget // PAGE_SIZE) * PAGE_SIZE if spec.summary else layer.window or tokens
        summaries = -(-tokens // PAGE_SIZE) * spec.summary_bytes(PAGE_SIZE)
        total += min(keys, tokens) * layer.kv_heads * spec.row_bytes + summaries
    return total
