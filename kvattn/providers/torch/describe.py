"""Reads a plan back, for `Plan.stats` and `Plan.explain`."""

import torch

from kvattn.planning.stats import PlanStats
from kvattn.planning.step import Step
from kvattn.providers.base import describe_sharing, sharing_obstacle
from kvattn.providers.torch import visibility
from kvattn.providers.torch.tokens import TorchWork, is_disordered, is_out_of_bounds
from kvattn.spec import AttentionSpec
from kvattn.summary import budget_blocks, longest_dense


def counts(spec: AttentionSpec, step: Step, work: TorchWork) -> torch.Tensor:
    served, cached = _served(work) & ~is_disordered(work), work.kv_lens - work.query_start.diff()
    needed = read = work.kv_lens - visibility.lowest(step, cached).clamp(min=0)
    if spec.summary:
        back = torch.arange(1 + spec.summary.max_drafts, device=needed.device)[:, None]
        budget, own = budget_blocks(spec.summary) * spec.summary.block_size, (work.kv_lens - back).clamp(min=0)
        by_token = own.where(own <= longest_dense(spec.summary), budget) * (back < work.query_start.diff())
        read = by_token.sum(0).where(_sparse(spec, work), needed)
    return torch.stack(
        [(needed * served).sum(), (read * served).sum() - (work.sharing.keys_saved if work.sharing else 0)]
    )


def step(spec: AttentionSpec, planned: Step, work: TorchWork, by_token: str | None, unshared: str | None) -> list[str]:
    """`by_token` is why shapes are fixed, and `unshared` why no prefix was looked for, if so."""
    if is_disordered(work):
        return ["query_start is out of order or past its bounds, so every row is NaN"]
    requests = int(_served(work).sum())
    how = f"with each row gathering as many keys as any may have, since {by_token}" if by_token else "one at a time"
    lines = [f"attention: {requests} requests in torch, {how}"]
    if spec.summary:
        lines.append(f"summary decode: {int((_served(work) & _sparse(spec, work)).sum())} of those requests")
    if unshared and not sharing_obstacle(spec):
        return [*lines, f"shared prefixes: off, since {unshared}"]
    stats = PlanStats(*counts(spec, planned, work).tolist())
    return [*lines, describe_sharing(spec, len(work.sharing.groups) if work.sharing else 0, stats)]


def _served(work: TorchWork) -> torch.Tensor:
    q_lens = work.query_start.diff()
    return (q_lens > 0) & ~is_out_of_bounds(work, q_lens, work.kv_lens)


def _sparse(spec: AttentionSpec, work: TorchWork) -> torch.Tensor:
    assert spec.summary is not None
    return (
        (work.query_start.diff() <= work.sparse_len)
        & (work.force_dense == 0)
        & (work.kv_lens > longest_dense(spec.summary))
    )
