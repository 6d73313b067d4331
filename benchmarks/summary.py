"""Time summary decode beside the dense peers, and measure what it costs where it does not help."""

import argparse
import sys
from collections.abc import Callable

import torch

from benchmarks import report
from benchmarks.cases import DTYPE, HEAD_DIM, KV_HEADS, PAGE_SIZE, Q_HEADS, Case, Workload
from benchmarks.contestants import PEERS, Run, compact_backend, device_metadata, kvattn, missing, static_plan
from benchmarks.scoreboard import OUR_WORST_ERROR, PEER_WORST_ERROR
from benchmarks.timing import microseconds_per_layer
from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, PagedKVCache, SummaryDecode

K = 1024
LONG = [(1, 128 * K, 4096), (8, 32 * K, 2048), (8, 128 * K, 4096)]  # requests, keys, budget
SHARED = [(8, 32 * K, 2048), (8, 128 * K, 4096), (32, 128 * K, 4096)]  # each with 1k keys of its own
SHORT = [(1, 4 * K), (16, K), (64, 4 * K)]


def decodes(requests: int, keys: int, new: int = 1) -> Workload:
    return Workload(Case(f"{requests}x{keys / K:g}k", [(new, keys)] * requests))


def backend_for(work: Workload, summary: SummaryDecode | None, **options: bool) -> AttentionBackend:
    spec = AttentionSpec(Q_HEADS, KV_HEADS, HEAD_DIM, DTYPE, summary=summary, **options)
    backend = AttentionBackend.from_cache(spec, PagedKVCache.wrap(*zip(*work.layers, strict=True)))
    for layer in range(len(work.layers) if summary else 0):
        backend.refresh_summaries(layer, work.page_ids)
    return backend


def sparse(work: Workload, summary: SummaryDecode, kv_format: str | None = None, **options: bool) -> Run:
    """Also checks the output, against the torch provider's attention to the blocks that were chosen."""
    if kv_format:
        backend = compact_backend(work, kv_format, summary=summary, **options)
    else:
        backend = backend_for(work, summary, **options)
    reference = AttentionBackend.from_cache(backend.spec, backend.cache, "torch")
    plan = backend.plan(device_metadata(work), out=static_plan(backend, work))
    blocks = backend.summary_decode(0, work.q, plan, return_selection=True)[1][: len(work.q)]
    want = reference.summary_decode(0, work.q, reference.plan(work.host_metadata()), selected=blocks).float()
    if not (error := (backend.attend(0, work.q, plan) - want).norm() / want.norm()) <= OUR_WORST_ERROR:
        sys.exit(f"error: summary decode of {work.case.name} has a relative error of {error:.1e}")
    return lambda layer: backend.attend(layer, work.q, plan)


def sparse_drafts(work: Workload, budget: int) -> Run:
    """Also checks each request's last token against plain summary decode. A near tie may change a few heads' blocks."""
    new, requests = work.q_lens[0], len(work.q_lens)
    backend, plain = (
        backend_for(work, SummaryDecode(budget, max_drafts=new - 1)),
        backend_for(work, SummaryDecode(budget)),
    )
    plan, last = backend.plan(device_metadata(work), out=static_plan(backend, work)), slice(new - 1, None, new)
    alone = plain.plan(AttentionMetadata(range(requests + 1), work.kv_lens, work.table))
    want = plain.attend(0, work.q[last], alone).float()
    errors = (backend.attend(0, work.q, plan)[last] - want).norm(dim=2) / want.norm(dim=2)
    if not (error := errors.median()) <= OUR_WORST_ERROR:
        sys.exit(f"error: summary decode of {work.case.name} has a median relative error of {error:.1e}")
    return lambda layer: backend.attend(layer, work.q, plan)


def forward(work: Workload, summary: SummaryDecode | None, static_len: int | None = None, attend: bool = True) -> Run:
    backend, requests = backend_for(work, summary), len(work.kv_lens)
    static = backend.static_plan(requests, requests, static_len, max_query_len=1) if static_len else None
    plan, k = backend.plan(device_metadata(work), out=static), work.q[:, :KV_HEADS]
    if attend:
        return lambda layer: backend.forward(layer, work.q, k, k, plan)
    return lambda layer: backend.write(layer, k, k, plan)


def beside_dense_peers(work: Workload, ours: dict[str, Run]) -> tuple[dict[str, float], str]:
    """Everyone's time, and the best peer's name. Without peers, that is our own "dense"."""
    peers = {name: run for name in PEERS if not missing(name) and (run := PEERS[name](work))}
    peers = {name: run for name, run in peers.items() if work.error(run(0)) <= PEER_WORST_ERROR}
    times = microseconds_per_layer(ours | peers, len(work.layers))
    return times, min(peers, key=times.__getitem__, default="dense")


