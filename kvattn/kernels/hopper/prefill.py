"""Ragged, paged prefill for Hopper: a persistent grid, each program a scheduler, a loader and two consumers.

With an fp8 cache, two more warps widen each tile on its way from the loader to the consumers.
"""

from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kvattn.common.checks import UNPAGED
from kvattn.kernels.hopper.consumer import consume
from kvattn.kernels.hopper.job import JOB_WORDS, ROWS, Channels, box_rows
from kvattn.kernels.hopper.loader import load_tiles
from kvattn.kernels.hopper.ring import make_ring
from kvattn.kernels.hopper.scheduler import claim_jobs
from kvattn.kernels.hopper.widener import WIDENERS, widen_tiles
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Descriptor, Options, await_inputs, launch
from kvattn.kernels.runtime.variant import Tile, Variant
from kvattn.kernels.runtime.views import Cache, Matrix, Pages, Result
from kvattn.kernels.schedule.records import Schedule
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.parts import Parts

_Q_LAYOUT, _TILE_LAYOUT = (gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=16, rank=rank)) for rank in (3, 4))
_FP8_LAYOUTS = {dim: gl.NVMMASharedLayout(dim, element_bitwidth=8, rank=4) for dim in (64, 128)}
# 168 registers a thread fill the processor. The other warps then give up all but 40 to the consumers.
_OPTIONS = Options(num_warps=4, maxnreg=168)


class _TensorMap(TensorDescriptor, Descriptor):
    """Skips Triton's checks, which cost more than the launch. The provider has made them."""

    def __post_init__(self) -> None:
        self.kind = (self.base.dtype, *self.block_shape)

    def typed(self) -> Any:
        return TensorDescriptor(self.base, self.shape, self.strides, self.block_shape, self.layout)


def prefill(gpu: Gpu, v: Variant, tile: Tile, most_items: int, inputs: Inputs, result: Result, parts: Parts) -> None:
    q: torch.Tensor = inputs.q.data
    q_map = _TensorMap(q, q.shape, q.stride(), [ROWS.value // tile.heads, tile.heads, v.head_dim], _Q_LAYOUT.value)
    maps = q_map, _map_pages(inputs.cache.k, v, tile), _map_pages(inputs.cache.v, v, tile)
    arguments = (
        *maps,
        inputs.table,
        inputs.schedule,
        inputs.scoring.scale,
        inputs.cache if v.fp8 else None,
        result,
        parts,
    )
    launch(_hopper_prefill, gpu, (min(gpu.processors, most_items), 1, 1), _OPTIONS, *arguments, v, tile)


def _map_pages(pages: Pages, v: Variant, tile: Tile) -> _TensorMap:
    """Four axes take any strides, K and V side by side among them, and make a bad page id a miss."""
    count, rows = (1, pages.count) if v.page_size == UNPAGED else (pages.count, v.page_size)
    shape = [count, v.kv_heads, rows, v.head_dim]
    strides = [pages.page_stride or 16, pages.head_stride or 16, pages.row_stride, 1]  # an axis of size 1 may have 0
    layout = _FP8_LAYOUTS[v.head_dim] if v.fp8 else _TILE_LAYOUT.value
    return _TensorMap(pages.data, shape, strides, [1, 1, box_rows.fn(v, tile), v.head_dim], layout)


@gluon.jit
def _hopper_prefill(
    q_map: tma.tensor_descriptor,
    k_map: tma.tensor_descriptor,
    v_map: tma.tensor_descriptor,
    table: Matrix,
    schedule: Schedule,
    scale: float,
    cache: Cache,
    result: Result,
    parts: Parts,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """`cache` is given, for its scales, if it is fp8."""
    channels = _make_channels(q_map, k_map, V, T)
    fence_async_shared()
    await_inputs(V.overlap)
    if V.fp8 is None:  # Gluon takes the partitions only as a literal list
        gl.warp_specialize(
            [
                (consume, (channels, result, parts, schedule, scale, cache, gl.constexpr(0), V, T)),
                (consume, (channels, result, parts, schedule, scale, cache, gl.constexpr(1), V, T)),
                (load_tiles, (channels, k_map, v_map, table, V, T)),
                (claim_jobs, (channels, schedule, q_map, V, T)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (channels, result, parts, schedule, scale, cache, gl.constexpr(0), V, T)),
                (consume, (channels, result, parts, schedule, scale, cache, gl.constexpr(1), V, T)),
                (load_tiles, (channels, k_map, v_map, table, V, T)),
                (claim_jobs, (channels, schedule, q_map, V, T)),
                (widen_tiles, (channels, V, T)),
            ],
            [4, 1, 1, WIDENERS],
            [232, 40, 40, 40],
        )


@gluon.jit
def _make_channels(
    q_map: tma.tensor_descriptor, k_map: tma.tensor_descriptor, V: gl.constexpr, T: gl.constexpr
) -> Channels:
    DTYPE: gl.constexpr = k_map.dtype if V.fp8 is None else gl.float16
    q_tiles = gl.allocate_shared_memory(q_map.dtype, [2, ROWS // T.heads, T.heads, V.head_dim], q_map.layout)
    k = make_ring(gl.allocate_shared_memory(DTYPE, [2, 1, 1, T.keys, V.head_dim], _TILE_LAYOUT), 2)
    v = make_ring(gl.allocate_shared_memory(DTYPE, [2, 1, 1, T.keys, V.head_dim], _TILE_LAYOUT), 2)
    if V.fp8 is None:
        landed_k, landed_v = k, v
    else:
        landed_k = make_ring(gl.allocate_shared_memory(gl.uint8, [1, 1, 1, T.keys, V.head_dim], k_map.layout), 1)
        landed_v = make_ring(gl.allocate_shared_memory(gl.uint8, [1, 1, 1, T.keys, V.head_dim], k_map.layout), 1)
    jobs = gl.allocate_shared_memory(gl.int32, [2, JOB_WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    hungry = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(hungry, count=1)
    return Channels(make_ring(jobs, 3 if V.fp8 is None else 4), hungry, make_ring(q_tiles, 2), k, v, landed_k, landed_v)
