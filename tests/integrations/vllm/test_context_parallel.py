"""Decode context parallelism: in two workers, and with exact values on ranks that are threads."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from vllm.config import VllmConfig

from kvattn import AttentionBackend, AttentionSpec
from kvattn.integrations.vllm import context_parallel
from kvattn.integrations.vllm.steps import LayerCall
from tests.integrations import models
from tests.integrations.vllm import cpu_join
from tests.integrations.vllm.harness import CHUNK, DECODE_GRAPHS, assert_matches, engine, generate, step_of
from tests.support.harness import DEVICE, GPU


@pytest.mark.skipif(GPU and torch.cuda.device_count() < 2, reason="needs two GPUs, or none")
def test_two_workers_each_hold_half_of_the_tokens(saved):
    """Prompts are chunked beside decodes, one leaves a rank with no key, and the last hits the prefix cache."""
    model, prompts = saved("llama", num_key_value_heads=1), models.prompts(1, CHUNK + 3)
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "distributed_executor_backend": "mp"}
    with engine(
        model.name_or_path, worker_extension_cls=f"{cpu_join.__name__}.Extension", **ranks, **DECODE_GRAPHS
    ) as llm:
        results = generate(llm, prompts, 4) + generate(llm, [prompts[1][:35]], 1)
    assert results[-1].num_cached_tokens == 2 * 16  # a page on each rank
    assert_matches(model, results)


class Rank:
    """The collectives that vLLM's join uses, among threads. One runs at a time, as Triton's interpreter needs."""

    def __init__(self, rank, shared):
        self.rank_in_group, self.world_size, self._shared = rank, shared.barrier.parties, shared

    def _exchange(self, tensor):
        self._shared.tensors[self.rank_in_group] = tensor.clone()
        self._shared.turn.release()
        self._shared.barrier.wait(60)
        tensors = [self._shared.tensors[rank] for rank in range(self.world_size)]
        self._shared.barrier.wait(60)
        self._shared.turn.acquire(timeout=60)
        return tensors

    def all_gather(self, tensor, dim):
        return torch.cat(self._exchange(tensor), dim)

    def reduce_scatter(self, tensor, dim):
        return sum(self._exchange(tensor)).chunk(self.world_size, dim)[self.rank_in_group]


def attend(monkeypatch, ranks, values, new, decode_len, interleave=1):
    """One request with q = 0, and a head on each rank. Returns each rank's rows, and its own part of them."""
    monkeypatch.setattr(context_parallel, "max_decode_query_len", lambda _: decode_len)
    config, spec = VllmConfig(), AttentionSpec(ranks, 1, 16, torch.float32)
    config.parallel_config.cp_kv_cache_interleave_size = interleave
    shared = SimpleNamespace(barrier=threading.Barrier(ranks), turn=threading.Lock(), tensors={})
    v = torch.tensor(values, dtype=torch.float32, device=DEVICE)[:, None, None].repeat(1, 1, 16)

    def run(rank):
        with shared.turn:
            backend = AttentionBackend(spec, num_layers=1, num_pages=33, device=DEVICE)
            own = v[torch.arange(len(v)) // interleave % ranks == rank]
            backend.write(0, own, own, slot_mapping=range(16, 16 + len(own)))
            planner = context_parallel.ShardPlanner([backend], config, 512, Rank(rank, shared))
            step, q = planner.plan(step_of([(len(v) - new, new)])), torch.zeros_like(v[-new:])
            call = LayerCall(backend, backend.cache, q, v[-new:], v[-new:], torch.empty_like(q), None, None)
            step.attend(call)
            part, lse = backend.attend(0, q.repeat(1, ranks, 1), step.plans[backend], return_lse=True)
            joined_lse = step.ranks.attend(call, step.plans[backend])[1]
            rows = {"out": call.out[..., 0], "lse": joined_lse, "part": part[..., 0], "keys": lse.exp()}
            return SimpleNamespace(**{name: x[:, 0].tolist() for name, x in rows.items()})

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, range(ranks)))


def test_ranks_with_no_key_add_nothing(monkeypatch):
    ranks = attend(monkeypatch, 4, [2, 4], new=1, decode_len=1)
    assert [(rank.part, rank.keys) for rank in ranks] == [([2], [1]), ([4], [1]), ([0], [0]), ([0], [0])]
    for rank in ranks:
        assert rank.out + rank.lse == pytest.approx([3, math.log(2)])


def test_drafts_see_only_the_earlier_keys_of_each_rank(monkeypatch):
    ranks = attend(monkeypatch, 2, range(6), new=3, decode_len=3)
    assert [rank.keys for rank in ranks] == [pytest.approx([2, 3, 3]), pytest.approx([2, 2, 3])]
    assert [rank.out for rank in ranks] == [pytest.approx([1.5, 2, 2.5])] * 2


@pytest.mark.parametrize("decode_len", [1, 3])
@pytest.mark.parametrize("interleave", [1, 2])
def test_a_chunk_and_drafts_count_each_key_once_however_keys_are_dealt(monkeypatch, decode_len, interleave):
    ranks = attend(monkeypatch, 2, [1, 2, 4, 8, 16, 32], 3, decode_len, interleave)
    assert [rank.out for rank in ranks] == [pytest.approx([15 / 4, 31 / 5, 63 / 6])] * 2
