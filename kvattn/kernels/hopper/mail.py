"""How the warps that find a piece tell the others."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvattn.kernels.hopper.compat import barrier
from kvattn.kernels.hopper.ring import Ring, acquire, announce, make_ring, release, reserve, tile_of
from kvattn.kernels.schedule.records import PIECE_WORDS, Piece, flatten, nest
from kvattn.kernels.tiles.visibility import Request

_WORDS = gl.constexpr(16)  # a piece and its head
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def make_mail(READERS: gl.constexpr) -> Ring:
    return make_ring(gl.allocate_shared_memory(gl.int32, [2, _WORDS], FLAT), 2, READERS)


@gluon.jit
def no_piece(end: gl.tensor) -> Piece:
    """One with no rows. A negative `end` says that there is no more work."""
    zero = gl.to_tensor(0)
    return Piece(
        Request(zero, zero, zero, zero), zero, zero, zero, gl.to_tensor(end), zero, zero, zero, zero, zero, zero
    )


@gluon.jit
def post(pieces: Ring, turn: gl.tensor, piece: Piece, head: gl.tensor, WARPS: gl.constexpr) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [WARPS], [0])
    index, fields = gl.arange(0, _WORDS, layout), flatten(piece)
    words = gl.zeros([_WORDS], gl.int32, layout) + head
    for word in gl.static_range(PIECE_WORDS):
        words = gl.where(index == word, fields[word], words)
    full = reserve(pieces, turn)
    tile_of(pieces, turn).store(words)
    announce(full)


@gluon.jit
def collect(pieces: Ring, turn: gl.tensor, WARPS: gl.constexpr) -> tuple[Piece, gl.tensor]:
    acquire(pieces, turn)
    words = tile_of(pieces, turn).load(gl.BlockedLayout([_WORDS], [32], [WARPS], [0]))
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
