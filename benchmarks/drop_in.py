"""Time the write kernel, `kvattn.ops` and the FlashInfer layer, each beside what it replaces, and check each pair."""

import argparse
import importlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple
from unittest import mock

import torch

import kvattn.compat.flashinfer as compat
from benchmarks import contestants, report
from benchmarks.cases import CASES, DEVICE, DTYPE, HEAD_DIM, KV_HEADS, PAGE_SIZE, Q_HEADS, Workload
from benchmarks.compact import FORMATS
from benchmarks.timing import microseconds_per_layer
from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, Rotary, ops

Run = Callable[[int], object]

THETA = 5e5
ROUNDS = 41  # enough that the median falls after the clocks have settled under a prefill
WORST_DIFFERENCE = 2e-2  # fla rounds its keys at every chunk. Past this, the two sides computed different things.


class Match(NamedTuple):
    """Our function and its peers, each from a layer to a tensor that all should agree on."""

    name: str
    ours: Run
    peers: dict[str, Run]
    layers: int
    moved: int = 0  # bytes read and written, where the peer is the card's bandwidth


def randn(*shape: int, dtype: torch.dtype = DTYPE) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def int32(values: object) -> torch.Tensor:
    return torch.as_tensor(values, dtype=torch.int32, device=DEVICE)


def cos_sin_table(positions: int) -> torch.Tensor:
    angles = torch.arange(positions).double()[:, None] * THETA ** -(torch.arange(0, HEAD_DIM, 2).double() / HEAD_DIM)
    return torch.cat([angles.cos(), angles.sin()], 1).float().to(DEVICE)


def rotary_and_write(requests: int, q_len: int, kv_format: str | None = None) -> Match:
    """The first kernel of `forward`, against FlashInfer's two. No public call launches ours alone with q.

    FlashInfer's cache is in bfloat16, whatever ours is.
    """
    flashinfer, kv_len, layers = importlib.import_module("flashinfer"), 1024, 32 if q_len == 1 else 8
    tokens, columns = requests * q_len, kv_len // PAGE_SIZE
    spec = AttentionSpec(Q_HEADS, KV_HEADS, HEAD_DIM, DTYPE, rotary=Rotary(THETA, kv_len))
    sizes = {"num_layers": layers, "num_pages": requests * columns, "device": DEVICE}
    backend = plain = AttentionBackend(spec, **sizes)
    if kv_format:
        backend = AttentionBackend(replace(spec, kv_format=kv_format), **sizes)
    pages, starts = int32(torch.randperm(requests * columns)), int32(range(0, tokens + 1, q_len))
    lens, table = int32([kv_len] * requests), cos_sin_table(kv_len)
    plan = backend.plan(AttentionMetadata(starts, lens, pages.view(requests, -1), max_query_len=q_len))
    rows = [[randn(tokens, heads, HEAD_DIM) for heads in (Q_HEADS, KV_HEADS, KV_HEADS)] for _ in range(layers)]
    owners, positions = compat.get_batch_indices_positions(starts, lens, tokens)
    lists = pages, int32(range(0, len(pages) + 1, columns)), int32([PAGE_SIZE] * requests)

    def ours(layer: int) -> object:
        q, *kv = rows[layer]
        return backend._provider.prepare(plan._step, plan._work, backend.cache._layer(layer), q, tuple(kv))

    def theirs(rotate: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]) -> Run:
        def run(layer: int) -> object:
            (q, k), stored = rotate(*rows[layer][:2]), (plain.cache.key(layer), plain.cache.value(layer))
            flashinfer.append_paged_kv_cache(
                k.view(tokens, -1, HEAD_DIM), rows[layer][2], owners, positions, stored, *lists
            )
            return q

        return run

    peers = {
        "FlashInfer": theirs(lambda q, k: flashinfer.apply_rope_pos_ids(q, k, positions, rope_theta=THETA)),
        "FlashInfer, with a table": theirs(
            lambda q, k: flashinfer.apply_rope_with_cos_sin_cache(
                positions, q.flatten(1), k.flatten(1), HEAD_DIM, table
            )
        ),
    }
    name = f"Rotary and {kv_format or 'cache'} write, {tokens:,} token{'s' * (tokens > 1)}"
    return Match(name, ours, peers, layers)


