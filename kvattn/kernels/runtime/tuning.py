"""Launch settings, as pure functions of the variant and the GPU."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import triton

from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options
from kvattn.kernels.runtime.variant import Tile, Variant

PIECE_ROWS = 128  # in a piece of prefill, whichever kernel takes it
LATENT_TILE = 64  # rows, and keys, of Hopper's latent kernel
SCORE_TILE = 64  # blocks that summary decode scores together


class DecodeSettings(NamedTuple):
    """A worker is `columns` programs, which take the same pieces, each for its own query heads."""

    low: Tile  # the lowest that holds a KV head's group
    tall: Tile | None  # for more rows than that, if registers allow
    options: Options
    columns: int
    workers: int
    per_processor: int  # programs

    @property
    def short_len(self) -> int:
        """The most tokens in a tile."""
        return (self.tall or self.low).rows // self.low.heads


class PrefillSettings(NamedTuple):
    tile: Tile
    options: Options


@dataclass(frozen=True)
class ScoreShape:
    """What one program of the scoring kernel holds. Kernels call it `S`."""

    narrow: int  # columns: see `summary/columns.py`
    wide: int  # as many or more, for requests that share
    packs: int  # programs for each KV head: one, unless a request has more columns than that
    width: int
    fp8: bool  # the tensor cores take fp8
    unrolled: bool  # shared memory holds two tiles of whole summaries

    @property
    def registers(self) -> int:
        """Of a thread in the Gluon kernel. Fewer let a fourth program share the processor."""
        return 128 if self.narrow <= 8 else 168


class ScoreSettings(NamedTuple):
    shape: ScoreShape
    options: Options
    workers: int


def decode(v: Variant, gpu: Gpu, invariant: bool) -> tuple[DecodeSettings, DecodeSettings | None]:
    """The settings for any batch, and perhaps others that are faster for a few requests. Their rows agree.

    Several programs on a processor hide each other's pauses between pieces. With few requests there
    are few pauses, and one program with twice the tile leaves half as many parts to merge.
    """
    if v.latent:
        return _latent_decode(v, gpu), None
    width = max(v.head_width, v.value_width)
    roomy = gpu.hopper and not v.fp32 and width <= 256  # its products read q from shared memory, not from registers
    tallest = 16 if v.fp32 else min(max(8192 // (v.value_width if roomy else width), 16), 64)  # the sums fill registers
    heads, columns = _share_group(v, tallest)
    lowest, keys = max(triton.next_power_of_2(heads), 16), _keys(v, gpu)
    stages = _stages(v, gpu, tallest, keys)
    low, tall, per_processor, warps = Tile(lowest, heads, keys), Tile(tallest, heads, keys), 2, 4
    if roomy and not v.widens:
        low, tall = _half_of_hopper(v, gpu, low), _half_of_hopper(v, gpu, tall)
    elif v.widens and lowest * width <= 2048:  # conversion is the cost, and smaller programs overlap it better
        tall, per_processor, warps = replace(tall, rows=min(4096 // width, tallest)), 4, 2

    def settings(per_processor: int, low: Tile, warps: int) -> DecodeSettings:
        options, workers = Options(warps, stages, not v.fp32), _workers(gpu, per_processor, columns)
        return DecodeSettings(low, tall if tall.rows > lowest else None, options, columns, workers, per_processor)

    small = None
    if lowest == 16 and not (invariant or v.fp32 or v.compact):
        held = 4 * low.keys * (v.head_width + v.value_width) * 2
        if v.fp8 and warps == 2 and v.fp8_pairs and gpu.hopper:
            small = settings(1, replace(low, keys=4 * keys), 8)
        # Two such programs must not fit on a processor, or some would get both while others had none.
        elif not v.fp8 and gpu.shared_bytes // 2 < held <= min(gpu.shared_bytes - (32 << 10), 128 << 10):
            small = settings(1, replace(low, keys=2 * low.keys), 4)
    return settings(per_processor, low, warps), small


def _latent_decode(v: Variant, gpu: Gpu) -> DecodeSettings:
    """On Hopper, four warps hold the sums of 16 heads, and two such programs share a processor. Eight warps hold 64."""
    roomy = gpu.hopper and not v.fp32
    heads, columns = _share_group(v, 64 if roomy and v.group > 32 else 16)
    tile = Tile(max(triton.next_power_of_2(heads), 16), heads, 32 if roomy else _keys(v, gpu))
    warps, per_processor = (8, 1) if tile.rows > 16 else (4, 2)
    options = Options(warps, 5 if roomy else _stages(v, gpu, tile.rows, tile.keys), not v.fp32)
    return DecodeSettings(tile, None, options, columns, _workers(gpu, per_processor, columns), per_processor)


def hopper_latent(v: Variant, gpu: Gpu) -> DecodeSettings:
    """The options are for the portable kernel, which takes the same pieces if a call is not for the Gluon one."""
    heads, columns = _share_group(v, LATENT_TILE)
    rows = 32 if v.fp8 and heads <= 32 else LATENT_TILE  # see `hopper/latent/codes.py`
    return DecodeSettings(Tile(rows, heads, LATENT_TILE), None, Options(8, 1), columns, _workers(gpu, 1, columns), 1)


def one_token(v: Variant, tile: Tile) -> Tile:
    """The lowest tile of that kernel that holds a token's heads. The scales of `fp8_ds_mla` leave no room for 32."""
    return replace(tile, rows=16 if tile.heads <= 16 else 32 if tile.heads <= 32 and not v.ds_mla else LATENT_TILE)


