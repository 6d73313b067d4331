"""The warp that claims pieces and loads their queries. Finding a piece takes microseconds."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kvattn.kernels.hopper.channels import ROWS, Channels, no_piece, post, slab_width, slabs
from kvattn.kernels.hopper.compat import copy_async
from kvattn.kernels.hopper.ring import Ring, announce, reserve, skip, tile_of
from kvattn.kernels.runtime.overlap import await_inputs
from kvattn.kernels.runtime.views import Rows, row_starts
from kvattn.kernels.schedule import pieces, records
from kvattn.kernels.schedule.records import Piece, Schedule, header, read_rule


@gluon.jit
def claim_pieces(channels: Channels, schedule: Schedule, q: Rows, V: gl.constexpr, T: gl.constexpr) -> None:
    count = header(schedule, records.LONG_PIECES)
    programs = gl.minimum(header(schedule, records.PROGRAMS), gl.num_programs(0))
    number, turn = gl.program_id(0), 0
    while number < count:
        piece, kv_head = pieces.find_long_piece(schedule, read_rule(schedule), number, V, T)
        post(channels.pieces, turn, piece, kv_head)
        await_inputs(V.overlap)  # the consumers touch no tensor before they have queries, so this waits for them too
        _load_queries(channels.q, turn, q, piece, kv_head, V, T)

        mbarrier.wait(channels.hungry, turn & 1)  # so that the next piece goes to a program that is nearly free
        number = count
        if count > programs:
            ticket = gl.atomic_add(schedule.data + records.TICKET, 1, sem="relaxed")
            if ticket == count - 1:  # one is drawn after each piece, so this is the last
                gl.store(schedule.data + records.TICKET, 0)
            number = programs + ticket
        turn += 1
    post(channels.pieces, turn, no_piece(-1), 0)
    skip(channels.q, turn)


@gluon.jit
def _load_queries(
    ring: Ring, turn: gl.tensor, q: Rows, piece: Piece, kv_head: gl.tensor, V: gl.constexpr, T: gl.constexpr
) -> None:
    """Row by row, since TMA could take only a power of two of each token's heads."""
    SLAB: gl.constexpr = slab_width(V)
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [1, 1], [1, 0])
    channel = gl.arange(0, SLAB, gl.SliceLayout(0, layout))[None, :]
    full = reserve(ring, turn)
    for half in range(2):
        for first in gl.static_range(0, ROWS, 8):
            row = half * ROWS + first + gl.arange(0, 8, gl.SliceLayout(1, layout))
            new, head, live = pieces.find_rows(piece, kv_head * V.group, row, q.tokens, V, T)
            starts = row_starts(q, piece.request.first_token + new, head).to(gl.pointer_type(ring.tiles.dtype))
            for slab in gl.static_range(slabs(V)):
                wanted = live[:, None]
                if (slab + 1) * SLAB > V.head_dim:
                    wanted = wanted & (slab * SLAB + channel < V.head_dim)
                rows = tile_of(ring, turn, half * slabs(V) + slab).slice(first, 8)
                copy_async(rows, starts[:, None] + (slab * SLAB + channel), wanted)
    async_copy.mbarrier_arrive(full)  # holds the barrier back until this thread's copies have landed
    announce(full)
