"""Prefill for Hopper: a persistent grid, each program a scheduler, a loader, stagers and two consumers."""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from kvattn.kernels.hopper.channels import holds_rotation, make_channels, slab_width, stagers
from kvattn.kernels.hopper.consumer import consume
from kvattn.kernels.hopper.loader import load_tiles
from kvattn.kernels.hopper.maps import TensorMap, box_rows, map_pages
from kvattn.kernels.hopper.scheduler import claim_pieces
from kvattn.kernels.hopper.stager import stage
from kvattn.kernels.hopper.units import fill_rotation
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options, launch
from kvattn.kernels.runtime.overlap import await_inputs, read_early
from kvattn.kernels.runtime.variant import Tile, Variant
from kvattn.kernels.runtime.views import Cache, Result
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.records import Schedule, header
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.parts import Parts

# For each number of stagers, the registers that fill the processor. Other warps then give the consumers all but 40.
_OPTIONS = {2: Options(num_warps=4, maxnreg=168), 4: Options(num_warps=4, maxnreg=128)}


Maps = tuple[TensorMap, TensorMap, TensorMap | None]  # keys, values, and a compact cache's steps


def map_cache(cache: Cache, v: Variant, tile: Tile) -> Maps:
    """A layer's cache as TMA reads it in one kind of tile. It can be kept from call to call."""
    box = box_rows.fn(v, tile)
    if v.compact is None:
        keys = map_pages(cache.k.data, v, box, slab_width.fn(v))
        return keys, map_pages(cache.v.data, v, box, v.value_width), None
    k, values, steps = cache.k.data.tensor_split([v.compact.values_at, v.compact.steps_at], -1)
    keys, codes = (map_pages(x, v, box, triton.next_power_of_2(x.shape[-1])) for x in (k, values))
    return keys, codes, map_pages(steps.view(torch.float32), v, box, 4)


def prefill(
    gpu: Gpu,
    v: Variant,
    tile: Tile,
    maps: Maps,
    schedule: Schedule,
    inputs: Inputs,
    result: Result,
    parts: Parts,
    most_pieces: int,
) -> None:
    if not v.fp8:  # the kernel needs no more of the cache than its scales
        inputs = Inputs(inputs.q, None, inputs.table, inputs.scoring, inputs.masks)  # type: ignore[arg-type]
    grid = (min(gpu.processors, most_pieces), 1, 1)
    launch(_hopper_prefill, gpu, grid, _OPTIONS[stagers.fn(v)], *maps, schedule, inputs, result, parts, v, tile)


@gluon.jit
def _hopper_prefill(
    k_map: tma.tensor_descriptor,
    v_map: tma.tensor_descriptor,
    step_map: tma.tensor_descriptor,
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
    maps = (k_map, v_map) if step_map is None else (k_map, v_map, step_map)
    channels = make_channels(maps, V, T)
    if holds_rotation(V):
        fill_rotation(channels.rotation)
    fence_async_shared()
    gl.warp_specialize(
        [
            (consume, (channels, schedule, inputs, result, parts, gl.constexpr(0), V, T)),
            (consume, (channels, schedule, inputs, result, parts, gl.constexpr(1), V, T)),
            (load_tiles, (channels, schedule, maps, inputs.table, V, T)),
            (claim_pieces, (channels, schedule, inputs.masks.spans, V, T)),
            (stage, (channels, schedule, inputs.q, V, T)),
        ],
        [4, 1, 1, stagers(V)],
        [232 if stagers(V) == 2 else 216, 40, 40, 40],
    )
