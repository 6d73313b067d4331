"""A caller's own choice of what to attend: summary decode's blocks, or picked keys."""

import numpy as np
import torch

from kvattn.common import checks
from kvattn.planning import arrays
from kvattn.planning.plan import Plan


def selected(given: object, plan: Plan) -> torch.Tensor:
    """As int32 `[requests, 1 or kv_heads, count]`. A static plan allows spare rows."""
    spec, device, step = plan._maker.spec, plan._maker.device, plan._step
    assert spec.summary is not None
    blocks = arrays.read("selected", given, ["requests", "1 or kv_heads", "count"], device)
    requests = len(step.kv_lens)
    rows, heads, _ = blocks.shape
    if rows < requests or (plan._buffers is None and rows > requests) or heads not in (1, spec.num_kv_heads):
        raise ValueError(
            f"selected must have shape [{requests}, 1 or {spec.num_kv_heads}, count], got {list(blocks.shape)}"
        )
    if blocks.host is not None:
        ends = checks.MAX_CONTEXT if step.lengths is None else -(-step.lengths.kv_lens // spec.summary.block_size)
        listed, ends = blocks.host[:requests], np.broadcast_to(ends, requests)
        if (outside := (listed < -1) | (listed >= ends[:, None, None])).any():
            request = int(np.argwhere(outside)[0, 0])
            raise ValueError(
                f"selected[{request}] must hold -1 or blocks of its request, which are below {ends[request]}, "
                f"got {listed[outside][0]}"
            )
    return blocks.on(device, torch.int32)


def picked(given: object, plan: Plan, tokens: int) -> torch.Tensor:
    """As int32 `[at least tokens, count]`. A position that its request lacks is one more that the row cannot see."""
    device, lengths = plan._maker.device, plan._step.lengths
    ids = arrays.read("picked", given, ["tokens", "count"], device)
    if ids.shape[0] < tokens:
        raise ValueError(f"picked must have a row for each of q's {tokens} tokens, got shape {list(ids.shape)}")
    checks.integer("the width of picked", ids.shape[1], 0, checks.MAX_PICKED)
    if ids.host is not None and lengths is not None:
        ends = lengths.kv_lens.repeat(lengths.q_lens)[:, None]
        ordered = np.sort(ids.host[: len(ends)])
        later = ordered[:, 1:]
        if (twice := (later == ordered[:, :-1]) & (later >= 0) & (later < ends)).any():
            raise ValueError(f"picked[{twice.any(1).argmax()}] must list a key once, got {later[twice][0]} twice")
    return ids.on(device, torch.int32)
