"""Chooses the indexer's launch settings, and works through a step in turns whose scores fit in a fixed scratch."""

import functools
from typing import NamedTuple

import torch
import triton

from kvattn.common import checks
from kvattn.kernels.indexer.score import KeyScales, Operands, Scorer, _score_keys
from kvattn.kernels.indexer.select import Round, Segments, _select_keys
from kvattn.kernels.indexer.survey import Asked, Owners, Stepping, _survey_tokens
from kvattn.kernels.indexer.views import SEEKER_WORDS, TURN, Candidates, Seekers, Target, Turn
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options, launch
from kvattn.kernels.runtime.views import Matrix, Pages, Rows
from kvattn.kernels.schedule.records import Schedule

Tensor = torch.Tensor

SCRATCH_BYTES = 256 << 20
SMALL_SEGMENT, LARGE_SEGMENT = 4096, 16384  # 16 scores and 64 for each thread
_WARPS = 8
_KEYS = 64  # in a step: the rows of one warpgroup's product
_WHOLE = 64  # a row of candidates is a multiple of this, so it holds whole steps and whole vectors


class Launching(NamedTuple):
    scorer: Scorer
    options: Options
    programs: int  # of scoring: as many as the GPU holds at once
    target: Target
    widening: int  # of selection's programs. A prompt has tokens enough for every processor, and gains by fewer rounds.


@functools.cache
def settings(
    gpu: Gpu, heads: int, dim: int, page_size: int, dtypes: tuple[torch.dtype, torch.dtype], several: bool
) -> Launching | None:
    """None for what the tensor cores or one program cannot take. `dtypes` are q's and the keys'.

    `several` says that requests may have several new tokens. It changes only the speed.
    """
    target = Target(gpu.backend == "cuda", gpu.at_least(89), gpu.at_least(90))
    in_fp8 = target.native_e4m3 and dtypes == (torch.float8_e4m3fn,) * 2
    head_width, width = max(triton.next_power_of_2(heads), 16), max(triton.next_power_of_2(dim), 32)
    if torch.float32 in dtypes or head_width > 128 or width > 256 or head_width * width > 128 * 128:
        return None
    # A thread holds half a register for each column's products, and a quarter for its weight. Only Hopper's tensor
    # cores read q from shared memory, so elsewhere it takes registers too.
    columns = 128 if gpu.hopper and width <= 128 else 64
    tokens = min(max(columns // head_width, 1), 4) if several else 1
    key_bytes, q_bytes = width * dtypes[1].itemsize, width * (1 if in_fp8 else 2)
    # A page id is loaded and then its keys, so two stages put one more tile of keys in flight.
    stages = (7 if key_bytes <= 128 else 5) if target.cuda else 1
    shared = tokens * head_width * q_bytes + (stages // 2 + 1) * _KEYS * key_bytes + 2048
    light = gpu.hopper and in_fp8 and width <= 128
    resident = max(min(gpu.shared_bytes // shared, 4 if light else 2), 1)
    options = Options(num_warps=4, maxnreg=128 if light else 255)
    q_e5m2, k_e5m2 = (dtype == torch.float8_e5m2 for dtype in dtypes)
    scorer = Scorer(heads, dim, head_width, width, page_size, q_e5m2, k_e5m2, in_fp8, stages, Stepping(tokens, _KEYS))
    return Launching(scorer, options, resident * gpu.processors, target, 2 if several and target.cuda else 1)


def operands(q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor | None, table: Tensor) -> Operands:
    pages = Pages.of(keys[:, :, None], None, checks.is_aligned(keys) and keys.shape[2] * keys.itemsize % 16 == 0)
    scaled = None if scales is None else KeyScales(scales, *scales.stride())
    rows = Rows.of(q.view(torch.uint8) if q.itemsize == 1 else q)
    return Operands(rows, Matrix.of(weights), pages, scaled, Matrix.of(table))


def pick(
    gpu: Gpu, how: Launching, x: Operands, step: Schedule | Owners, limits: Tensor | None, max_kv_len: int, out: Tensor
) -> None:
    """Fill `out`, int32 `[tokens, count]`."""
    tokens, count = out.shape
    size, wide = _segment_size(how, count), Options(num_warps=_WARPS * how.widening)
    segments, widths = Segments(size, min(SMALL_SEGMENT * how.widening, size)), _widths(max_kv_len, count, size)
    row_words = widths[0] + 2 * sum(widths[1:])
    rows = min(tokens, TURN.value, SCRATCH_BYTES // (4 * row_words))
    # Each list's scores, then each one's positions, of which the first list has none.
    lists = out.new_empty(rows * row_words).split([rows * width for width in widths + widths[1:]])
    positions = lists[0], *lists[len(widths) :]
    rounds = [Candidates(lists[n].view(torch.float32), positions[n], width, True) for n, width in enumerate(widths)]
    seekers = Seekers(out.new_empty(tokens, SEEKER_WORDS.value), out.new_empty(tokens))

    found = (step, None) if isinstance(step, Schedule) else (None, step)
    arguments = *found, Asked(tokens, rows, count, max_kv_len, limits), seekers, how.scorer.step, how.target
    launch(_survey_tokens, gpu, (-(-tokens // rows), 1, 1), Options(num_warps=16), *arguments)
    for first in range(0, tokens, rows):
        turn = Turn(first, min(rows, tokens - first))
        launch(_score_keys, gpu, (how.programs, 1, 1), how.options, x, seekers, turn, rounds[0], how.scorer, how.target)
        for number, source in enumerate(rounds):
            # A plan's bound may be far above its lengths, so few programs are spent on segments that may not exist.
            grid = turn.tokens, min(-(-source.width // size), -(-8 * gpu.processors // turn.tokens)), 1
            this = Round(number, source, rounds[min(number + 1, len(rounds) - 1)], out, count)
            launch(_select_keys, gpu, grid, wide, this, seekers, turn, segments, how.target)


def _segment_size(how: Launching, count: int) -> int:
    """A round must at least halve the candidates. Large segments spill registers on AMD."""
    return LARGE_SEGMENT * how.widening if how.target.cuda else max(SMALL_SEGMENT, triton.next_power_of_2(2 * count))


def _widths(keys: int, count: int, segment: int) -> list[int]:
    """Room for a token's candidates in each round."""
    lengths = [max(keys, 1)]
    while lengths[-1] > segment:
        whole, rest = divmod(lengths[-1], segment)
        lengths.append(whole * count + min(rest, count))
    return [-(-length // _WHOLE) * _WHOLE for length in lengths]
