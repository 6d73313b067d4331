"""The warp that claims items of work and keeps TMA ahead of the tensor cores."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kvattn.kernels import records
from kvattn.kernels.hopper.compat import barrier, tma_load
from kvattn.kernels.hopper.job import Channels, Job, key_tiles, make_job, post
from kvattn.kernels.hopper.ring import Ring, reserve
from kvattn.kernels.records import Schedule, find_item, header
from kvattn.kernels.views import Matrix, matrix_row


@gluon.jit
def produce(
    channels: Channels, maps: gl.tuple, table: Matrix, schedule: Schedule, V: gl.constexpr, T: gl.constexpr
) -> None:
    q_map, k_map, v_map = maps
    items = header(schedule, records.ITEM_COUNT)
    number, turn, n = gl.program_id(0), 0, 0  # `turn` counts items, and `n` tiles of keys
    while number < items:
        item = find_item(schedule, number, V.q_heads // T.heads, T.rows // T.heads)
        job = make_job(schedule, item, q_map.shape[0], T)
        pages = matrix_row(table, item.request.index)
        key, tiles = key_tiles(job, T)  # from the diagonal back, with keys one tile ahead of values
        _load_keys(channels.k, n, k_map, pages, job, key, V, T)
        for consumer in gl.static_range(2):
            tile, full = _post(channels, turn, consumer, job)
            mbarrier.expect(full, q_map.block_type.nbytes)
            tma_load(q_map, [job.token + consumer * q_map.block_shape[0], job.head, 0], full, tile)
        for _ in range(1, tiles):
            _load_keys(channels.k, n + 1, k_map, pages, job, key - T.keys, V, T)
            _load_keys(channels.v, n, v_map, pages, job, key, V, T)
            key -= T.keys
            n += 1
        _load_keys(channels.v, n, v_map, pages, job, key, V, T)
        n += 1
        turn += 1
        number = _claim(schedule, items)
    for consumer in gl.static_range(2):
        _, full = _post(channels, turn, consumer, (0, 0, 0, 0, 0, 0, 0, -1))
        mbarrier.arrive(full)


@gluon.jit
def _claim(schedule: Schedule, items: gl.tensor) -> gl.tensor:
    """The next item's number. One ticket is drawn after each item, and the last resets the counter."""
    ticket = gl.atomic_add(schedule.data + records.TICKET, 1, sem="relaxed")
    if ticket == items - 1:
        gl.store(schedule.data + records.TICKET, 0)
    return gl.num_programs(0) + ticket


@gluon.jit
def _post(channels: Channels, turn: gl.tensor, consumer: gl.constexpr, job: Job) -> tuple[Any, Any]:
    tile, full = reserve(channels.q, 2 * turn + consumer)
    post(channels.jobs, consumer, job)
    barrier()
    return tile, full


@gluon.jit
def _load_keys(
    ring: Ring,
    n: gl.tensor,
    tensor_map: tma.tensor_descriptor,
    pages: gl.tensor,
    job: Job,
    key: gl.tensor,
    V: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """Fill a tile of keys or values, one box of rows at a time. TMA gives zeros for a page outside the cache."""
    BOX: gl.constexpr = tensor_map.block_shape[2]
    ids = ()
    for box in gl.static_range(T.keys // BOX):  # read before waiting, which hides the latency
        first = key + box * BOX
        wanted = first < job.high
        if V.windowed:
            wanted &= (first + BOX > job.low) & (job.high > job.low)
        ids = ids + (gl.load(pages + (first.to(gl.uint32) // V.page_size).to(gl.int32), wanted, other=-1),)
    tile, full = reserve(ring, n)
    mbarrier.expect(full, tensor_map.block_type.nbytes * (T.keys // BOX))
    for box in gl.static_range(T.keys // BOX):
        row = 0 if V.page_size == BOX else ((key + box * BOX).to(gl.uint32) % V.page_size).to(gl.int32)
        page = gl.minimum(ids[box].to(gl.uint32), tensor_map.shape[0].to(gl.uint32)).to(gl.int32)
        tma_load(tensor_map, [page, job.head // V.group, row, 0], full, tile.slice(box * BOX, BOX, dim=2))
