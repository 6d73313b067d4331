"""Time `ops.pick_keys` beside DeepGEMM's scores followed by each of vLLM's top-k kernels.

The peer is not timed while it plans, or while it gathers a prompt's keys out of their pages.
"""

import importlib
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks import contest
from benchmarks.cases import DEVICE, DTYPE, EqualRequests, layers_for
from benchmarks.contest import Contest
from benchmarks.contestants import Run, device_metadata, static_plan
from kvattn import AttentionBackend, AttentionSpec, ops

HEADS, DIM, PAGE_SIZE = 64, 128, 64  # DeepSeek V3.2
FP8, K = torch.float8_e4m3fn, 1024


class Indexed(EqualRequests):
    """In vLLM's pages: the keys in fp8, and then a float32 scale for each."""

    def __init__(self, requests: int, keys: int, new: int, count: int) -> None:
        super().__init__(requests, keys, new, PAGE_SIZE)
        self.count, self.new = count, new
        self.q = torch.randn(requests * new, HEADS, DIM, device=DEVICE).to(FP8)
        self.weights = torch.randn(requests * new, HEADS, device=DEVICE) * (HEADS * DIM) ** -0.5
        shape = layers_for(requests * new * keys * (DIM + 4)), self.table.numel(), PAGE_SIZE * (DIM + 4)
        self.pages = torch.empty(shape, dtype=torch.uint8, device=DEVICE)
        codes, scales = self.pages.split(PAGE_SIZE * DIM, 2)
        self.keys, self.scales = codes.view(FP8).unflatten(2, (PAGE_SIZE, DIM)), scales.view(torch.float32)
        self.keys.copy_(torch.randn(self.keys.shape, dtype=DTYPE, device=DEVICE))
        self.scales.uniform_(0.5, 1.5)

    def gathered(self, layer: int, table: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """These pages' keys and scales, end to end."""
        pages = table.flatten()
        return self.keys[layer].view(torch.uint8)[pages].view(FP8).flatten(0, 1), self.scales[layer, pages].flatten()

    def error(self, picks: torch.Tensor) -> float:
        """How far the last token's worst pick scores below the true cut, as a share of the largest score."""
        keys, scales = self.gathered(0, self.table[-1])
        scores = self.weights[-1] @ (self.q[-1].float() @ keys.float().T).relu() * scales
        own = picks[-1].unique().long()
        if len(own) < self.count or own[0] < 0 or own[-1] >= len(scores):
            return 1.0
        return float((scores.topk(self.count).values[-1] - scores[own].min()) / scores.abs().max())


def kvattn(work: Indexed) -> Run:
    spec = AttentionSpec(16, 1, 576, DTYPE, value_dim=512, latent=True, scale=1.0)  # only its plan is used
    backend = AttentionBackend.unbound(spec, page_size=PAGE_SIZE, device=DEVICE)
    plan = backend.plan(device_metadata(work), out=static_plan(backend, work))
    return lambda layer: ops.pick_keys(
        work.q, work.weights, work.keys[layer], plan, work.count, key_scales=work.scales[layer]
    )


def _deep_gemm_scores(work: Indexed) -> Run:
    deep_gemm, keys = importlib.import_module("vllm.third_party.deep_gemm"), work.kv_lens[0]
    deep_gemm.set_pdl(True)
    if work.new > 1:
        layers = [work.gathered(layer, work.table) for layer in range(len(work.pages))]
        begins = (torch.arange(len(work.q), device=DEVICE) // work.new * keys).int()
        rest = work.weights, begins, begins + work.ends, keys
        return lambda layer: deep_gemm.fp8_fp4_mqa_logits((work.q, None), layers[layer], *rest)
    lens, layers = work.ends[:, None], work.pages.unflatten(2, (PAGE_SIZE, 1, DIM + 4))
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lens, PAGE_SIZE, deep_gemm.get_num_sms())
    rest = work.weights, lens, work.table, schedule, keys
    return lambda layer: deep_gemm.fp8_fp4_paged_mqa_logits((work.q[:, None], None), layers[layer], *rest)


def deep_gemm(work: Indexed, top_k: str) -> Run | None:
    tokens, count = len(work.q), work.count
    if top_k == "cooperative" and tokens > 64:
        return None
    importlib.import_module("vllm._C_stable_libtorch")
    kernels, score = torch.ops._C, _deep_gemm_scores(work)
    picks, begins = work.ends.new_full((tokens, count), -1), torch.zeros_like(work.ends)
    scratch = torch.zeros(1 << 20, dtype=torch.uint8, device=DEVICE)

    def run(layer: int) -> torch.Tensor:
        scores = score(layer)
        if top_k != "per-row":
            getattr(kernels, f"{top_k}_topk")(scores, work.ends, picks, scratch, count, work.kv_lens[0])
        elif work.new > 1:
            kernels.top_k_per_row_prefill(scores, begins, work.ends, picks, tokens, *scores.stride(), count)
        else:
            kernels.top_k_per_row_decode(scores, 1, work.ends[:, None], picks, tokens, *scores.stride(), count)
        return picks

    return run


def row(requests: int, keys: int, new: int = 1, count: int = 2 * K) -> Contest:
    work = Indexed(requests, keys, new, count)
    peers = {f"deepgemm + {name}": partial(deep_gemm, work, name) for name in ("per-row", "persistent", "cooperative")}
    return Contest(str(work), len(work.pages), kvattn(work), peers, work.error)


def picks() -> Iterator[Contest]:
    return (row(*sizes) for sizes in ((64, 32 * K), (8, 128 * K), (1, 32 * K, 4 * K)))


if __name__ == "__main__":
    contest.main("indexer", __doc__, {"picks": picks})
