"""The shared memory through which the warps meet, and the shapes of what passes through it."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kvattn.kernels.hopper.compat import barrier
from kvattn.kernels.hopper.ring import Ring, acquire, announce, make_ring, release, reserve, tile_of
from kvattn.kernels.schedule.records import PIECE_WORDS, Piece, flatten, nest
from kvattn.kernels.tiles.visibility import Request

ROWS = gl.constexpr(64)  # of each consumer
STAGERS = gl.constexpr(2)  # warps: all that the loader's warpgroup has left
TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=16, rank=4))
_Q_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2))
_MAIL_WORDS = gl.constexpr(16)  # a piece and its KV head


class Channels(NamedTuple):
    pieces: Ring  # from the scheduler to all the others
    hungry: Any  # a barrier on which the loader asks for the next piece
    q: Ring  # one slot: the slabs of one consumer's rows, then of the other's
    k: Ring  # a tile for each slab
    v: Ring
    landed_k: Ring  # where TMA copies to: the two above, unless the cache is fp8
    landed_v: Ring


@gluon.constexpr_function
def slab_width(V: gl.constexpr) -> int:
    """A tile's sides are powers of two, so wide queries and keys come in slabs. Heads of 192 then need no padding."""
    return V.head_width if V.head_width <= 128 else 64


@gluon.constexpr_function
def slabs(V: gl.constexpr) -> int:
    return 1 if V.head_width <= 128 else -(-V.head_dim // 64)


@gluon.constexpr_function
def box_rows(V: gl.constexpr, T: gl.constexpr) -> int:
    """The keys that one TMA copy brings: the largest power of two that divides both a page and a tile."""
    return min(V.page_size & -V.page_size, T.keys)


@gluon.jit
def make_channels(
    k_map: tma.tensor_descriptor, v_map: tma.tensor_descriptor, V: gl.constexpr, T: gl.constexpr
) -> Channels:
    DTYPE: gl.constexpr = k_map.dtype if V.fp8 is None else gl.float16
    SLAB: gl.constexpr = slab_width(V)
    SLABS: gl.constexpr = slabs(V)
    q = make_ring(gl.allocate_shared_memory(DTYPE, [2 * SLABS, ROWS, SLAB], _Q_LAYOUT), 1, 2)
    k = make_ring(gl.allocate_shared_memory(DTYPE, [2 * SLABS, 1, 1, T.keys, SLAB], TILE_LAYOUT), 2, 2)
    v = make_ring(gl.allocate_shared_memory(DTYPE, [2, 1, 1, T.keys, V.value_width], TILE_LAYOUT), 2, 2)
    if V.fp8 is None:
        landed_k, landed_v = k, v
    else:
        landed_k = make_ring(gl.allocate_shared_memory(gl.uint8, [SLABS, 1, 1, T.keys, SLAB], k_map.layout), 1, 1)
        landed_v = make_ring(gl.allocate_shared_memory(gl.uint8, [1, 1, 1, T.keys, V.value_width], v_map.layout), 1, 1)
    mail = gl.allocate_shared_memory(gl.int32, [2, _MAIL_WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    hungry = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(hungry, count=1)
    return Channels(make_ring(mail, 2, 4), hungry, q, k, v, landed_k, landed_v)


@gluon.jit
def key_tiles(piece: Piece, T: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The first key of the last tile, and the number of tiles. With no keys there is one, all hidden."""
    first = piece.begin // T.keys
    last = gl.maximum((piece.end - 1) // T.keys, first)
    return last * T.keys, last - first + 1


@gluon.jit
def no_piece(end: gl.tensor) -> Piece:
    """One with no rows. A negative `end` says that there is no more work."""
    zero = gl.to_tensor(0)
    return Piece(
        Request(zero, zero, zero, zero), zero, zero, zero, gl.to_tensor(end), zero, zero, zero, zero, zero, zero
    )


@gluon.jit
def post(pieces: Ring, turn: gl.tensor, piece: Piece, kv_head: gl.tensor) -> None:
    """Send a piece, from a partition of one warp."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    index, fields = gl.arange(0, _MAIL_WORDS, layout), flatten(piece)
    words = gl.zeros([_MAIL_WORDS], gl.int32, layout) + kv_head
    for word in gl.static_range(PIECE_WORDS):
        words = gl.where(index == word, fields[word], words)
    full = reserve(pieces, turn)
    tile_of(pieces, turn).store(words)
    announce(full)


@gluon.jit
def collect(pieces: Ring, turn: gl.tensor, WARPS: gl.constexpr) -> tuple[Piece, gl.tensor]:
    acquire(pieces, turn)
    words = tile_of(pieces, turn).load(gl.BlockedLayout([_MAIL_WORDS], [32], [WARPS], [0]))
    barrier()
    picked = ()
    for word in gl.static_range(PIECE_WORDS):
        picked = picked + (pick(words, word),)  # type: ignore[assignment]
    release(pieces, turn)
    return Piece(*nest(picked)), pick(words, PIECE_WORDS)


@gluon.jit
def pick(vector: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    """One element as a scalar. That is free if every thread holds the vector, and two instructions if a warp does."""
    return gl.sum(gl.where(gl.arange(0, vector.shape[0], vector.type.layout) == INDEX, vector, 0), 0)
