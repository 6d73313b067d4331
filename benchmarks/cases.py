"""The scoreboard's cases, and the tensors that every contestant is given for one."""

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from kvattn import AttentionMetadata

Q_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 16  # Llama-3-8B
DTYPE = torch.bfloat16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # nothing is timed on a CPU, but tests run our side there


@dataclass(frozen=True)
class Shape:
    """A model's attention, and how its cache is stored."""

    heads: tuple[int, int, int] = (Q_HEADS, KV_HEADS, HEAD_DIM)
    value_dim: int | None = None  # if it is not the keys'
    page_size: int = PAGE_SIZE
    dtype: torch.dtype = DTYPE
    fp8: bool = False
    window: int | None = None
    sinks: bool = False
    soft_cap: float | None = None
    packed: bool = False  # each key is followed by its value, as vLLM stores them

    @property
    def dims(self) -> tuple[int, int]:
        return self.heads[2], self.value_dim or self.heads[2]

    @property
    def token_bytes(self) -> int:
        return self.heads[1] * sum(self.dims) * self.kv_dtype.itemsize

    @property
    def kv_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8 else self.dtype


@dataclass(frozen=True)
class Case:
    name: str
    requests: list[tuple[int, int]]  # (new tokens, keys)
    shape: Shape = Shape()
    shared: tuple[tuple[int, int], ...] = ()  # the requests' first keys, level by level: (groups, keys)


def _skewed(count: int) -> list[tuple[int, int]]:
    lengths = random.Random(0)
    return [(1, min(max(int(lengths.lognormvariate(7.3, 1.4)), 16), 65536)) for _ in range(count)]


CASES = [
    Case("decode 1x4k", [(1, 4096)]),
    Case("decode 1x128k", [(1, 131072)]),
    Case("decode 16x1k", [(1, 1024)] * 16),
    Case("decode 8x32k", [(1, 32768)] * 8),
    Case("decode 64x4k", [(1, 4096)] * 64),
    Case("decode 256x1k", [(1, 1024)] * 256),
    Case("decode skewed 64", _skewed(64)),
    Case("decode fp8 64x4k", [(1, 4096)] * 64, Shape(fp8=True)),
    Case("verify 32x4k q4", [(4, 4096)] * 32),
    Case("prefill 16x1k", [(1024, 1024)] * 16),
    Case("prefill 4x4k", [(4096, 4096)] * 4),
    Case("prefill 1x16k", [(16384, 16384)]),
    Case("chunk 2k of 32k", [(2048, 32768)]),
    Case("mixed 1k of 8k + 127x4k", [(1, 4096)] * 127 + [(1024, 8192)]),
]

_SHAPES = {
    "28/4 x 128": Shape((28, 4, 128)),
    "64/8 x 64, window 128, sinks": Shape((64, 8, 64), window=128, sinks=True),
    "16/8 x 256, soft cap": Shape((16, 8, 256), soft_cap=50.0),
    "32/32 x 96": Shape((32, 32, 96)),
    "16/16 x 192, values of 128": Shape((16, 16, 192), value_dim=128),
    "16/2 x 256, fp8": Shape((16, 2, 256), fp8=True),
    "16/2 x 512": Shape((16, 2, 512)),
    "32/32 x 128": Shape((32, 32, 128)),
    "8/1 x 128": Shape((8, 1, 128)),
    "pages of 64": Shape(page_size=64),
    "pages of 256": Shape(page_size=256),
    "fp16": Shape(dtype=torch.float16),
    "K and V packed": Shape(packed=True),
}
OTHER_SHAPES = [
    Case(f"{work}, {name}", requests, shape)
    for work, requests in (("decode 32x8k", [(1, 8192)] * 32), ("prefill 4x4k", [(4096, 4096)] * 4))
    for name, shape in _SHAPES.items()
]
OTHER_SIZES = [
    Case("decode 3x20,000", [(1, 20_000)] * 3),
    Case("decode 20x700", [(1, 700)] * 20),
    Case("decode 100x900", [(1, 900)] * 100),
    Case("decode 512x300", [(1, 300)] * 512),
    Case("decode fp8 1x4k", [(1, 4096)], Shape(fp8=True)),
    Case("verify 8x8k q16", [(16, 8192)] * 8),
    Case("prefill 1x300", [(300, 300)]),
    Case("prefill 64x100", [(100, 100)] * 64),
    Case("prefill fp8 4x4k", [(4096, 4096)] * 4, Shape(fp8=True)),
    Case("chunk 128 of 2,000", [(128, 2000)]),
    Case("chunk 128 of 32k", [(128, 32768)]),
    Case("chunk 300 of 32k", [(300, 32768)]),
    Case("mixed 2k of 2k + 64x2k", [(1, 2048)] * 64 + [(2048, 2048)]),
    Case("mixed 512 of 512 + 32x1,000", [(1, 1000)] * 32 + [(512, 512)]),
    Case("mixed 700 of 6,000 + 90x5,000", [(1, 5000)] * 90 + [(700, 6000)]),
    Case("mixed 100 of 30,000 + 60x2,000", [(1, 2000)] * 60 + [(100, 30_000)]),
]


