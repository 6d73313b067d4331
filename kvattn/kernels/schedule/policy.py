"""What the schedule is told of the kernels that it deals to, and of the GPU's speed."""

from typing import NamedTuple

from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.tuning import SCORE_TILE, DecodeSettings, ScoreSettings
from kvattn.kernels.runtime.variant import Variant

SPLIT_KEYS = 256  # the fewest that are worth a piece of prefill, and a merge
SPLIT_ROUNDS = 3  # the pieces of prefill that leave parts are at most this many for each processor
INVARIANT_PARTS = 16  # the most that a batch-invariant request is cut into, which bounds the scratch
_L2_BYTES = 16 << 20  # a third of an H100's, whose two halves each keep a copy of what all processors read
_PROCESSOR_FLOPS = 5e12  # what the Hopper kernel sustains


class Costs(NamedTuple):
    """Times. The unit is what one processor takes for one key of a piece of prefill."""

    start: float  # of a piece of prefill
    first: float  # more for a program's first piece, whose loads nothing hides
    part: float  # leaving that piece's parts, and merging them
    decode: float  # one processor's time for a key of decode, while memory keeps up
    memory: float  # the same while all processors share the memory's rate
    caution: float  # the share of prefill's time that counts twice, since decode cannot help it if it is late
    wide: float  # a key for each tile of a group that has several, over a key of decode: most come from L2


class Policy(NamedTuple):
    q_heads: int
    kv_heads: int
    processors: int
    l2_keys: int  # how many keys of one KV head the L2 cache can be trusted to keep
    costs: Costs
    short_len: int  # the longest query that goes to the decode kernel, and the most tokens in a piece of it; or 0
    low_len: int  # the most in its low tile
    columns: int  # these three as in `DecodeSettings`
    workers: int
    per_processor: int
    tile: int  # decode's ranges of keys are cut at multiples of this
    min_share: int  # tiles: fewer are not worth a worker
    restart: int  # tiles that a worker could attend in the time that it takes to start on a range
    side_by_side: int  # whether the prefill kernel can leave some processors to decode
    invariant: bool
    scoring: bool = False  # the pieces are for summary decode's scoring kernel, not for the decode kernel


def for_attention(
    v: Variant, gpu: Gpu, settings: DecodeSettings, keys: int, tile: int, side_by_side: bool, invariant: bool
) -> Policy:
    """`keys` are in a tile of the general settings."""
    channels, size = v.head_dim + v.value_dim, 1 if v.fp8 or v.compact or v.ds_mla else 4 if v.fp32 else 2
    stored = v.head_dim if v.latent else channels
    rate = 0.9 * gpu.bytes_per_second  # beside prefill, which takes some of it and much of the power
    memory = size * (stored / channels) * gpu.processors * _PROCESSOR_FLOPS / (256 * rate)
    padding = (v.head_width + v.tail_width + v.value_width) / channels
    starting = 76_000 / channels  # about 4 µs
    costs = Costs(starting, starting, part=200.0, decode=0.5 * size * padding, memory=memory, caution=0.15, wide=0.95)
    return Policy(
        v.q_heads,
        v.kv_heads,
        gpu.processors,
        _L2_BYTES // (stored * size),
        costs,
        1 if invariant else settings.short_len,
        settings.low.rows // settings.low.heads,
        settings.columns,
        settings.workers,
        settings.per_processor,
        tile,
        min_share=max(4 * keys // tile, 1),
        restart=2 * keys // tile,
        side_by_side=int(side_by_side),
        invariant=invariant,
    )


def for_scoring(attention: Policy, v: Variant, settings: ScoreSettings) -> Policy:
    """A request counts as one token with one head. Its pieces leave no parts, but groups list their members by them."""
    low_len, short_len = (max(n // (v.group * v.sparse_len), 1) for n in (settings.shape.narrow, settings.shape.wide))
    return attention._replace(
        q_heads=1,
        short_len=short_len,
        low_len=low_len,
        workers=settings.workers,
        tile=SCORE_TILE * v.block_size,
        min_share=1,
        restart=0,
        scoring=True,
    )
