"""An item of prefill work as the producer hands it to a consumer, through shared memory."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvattn.kernels import records
from kvattn.kernels.hopper.ring import Ring
from kvattn.kernels.records import Item, Schedule, header

JOB_WORDS = gl.constexpr(8)


class Channels(NamedTuple):
    """The shared memory between the producer and the consumers. Slot `c` of `q` belongs to consumer `c`."""

    q: Ring
    k: Ring
    v: Ring
    jobs: Any  # written before its slot of `q` is announced, and read before that is released


class Job(NamedTuple):
    token: gl.tensor  # the first row of q
    tokens: gl.tensor  # 0 or less if the rows are beyond q's end
    head: gl.tensor
    position: gl.tensor
    first_owned: gl.tensor  # the request owns the keys from here to `kv_len`
    kv_len: gl.tensor
    low: gl.tensor  # some row sees each key from `low` to `high`
    high: gl.tensor  # negative when there is no more work


@gluon.jit
def make_job(schedule: Schedule, item: Item, q_tokens: gl.tensor, T: gl.constexpr) -> Job:
    left, right = header(schedule, records.LEFT), header(schedule, records.RIGHT)
    request = item.request
    token = request.first_token + item.start
    tokens = gl.minimum(gl.minimum(request.q_len - item.start, q_tokens - token), T.rows // T.heads)
    prefix = request.kv_len - request.q_len
    position = prefix + item.start
    low = gl.maximum(position - left, 0)
    high = gl.maximum(gl.minimum(position + tokens + right, request.kv_len), low)
    return Job(token, tokens, item.pack * T.heads, position, gl.maximum(prefix - left, 0), request.kv_len, low, high)


@gluon.jit
def key_tiles(job: Job, T: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The first key of the last tile, and the number of tiles. With no keys there is one, all masked."""
    first = job.low // T.keys
    last = gl.maximum((job.high - 1) // T.keys, first)
    return last * T.keys, last - first + 1


@gluon.jit
def post(jobs: gl.shared_memory_descriptor, consumer: gl.constexpr, job: Job) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    index = gl.arange(0, JOB_WORDS, layout)
    words = gl.zeros([JOB_WORDS], gl.int32, layout)
    for word in gl.static_range(JOB_WORDS):
        words = gl.where(index == word, job[word], words)
    jobs.index(consumer).store(words)


@gluon.jit
def collect(jobs: gl.shared_memory_descriptor, consumer: gl.constexpr) -> Job:
    # Every thread holds all the words, so picking one out costs nothing.
    layout: gl.constexpr = gl.BlockedLayout([JOB_WORDS], [32], [4], [0])
    words, index = jobs.index(consumer).load(layout), gl.arange(0, JOB_WORDS, layout)
    picked = ()
    for word in gl.static_range(JOB_WORDS):
        picked = picked + (gl.sum(gl.where(index == word, words, 0), 0),)
    return Job(*picked)