def _sharing(name: str, requests: int, own: int, *levels: tuple[int, int]) -> Case:
    return Case(name, [(1, own + sum(keys for _, keys in levels))] * requests, shared=levels)


SHARED_PREFIXES = [
    _sharing("64 share 16k, own 256", 64, 256, (1, 16384)),
    _sharing("256 share 4k, own 128", 256, 128, (1, 4096)),
    _sharing("8 groups of 16 share 4k, own 256", 128, 256, (8, 4096)),
    _sharing("64 share 2k, 8 groups of 8 share 8k, own 256", 64, 256, (1, 2048), (8, 8192)),
    _sharing("8 share 32k, own 1k", 8, 1024, (1, 32768)),
]
TABLES = {"scoreboard": CASES + SHARED_PREFIXES, "shapes": OTHER_SHAPES, "sizes": OTHER_SIZES}


def layers_for(layer_bytes: int) -> int:
    """Enough layers that the L2 cache cannot hold what is read of them."""
    return min(max(math.ceil(5e8 / layer_bytes), 4), 32) if DEVICE == "cuda" else 2


@functools.lru_cache(maxsize=1)
def _noise(dtype: torch.dtype, elements: int) -> torch.Tensor:
    """Drawing gigabytes takes longer than timing a case, so cases in a row cut their caches from the same."""
    return torch.randn(elements, dtype=torch.float16 if dtype.itemsize == 1 else dtype, device=DEVICE).to(dtype)


