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
        kv_format: `"int8"`, `"k6v4"` or, if latent, `"fp8_ds_mla"` stores a token as one row of bytes for each KV
            head. `kv_dtype` becomes uint8.
        latent: A token's value is the first `value_dim` channels of its key, and rotary turns the last channels.
        scale: Multiplies `q . k`. Defaults to `head_dim ** -0.5`, but a latent spec must give it.
        window: A row at position `p` sees key `j` only if `|j - p| < window`.
        chunk: It sees key `j` only if `j // chunk == p // chunk`.
        soft_cap: Scores become `soft_cap * tanh(score / soft_cap)`.
        summary: Turns on sparse attention for long requests that are decoding.
        batch_invariant: A request's bits then depend on neither its neighbours nor its pages.
        step_invariant: Nor on how its tokens were cut into steps. It sets `batch_invariant`, and slows small batches.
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
    latent: bool = False
    chunk: int | None = None
    step_invariant: bool = False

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
        latent: bool = False,
        scale: float | None = None,
        causal: bool = True,
        window: int | None = None,
        chunk: int | None = None,
        soft_cap: float | None = None,
        rotary: Rotary | None = None,
        summary: SummaryDecode | None = None,
        batch_invariant: bool = False,
        step_invariant: bool = False,
        share_prefixes: bool = True,
    ) -> None:
        num_q_heads = checks.integer("num_q_heads", num_q_heads, 1, checks.MAX_HEADS)
        num_kv_heads = checks.integer("num_kv_heads", num_kv_heads, 1, checks.MAX_HEADS)
        if num_q_heads % num_kv_heads:
            raise ValueError(f"num_q_heads must be a multiple of num_kv_heads ({num_kv_heads}), got {num_q_heads}")
        checks.instance("latent", latent, bool)
        head_dim, value_dim = _sizes(head_dim, value_dim, latent)
        checks.dtype("dtype", dtype, checks.FLOATS)
        kv_dtype = _storage(dtype, kv_dtype, kv_format)
        formats.find(kv_format, kv_dtype, head_dim, value_dim, latent)  # raises if it does not fit such heads
        checks.instance("causal", causal, bool)
        checks.instance("batch_invariant", batch_invariant, bool)
        checks.instance("step_invariant", step_invariant, bool)
        checks.instance("share_prefixes", share_prefixes, bool)
        scale = _scale(scale, head_dim, latent)
        if rotary is not None:
            checks.instance("rotary", rotary, Rotary)
            frequencies(rotary, head_dim)  # raises if it does not fit this head size
        if summary is not None:
            checks.instance("summary", summary, SummaryDecode)
            _check_summary(window, chunk, latent, step_invariant)
        vars(self).update(
            num_q_heads=num_q_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            dtype=dtype,
            value_dim=value_dim,
            kv_format=kv_format,
            kv_dtype=kv_dtype,
            latent=latent,
            scale=scale,
            causal=causal,
            window=None if window is None else checks.integer("window", window),
            chunk=None if chunk is None else checks.integer("chunk", chunk, 1, checks.MAX_CONTEXT),
            soft_cap=None if soft_cap is None else checks.positive("soft_cap", soft_cap),
            rotary=rotary,
            summary=summary,
            batch_invariant=batch_invariant or step_invariant,
            step_invariant=step_invariant,
            share_prefixes=share_prefixes,
        )

    @property
    def row_bytes(self) -> int:
        """What one token takes for one KV head, without summaries."""
        return self._format.row_bytes

    @property
    def _format(self) -> formats.Format:
        return formats.find(self.kv_format, self.kv_dtype, self.head_dim, self.value_dim, self.latent)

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


def _sizes(head_dim: int, value_dim: int | None, latent: bool) -> tuple[int, int]:
    head_dim = checks.integer("head_dim", head_dim, 1, checks.MAX_HEAD_DIM + latent * checks.MAX_TAIL)
    value_dim = checks.integer("value_dim", head_dim if value_dim is None else value_dim, 1, checks.MAX_HEAD_DIM)
    if latent and not 0 <= head_dim - value_dim <= checks.MAX_TAIL:
        raise ValueError(
            f"a latent key is its value and up to {checks.MAX_TAIL} more channels, "
            f"got a head_dim of {head_dim} and a value_dim of {value_dim}"
        )
    return head_dim, value_dim


def _scale(scale: float | None, head_dim: int, latent: bool) -> float:
    if scale is not None and not isinstance(scale, _DefaultScale):
        return checks.positive("scale", scale)
    if latent:
        raise ValueError("a latent spec needs scale: a model's is that of its expanded heads, not head_dim ** -0.5")
    if scale not in (None, head_dim**-0.5):
        raise ValueError(
            f"scale ({scale}) is the default of a spec with another head_dim: pass scale=None for the default "
            f"of {head_dim}, or float(scale) to keep it"
        )
    return _DefaultScale(head_dim**-0.5)


def _check_summary(window: int | None, chunk: int | None, latent: bool, step_invariant: bool) -> None:
    for name, size in (("window", window), ("chunk", chunk)):
        if size is not None:
            raise ValueError(
                f"summary cannot be combined with {name} ({size}): the {name} already bounds what is read, "
                "and hides the first block, which summary decode always attends"
            )
    if latent:
        raise ValueError("summary cannot be combined with latent=True: for sparse latent attention, pass picked=")
    if step_invariant:
        raise ValueError("summary cannot be combined with step_invariant: a token is sparse only when it is decoded")


def _storage(dtype: torch.dtype, kv_dtype: torch.dtype | None, kv_format: str | None) -> torch.dtype:
    """A `kv_dtype` of `dtype` is only the default spelled out, as `dataclasses.replace` does."""
    if kv_format is None:
        checks.dtype("kv_dtype", kv_dtype := dtype if kv_dtype is None else kv_dtype, (dtype, *checks.FP8))
        return kv_dtype
    formats.check_name(kv_format)
    if kv_dtype not in (None, dtype, torch.uint8):
        raise ValueError(f"kv_format ({kv_format!r}) cannot be combined with kv_dtype ({kv_dtype}): pass only one")
    return torch.uint8
