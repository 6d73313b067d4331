"""Time attention to the compact formats, beside the dense peers on the same tokens in bfloat16."""

import copy
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks import contest
from benchmarks.cases import CASES, Case, Workload
from benchmarks.contest import Contest
from benchmarks.contestants import PEERS, compact_backend, device_metadata, missing, static_plan

FORMATS = ("int8", "k6v4")


def against_bf16(case: Case, kv_format: str) -> Contest:
    """Our error is against float32 attention to what the cache holds, so it leaves out the format's own loss."""
    work = Workload(case)
    backend = compact_backend(work, kv_format)
    plan = backend.plan(device_metadata(work), out=static_plan(backend, work))
    stored, shape = copy.copy(work), work.layers[0][0].shape
    stored.layers = [[x.view(shape) for x in backend.cache.read(0, torch.arange(shape[0] * shape[1]))]]
    peers = {name: partial(peer, work) for name, peer in PEERS.items() if not missing(name)}
    ours = partial(backend.attend, q=work.q, plan=plan)
    return Contest(f"{kv_format}: {case.name}", len(work.layers), ours, peers, work.error, {"kvattn": stored.error})


def _table(*names: str) -> Iterator[Contest]:
    return (against_bf16(case, kv_format) for kv_format in FORMATS for case in CASES if case.name in names)


TABLES = {
    "decode": partial(_table, "decode 64x4k", "decode 8x32k"),
    "prefill": partial(_table, "prefill 4x4k", "chunk 2k of 32k"),
}

if __name__ == "__main__":
    contest.main("compact", __doc__, TABLES)
