"""Reads a schedule back from the device, for `Plan.stats` and `Plan.explain`."""

import torch

from kvattn.kernels.schedule import records
from kvattn.planning.stats import PlanStats
from kvattn.planning.step import Step
from kvattn.providers.base import describe_sharing
from kvattn.providers.gpu.planner import GpuWork, Planner
from kvattn.providers.gpu.summaries import ScoringWork

_SPARE = "launched with nothing to do, since the host cannot tell"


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
    prefill = _SPARE if launches.long_pieces else f"not launched, since no query is over {policy.short_len} tokens"
    if longs:
        prefill = f"{longs} requests of over {policy.short_len} new tokens, in {pieces} pieces"
        if programs < policy.processors:
            prefill += f", on {programs} of {policy.processors} processors beside decode"
    decode = _SPARE if launches.decode else "not launched, since every query is long"
    if chains:
        decode = f"{lives - longs} requests, dealt to {min(chains, policy.workers)} of {policy.workers} workers"
    merge = "launched only to fill any padding" if launches.merge else "not launched, since no row can be in parts"
    if merged:
        merge = f"{merged} tokens, in up to {most} parts each"
    sharing = describe_sharing(planner.spec, groups, PlanStats(*counts(work).tolist()))
    lines = [f"prefill: {prefill}", f"decode: {decode}", f"merge: {merge}", sharing]
    return [*lines, _scoring(work.scoring)] if work.scoring else lines


def _scoring(work: ScoringWork) -> str:
    if not work.needed:
        return "summaries: not scored, since no request can be long enough"
    words = work.space.schedule.data[: records.HEADER_WORDS.value].tolist()
    if not words[records.CHAINS]:
        return f"summaries: scoring is {_SPARE}"
    groups = words[records.GROUPS]
    who = "1 group that shares" if groups == 1 else f"each of {groups} groups that share"
    return f"summaries: read once for {who} a prefix" if groups else "summaries: each sparse request reads its own"