def hopper_compact(v: Variant, gpu: Gpu) -> DecodeSettings | None:
    """As `hopper_latent`. None unless one warp's registers hold such heads, and their rows come in runs of 16."""
    if not v.compact or v.head_dim != v.value_dim or v.head_dim not in (64, 128) or v.block_size % 16:
        return None
    (heads, columns), per_processor = _share_group(v, 16), 8  # programs, at 255 registers a thread
    workers = _workers(gpu, per_processor, columns)
    return DecodeSettings(Tile(16, heads, 32), None, Options(1, 5), columns, workers, per_processor)


def _half_of_hopper(v: Variant, gpu: Gpu, tile: Tile) -> Tile:
    """As long as two programs have room for. Products of 64 rows keep a third tile each of keys and values."""
    room = gpu.shared_bytes // 2 - tile.rows * v.head_width * 2
    most = room // ((3 if tile.rows == 64 else 2) * (v.head_width + v.value_width) * 2)
    return replace(tile, keys=min(1 << (most.bit_length() - 1), 128))


def prefill(v: Variant, gpu: Gpu) -> PrefillSettings:
    """For the portable kernel. On Hopper a program takes a whole piece, which halves its reads from L2."""
    width, keys = max(v.head_width, v.value_width), _keys(v, gpu)
    if gpu.hopper and not (v.fp32 or v.latent) and width <= 256:
        if width == 256:
            return PrefillSettings(Tile(PIECE_ROWS, v.group, 32), Options(8, 5))
        if v.widens:  # unpacking needs registers
            return PrefillSettings(Tile(PIECE_ROWS, v.group, 128 if v.fp8 else 64), Options(8, 5))
        if width <= 32:  # four programs share a processor, and hide each other's starts
            return PrefillSettings(Tile(PIECE_ROWS, v.group, 64), Options(4, 2, maxnreg=128))
        return PrefillSettings(Tile(PIECE_ROWS, v.group, 64), Options(8, 3, maxnreg=128))  # two share a processor
    if gpu.hopper and not (v.fp32 or (v.fp8 and not v.latent)):  # the sums of 64 rows fill the registers of eight warps
        return PrefillSettings(Tile(64, v.group, 32), Options(8, 3))
    rows = 16 if v.fp32 else min((16384 if gpu.shared_bytes >= 128 << 10 else 8192) // width, 64)
    return PrefillSettings(Tile(rows, v.group, keys), Options(4, _stages(v, gpu, rows, keys), not v.fp32))


def hopper_tile(v: Variant, window: int | None, masked: bool) -> Tile:
    """Four tiles and the queries fill shared memory. `masked` says that a mask or a bias needs registers too.

    So do a compact cache's steps. A narrow window would leave most of a long tile hidden.
    """
    wide = v.head_dim > (128 if v.widens else 192) or v.value_dim > 128
    keys = 64 if v.compact or wide or masked or (window is not None and window <= 256) else 128
    crowded = (masked and v.value_dim > 128) or (v.compact and wide)
    return Tile(PIECE_ROWS, v.group, keys // 2 if crowded else keys)


def score(v: Variant, gpu: Gpu) -> ScoreSettings:
    """Decoding a summary is most of the work, so drafts join one pass as more columns."""
    columns = _score_columns(v, 16 if v.sparse_len > 1 and v.head_width <= 128 and gpu.hopper else 8)
    shape = _score_shape(v, gpu, columns, columns)
    # With four warps, Blackwell's products would go through tensor memory, which takes minutes to compile.
    warps = 2 if gpu.at_least(100) else 4
    room = gpu.shared_bytes // (2 * _summary_tile_bytes(v) + (12 << 10))
    per_processor = min(max(room, 1), 3) if shape.unrolled else 2
    stages = 5 if shape.unrolled else 2 if gpu.shared_bytes >= 128 << 10 else 1
    return ScoreSettings(shape, Options(warps, stages), _workers(gpu, per_processor, v.kv_heads * shape.packs))


def hopper_score(v: Variant, gpu: Gpu) -> ScoreSettings | None:
    """As `hopper_latent`. None unless a processor holds several programs, and their registers hold a row."""
    shape = _score_shape(v, gpu, _score_columns(v, 16), 16)
    per_processor = min(gpu.shared_bytes // (_summary_tile_bytes(v) + (6 << 10)), 65536 // (128 * shape.registers))
    if v.head_width not in (64, 128) or per_processor < 2:
        return None
    return ScoreSettings(shape, score(v, gpu).options, _workers(gpu, per_processor, v.kv_heads * shape.packs))


def _score_columns(v: Variant, most: int) -> int:
    return min(max(triton.next_power_of_2(v.group * v.sparse_len), 4), most)


def _score_shape(v: Variant, gpu: Gpu, narrow: int, wide: int) -> ScoreShape:
    width = max(v.head_width, 32)
    unrolled = v.summary_rows <= 10 and 2 * _summary_tile_bytes(v) + 16 * wide * width + (8 << 10) <= gpu.shared_bytes
    return ScoreShape(narrow, wide, triton.cdiv(v.group * v.sparse_len, wide), width, gpu.hopper, unrolled)


def _summary_tile_bytes(v: Variant) -> int:
    return SCORE_TILE * v.summary_rows * max(v.head_width, 32)


def _share_group(v: Variant, most: int) -> tuple[int, int]:
    """Each program's query heads, if a tile holds so many. Then the programs of a worker."""
    packs = triton.cdiv(v.group, most)
    return triton.cdiv(v.group, packs), v.kv_heads * packs


def _workers(gpu: Gpu, per_processor: int, programs: int) -> int:
    """As many as the GPU holds at once, if each is so many programs."""
    return max(gpu.processors * per_processor // programs, 1)


def _row_bytes(v: Variant) -> int:
    return (max(v.head_width, v.value_width) + v.tail_width) * (4 if v.fp32 else 2)


def _keys(v: Variant, gpu: Gpu) -> int:
    tile_bytes = (16 << 10) if gpu.shared_bytes >= 96 << 10 else (8 << 10)
    return min(max(1 << ((tile_bytes // _row_bytes(v)).bit_length() - 1), 16), 32 if v.fp32 else 64)


def _stages(v: Variant, gpu: Gpu, rows: int, keys: int) -> int:
    """Triton gives half of the stages after the first to page ids, so five stages hold two tiles."""
    return 5 if _fits(v, gpu, rows, keys) else 1


def _fits(v: Variant, gpu: Gpu, rows: int, keys: int) -> bool:
    """Whether shared memory holds the queries, two tiles each of keys and values, and some scratch."""
    return (rows + (2 if v.latent else 4) * keys) * _row_bytes(v) + (16 << 10) <= gpu.shared_bytes
