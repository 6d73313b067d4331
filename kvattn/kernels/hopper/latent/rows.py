"""Moves a tile of latent keys from the cache to shared memory. fp8 passes through registers, where it is widened."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvattn.kernels.hopper.compat import copy_async
from kvattn.kernels.hopper.latent.channels import TAIL, WARPS
from kvattn.kernels.runtime.views import Cache, slot_starts
from kvattn.kernels.tiles import fp8
from kvattn.kernels.tiles.formats import ds_mla
from kvattn.kernels.tiles.prefetch import prefetch_lines

HALVES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [WARPS.value, 1], [1, 0]))
# A thread has two rows, so that it needs few scales, and neighbours store to different banks.
_BYTES, _WIDENED = (gl.constexpr(gl.BlockedLayout([1, size], [8, 4], [WARPS.value, 1], [1, 0])) for size in (16, 8))
_GROUP = ds_mla.GROUP


class Found(NamedTuple):
    """Where each key's slabs start."""

    main: gl.tensor
    tail: gl.tensor
    present: gl.tensor


@gluon.constexpr_function
def layout(V: gl.constexpr) -> Any:
    return _BYTES.value if V.fp8 or V.ds_mla else HALVES.value


@gluon.jit
def find(cache: Cache, page: gl.tensor, key: gl.tensor, kv_head: gl.tensor, V: gl.constexpr) -> Found:
    row = key.to(gl.uint32) % V.page_size
    main = slot_starts(cache.v, page, row, kv_head)
    tail = ds_mla.tail_of(main) if V.ds_mla else slot_starts(cache.k, page, row, kv_head)
    return Found(main, tail, page.to(gl.uint32) < gl.cast(cache.k.count, gl.uint32))


@gluon.jit
def prefetch(cache: Cache, page: gl.tensor, key: gl.tensor, kv_head: gl.tensor, V: gl.constexpr) -> None:
    """The threads that share a row take its lines in turn."""
    found = find(cache, page, key, kv_head, V)
    SIZE: gl.constexpr = found.main.dtype.element_ty.primitive_bitwidth // 8
    BYTES: gl.constexpr = ds_mla.ROW_BYTES if V.ds_mla else V.head_dim * SIZE
    lanes: gl.constexpr = gl.BlockedLayout([1, 1], layout(V).threads_per_warp, [WARPS, 1], [1, 0])
    byte = gl.arange(0, 8 if SIZE == 1 else 16, gl.SliceLayout(0, lanes))[None, :] * 128
    at = _column(found.main, lanes) + gl.minimum(byte, BYTES - SIZE) // SIZE
    if not V.ds_mla:
        at = gl.where(byte < V.value_dim * SIZE, at, _column(found.tail, lanes))
    if V.knobs[0] == 1:
        prefetch_lines(at, _column(found.present, lanes) & (byte < (BYTES + 127 if V.ds_mla else BYTES)))
    else:
        ASM: gl.constexpr = f"{{ .reg .pred p; setp.ne.u32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], {BYTES}; }} // $0"
        lane = gl.arange(0, layout(V).threads_per_warp[1], gl.SliceLayout(0, lanes))[None, :]
        gl.inline_asm_elementwise(ASM, "=r,l,r", [_column(found.main, lanes), (_column(found.present, lanes) & (lane == 0)).to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def load_codes(found: Found, V: gl.constexpr) -> gl.tuple:
    """fp8's bytes, in groups, and then the scales of those or the tail. They travel while a slot comes free."""
    GROUPS: gl.constexpr = V.value_dim // _GROUP
    loaded = ()
    if V.fp8 is not None or V.ds_mla:
        for group in gl.static_range(GROUPS):
            loaded = loaded + (_load(found.main + group * _GROUP, found.present, _GROUP),)  # type: ignore[assignment]
        if V.ds_mla:
            for group in gl.static_range(GROUPS):
                loaded = loaded + (gl.load(ds_mla.scales_of(found.main) + group, found.present, other=0.0),)  # type: ignore[assignment]
        elif V.tail_dim:
            loaded = loaded + (_load(found.tail, found.present, TAIL),)  # type: ignore[assignment]
    return loaded


@gluon.jit
def place(halves: gl.tuple, tail: gl.shared_memory_descriptor, found: Found, codes: gl.tuple, V: gl.constexpr) -> None:
    HALF: gl.constexpr = V.value_dim // 2
    GROUPS: gl.constexpr = V.value_dim // _GROUP
    if V.tail_dim and V.fp8 is None:
        copy(tail, found.tail, found.present, _WIDENED if V.ds_mla else HALVES)
    if len(codes) == 0:
        for half in gl.static_range(2):
            copy(halves[half], found.main + half * HALF, found.present, HALVES)
    else:
        for group in gl.static_range(GROUPS):
            keys = fp8.widen(codes[group], V).to(gl.float32)
            if V.ds_mla:
                keys *= codes[GROUPS + group][:, None]
            halves[group * _GROUP // HALF].slice(group * _GROUP % HALF, _GROUP, 1).store(keys.to(tail.dtype))
        if V.tail_dim and not V.ds_mla:
            tail.store(fp8.widen(codes[GROUPS], V).to(gl.float32).to(tail.dtype))


@gluon.jit
def copy(target: gl.shared_memory_descriptor, starts: gl.tensor, live: gl.tensor, LAYOUT: gl.constexpr) -> None:
    """Start to copy 16-bit rows. One that is not `live` becomes zeros."""
    channel = gl.arange(0, target.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    copy_async(target, _column(starts, LAYOUT) + channel, _column(live, LAYOUT))


@gluon.jit
def _load(starts: gl.tensor, live: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    channel = gl.arange(0, WIDTH, gl.SliceLayout(0, _BYTES))[None, :]
    return gl.load(starts[:, None] + channel, live[:, None], other=0)


@gluon.jit
def _column(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