def speed() -> str:
    rows = []
    for requests, keys, budget in LONG:
        work, summary = decodes(requests, keys), SummaryDecode(budget)
        ours = {"sparse": sparse(work, summary), "dense": kvattn(work), "forward": forward(work, summary)}
        times, best = beside_dense_peers(work, ours)
        cells = [f"{times[name]:.1f}" for name in ours] + [f"{times[best]:.1f} {best}"]
        ratios = [f"{times[best] / times[name]:.2f}" for name in ("sparse", "forward")]
        rows.append([work.case.name, str(budget), *cells, *ratios])
    header = ["Summary `attend`, µs", "Dense `attend`, µs", "Summary `forward`, µs", "Best dense peer, µs"]
    return report.markdown(["Case", "Budget", *header, "Ratio", "Ratio of `forward`"], rows)


def _long_requests(new: int, make: Callable[[Workload, int], Run]) -> str:
    rows = []
    for requests, keys, budget in LONG:
        work = decodes(requests, keys, new)
        times, best = beside_dense_peers(work, {"sparse": make(work, budget), "dense": kvattn(work)})
        cells = f"{times['sparse']:.1f}", f"{times[best]:.1f} {best}", f"{times[best] / times['sparse']:.2f}"
        rows.append([work.case.name, str(budget), *cells])
    return report.markdown(["Case", "Budget", "Summary `attend`, µs", "Best dense peer in bf16, µs", "Ratio"], rows)


def drafts() -> str:
    return "With 3 drafts a request:\n\n" + _long_requests(4, sparse_drafts)


def compact() -> str:
    return "From `k6v4`:\n\n" + _long_requests(1, lambda work, budget: sparse(work, SummaryDecode(budget), "k6v4"))


def shared() -> str:
    rows = []
    for requests, keys, budget in SHARED:
        work = Workload(Case(f"{requests} share {keys // K}k", [(1, keys + K)] * requests, shared=((1, keys),)))
        runs = {
            "on": sparse(work, SummaryDecode(budget)),
            "off": sparse(work, SummaryDecode(budget), share_prefixes=False),
        }
        times = microseconds_per_layer(runs | {"dense": kvattn(work)}, len(work.layers))
        rows.append(
            [
                work.case.name,
                str(budget),
                *(f"{time:.1f}" for time in times.values()),
                f"{times['off'] / times['on']:.2f}",
            ]
        )
    header = ["Summary `attend`, µs", "With sharing off, µs", "Dense, with sharing, µs", "Ratio to sharing off"]
    return report.markdown(["Case", "Budget", *header], rows)


def crossover() -> str:
    multiples, rows = (1.5, 2, 3, 4, 6), []
    for requests, budget in ((1, 1024), (1, 4096), (1, 16384), (8, 1024), (8, 4096), (32, 1024)):
        cells = []
        for multiple in multiples:
            work = decodes(requests, int(multiple * budget))
            runs = {"dense": kvattn(work), "sparse": sparse(work, SummaryDecode(budget, dense_below=0))}
            times = microseconds_per_layer(runs, len(work.layers), rounds=9)
            cells.append(f"{times['dense'] / times['sparse']:.2f}")
        rows.append([str(requests), str(budget), *cells])
    return report.markdown(["Requests", "Budget", *(f"{multiple} budgets" for multiple in multiples)], rows)


def short() -> str:
    rows, summary = [], SummaryDecode(4096)
    for requests, keys in SHORT:
        work = decodes(requests, keys)
        runs = {"dense": forward(work, None), "known": forward(work, summary), "graph": forward(work, summary, 128 * K)}
        times = microseconds_per_layer(runs, len(work.layers))
        cells = [f"{times[name]:.1f} ({times[name] / times['dense']:.2f} x)" for name in ("known", "graph")]
        rows.append([work.case.name, f"{times['dense']:.1f}", *cells])
    return report.markdown(["Case", "Dense `forward`, µs", "Known to be short", "Static plan for 128k"], rows)


def upkeep() -> str:
    work, summary = Workload(Case("prefill", [(16 * K, 16 * K)])), SummaryDecode(4096)
    writes = {"plain": forward(work, None, attend=False), "summarised": forward(work, summary, attend=False)}
    times = microseconds_per_layer(writes | {"attention": kvattn(work)}, len(work.layers))
    extra = times["summarised"] - times["plain"]
    memory = backend_for(work, summary).spec.summary_bytes(PAGE_SIZE) / (2 * work.layers[0][0][0].nbytes)
    cells = [f"{extra:.1f}", f"{times['attention']:.0f}", f"{extra / times['attention']:.1%}", f"{memory:.1%}"]
    return report.markdown(["Summarising 16k tokens, µs", "Their attention, µs", "Time", "Memory"], [cells])


TABLES = {table.__name__: table for table in (speed, drafts, compact, shared, crossover, short, upkeep)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.summary", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(TABLES))
    names = parser.parse_args().tables
    report.need_gpu()
    torch.manual_seed(0)
    print(report.setting())
    for name in names:
        print(f"\n{TABLES[name]()}", flush=True)
