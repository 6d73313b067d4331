"""One layer of a cache, as the providers take it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kvattn.common import checks
from kvattn.spec import AttentionSpec


class Layer(NamedTuple):
    """One layer's storage. An fp8 cache may be typed uint8, and a missing scale is 1.

    In a compact format, `keys` and `values` are one tensor: uint8 `[pages, page_size, kv_heads, row_bytes]`.
    If `latent`, `values` is a view of `keys`. For the FlashInfer API, `keys` may instead have only the tails.
    """

    keys: torch.Tensor  # [pages, page_size, kv_heads, head_dim]
    values: torch.Tensor  # [pages, page_size, kv_heads, value_dim]
    k_scale: torch.Tensor | None  # float32: one value, or one per KV head
    v_scale: torch.Tensor | None
    aligned: bool  # every row of keys, values and summaries starts on a 16-byte boundary
    summaries: torch.Tensor | None = None  # uint8 [pages, bytes]: see `summaries.py`
    memo: dict[str, Any] | None = None  # for what is worked out from the above, such as a provider's views
    compact: bool = False
    latent: bool = False

    @classmethod
    def of(
        cls,
        keys: torch.Tensor,
        values: torch.Tensor,
        k_scale: torch.Tensor | None = None,
        v_scale: torch.Tensor | None = None,
        summaries: torch.Tensor | None = None,
        *,
        compact: bool = False,
        latent: bool = False,
    ) -> "Layer":
        aligned = all(checks.is_aligned(pages) for pages in (keys, values, summaries) if pages is not None)
        return cls(keys, values, k_scale, v_scale, aligned, summaries, {}, compact, latent)

    @classmethod
    def made_for(cls, spec: AttentionSpec, tensors: Sequence[torch.Tensor], **more: torch.Tensor | None) -> "Layer":
        """From a tensor for each of the format's `widths`."""
        compact = spec.kv_format is not None
        values = tensors[0][..., : spec.value_dim] if spec.latent and not compact else tensors[-1]
        return cls.of(tensors[0], values, compact=compact, latent=spec.latent, **more)

    @classmethod
    def unpaged(cls, k: torch.Tensor, v: torch.Tensor) -> "Layer":
        """`[tokens, heads, dim]` keys and values, in the form that `checks.UNPAGED` describes."""
        return cls.of(as_pages(k), as_pages(v))

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Those that hold tokens, each once, in the order of `Format.widths`."""
        if self.compact or self.latent:
            return {"rows" if self.compact else "keys": self.keys}
        return {"keys": self.keys, "values": self.values}

    def scales(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """As columns, which broadcast to `[..., kv_heads, dim]`."""
        k_scale, v_scale = (None if scale is None else scale.reshape(-1, 1) for scale in (self.k_scale, self.v_scale))
        return k_scale, v_scale


def as_pages(x: torch.Tensor) -> torch.Tensor:
    """One half of `Layer.unpaged`."""
    if not x.shape[0]:
        x = x.new_zeros(1, *x.shape[1:])  # TMA cannot describe an empty tensor
    elif 0 in x.stride():
        x = x.clone(memory_format=torch.contiguous_format)
    (tokens, heads, dim), strides = x.shape, x.stride()
    return x.as_strided((tokens, 1, heads, dim), (strides[0], *strides))
