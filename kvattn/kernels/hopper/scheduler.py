"""The warp that claims items of work and loads their queries. Finding an item takes microseconds."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kvattn.kernels.hopper.compat import tma_load
from kvattn.kernels.hopper.job import Channels, make_job, post
from kvattn.kernels.hopper.ring import reserve, skip
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.records import Schedule, find_item, header


@gluon.jit
def claim_jobs(
    channels: Channels, schedule: Schedule, q_map: tma.tensor_descriptor, V: gl.constexpr, T: gl.constexpr
) -> None:
    items = header(schedule, records.ITEM_COUNT)
    programs = gl.minimum(header(schedule, records.PROGRAMS), gl.num_programs(0))
    number, turn = gl.where(gl.program_id(0) < programs, gl.program_id(0), items), 0
    while number < items:
        item = find_item(schedule, number, V.q_heads // T.heads, T.rows // T.heads)
        job = make_job(schedule, item, q_map.shape[0], V, T)
        post(channels.jobs, turn, job)
        _, full = reserve(channels.q, 2 * turn)
        mbarrier.expect(full, 2 * q_map.block_type.nbytes)
        for half in gl.static_range(2):
            tma_load(q_map, [job.token + half * q_map.block_shape[0], job.head, 0], full, channels.q.tiles.index(half))

        mbarrier.wait(channels.hungry, turn & 1)  # so that the next item goes to a program that is nearly free
        ticket = gl.atomic_add(schedule.data + records.TICKET, 1, sem="relaxed")
        if ticket == items - 1:  # one is drawn after each item, so this is the last
            gl.store(schedule.data + records.TICKET, 0)
        number = programs + ticket
        turn += 1
    post(channels.jobs, turn, (0, 0, 0, 0, 0, 0, 0, 0, -1, 0, 0))
    skip(channels.q, 2 * turn)