def writes() -> Iterator[Match]:
    yield from (rotary_and_write(*shape) for shape in ((1, 1), (64, 1), (8, 1024)))


def compact_writes() -> Iterator[Match]:
    yield from (rotary_and_write(*shape, kv_format) for kv_format in FORMATS for shape in ((64, 1), (8, 1024)))


def bandwidth() -> Iterator[Match]:
    tokens, layers = 8192, 8
    new, caches = randn(layers, 2, tokens, KV_HEADS, HEAD_DIM), randn(layers, 2, 1024, PAGE_SIZE, KV_HEADS, HEAD_DIM)
    slots = (
        (torch.randperm(1024)[: tokens // PAGE_SIZE, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten().to(DEVICE)
    )

    def store(layer: int) -> None:
        ops.reshape_and_cache_flash(*new[layer], *caches[layer], slots, "auto", 1.0, 1.0)

    yield Match("`reshape_and_cache_flash`, 8,192 tokens", store, {}, layers, 2 * new[0].nbytes)
    q, k = (randn(layers, 2, tokens, heads * HEAD_DIM) for heads in (Q_HEADS, KV_HEADS))
    table, positions = cos_sin_table(tokens), torch.arange(tokens, device=DEVICE)

    def rotate(layer: int) -> None:
        ops.rotary_embedding_neox(q[layer, 1], k[layer, 1], positions, q[layer, 0], k[layer, 0], table)

    yield Match("`rotary_embedding_neox`, 8,192 tokens", rotate, {}, layers, q[0].nbytes + k[0].nbytes)


def wrapped(name: str, kind: str) -> Match:
    work = Workload(next(case for case in CASES if case.name == name))
    scratch, lists, sizes = torch.empty(0, device=DEVICE), contestants.page_lists(work), (Q_HEADS, KV_HEADS, HEAD_DIM)
    caches: list[tuple[object, ...]] = [(layer,) for layer in work.layers]
    if kind == "paged prefill":
        wrapper = compat.BatchPrefillWithPagedKVCacheWrapper(scratch)
        wrapper.plan(work.query_start, *lists, *sizes, PAGE_SIZE, causal=True, q_data_type=DTYPE)
    elif kind == "ragged prefill":  # its cases fill their last pages
        wrapper = compat.BatchPrefillWithRaggedKVCacheWrapper(scratch)
        wrapper.plan(work.query_start, [0, *accumulate(work.kv_lens)], *sizes, causal=True, q_data_type=DTYPE)
        caches = [tuple(pages[work.page_ids].flatten(0, 1) for pages in layer) for layer in work.layers]
    else:
        buffers = (int32(x).clone() for x in lists)
        wrapper = compat.BatchDecodeWithPagedKVCacheWrapper(scratch, "NHD", kind != "decode", False, *buffers)
        wrapper.plan(*lists, *sizes, PAGE_SIZE, q_data_type=DTYPE)
    peers = {"`attend`": contestants.kvattn(work)}
    return Match(f"Wrapper for {kind}: {name}", lambda layer: wrapper.run(work.q, *caches[layer]), peers, len(caches))


def wrappers() -> Iterator[Match]:
    for kind, names in {
        "decode": ("decode 1x4k", "decode 64x4k"),
        "graph decode": ("decode 16x1k", "decode skewed 64"),
        "paged prefill": ("verify 32x4k q4", "prefill 16x1k", "mixed 1k of 8k + 127x4k"),
        "ragged prefill": ("prefill 16x1k", "prefill 4x4k"),
    }.items():
        yield from (wrapped(name, kind) for name in names)


def single_prefill(tokens: int) -> Match:
    rows = [[randn(tokens, heads, HEAD_DIM) for heads in (Q_HEADS, KV_HEADS, KV_HEADS)] for _ in range(4)]
    ours, theirs = (
        lambda layer, library=library: library.single_prefill_with_kv_cache(*rows[layer], causal=True)
        for library in (ops, importlib.import_module("flashinfer"))
    )
    return Match(f"`single_prefill_with_kv_cache`, {tokens:,} tokens", ours, {"FlashInfer": theirs}, len(rows))


def single() -> Iterator[Match]:
    yield from map(single_prefill, (4096, 16384))


def one_gather(requests: int) -> Match:
    length, layers = 32768, 16 // requests + 2
    caches = randn(layers, 2, requests, KV_HEADS, length, HEAD_DIM)
    selected = torch.randint(length // 16, (requests, 1, 128), device=DEVICE)
    sizes = {"raw_block_size": 16, "local_window_tokens": 256, "local_alignment_tokens": None}
    workspaces: list[dict[str, torch.Tensor]] = [{}, {}]

    def ours(layer: int, workspace: dict[str, torch.Tensor] = workspaces[0]) -> object:
        return ops.fused_summary_decode_gather(*caches[layer], selected, **sizes, workspace=workspace)[1]

    def in_torch(layer: int) -> object:
        with mock.patch("kvattn.ops.route.gpu_for", lambda _: None):
            return ours(layer, workspaces[1])

    name = f"`fused_summary_decode_gather`, 128 blocks of {requests}x32k"
    return Match(name, ours, {"its torch path": in_torch}, layers)


def gather() -> Iterator[Match]:
    yield from map(one_gather, (1, 8))


def one_path_cache(tokens: int, heads: int, dim: int, w_dtype: torch.dtype) -> Match:
    theirs = importlib.import_module("fla.ops.path_attn.prepare_k_cache").prepare_k_cache_fn
    w = torch.nn.functional.normalize(randn(tokens // 64, heads, 64, dim, dtype=torch.float32), dim=3)
    scaled = w * 2 * torch.rand_like(w[..., :1])
    w2 = torch.linalg.solve_triangular((scaled @ w.mT).tril(-1), scaled, upper=False, unitriangular=True)
    w1, w2 = (x.transpose(1, 2).reshape(1, tokens, heads, dim).to(w_dtype).contiguous() for x in (w, w2))
    given = randn(1, tokens, heads, dim), w1, w2, None, 64, True
    name = f"`prepare_k_cache_fn`, {tokens:,} tokens, {heads} x {dim}, w in {str(w_dtype).removeprefix('torch.')}"
    return Match(name, lambda _: ops.prepare_k_cache_fn(*given), {"fla": lambda _: theirs(*given)}, 1)


def path_cache() -> Iterator[Match]:
    for shape in ((8, 128), (32, 64)):
        yield from (one_path_cache(tokens, *shape, DTYPE) for tokens in (4096, 32768))
    yield one_path_cache(4096, 32, 64, torch.float32)


GROUPS = {group.__name__: group for group in (writes, compact_writes, bandwidth, wrappers, single, gather, path_cache)}


@cache
def bytes_per_microsecond() -> float:
    """Of a large copy, counting what is read and what is written. In a graph, a kernel can beat the copy engine."""
    source, target = randn(2, 1 << 29)
    copies = {"engine": lambda _: target.copy_(source), "kernel": lambda _: torch.neg(source, out=target)}
    return 2 * source.nbytes / min(microseconds_per_layer(copies, 1).values())


def measure(match: Match) -> list[str]:
    for name, peer in match.peers.items():
        ours, theirs = (run(0).float().flatten() for run in (match.ours, peer))
        if not (difference := (ours - theirs).norm() / theirs.norm()) <= WORST_DIFFERENCE:
            sys.exit(f"error: {match.name} differs from {name} by {difference:.1e}")
    times = microseconds_per_layer({"ours": match.ours} | match.peers, match.layers, ROUNDS)
    ours = times.pop("ours")
    if match.moved:
        times[f"a copy at {bytes_per_microsecond() / 1e6:.2f} TB/s"] = match.moved / bytes_per_microsecond()
    best = min(times, key=times.__getitem__)
    return [match.name, f"{ours:.2f}", best, f"{times[best]:.2f}", f"{times[best] / ours:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drop_in", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    groups = parser.parse_args().groups
    report.need_gpu()
    torch.manual_seed(0)
    rows = []
    for group in groups:
        try:
            rows += map(measure, GROUPS[group]())
        except ModuleNotFoundError as error:
            print(f"skipping {group}: {error}")
    print(f"{report.setting()}\n\n{report.markdown(['Case', 'kvattn, µs', 'Peer', 'Peer, µs', 'Ratio'], rows)}")


if __name__ == "__main__":
    main()
