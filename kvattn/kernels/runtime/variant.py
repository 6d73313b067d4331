"""What a kernel is compiled for. No batch size, length or table width is among it."""

from dataclasses import dataclass

import torch
import triton

from kvattn.formats import Compact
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
    head_width: int  # the two above, padded to what a matrix product takes
    value_width: int
    page_size: int
    fp32: bool
    fp8: str | None
    fp8_pairs: bool  # a row of values can be read as uint16, and each half of it fills a matrix product
    compact: Compact | None
    soft_cap: float | None
    windowed: bool
    cuda: bool
    native_e4m3: bool
    overlap: bool  # see `overlap.py`
    block_size: int  # of a summary; 0 without summaries, as are the next two
    summary_rows: int
    summary_width: int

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
        compact: Compact | None = None,
    ) -> "Variant":
        """Each pair is for the queries, then for the cache's heads, values and storage."""
        head_width, value_width = (max(triton.next_power_of_2(dim), 16) for dim in dims)
        summary_rows, summary_width = summary_shape(block_size, dims[0]) if block_size else (0, 0)
        return cls(
            *heads,
            heads[0] // heads[1],
            *dims,
            head_width,
            value_width,
            page_size,
            fp32=dtypes[0] == torch.float32,
            fp8=_FP8_NAMES.get(dtypes[1]),
            fp8_pairs=dtypes[1] in _FP8_NAMES and dtypes[0] != torch.float32 and dims[1] % 2 == 0 and dims[1] > 16,
            compact=compact,
            soft_cap=soft_cap,
            windowed=windowed,
            cuda=gpu.backend == "cuda",
            native_e4m3=gpu.at_least(89),
            overlap=gpu.at_least(90),
            block_size=block_size,
            summary_rows=summary_rows,
            summary_width=summary_width,
        )


@dataclass(frozen=True)
class Tile:
    """What one program holds at a time. Kernels call it `T`.

    Its rows go token by token, with `heads` for each: a KV head's group, or as much of it as a tile can hold.
    """

    rows: int
    heads: int
    keys: int
