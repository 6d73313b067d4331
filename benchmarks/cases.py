"""The scoreboard's cases, and the tensors that every contestant is given for one."""

import math
import random
from dataclasses import dataclass
from itertools import accumulate

import torch

from kvattn import AttentionMetadata

Q_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 16  # Llama-3-8B
DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Case:
    name: str
    requests: list[tuple[int, int]]  # (new tokens, keys)
    kv_dtype: torch.dtype = DTYPE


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
    Case("decode fp8 64x4k", [(1, 4096)] * 64, torch.float8_e4m3fn),
    Case("verify 32x4k q4", [(4, 4096)] * 32),
    Case("prefill 16x1k", [(1024, 1024)] * 16),
    Case("prefill 4x4k", [(4096, 4096)] * 4),
    Case("prefill 1x16k", [(16384, 16384)]),
    Case("chunk 2k of 32k", [(2048, 32768)]),
    Case("mixed 1k of 8k + 127x4k", [(1, 4096)] * 127 + [(1024, 8192)]),
]


class Workload:
    """Random data in shuffled pages, in enough layers that the L2 cache cannot hold them."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.q_lens, self.kv_lens = map(list, zip(*case.requests, strict=True))
        self.query_start = [0, *accumulate(self.q_lens)]
        self.page_counts = [-(-length // PAGE_SIZE) for length in self.kv_lens]
        self.page_ids = torch.randperm(sum(self.page_counts), dtype=torch.int32, device="cuda")
        self.table = torch.nn.utils.rnn.pad_sequence(self.page_ids.split(self.page_counts), batch_first=True)
        self.q = torch.randn(self.query_start[-1], Q_HEADS, HEAD_DIM, dtype=DTYPE, device="cuda")
        shape = (2, len(self.page_ids), PAGE_SIZE, KV_HEADS, HEAD_DIM)
        count = min(max(math.ceil(5e8 / (math.prod(shape) * case.kv_dtype.itemsize)), 4), 32)
        self.layers = [torch.randn(shape, dtype=DTYPE, device="cuda").to(case.kv_dtype).unbind() for _ in range(count)]

    @property
    def decodes_only(self) -> bool:
        return max(self.q_lens) == 1

    def host_metadata(self) -> AttentionMetadata:
        return AttentionMetadata(torch.tensor(self.query_start), torch.tensor(self.kv_lens), self.table.cpu())

    def error(self, out: torch.Tensor) -> float:
        """Layer 0's worst relative error against float32, among 16 tokens spread through the batch."""
        rows = sorted({round(step * (len(self.q) - 1) / 15) for step in range(16)})
        wanted = torch.stack([self._row(row) for row in rows])
        misses = (out.view_as(self.q)[rows].float() - wanted).norm(dim=(1, 2))
        return float((misses / wanted.norm(dim=(1, 2))).max())

    def _row(self, row: int) -> torch.Tensor:
        request = next(index for index, end in enumerate(self.query_start[1:]) if row < end)
        visible = self.kv_lens[request] - (self.query_start[request + 1] - 1 - row)
        k, v = (pages[self.table[request].long()].flatten(0, 1)[:visible].float() for pages in self.layers[0])
        scores = torch.einsum("hgd,khd->hgk", self.q[row].float().view(KV_HEADS, -1, HEAD_DIM), k)
        return torch.einsum("hgk,khd->hgd", (scores * HEAD_DIM**-0.5).softmax(-1), v).flatten(0, 1)
