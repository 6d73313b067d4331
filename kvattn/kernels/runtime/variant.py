"""What a kernel is compiled for. No batch size, length or table width is among it."""

from dataclasses import dataclass

import torch
import triton

from kvattn.common.checks import UNPAGED
from kvattn.formats import Compact, DsMla, Format
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.summary import summary_shape

_FP8_NAMES = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


@dataclass(frozen=True)
class Variant:
    """The constants of a group of layers on a kind of GPU. Kernels call it `V`."""

    q_heads: int
    kv_heads: int
    group: int
    head_dim: int
    value_dim: int
    head_width: int  # the two above, padded to what a matrix product takes. A latent key's is its main slab's.
    value_width: int
    latent: bool
    tail_dim: int  # of a latent key, and then padded; otherwise 0
    tail_width: int
    page_size: int
    unpaged: bool
    bf16: bool
    fp32: bool
    fp8: str | None
    fp8_pairs: bool  # a row of values can be read as uint16, and each half of it fills a matrix product
    compact: Compact | None
    rotated: bool  # by that format
    widens: bool  # fp8 or compact: a tile is converted before it is multiplied
    ds_mla: bool
    soft_cap: float | None
    windowed: bool  # a row may not see the first keys, for a window or a chunk
    chunk: int  # or 0
    cuda: bool
    native_e4m3: bool
    overlap: bool  # see `overlap.py`
    block_size: int  # of a summary; 0 without summaries, as are the next two
    summary_rows: int
    summary_width: int
    sparse_len: int  # the most new tokens of a sparse request

    @classmethod
    def of(
        cls,
        gpu: Gpu,
        heads: tuple[int, int],
        dims: tuple[int, int],
        dtypes: tuple[torch.dtype, torch.dtype],
        page_size: int,
        soft_cap: float | None = None,
        windowed: bool = False,
        block_size: int = 0,
        format: Format | None = None,
        chunk: int = 0,
        max_drafts: int = 0,
    ) -> "Variant":
        """Each pair is for the queries, then for the cache's heads, values and storage."""
        latent = format is not None and format.latent
        tail_dim = dims[0] - dims[1] if latent else 0
        summary_rows, summary_width = summary_shape(block_size, dims[0]) if block_size else (0, 0)
        return cls(
            *heads,
            heads[0] // heads[1],
            *dims,
            _padded(dims[0] - tail_dim),
            _padded(dims[1]),
            latent,
            tail_dim,
            tail_dim and _padded(tail_dim),
            page_size,
            unpaged=page_size == UNPAGED,
            bf16=dtypes[0] == torch.bfloat16,
            fp32=dtypes[0] == torch.float32,
            fp8=_FP8_NAMES.get(dtypes[1]),
            fp8_pairs=dtypes[1] in _FP8_NAMES and dtypes[0] != torch.float32 and dims[1] % 2 == 0 and dims[1] > 16,
            compact=format if isinstance(format, Compact) else None,
            rotated=isinstance(format, Compact) and format.rotated,
            widens=dtypes[1] in _FP8_NAMES or isinstance(format, Compact),
            ds_mla=isinstance(format, DsMla),
            soft_cap=soft_cap,
            windowed=windowed or chunk > 0,
            chunk=chunk,
            cuda=gpu.backend == "cuda",
            native_e4m3=gpu.at_least(89),
            overlap=gpu.at_least(90),
            block_size=block_size,
            summary_rows=summary_rows,
            summary_width=summary_width,
            sparse_len=1 + max_drafts,
        )


def _padded(dim: int) -> int:
    return max(triton.next_power_of_2(dim), 16)


@dataclass(frozen=True)
class Tile:
    """What one program holds at a time. Kernels call it `T`.

    Its rows go token by token, with `heads` for each: a KV head's group, or as much of it as a tile can hold.
    """

    rows: int
    heads: int
    keys: int
