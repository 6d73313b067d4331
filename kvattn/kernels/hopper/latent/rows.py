"""Moves a tile of latent keys from the cache to shared memory: in TMA's boxes, row by row, or widened on the way."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kvattn.kernels.hopper.compat import barrier, copy_async, tma_load
from kvattn.kernels.hopper.latent.channels import TAIL, WARPS, Channels, as_matrix, in_codes, key_slabs
from kvattn.kernels.hopper.maps import box_rows
from kvattn.kernels.hopper.registers import by_row
from kvattn.kernels.hopper.ring import slot
from kvattn.kernels.runtime.views import Cache, slot_starts
from kvattn.kernels.tiles import fp8
from kvattn.kernels.tiles.formats import ds_mla
from kvattn.kernels.tiles.formats.ds_mla import GROUP


class Found(NamedTuple):
    """Where each key's slabs start."""

    main: gl.tensor
    tail: gl.tensor
    present: gl.tensor


@gluon.constexpr_function
def widens(V: gl.constexpr, T: gl.constexpr) -> bool:
    return bool(V.fp8 or V.ds_mla) and T.rows == 64


@gluon.constexpr_function
def layout(size: int, lanes: int = 8) -> gl.BlockedLayout:
    """So many `lanes` share a row, and each takes `size` elements at a time."""
    return gl.BlockedLayout([1, size], [32 // lanes, lanes], [WARPS.value, 1], [1, 0])


@gluon.constexpr_function
def lanes(V: gl.constexpr, T: gl.constexpr) -> int:
    """A thread that widens has few rows, so that it needs few scales, and its neighbours store to other banks."""
    return 4 if widens(V, T) else 8


@gluon.jit
def find(cache: Cache, page: gl.tensor, key: gl.tensor, kv_head: gl.tensor, V: gl.constexpr) -> Found:
    row = key.to(gl.uint32) % V.page_size
    main = slot_starts(cache.v, page, row, kv_head)
    tail = ds_mla.tail_of(main) if V.ds_mla else slot_starts(cache.k, page, row, kv_head)
    return Found(main, tail, page.to(gl.uint32) < gl.cast(cache.k.count, gl.uint32))


@gluon.jit
def prefetch(found: Found, V: gl.constexpr, T: gl.constexpr) -> None:
    """As far as L2, for rows that will wait in registers."""
    BYTES: gl.constexpr = ds_mla.ROW_BYTES if V.ds_mla else V.value_dim
    ASM: gl.constexpr = f"{{ .reg .pred p; setp.ne.u32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], {BYTES}; }}"
    each: gl.constexpr = layout(1, lanes(V, T))
    wanted = by_row(found.present, each) & (gl.arange(0, lanes(V, T), gl.SliceLayout(0, each)) == 0)[None, :]
    gl.inline_asm_elementwise(
        ASM + " // $0", "=r,l,r", [by_row(found.main, each), wanted.to(gl.int32)], gl.int32, False, 1
    )


@gluon.jit
def load_codes(found: Found, V: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """Of a tile that is widened, each group of channels and any scale. They travel while a slot comes free."""
    each: gl.constexpr = layout(16, lanes(V, T))
    groups = ()
    if widens(V, T):
        for group in gl.static_range(V.value_dim // GROUP + (V.fp8 is not None and V.tail_dim > 0)):
            starts = found.main + group * GROUP if group * GROUP < V.value_dim else found.tail
            channel = gl.arange(0, GROUP if group * GROUP < V.value_dim else TAIL, gl.SliceLayout(0, each))
            loaded = (gl.load(by_row(starts, each) + channel[None, :], by_row(found.present, each), other=0),)
            if V.ds_mla:
                loaded = loaded[0], gl.load(ds_mla.scales_of(found.main) + group, found.present, other=0.0)  # type: ignore[assignment]
            groups = groups + (loaded,)  # type: ignore[assignment]
    return groups


@gluon.jit
def place(channels: Channels, n: gl.tensor, found: Found, codes: gl.tuple, V: gl.constexpr, T: gl.constexpr) -> None:
    HALF: gl.constexpr = V.value_dim // 2
    slabs = key_slabs(channels, n)
    if V.tail_dim and (V.ds_mla or not widens(V, T)):
        copy(as_matrix(slabs[2]), found.tail, found.present, lanes(V, T))
    if V.ds_mla and in_codes(V, T):
        copy(channels.scales.index(slot(channels.k, n)), ds_mla.scales_of(found.main), found.present, lanes(V, T))
    if not widens(V, T):
        for half in gl.static_range(2):
            copy(as_matrix(slabs[half]), found.main + half * HALF, found.present, lanes(V, T))
    for group in gl.static_range(len(codes)):
        keys = fp8.widen(codes[group][0], V).to(gl.float32)
        if V.ds_mla:
            keys *= by_row(codes[group][1], layout(16, lanes(V, T)))
        target = as_matrix(slabs[group * GROUP // HALF]).slice(group * GROUP % HALF, keys.shape[1], 1)
        target.store(keys.to(target.dtype))


@gluon.jit
def copy(target: gl.shared_memory_descriptor, starts: gl.tensor, live: gl.tensor, LANES: gl.constexpr = 8) -> None:
    """Start to copy rows, bit for bit. One that is not `live` becomes zeros."""
    each: gl.constexpr = layout(max(min(128 // target.dtype.primitive_bitwidth, target.shape[1] // LANES), 1), LANES)
    channel = gl.arange(0, target.shape[1], gl.SliceLayout(0, each))[None, :]
    copy_async(target, by_row(starts.to(gl.pointer_type(target.dtype)), each) + channel, by_row(live, each))


@gluon.jit
def find_boxes(pages: gl.tensor, start: gl.tensor, V: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """The page of each of TMA's copies, for a tile that is all the request's."""
    BOX: gl.constexpr = box_rows(V, T)
    found = ()
    for box in gl.static_range(T.keys // BOX):
        found = found + (gl.load(pages + (start + box * BOX).to(gl.uint32) // V.page_size),)  # type: ignore[assignment]
    return found


@gluon.jit
def copy_boxes(
    slabs: gl.tuple,
    maps: gl.tuple,
    pages: gl.tuple,
    start: gl.tensor,
    kv_head: gl.tensor,
    landed: gl.shared_memory_descriptor,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    BOX: gl.constexpr = box_rows(V, T)
    barrier()  # or a slow warp could still be waiting for this slot when its next turn came
    mbarrier.expect(landed, T.keys * V.head_dim * slabs[0].dtype.primitive_bitwidth // 8)
    for box in gl.static_range(len(pages)):
        row = ((start + box * BOX).to(gl.uint32) % V.page_size).to(gl.int32)
        for slab in gl.static_range(1 + len(maps)):
            target = slabs[slab].slice(box * BOX, BOX, dim=2)
            tma_load(maps[slab // 2], [pages[box], kv_head, row, slab % 2 * (V.value_dim // 2)], landed, target)
