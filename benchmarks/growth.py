"""Show on a CPU that time and memory grow as the job does, at ten times the usual size. Linux only."""

import ctypes
import pickle
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.cases import DTYPE, HEAD_DIM, KV_HEADS, PAGE_SIZE, Q_HEADS
from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, PageAllocator, SummaryDecode

Job = Callable[[], object]


def plan_uneven_lists(times: int) -> Job:
    spec, pages, others = AttentionSpec(Q_HEADS, KV_HEADS, HEAD_DIM, DTYPE), 6400 * times, 256 * times
    rows = [list(range(pages)), *([pages + other] for other in range(others))]
    metadata = AttentionMetadata(range(len(rows) + 1), [len(row) * PAGE_SIZE for row in rows], rows)
    return partial(AttentionBackend.unbound(spec, page_size=PAGE_SIZE, device="cpu").plan, metadata)


def prefill_in_a_window(heads: int, usual_tokens: int, times: int) -> Job:
    spec, tokens = AttentionSpec(heads, 2, 16, DTYPE, window=16), usual_tokens * times
    backend = AttentionBackend(spec, num_layers=1, num_pages=tokens // PAGE_SIZE, device="cpu")
    q, k, v = (torch.empty(tokens, count, 16, dtype=DTYPE).normal_() for count in (heads, 2, 2))
    return partial(backend.forward, 0, q, k, v, backend.plan(PageAllocator(backend.cache).grow({0: tokens})))


def pickle_with_summaries(times: int) -> Job:
    spec = AttentionSpec(Q_HEADS, KV_HEADS, HEAD_DIM, DTYPE, summary=SummaryDecode(2048))
    return partial(pickle.dumps, AttentionBackend(spec, num_layers=4 * times, num_pages=64, device="cpu").cache)


JOBS: dict[str, Callable[[int], Job]] = {
    "Plan lists: one request of 100k tokens, and 256 of one page": plan_uneven_lists,
    "`torch` prefill, window 16: 512 tokens, 2 heads": partial(prefill_in_a_window, 2, 512),
    "`torch` prefill, window 16: 25k tokens, 32 heads": partial(prefill_in_a_window, 32, 25600),
    "Pickle a cache with summaries: 4 layers": pickle_with_summaries,
}


def milliseconds(job: Job, rounds: int = 5) -> float:
    """The best round, in this process's own time, which other work on the machine disturbs least."""
    times = []
    for _ in range(rounds):
        start, runs = time.process_time(), 0
        while (spent := time.process_time() - start) < 0.2:
            job()
            runs += 1
        times.append(1e3 * spent / runs)
    return min(times)


def peak_mebibytes(job: Job) -> float:
    """How far the job raises this process's resident memory."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _peak()
    job()
    return _peak() - before


def _peak() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(name: str) -> list[str]:
    times, peaks = [], []
    for size in (1, 10):
        job = JOBS[name](size)
        times.append(milliseconds(job))
        ctypes.CDLL(None).malloc_trim(0)  # or the job would reuse memory that is still resident
        peaks.append(peak_mebibytes(job))
    return [name, *(f"{value:.1f}" for usual, large in (times, peaks) for value in (usual, large, large / usual))]


if __name__ == "__main__":
    torch.set_num_threads(1)
    # glibc's M_MMAP_THRESHOLD moves as a program runs, which would give the two sizes different allocators.
    ctypes.CDLL(None).mallopt(-3, 1 << 17)
    header = ["Job, at its usual size", "ms", "ms at ten times", "Ratio", "MiB", "MiB at ten times", "Ratio"]
    print(report.markdown(header, [measure(name) for name in JOBS]))
