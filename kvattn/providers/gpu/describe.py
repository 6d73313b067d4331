"""Reads a schedule back from the device, for `Plan.stats` and `Plan.explain`."""

import torch

from kvattn.kernels.schedule import records
from kvattn.planning.stats import PlanStats
from kvattn.planning.step import Step
from kvattn.providers.base import describe_sharing
from kvattn.providers.gpu.planner import GpuWork, Planner


def counts(work: GpuWork) -> torch.Tensor:
    return work.space.schedule.data[records.KEYS_NEEDED.value : records.KEYS_READ.value + 2].view(torch.int64)


def step(planner: Planner, planned: Step, work: GpuWork) -> list[str]:
    words, policy = work.space.schedule.data[: records.HEADER_WORDS.value].tolist(), work.mode.policy
    tokens, lives, longs = (words[at] for at in (records.TOKENS, records.LIVE_COUNT, records.LONG_COUNT))
    pieces, programs, chains = (words[at] for at in (records.LONG_PIECES, records.PROGRAMS, records.CHAINS))
    merged, most, groups = (words[at] for at in (records.TOKEN_COUNT, records.MOST_PARTS, records.GROUPS))
    if words[records.BROKEN]:
        return ["query_start is out of order or past its bounds, so every row is NaN"]
    launches = planner.launches(planned, work, max(tokens, 1))
    spare = "launched with nothing to do, since the host cannot tell"
    prefill = spare if launches.long_pieces else f"not launched, since no query is over {policy.short_len} tokens"
    if longs:
        prefill = f"{longs} requests of over {policy.short_len} new tokens, in {pieces} pieces"
        if programs < policy.processors:
            prefill += f", on {programs} of {policy.processors} processors beside decode"
    decode = spare if launches.decode else "not launched, since every query is long"
    if chains:
        decode = f"{lives - longs} requests, dealt to {min(chains, policy.workers)} of {policy.workers} workers"
    merge = "launched only to fill any padding" if launches.merge else "not launched, since no row can be in parts"
    if merged:
        merge = f"{merged} tokens, in up to {most} parts each"
    sharing = describe_sharing(planner.spec, groups, PlanStats(*counts(work).tolist()))
    return [f"prefill: {prefill}", f"decode: {decode}", f"merge: {merge}", sharing]
