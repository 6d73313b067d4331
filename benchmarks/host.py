"""Time the host's side of planning and of an eager call, beside FlashAttention-3 and FlashInfer."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks import contestants, report
from benchmarks.cases import CASES, DTYPE, HEAD_DIM, KV_HEADS, PAGE_SIZE, Q_HEADS, Workload
from kvattn import AttentionBackend, AttentionSpec

_SHAPE = (Q_HEADS, KV_HEADS, HEAD_DIM)


def microseconds(calls: dict[str, Callable[[], object]], rounds: int = 30, burst: int = 8) -> dict[str, float]:
    """The median of short bursts on an idle card, so that no call waits for room in the queue."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(burst):
                call()
            times[name].append((time.perf_counter() - start) / burst * 1e6)
    return {name: statistics.median(own) for name, own in times.items()}


def calls_for(work: Workload) -> dict[str, Callable[[], object]]:
    backend = AttentionBackend.unbound(AttentionSpec(*_SHAPE, DTYPE), page_size=PAGE_SIZE, device="cuda")
    step = contestants.device_metadata(work)
    lengths = {"query_start": step.query_start.cpu(), "kv_lens": step.kv_lens.cpu()}  # as FlashInfer is given its own
    calls: dict[str, Callable[[], object]] = {
        "`plan`, device metadata": partial(backend.plan, step),
        "`plan`, lengths on the host": partial(backend.plan, dataclasses.replace(step, **lengths)),
        "`plan`, all on the host, checked by value": partial(backend.plan, work.host_metadata()),
        "`attend`": partial(contestants.kvattn(work), 0),
    }
    if not contestants.missing("fa3"):
        calls["FA3's plan"] = partial(contestants.flash_attention_3_plan, work, step)
        calls["FA3's call"] = partial(contestants.flash_attention_3(work), 0)
    if not contestants.missing("fi-fa2"):
        from flashinfer import BatchDecodeWithPagedKVCacheWrapper, BatchPrefillWithPagedKVCacheWrapper

        lists, workspace = contestants.page_lists(work), contestants.workspace()
        if work.decodes_only:
            plan = BatchDecodeWithPagedKVCacheWrapper(workspace, backend="fa2").plan
        else:
            plan = BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa2").plan
            plan = partial(plan, step.query_start.cpu(), causal=True)
        calls["FlashInfer's plan"] = partial(plan, *lists, *_SHAPE, PAGE_SIZE, q_data_type=DTYPE)
    return calls


if __name__ == "__main__":
    report.need_gpu()
    cases = [case for case in CASES if case.name.startswith(("decode 64x4k", "mixed"))]
    columns = [microseconds(calls_for(Workload(case))) for case in cases]
    rows = [[name, *(f"{column[name]:.0f}" for column in columns)] for name in columns[0]]
    print(f"{report.setting()}\n\n{report.markdown(['Host time, µs', *(case.name for case in cases)], rows)}")
