"""Rebuilds the summaries of the blocks that a write touched. `kvattn.cache.summaries.encode` is its twin."""

from dataclasses import replace
from functools import cache

import torch
import triton
import triton.language as tl

from kvattn import summary
from kvattn.kernels.runtime.gpu import Gpu
from kvattn.kernels.runtime.launch import Options, launch
from kvattn.kernels.runtime.overlap import await_inputs, read_early, start_next
from kvattn.kernels.runtime.variant import Variant
from kvattn.kernels.runtime.views import Pages, slot_starts
from kvattn.kernels.schedule import records
from kvattn.kernels.schedule.records import Schedule, header
from kvattn.kernels.summary.views import Summaries, summary_starts
from kvattn.kernels.tiles import formats, fp8

_SPAN = tl.constexpr(16)  # the most slots that one program looks at
_STEP, _LEAST_STEP, _MOST_STEP = map(tl.constexpr, (summary.STEP, *summary.STEP_RANGE))


def build(
    gpu: Gpu, v: Variant, slots: torch.Tensor, keys: Pages, summaries: Summaries, schedule: Schedule | None
) -> None:
    """`schedule` is that of the write just before, if it had one."""
    tokens = slots.shape[0]
    span = 1 if tokens <= 512 else _SPAN.value  # in a batch of decodes, every slot is in a block of its own
    channels, options, fp8s = _settings(v)
    grid = (-(-tokens // span), v.kv_heads, -(-v.summary_width // channels))
    # Told nothing of alignment, Triton gives each thread one channel, and so needs no shuffles to reduce it.
    keys, summaries = keys._replace(aligned=False), summaries._replace(aligned=False)
    launch(_build, gpu, grid, options, slots, tokens, span, keys, summaries, schedule, v, *fp8s)


@cache
def _settings(v: Variant) -> tuple[int, Options, tuple[Variant, Variant]]:
    channels = v.head_width if v.compact else min(v.head_width, 128)
    options = Options(num_warps=max(channels // 32, 1), enable_fp_fusion=False)
    return channels, options, (replace(v, fp8="e4m3"), replace(v, fp8="e5m2"))


@triton.jit
def _build(
    slots: tl.tensor,
    tokens: int,
    span: int,
    keys: Pages,
    summaries: Summaries,
    schedule: Schedule,
    V: tl.constexpr,
    CENTRE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    start_next(V.overlap)
    read_early(V.overlap)
    # Slots that a plan derives are appended, so a block can wait for its last: until then it is in the local window.
    appended = False if schedule is None else header(schedule, records.HAS_SLOTS) == 0
    await_inputs(V.overlap)
    token = tl.program_id(0) * span + tl.arange(0, _SPAN)
    own = tl.arange(0, _SPAN) < span
    slot = tl.load(slots + token, own & (token < tokens), other=-1)
    following = tl.load(slots + token + 1, own & (token + 1 < tokens), other=-1)
    blocks = slot // V.block_size
    leaves = (following < 0) | (following // V.block_size != blocks)
    due = tl.where(appended, slot % V.block_size == V.block_size - 1, leaves)
    blocks = tl.where(due & (slot >= 0) & (slot // V.page_size < keys.count), blocks, -1).to(tl.int32)

    block = tl.max(blocks)
    while block >= 0:
        _summarise(keys, summaries, block, V, CENTRE, STEP)
        block = tl.max(tl.where(blocks < block, blocks, -1))


@triton.jit
def _summarise(
    keys: Pages, summaries: Summaries, block: tl.tensor, V: tl.constexpr, CENTRE: tl.constexpr, STEP: tl.constexpr
) -> None:
    CHANNELS: tl.constexpr = min(V.head_width, 128) if V.compact is None else V.head_width
    TOKENS: tl.constexpr = max(triton.next_power_of_2(V.block_size), 4)
    PER_PAGE: tl.constexpr = V.page_size // V.block_size
    page, head = block // PER_PAGE, tl.program_id(1)
    token, channel = tl.arange(0, TOKENS)[:, None], tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    live = token < V.block_size
    starts = slot_starts(keys, page, block % PER_PAGE * V.block_size + token, head)
    k = formats.read_keys(keys, starts, live, head, channel, V)

    low, high = tl.min(tl.where(live, k, float("inf")), 0), tl.max(tl.where(live, k, float("-inf")), 0)
    centre = fp8.narrow((low + high) / 2, E4M3=True)
    offsets = tl.where(live, k - fp8.widen(centre, CENTRE).to(tl.float32)[None, :], 0.0)
    step = fp8.narrow(tl.minimum(tl.maximum(tl.max(tl.abs(offsets), 0) * _STEP, _LEAST_STEP), _MOST_STEP), E4M3=False)
    far = tl.abs(offsets) > 2.5 * fp8.widen(step, STEP).to(tl.float32)[None, :]
    bits = (tl.where(offsets < 0, 0x80, 0) | tl.where(far, 0x08, 0)) >> token % 4

    codes = tl.sum(tl.reshape(bits, [TOKENS // 4, 4, CHANNELS]), 1)
    at, inside = summary_starts(summaries, page, block, head, V) + channel, channel < V.summary_width
    row = 2 + tl.arange(0, TOKENS // 4)[:, None]
    tl.store(at, centre, inside)
    tl.store(at + V.summary_width, step, inside)
    tl.store(at[None, :] + row * V.summary_width, codes.to(tl.uint8), inside[None, :] & (row < V.summary_rows))