class Workload:
    """Random data in shuffled pages, in enough layers that the L2 cache cannot hold them."""

    def __init__(self, case: Case) -> None:
        self.case, self.shape = case, case.shape
        (q_heads, kv_heads, dim), page_size, dtype = case.shape.heads, case.shape.page_size, case.shape.dtype
        self.q_lens, self.kv_lens = map(list, zip(*case.requests, strict=True))
        self.query_start = [0, *accumulate(self.q_lens)]
        self.page_counts = [-(-length // page_size) for length in self.kv_lens]
        shared = [keys // page_size for _, keys in case.shared]
        own = [count - sum(shared) for count in self.page_counts]
        sizes = [groups * count for (groups, _), count in zip(case.shared, shared, strict=True)]
        *levels, tails = torch.randperm(sum(sizes) + sum(own), dtype=torch.int32, device=DEVICE).split(
            [*sizes, sum(own)]
        )
        # A block table for each level of sharing, and one for the rest.
        self.levels = [ids.view(groups, -1).clone() for ids, (groups, _) in zip(levels, case.shared, strict=True)]
        self.levels.append(torch.nn.utils.rnn.pad_sequence(tails.split(own), batch_first=True))
        self.table = torch.cat([table.repeat_interleave(len(own) // len(table), 0) for table in self.levels], 1)
        self.q = torch.randn(self.query_start[-1], q_heads, dim, dtype=dtype, device=DEVICE)
        self.sinks = torch.randn(q_heads, dtype=dtype, device=DEVICE).float() if case.shape.sinks else None

        pages, (_, value_dim) = sum(sizes) + sum(own), case.shape.dims
        seen = sum(min(keys, new + (case.shape.window or keys)) for new, keys in case.requests)
        count = layers_for(min(seen, pages * page_size) * case.shape.token_bytes)
        size = pages * page_size * kv_heads * (dim + value_dim)
        noise = _noise(case.shape.kv_dtype, max(count * size, 1 << 32 if DEVICE == "cuda" else 0))[: count * size].view(
            count, size
        )
        rows = pages, page_size, kv_heads
        self.layers = [
            layer.view(*rows, -1).split([dim, value_dim], -1)
            if case.shape.packed
            else tuple(x.view(*rows, -1) for x in layer.split([math.prod(rows) * dim, math.prod(rows) * value_dim]))
            for layer in noise
        ]

    @property
    def page_ids(self) -> torch.Tensor:
        """Every request's pages, end to end."""
        return torch.cat([row[:count] for row, count in zip(self.table, self.page_counts, strict=True)])

    @property
    def decodes_only(self) -> bool:
        return max(self.q_lens) == 1

    def host_metadata(self) -> AttentionMetadata:
        return AttentionMetadata(torch.tensor(self.query_start), torch.tensor(self.kv_lens), self.table.cpu())

    def error(self, out: torch.Tensor, spans: Sequence[tuple[int, int]] = ()) -> float:
        """Layer 0's worst relative error against float32, among 16 tokens spread through the batch."""
        rows = sorted({round(step * (len(self.q) - 1) / 15) for step in range(16)})
        wanted = torch.stack([self._row(row, spans) for row in rows])
        misses = (out.view(*self.q.shape[:2], -1)[rows].float() - wanted).norm(dim=(1, 2))
        return float((misses / wanted.norm(dim=(1, 2))).max())

    def _row(self, row: int, spans: Sequence[tuple[int, int]]) -> torch.Tensor:
        request = next(index for index, end in enumerate(self.query_start[1:]) if row < end)
        visible = self.kv_lens[request] - (self.query_start[request + 1] - 1 - row)
        seen = slice(
            max(visible - (self.shape.window or visible), 0), max([visible, *(b for a, b in spans if a < visible)])
        )
        k, v = (pages[self.table[request].long()].flatten(0, 1)[seen].float() for pages in self.layers[0])
        _, kv_heads, dim = self.shape.heads
        scores = torch.einsum("hgd,khd->hgk", self.q[row].float().view(kv_heads, -1, dim), k) * dim**-0.5
        if cap := self.shape.soft_cap:
            scores = cap * (scores / cap).tanh()
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks.view(kv_heads, -1, 1)], -1)
        return torch.einsum("hgk,khd->hgd", scores.softmax(-1)[..., : len(v)], v).flatten(0, 1)


class EqualRequests:
    """Requests of one size in shuffled pages, for a benchmark that fills those itself."""

    def __init__(self, requests: int, keys: int, new: int, page_size: int) -> None:
        self.q_lens, self.kv_lens = [new] * requests, [keys] * requests
        self.query_start = [0, *accumulate(self.q_lens)]
        arange = functools.partial(torch.arange, dtype=torch.int32, device=DEVICE)
        self.table = torch.randperm(requests * keys // page_size, dtype=torch.int32, device=DEVICE).view(requests, -1)
        self.slots = (self.table[..., None] * page_size + arange(page_size)).flatten(1)
        self.ends = arange(keys - new + 1, keys + 1).repeat(requests)  # of the keys that each token sees

    def __str__(self) -> str:
        new = self.q_lens[0]
        return f"{len(self.kv_lens)}x{self.kv_lens[0] / 1024:g}k" + f", {new:,} tokens" * (new > 1)
