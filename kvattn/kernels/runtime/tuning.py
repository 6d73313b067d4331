"""Launch settings, as pure functions of the variant and the GPU."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import triton

from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options
from kvattn.kernels.runtime.variant import Tile, Variant

ITEM_ROWS = 128  # query rows in one item of prefill work, whichever kernel takes it
SCORE_TILE = 64  # blocks that summary decode scores together
SPLIT_KEYS = 512  # the fewest cached keys that are worth an item of their own, and a merge
PIECE_KEYS = 512  # the fewest in a piece that is cut finer to run beside prefill
INVARIANT_PIECES = 16  # the most that a batch-invariant request is cut into, which bounds the scratch
_L2_BYTES = 16 << 20  # a third of an H100's, whose two halves each keep a copy of what all processors read


class Settings(NamedTuple):
    tile: Tile
    options: Options


class Policy(NamedTuple):
    """How the schedule deals out work. `balance.py` says what it does with each number."""

    short_len: int  # the longest query that goes to the decode kernel
    workers: int  # decode programs for each KV head
    resident: int  # how many of them fit on the GPU at once
    granule: int  # keys: requests are cut at multiples of this
    min_share: int  # granules: less than this is not worth a program
    item_tokens: int
    item_packs: int  # items across the query heads
    packs_per_kv_head: int
    l2_keys: int  # how many keys of one KV head the L2 cache can be trusted to keep
    invariant: bool
    processors: int = 0  # for prefill and decode to share, side by side; 0 if they take turns
    decode_cost: float = 1.0  # a processor's time for a key in decode, over that in an item of prefill
    scoring: bool = False  # the pieces are for summary decode's scoring kernel, not for the decode kernel


@dataclass(frozen=True)
class ScoreShape:
    """What one program of the scoring kernel holds. Kernels call it `S`."""

    heads: int
    width: int
    fp8: bool  # the tensor cores take fp8
    unrolled: bool  # shared memory holds two tiles of whole summaries


class Scorer(NamedTuple):
    policy: Policy
    shape: ScoreShape
    options: Options


class Crew(NamedTuple):
    """A number of decode programs, with their settings for queries of each length."""

    policy: Policy
    low: Settings  # the lowest tile that holds a KV head's group
    tall: Settings

    @property
    def low_len(self) -> int:
        """The longest query that fits in the low tile."""
        return self.low.tile.rows // self.low.tile.heads


def crews(v: Variant, gpu: Gpu, invariant: bool) -> tuple[Crew, Crew | None]:
    """The crew for any batch, and perhaps a smaller one that is faster for a few requests in low tiles.

    Several programs on a processor hide each other's pauses between requests. With few requests there
    are few pauses, and one program with twice the tile leaves half as many parts to merge.
    """
    width = max(v.head_width, v.value_width)
    tallest = 16 if v.fp32 else min(max(8192 // width, 16), 64)  # the accumulator must fit in registers
    heads = triton.cdiv(v.group, triton.cdiv(v.group, tallest))
    lowest, keys = max(triton.next_power_of_2(heads), 16), _keys(v, gpu)
    lean = bool(v.fp8) and lowest * width <= 2048  # conversion is the cost, and smaller programs overlap it better

    def settings(rows: int, keys: int, warps: int) -> Settings:
        return Settings(Tile(rows, heads, keys), Options(warps, _stages(v, gpu, rows, keys), not v.fp32))

    def policy(per_processor: int, granule: int) -> Policy:
        pack, columns = _pack(v), v.kv_heads * triton.cdiv(v.group, heads)
        workers = max(gpu.processors * per_processor // columns, 1)
        return Policy(
            # The tile's height follows the batch's longest query, which would leak into a request's bits.
            short_len=1 if invariant else tallest // heads,
            workers=workers,
            resident=workers,
            granule=granule,
            min_share=max(4 * keys // granule, 1),
            item_tokens=ITEM_ROWS // pack,
            item_packs=v.q_heads // pack,
            packs_per_kv_head=v.group // pack,
            l2_keys=_L2_BYTES // ((v.head_dim + v.value_dim) * (1 if v.fp8 else 4 if v.fp32 else 2)),
            invariant=invariant,
        )

    tall = settings(tallest, keys, 4)
    general = Crew(policy(4 if lean else 2, keys), settings(lowest, keys, 2 if lean else 4), tall)
    if invariant or v.fp32 or lowest > 16 or not _fits(v, gpu, lowest, 2 * keys):
        return general, None
    if v.fp8:
        paired = lean and v.fp8_pairs and gpu.hopper  # only then is a tile of four times the keys known to fit
        return general, Crew(policy(1, 4 * keys), settings(lowest, 4 * keys, 8), tall) if paired else None
    return general, Crew(policy(1, 2 * keys), settings(lowest, 2 * keys, 4), tall)


def beside_prefill(general: Crew, v: Variant, gpu: Gpu, keys: int) -> Crew:
    """The crew for a step with long queries on a persistent prefill kernel, and at most `keys` keys in all.

    That kernel keeps up with the memory, so it takes the queries for tall tiles too, which saves a launch.
    """
    resident = general.policy.resident
    workers = min(max(keys // PIECE_KEYS, resident), 4 * resident)
    policy = general.policy._replace(
        short_len=general.low_len, workers=workers, processors=gpu.processors, decode_cost=0.5 if v.fp8 else 1.0
    )
    return Crew(policy, general.low, general.tall)


def prefill(v: Variant, gpu: Gpu) -> Settings:
    """For the portable kernel. On Hopper a program takes a whole item, which halves its reads from L2."""
    width, keys = max(v.head_width, v.value_width), _keys(v, gpu)
    if gpu.hopper and not v.fp32 and width <= 256:
        if width == 256:
            return Settings(Tile(ITEM_ROWS, _pack(v), 32), Options(8, 5))
        if v.fp8:
            return Settings(Tile(ITEM_ROWS, _pack(v), 128), Options(8, 5))
        return Settings(Tile(ITEM_ROWS, _pack(v), 64), Options(8, 3, maxnreg=128))  # so that two share a processor
    rows = 16 if v.fp32 else min((16384 if gpu.shared_bytes >= 128 << 10 else 8192) // width, 64)
    return Settings(Tile(rows, _pack(v), keys), Options(4, _stages(v, gpu, rows, keys), not v.fp32))


def hopper_tile(v: Variant, window: int | None) -> Tile:
    """Four tiles and the queries fill shared memory. A narrow window would leave most of a long tile masked."""
    return Tile(ITEM_ROWS, _pack(v), keys=64 if v.head_dim > 128 or (window is not None and window <= 256) else 128)


def scorer(v: Variant, gpu: Gpu, decoding: Policy) -> Scorer:
    heads, width = min(max(triton.next_power_of_2(v.group), 4), 8), max(v.head_width, 32)
    tile_bytes = SCORE_TILE * v.summary_rows * width
    unrolled = v.summary_rows <= 10 and 2 * tile_bytes + 16 * heads * width + (8 << 10) <= gpu.shared_bytes
    # With four warps, Blackwell's products would go through tensor memory, which takes minutes to compile.
    warps = 2 if gpu.at_least(100) else 4
    per_processor = min(max(gpu.shared_bytes // (2 * tile_bytes + (12 << 10)), 1), 3) if unrolled else 2
    workers = max(gpu.processors * per_processor // (v.kv_heads * triton.cdiv(v.group, heads)), 1)
    granule = SCORE_TILE * v.block_size
    policy = decoding._replace(workers=workers, resident=workers, granule=granule, min_share=1, scoring=True)
    stages = 5 if unrolled else 2 if gpu.shared_bytes >= 128 << 10 else 1
    return Scorer(policy, ScoreShape(heads, width, gpu.hopper, unrolled), Options(warps, stages))


def _pack(v: Variant) -> int:
    """Query heads in a prefill tile: a power of two, as TMA needs."""
    return math.gcd(v.group, 16)


def _row_bytes(v: Variant) -> int:
    return max(v.head_width, v.value_width) * (4 if v.fp32 else 2)


def _keys(v: Variant, gpu: Gpu) -> int:
    tile_bytes = (16 << 10) if gpu.shared_bytes >= 96 << 10 else (8 << 10)
    return min(max(tile_bytes // _row_bytes(v), 16), 32 if v.fp32 else 64)


def _stages(v: Variant, gpu: Gpu, rows: int, keys: int) -> int:
    """Triton gives half of the stages after the first to page ids, so five stages hold two tiles."""
    return 5 if _fits(v, gpu, rows, keys) else 1


def _fits(v: Variant, gpu: Gpu, rows: int, keys: int) -> bool:
    """Whether shared memory holds the queries, two tiles each of keys and values, and some scratch."""
    return (rows + 4 * keys) * _row_bytes(v) + (16 << 10) <= gpu.shared_bytes
