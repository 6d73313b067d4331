"""Launch settings, as pure functions of the variant and the GPU."""

import math
from typing import NamedTuple

import triton

from kvattn.kernels.gpu import Gpu
from kvattn.kernels.launch import Options
from kvattn.kernels.variant import Tile, Variant

ITEM_ROWS = 128  # query rows in one item of prefill work, whichever kernel takes it
INVARIANT_PIECES = 16  # the most that a batch-invariant request is cut into, which bounds the scratch


class Settings(NamedTuple):
    tile: Tile
    options: Options


class Policy(NamedTuple):
    """How the schedule deals out work. `schedule.py` says what it does with each number."""

    short_len: int  # the longest query that goes to the decode kernel
    workers: int  # decode programs for each KV head
    granule: int  # keys: requests are cut at multiples of this
    min_share: int  # granules: less than this is not worth a program
    item_tokens: int
    item_packs: int  # items across the query heads
    packs_per_kv_head: int
    l2_keys: int  # how many keys of one KV head the L2 cache can be trusted to keep
    invariant: bool


def policy(v: Variant, gpu: Gpu, invariant: bool) -> Policy:
    widest = decode(v, gpu, query_len=ITEM_ROWS).tile
    columns = v.kv_heads * triton.cdiv(v.group, widest.heads)
    pack = _pack(v)
    key_bytes = (v.head_dim + v.value_dim) * (1 if v.fp8 else 4 if v.fp32 else 2)
    return Policy(
        # The tile's height follows the batch's longest query, which would leak into a request's bits.
        short_len=1 if invariant else widest.rows // widest.heads,
        workers=max(gpu.processors * 2 // columns, 1),
        granule=widest.keys,
        min_share=2,
        item_tokens=ITEM_ROWS // pack,
        item_packs=v.q_heads // pack,
        packs_per_kv_head=v.group // pack,
        l2_keys=(32 << 20) // key_bytes,
        invariant=invariant,
    )


def decode(v: Variant, gpu: Gpu, query_len: int) -> Settings:
    """The shortest tile that holds a KV head's group if `query_len` fits in it, and else the tallest."""
    width = max(v.head_width, v.value_width)
    tallest = 16 if v.fp32 else min(max(8192 // width, 16), 64)  # the accumulator must fit in registers
    heads = triton.cdiv(v.group, triton.cdiv(v.group, tallest))
    shortest = max(triton.next_power_of_2(heads), 16)
    rows = shortest if query_len * heads <= shortest else tallest
    keys, stages = _key_tiles(v, gpu, rows)
    return Settings(Tile(rows, heads, keys), Options(4, stages, not v.fp32))


def prefill(v: Variant, gpu: Gpu) -> Settings:
    width = max(v.head_width, v.value_width)
    rows = 16 if v.fp32 else min(16384 // width, ITEM_ROWS)
    if gpu.shared_bytes < 128 << 10:
        rows = max(rows // 2, 16)
    keys, stages = _key_tiles(v, gpu, rows)
    return Settings(Tile(rows, _pack(v), keys), Options(4, stages, not v.fp32))


def _pack(v: Variant) -> int:
    """Query heads in a prefill tile: a power of two, as TMA needs."""
    return math.gcd(v.group, 16)


def _key_tiles(v: Variant, gpu: Gpu, rows: int) -> tuple[int, int]:
    """Keys per tile, and pipeline stages, that leave shared memory for the queries."""
    row_bytes = max(v.head_width, v.value_width) * (4 if v.fp32 else 2)
    tile_bytes = (16 << 10) if gpu.shared_bytes >= 96 << 10 else (8 << 10)
    keys = min(max(tile_bytes // row_bytes, 16), 32 if v.fp32 else 64)
    pipelined = (rows + 4 * keys) * row_bytes + (16 << 10) <= gpu.shared_bytes
    return keys, 3 if pipelined else 1
