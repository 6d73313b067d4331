"""What a group of like attention layers computes."""

from dataclasses import dataclass
from typing import Any

import torch

from kvattn import formats
from kvattn.common import checks
from kvattn.models.hf_config import spec_arguments
from kvattn.rotary import Rotary, frequencies
from kvattn.summary import SummaryDecode, summary_shape


class _DefaultScale(float):
    """Marks a derived scale, so that `dataclasses.replace(spec, head_dim=...)` cannot carry it over unnoticed."""


@dataclass(frozen=True, init=False)
class AttentionSpec:
    """Describes a group of like layers. A model with two kinds of layer uses two specs.

    Args:
        dtype: Of queries, new keys and values, and outputs.
        value_dim: Defaults to `head_dim`.
        kv_dtype: Of the cache: `dtype` (the default), `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        kv_format: `"int8"` or `"k6v4"` stores a token as one row of bytes for each KV head. `kv_dtype` becomes uint8.
        scale: Multiplies `q . k`. Defaults to `head_dim ** -0.5`.
        window: A row at position `p` sees key `j` only if `|j - p| < window`.
        soft_cap: Scores become `soft_cap * tanh(score / soft_cap)`.
        summary: Turns on sparse attention for long requests with one new token.
        batch_invariant: A request's bits then depend on neither its neighbours nor its pages.
        share_prefixes: Requests whose block tables begin with the same pages read those once, where that pays.
    """

    num_q_heads: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype
    value_dim: int
    kv_dtype: torch.dtype
    scale: float
    causal: bool
    window: int | None
    soft_cap: float | None
    rotary: Rotary | None
    summary: SummaryDecode | None
    batch_invariant: bool
    share_prefixes: bool = True  # also what a spec that was saved without it has
    kv_format: str | None = None

    def __init__(
        self,
        num_q_heads: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        *,
        value_dim: int | None = None,
        kv_dtype: torch.dtype | None = None,
        kv_format: str | None = None,
        scale: float | None = None,
        causal: bool = True,
        window: int | None = None,
        soft_cap: float | None = None,
        rotary: Rotary | None = None,
        summary: SummaryDecode | None = None,
        batch_invariant: bool = False,
        share_prefixes: bool = True,
    ) -> None:
        num_q_heads = checks.integer("num_q_heads", num_q_heads, 1, checks.MAX_HEADS)
        num_kv_heads = checks.integer("num_kv_heads", num_kv_heads, 1, checks.MAX_HEADS)
        if num_q_heads % num_kv_heads:
            raise ValueError(f"num_q_heads must be a multiple of num_kv_heads ({num_kv_heads}), got {num_q_heads}")
        head_dim = checks.integer("head_dim", head_dim, 1, checks.MAX_HEAD_DIM)
        value_dim = checks.integer("value_dim", head_dim if value_dim is None else value_dim, 1, checks.MAX_HEAD_DIM)
        checks.dtype("dtype", dtype, checks.FLOATS)
        kv_dtype = _storage(dtype, kv_dtype, kv_format)
        formats.find(kv_format, kv_dtype, head_dim, value_dim)  # raises if it does not fit these head sizes
        checks.instance("causal", causal, bool)
        checks.instance("batch_invariant", batch_invariant, bool)
        checks.instance("share_prefixes", share_prefixes, bool)
        if scale is None:
            scale = _DefaultScale(head_dim**-0.5)
        elif not isinstance(scale, _DefaultScale):
            scale = checks.positive("scale", scale)
        elif scale != head_dim**-0.5:
            raise ValueError(
                f"scale ({scale}) is the default of a spec with another head_dim: pass scale=None for the default "
                f"of {head_dim}, or float(scale) to keep it"
            )
        if rotary is not None:
            checks.instance("rotary", rotary, Rotary)
            frequencies(rotary, head_dim)  # raises if it does not fit this head size
        if summary is not None:
            checks.instance("summary", summary, SummaryDecode)
            if window is not None:
                raise ValueError(
                    f"summary cannot be combined with window ({window}): the window already bounds what is read, "
                    "and hides the first block, which summary decode always attends"
                )
        vars(self).update(
            num_q_heads=num_q_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            dtype=dtype,
            value_dim=value_dim,
            kv_format=kv_format,
            kv_dtype=kv_dtype,
            scale=scale,
            causal=causal,
            window=None if window is None else checks.integer("window", window),
            soft_cap=None if soft_cap is None else checks.positive("soft_cap", soft_cap),
            rotary=rotary,
            summary=summary,
            batch_invariant=batch_invariant,
            share_prefixes=share_prefixes,
        )

    @property
    def row_bytes(self) -> int:
        """What one token takes for one KV head, without summaries."""
        return self._format.row_bytes

    @property
    def _format(self) -> formats.Format:
        return formats.find(self.kv_format, self.kv_dtype, self.head_dim, self.value_dim)

    def summary_bytes(self, page_size: int) -> int:
        """What the summaries of one page of one layer take: a multiple of 16, and 0 without `summary`."""
        page_size = checks.integer("page_size", page_size, 1, checks.MAX_CONTEXT)
        if self.summary is None:
            return 0
        block_size = self.summary.block_size
        if page_size % block_size:
            raise ValueError(f"page_size must be a multiple of summary.block_size ({block_size}), got {page_size}")
        rows, channels = summary_shape(block_size, self.head_dim)
        return page_size // block_size * self.num_kv_heads * rows * channels

    @classmethod
    def from_hf_config(
        cls, config: Any, layer: int = 0, *, max_positions: int | None = None, **overrides: Any
    ) -> "AttentionSpec":
        """The spec of one layer of a Hugging Face model, from its config object or `config.json` dict.

        `overrides` replace arguments of the constructor: `dtype=torch.float16`, or `rotary=None`
        for an engine that rotates q and k itself. `max_positions` replaces the config's context length.
        """
        return cls(**spec_arguments(config, layer, max_positions, overrides))


def _storage(dtype: torch.dtype, kv_dtype: torch.dtype | None, kv_format: str | None) -> torch.dtype:
    """A `kv_dtype` of `dtype` is only the default spelled out, as `dataclasses.replace` does."""
    if kv_format is None:
        checks.dtype("kv_dtype", kv_dtype := dtype if kv_dtype is None else kv_dtype, (dtype, *checks.FP8))
        return kv_dtype
    formats.check_name(kv_format)
    if kv_dtype not in (None, dtype, torch.uint8):
        raise ValueError(f"kv_format ({kv_format!r}) cannot be combined with kv_dtype ({kv_dtype}): pass only one")
    return torch.uint8
