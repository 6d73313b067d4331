"""FlashAttention-3 as a careful user would call it for requests that share a prefix, if told of the sharing.

Each level is one call, in which a group's queries are one request. One small kernel then merges the levels.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from benchmarks.cases import Workload
from benchmarks.timing import microseconds_per_layer

_SPLITS = (0, 1, 2, 4, 8, 16, 32)  # the most for a level, where 0 leaves it to FlashAttention
_Level = Callable[[int], tuple[torch.Tensor, torch.Tensor]]  # a layer's output, and LSE as `[heads, tokens]`


def cascade(work: Workload, streams: bool) -> Callable[[int], torch.Tensor] | None:
    """Each level gets its fastest number of splits. With `streams`, the levels run at the same time."""
    if not work.case.shared:
        return None
    levels = []
    for table in work.levels:
        tried = {str(splits): _level(work, table, splits) for splits in _SPLITS}
        times = microseconds_per_layer(tried, len(work.layers), rounds=3)
        levels.append(tried[min(times, key=times.__getitem__)])
    others = [torch.cuda.Stream() for _ in levels[1:]] if streams else []
    tokens, heads, dim = work.q.shape

    def run(layer: int) -> torch.Tensor:
        main, states = torch.cuda.current_stream(), []
        for stream in others:
            stream.wait_stream(main)
        for level, stream in zip(levels, [main, *others] if streams else [main] * len(levels), strict=True):
            with torch.cuda.stream(stream):
                states.append(level(layer))
        for stream in others:
            main.wait_stream(stream)
        out = torch.empty_like(work.q)
        _merge[tokens, heads // 8](out, *zip(*states, strict=True), tokens, heads, dim)
        return out

    return run


def _level(work: Workload, table: torch.Tensor, splits: int) -> _Level:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    (groups, pages), page_size = table.shape, work.shape.page_size
    q_len, kv_len = len(work.q) // groups, pages * page_size
    starts = torch.arange(groups + 1, dtype=torch.int32, device="cuda") * q_len
    lens = torch.full((groups,), kv_len, dtype=torch.int32, device="cuda")
    plan = get_scheduler_metadata(
        groups, q_len, kv_len, *work.shape.heads, lens, cu_seqlens_q=starts, page_size=page_size, num_splits=splits
    )
    options = {"scheduler_metadata": plan, "num_splits": splits, "return_softmax_lse": True, "fa_version": 3}
    return lambda layer: flash_attn_varlen_func(
        work.q, *work.layers[layer], q_len, starts, kv_len, seqused_k=lens, block_table=table, **options
    )


@triton.jit
def _merge(out: tl.tensor, outs: tl.tuple, lses: tl.tuple, tokens: int, HEADS: tl.constexpr, DIM: tl.constexpr) -> None:
    token, head = tl.program_id(0), tl.program_id(1) * 8 + tl.arange(0, 8)[:, None]
    at = (token * HEADS + head) * DIM + tl.arange(0, DIM)[None, :]
    merged, lse = tl.load(outs[0] + at).to(tl.float32), tl.load(lses[0] + head * tokens + token)
    for level in tl.static_range(1, len(outs)):
        other = tl.load(lses[level] + head * tokens + token)
        merged += tl.sigmoid(other - lse) * (tl.load(outs[level] + at) - merged)
        lse = tl.maximum(lse, other) + tl.log(1 + tl.exp(-tl.abs(other - lse)))
    tl.store(out + at, merged)
