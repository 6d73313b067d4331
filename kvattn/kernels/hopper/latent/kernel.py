"""One kernel for decode, prefill and picked keys: each program a gatherer, a scorer and two adders.

A tile of keys lies in shared memory once, and is also the values. The queries of 64 rows and two such tiles fill it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from kvattn.kernels.hopper.latent import rows
from kvattn.kernels.hopper.latent.adder import add
from kvattn.kernels.hopper.latent.channels import TAIL, make_channels
from kvattn.kernels.hopper.latent.gatherer import gather
from kvattn.kernels.hopper.latent.jobs import HALVES, count_chains
from kvattn.kernels.hopper.latent.scorer import score
from kvattn.kernels.hopper.maps import TensorMap, box_rows, map_pages
from kvattn.kernels.runtime import tuning
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options, launch
from kvattn.kernels.runtime.overlap import await_inputs, read_early
from kvattn.kernels.runtime.tuning import DecodeSettings
from kvattn.kernels.runtime.variant import Tile, Variant
from kvattn.kernels.runtime.views import Cache, Result
from kvattn.kernels.schedule.lists import Lists
from kvattn.kernels.schedule.records import Schedule
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.parts import Parts

# 128 registers a thread fill the processor. The adders then take from the others.
_OPTIONS = Options(num_warps=4, maxnreg=128)


Maps = tuple[TensorMap | None, TensorMap | None]  # the main slab and the tail
NO_MAPS: Maps = None, None


def map_cache(cache: Cache, v: Variant, tile: Tile) -> Maps:
    """A layer's cache as TMA reads it, if that can. It can be kept from call to call."""
    if v.ds_mla or rows.widens.fn(v, tile) or v.page_size % 16:
        return NO_MAPS
    box = box_rows.fn(v, tile)
    main = map_pages(cache.v.data, v, box, v.value_dim // 2)
    return main, map_pages(cache.k.data, v, box, TAIL.value) if v.tail_dim else None


def attend(
    gpu: Gpu,
    v: Variant,
    settings: DecodeSettings,
    maps: Maps,
    schedule: Schedule,
    inputs: Inputs,
    lists: Lists | None,
    result: Result,
    parts: Parts,
) -> None:
    """The decode kernel's pieces, or those of `lists`."""
    workers, tile, low = settings.workers, settings.low, None
    one_token = tuning.one_token(v, tile)
    if lists is not None:
        workers, tile = min(workers, inputs.q.tokens * lists.cuts), one_token
    elif one_token.rows < tile.rows < 64:
        low = one_token
    arguments = *maps, schedule, inputs, lists, result, parts, v, tile, low, False
    launch(_hopper_latent, gpu, (settings.columns, workers, 1), _OPTIONS, *arguments)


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
    grid = (HALVES.value, min(gpu.processors // HALVES.value, most_pieces), 1)
    launch(_hopper_latent, gpu, grid, _OPTIONS, *maps, schedule, inputs, None, result, parts, v, tile, None, True)


@gluon.constexpr_function
def _registers(V: gl.constexpr, T: gl.constexpr) -> list[int]:
    """Of the scorer and the adders. Of every 512, the gatherer has the rest."""
    if T.rows < 64:
        return [168, 136, 136] if T.rows == 16 else [144, 160, 160]
    return [80 if rows.widens(V, T) else 104, 160, 160]


@gluon.jit
def _hopper_latent(
    main_map: tma.tensor_descriptor,
    tail_map: tma.tensor_descriptor,
    schedule: Schedule,
    inputs: Inputs,
    lists: Lists,
    result: Result,
    parts: Parts,
    V: gl.constexpr,
    T: gl.constexpr,
    LOW: gl.constexpr,
    LONG: gl.constexpr,
) -> None:
    """A piece whose rows fit in `LOW` takes that tile."""
    read_early(V.overlap)
    chains = count_chains(schedule, inputs, lists, LONG)
    if gl.program_id(1) >= chains:
        if gl.program_id(0) + gl.program_id(1) == 0:
            await_inputs(V.overlap)
        return
    channels = make_channels(inputs.q.data.dtype.element_ty, V, T)
    fence_async_shared()
    maps = () if main_map is None else (main_map,) if tail_map is None else (main_map, tail_map)
    LISTED: gl.constexpr = lists is not None
    BOXED: gl.constexpr = main_map is not None
    gl.warp_specialize(
        [
            (gather, (channels, maps, schedule, inputs, lists, chains, V, T, LONG)),
            (score, (channels, schedule, inputs, V, T, LOW, LONG, LISTED, BOXED)),
            (add, (channels, schedule, inputs, result, parts, gl.constexpr(0), V, T, LOW, LONG, LISTED)),
            (add, (channels, schedule, inputs, result, parts, gl.constexpr(1), V, T, LOW, LONG, LISTED)),
        ],
        [4, 4, 4],
        _registers(V, T),
    )
