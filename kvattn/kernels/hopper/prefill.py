"""Prefill for Hopper: a persistent grid, each program a scheduler, a loader, stagers and two consumers."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kvattn.common.checks import UNPAGED
from kvattn.kernels.hopper.channels import STAGERS, TILE_LAYOUT, box_rows, make_channels, slab_width
from kvattn.kernels.hopper.consumer import consume
from kvattn.kernels.hopper.loader import load_tiles
from kvattn.kernels.hopper.scheduler import claim_pieces
from kvattn.kernels.hopper.stager import stage
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Descriptor, Options, launch
from kvattn.kernels.runtime.overlap import await_inputs, read_early
from kvattn.kernels.runtime.variant import Tile, Variant
from kvattn.kernels.runtime.views import Cache, Pages, Result
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.records import Schedule, header
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.parts import Parts

_FP8_LAYOUTS = {width: gl.NVMMASharedLayout(min(width, 128), element_bitwidth=8, rank=4) for width in (64, 128, 256)}
# 168 registers a thread fill the processor. The other warps then give up all but 40 to the consumers.
_OPTIONS = Options(num_warps=4, maxnreg=168)


class _TensorMap(TensorDescriptor, Descriptor):
    """Skips Triton's checks, which the provider has made."""

    def __post_init__(self) -> None:
        self.kind = (self.base.dtype, *self.block_shape)

    def typed(self) -> Any:
        return TensorDescriptor(self.base, self.shape, self.strides, self.block_shape, self.layout)


class CacheMaps(NamedTuple):
    """A layer's cache as TMA reads it in one kind of tile. It can be kept from call to call."""

    k: _TensorMap
    v: _TensorMap

    @classmethod
    def of(cls, cache: Cache, v: Variant, tile: Tile) -> "CacheMaps":
        keys = _map_pages(cache.k, v, tile, v.head_dim, slab_width.fn(v))
        return cls(keys, _map_pages(cache.v, v, tile, v.value_dim, v.value_width))


def prefill(
    gpu: Gpu,
    v: Variant,
    tile: Tile,
    maps: CacheMaps,
    schedule: Schedule,
    inputs: Inputs,
    result: Result,
    parts: Parts,
    most_pieces: int,
) -> None:
    if not v.fp8:  # the kernel needs no more of the cache than its scales
        inputs = Inputs(inputs.q, None, inputs.table, inputs.scoring, inputs.masks)  # type: ignore[arg-type]
    grid = (min(gpu.processors, most_pieces), 1, 1)
    launch(_hopper_prefill, gpu, grid, _OPTIONS, *maps, schedule, inputs, result, parts, v, tile)


def _map_pages(pages: Pages, v: Variant, tile: Tile, dim: int, width: int) -> _TensorMap:
    """Four axes take any strides, K and V side by side among them. A bad page id or a channel past `dim` reads as 0."""
    count, rows = (1, pages.count) if v.page_size == UNPAGED else (pages.count, v.page_size)
    strides = [pages.page_stride or 16, pages.head_stride or 16, pages.row_stride, 1]  # an axis of size 1 may have 0
    layout = _FP8_LAYOUTS[width] if v.fp8 else TILE_LAYOUT.value
    return _TensorMap(pages.data, [count, v.kv_heads, rows, dim], strides, [1, 1, box_rows.fn(v, tile), width], layout)


@gluon.jit
def _hopper_prefill(
    k_map: tma.tensor_descriptor,
    v_map: tma.tensor_descriptor,
    schedule: Schedule,
    inputs: Inputs,
    result: Result,
    parts: Parts,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    read_early(V.overlap)
    if gl.program_id(0) >= gl.minimum(header(schedule, records.PROGRAMS), header(schedule, records.LONG_PIECES)):
        if gl.program_id(0) == 0:
            await_inputs(V.overlap)
        return
    channels = make_channels(k_map, v_map, V, T)
    fence_async_shared()
    gl.warp_specialize(
        [
            (consume, (channels, schedule, inputs, result, parts, gl.constexpr(0), V, T)),
            (consume, (channels, schedule, inputs, result, parts, gl.constexpr(1), V, T)),
            (load_tiles, (channels, schedule, k_map, v_map, inputs.table, V, T)),
            (claim_pieces, (channels, schedule, inputs.masks.spans, V, T)),
            (stage, (channels, inputs.q, V, T)),
        ],
        [4, 1, 1, STAGERS],
        [232, 40, 40, 40],
    )
