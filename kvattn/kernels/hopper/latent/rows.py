"""Moves a tile of latent keys from the cache to shared memory. fp8 passes through registers, where it is widened."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kvattn.kernels.hopper.compat import barrier, copy_async, tma_load
from kvattn.kernels.hopper.latent.channels import TAIL, WARPS, as_matrix
from kvattn.kernels.hopper.maps import box_rows
from kvattn.kernels.hopper.registers import unpack, widening
from kvattn.kernels.runtime.views import Cache, slot_starts
from kvattn.kernels.tiles.formats import ds_mla
from kvattn.kernels.tiles.prefetch import prefetch_lines

HALVES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [WARPS.value, 1], [1, 0]))
# A thread has two rows, so that it needs few scales, and neighbours store to different banks.
_BYTES, _WIDENED, _WORDS = (gl.constexpr(gl.BlockedLayout([1, n], [8, 4], [WARPS.value, 1], [1, 0])) for n in (16, 8, 4))
_GROUP = ds_mla.GROUP


class Found(NamedTuple):
    """Where each key's slabs start."""

    main: gl.tensor
    tail: gl.tensor
    present: gl.tensor


@gluon.constexpr_function
def layout(V: gl.constexpr) -> Any:
    return _WORDS.value if V.fp8 or V.ds_mla else HALVES.value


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
    if V.knobs[0] == 1 or V.knobs[1] == 1:
        prefetch_lines(at, _column(found.present, lanes) & (byte < (BYTES + 127 if V.ds_mla else BYTES)))
    else:
        ASM: gl.constexpr = f"{{ .reg .pred p; setp.ne.u32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], {BYTES}; }} // $0"
        lane = gl.arange(0, layout(V).threads_per_warp[1], gl.SliceLayout(0, lanes))[None, :]
        gl.inline_asm_elementwise(ASM, "=r,l,r", [_column(found.main, lanes), (_column(found.present, lanes) & (lane == 0)).to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def load_codes(found: Found, V: gl.constexpr) -> gl.tuple:
    """An fp8 tile, in groups of channels."""
    groups = ()
    for group in gl.static_range(_count_groups(V)):
        groups = groups + (_load_group(found, group, V),)  # type: ignore[assignment]
    return groups


@gluon.jit
def place(slabs: gl.tuple, found: Found, codes: gl.tuple, following: Found, V: gl.constexpr) -> gl.tuple:
    """Returns the codes of the `following` tile. Each group's are sent for as soon as its registers are free."""
    HALF: gl.constexpr = V.value_dim // 2
    if V.tail_dim and V.fp8 is None:
        copy(as_matrix(slabs[2]), found.tail, found.present, _WIDENED if V.ds_mla else HALVES)
    if len(codes) == 0:
        for half in gl.static_range(2):
            copy(as_matrix(slabs[half]), found.main + half * HALF, found.present, HALVES)
    groups = ()
    for group in gl.static_range(len(codes)):
        keys = _widen(codes[group], slabs[0].dtype, V)
        as_matrix(slabs[group * _GROUP // HALF]).slice(group * _GROUP % HALF, keys.shape[1], 1).store(keys)
        if V.knobs[6]:
            groups = groups + (_load_group(following, group, V),)  # type: ignore[assignment]
    return groups


@gluon.constexpr_function
def _count_groups(V: gl.constexpr) -> int:
    return -(-V.head_dim // _GROUP.value) if V.fp8 else V.value_dim // _GROUP.value if V.ds_mla else 0


@gluon.jit
def _load_group(found: Found, GROUP: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """Its codes, and perhaps its scales. Carried around a loop as bytes, each code would take a whole register."""
    IN_TAIL: gl.constexpr = GROUP * _GROUP == V.value_dim
    starts = (found.tail if IN_TAIL else found.main + GROUP * _GROUP).to(gl.pointer_type(gl.int32))
    word = gl.arange(0, (TAIL if IN_TAIL else _GROUP) // 4, gl.SliceLayout(0, _WORDS))[None, :]
    loaded = (gl.load(starts[:, None] + word, found.present[:, None], other=0),)
    if V.ds_mla:
        loaded = loaded[0], gl.load(ds_mla.scales_of(found.main) + GROUP, found.present, other=0.0)  # type: ignore[assignment]
    return loaded


@gluon.jit
def _widen(group: gl.tuple, DTYPE: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    words = group[0]
    halves = gl.inline_asm_elementwise(widening(V), "=r,=r,r", [words], (gl.uint32, gl.uint32), True, 1)
    keys = unpack(gl.join(halves[0], halves[1]).reshape([words.shape[0], 2 * words.shape[1]]), gl.float16, _BYTES)
    if V.ds_mla:
        keys = keys.to(gl.float32) * _column(group[1], _BYTES)
    elif V.knobs[2] == 2:
        keys = keys.to(DTYPE, bitcast=True)
    return keys if keys.dtype == DTYPE else keys.to(gl.float32).to(DTYPE)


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
    barrier()  # or a warp could miss its turn on the slot
    mbarrier.expect(landed, T.keys * V.head_dim * 2)
    for box in gl.static_range(len(pages)):
        row = ((start + box * BOX).to(gl.uint32) % V.page_size).to(gl.int32)
        for slab in gl.static_range(1 + len(maps)):
            target = slabs[slab].slice(box * BOX, BOX, dim=2)
            tma_load(maps[slab // 2], [pages[box], kv_head, row, slab % 2 * (V.value_dim // 2)], landed, target)


@gluon.jit
def copy(target: gl.shared_memory_descriptor, starts: gl.tensor, live: gl.tensor, LAYOUT: gl.constexpr) -> None:
    """Start to copy 16-bit rows. One that is not `live` becomes zeros."""
    channel = gl.arange(0, target.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    copy_async(target, _column(starts, LAYOUT) + channel, _column(live, LAYOUT))


@gluon.jit
def _column(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
