"""An item of prefill work, as it passes from warp to warp through shared memory."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kvattn.kernels.hopper.compat import barrier
from kvattn.kernels.hopper.ring import Ring, acquire, release, reserve
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.records import NONE, Item, Schedule, header, split_keys

JOB_WORDS = gl.constexpr(16)
ROWS = gl.constexpr(64)  # of each consumer


class Channels(NamedTuple):
    """The shared memory between the warps."""

    jobs: Ring  # from the scheduler to all the others
    hungry: Any  # a barrier on which the loader asks for the next job
    q: Ring  # only even uses, so one slot; its two tiles are the two consumers' halves
    k: Ring
    v: Ring
    landed_k: Ring  # where TMA copies to: the two above, unless the cache is fp8
    landed_v: Ring


class Job(NamedTuple):
    request: gl.tensor
    token: gl.tensor  # the first row of q
    tokens: gl.tensor  # 0 or less if the rows are beyond q's end
    head: gl.tensor
    position: gl.tensor
    first_owned: gl.tensor  # the request owns the keys from here to `kv_len`
    kv_len: gl.tensor
    low: gl.tensor  # some row sees each key from `low` to `high`
    high: gl.tensor  # negative when there is no more work
    part: gl.tensor  # as `part_starts` takes it, counting new tokens from the job's first; NONE for a whole result
    splits: gl.tensor


_FIELDS = gl.constexpr(len(Job._fields))


@gluon.constexpr_function
def box_rows(V: gl.constexpr, T: gl.constexpr) -> int:
    """The keys that one TMA copy brings: the largest power of two that divides both a page and a tile."""
    return min(V.page_size & -V.page_size, T.keys)


@gluon.jit
def make_job(schedule: Schedule, item: Item, q_tokens: gl.tensor, V: gl.constexpr, T: gl.constexpr) -> Job:
    left, right = header(schedule, records.LEFT), header(schedule, records.RIGHT)
    request = item.request
    token = request.first_token + item.start
    tokens = gl.minimum(gl.minimum(request.q_len - item.start, q_tokens - token), T.rows // T.heads)
    prefix = request.kv_len - request.q_len
    position = prefix + item.start
    low = gl.maximum(position - left, 0)
    high = gl.maximum(gl.minimum(position + tokens + right, request.kv_len), low)
    low, high = split_keys(item, low, high, T.keys)
    part = gl.where(item.part == NONE, NONE, item.part + item.start * V.q_heads * item.splits)
    first_owned = gl.maximum(prefix - left, 0)
    head = item.pack * T.heads
    return Job(request.index, token, tokens, head, position, first_owned, request.kv_len, low, high, part, item.splits)


@gluon.jit
def key_tiles(job: Job, T: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The first key of the last tile, and the number of tiles. With no keys there is one, all masked."""
    first = job.low // T.keys
    last = gl.maximum((job.high - 1) // T.keys, first)
    return last * T.keys, last - first + 1


@gluon.jit
def post(jobs: Ring, turn: gl.tensor, job: Job) -> None:
    """Send a job, from a partition of one warp."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    index = gl.arange(0, JOB_WORDS, layout)
    words = gl.zeros([JOB_WORDS], gl.int32, layout)
    for word in gl.static_range(len(job)):
        words = gl.where(index == word, job[word], words)
    box, full = reserve(jobs, turn)
    box.store(words)
    barrier()
    mbarrier.arrive(full)


@gluon.jit
def collect(jobs: Ring, turn: gl.tensor, WARPS: gl.constexpr) -> Job:
    words = acquire(jobs, turn).load(gl.BlockedLayout([JOB_WORDS], [32], [WARPS], [0]))
    barrier()
    picked = ()
    for word in gl.static_range(_FIELDS):
        picked = picked + (pick(words, word),)  # type: ignore[assignment]
    release(jobs, turn)
    return Job(*picked)  # type: ignore[call-arg]


@gluon.jit
def pick(vector: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    """One element as a scalar. That is free if every thread holds the vector, and two instructions if a warp does."""
    return gl.sum(gl.where(gl.arange(0, vector.shape[0], vector.type.layout) == INDEX, vector, 0), 0)
