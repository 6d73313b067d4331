"""The warp that claims pieces. Finding a piece takes microseconds."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kvattn.kernels.hopper.channels import Channels
from kvattn.kernels.hopper.mail import no_piece, post
from kvattn.kernels.runtime.overlap import await_inputs
from kvattn.kernels.schedule import pieces, records
from kvattn.kernels.schedule.records import Schedule, header, read_rule
from kvattn.kernels.tiles.visibility import Spans


@gluon.jit
def claim_pieces(channels: Channels, schedule: Schedule, spans: Spans, V: gl.constexpr, T: gl.constexpr) -> None:
    count = header(schedule, records.LONG_PIECES)
    programs = gl.minimum(header(schedule, records.PROGRAMS), gl.num_programs(0))
    number, turn = gl.program_id(0), 0
    lane = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    while number < count:
        piece, kv_head = pieces.find_long_piece(schedule, read_rule(schedule, V), spans, number, V, T, lane)
        post(channels.pieces, turn, piece, kv_head, 1)
        await_inputs(V.overlap)
        mbarrier.wait(channels.hungry, turn & 1)  # so that the next piece goes to a program that is nearly free
        number = count
        if count > programs:
            ticket = gl.atomic_add(schedule.data + records.TICKET, 1, sem="relaxed")
            if ticket == count - 1:  # one is drawn after each piece, so this is the last
                gl.store(schedule.data + records.TICKET, 0)
            number = programs + ticket
        turn += 1
    post(channels.pieces, turn, no_piece(-1), 0, 1)
