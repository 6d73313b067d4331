"""Tensor and pipeline parallelism, which vLLM does by giving each worker some heads or some layers."""

import dataclasses

import pytest
import torch

from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec
from tests.integrations import models
from tests.integrations.vllm.harness import assert_matches, engine, generate
from tests.support.harness import DEVICE, GPU


@pytest.mark.parametrize("shards", [2, 4])  # four is more than the KV heads, which vLLM then repeats
def test_head_shards_give_the_unsharded_result(provider, shards):
    torch.manual_seed(0)
    spec = AttentionSpec(8, 2, 32, torch.float32)
    q, k, v = (torch.randn(26, heads, 32, device=DEVICE) for heads in (8, 2, 2))
    sinks, slopes = torch.rand(2, 8, device=DEVICE)

    def run(q_heads, kv_heads):
        part = dataclasses.replace(spec, num_q_heads=len(sinks[q_heads]), num_kv_heads=k[:, kv_heads].shape[1])
        backend = AttentionBackend(part, num_layers=1, num_pages=4, device=DEVICE, provider=provider)
        plan = backend.plan(AttentionMetadata([0, 25, 26], [25, 1], [[3, 1], [2]]))
        options = {"sinks": sinks[q_heads], "alibi_slopes": slopes[q_heads]}
        return backend.forward(0, q[:, q_heads], k[:, kv_heads], v[:, kv_heads], plan, **options)

    size = 8 // shards
    parts = [run(slice(first, first + size), slice(first // 4, first // 4 + 1)) for first in range(0, 8, size)]
    torch.testing.assert_close(torch.cat(parts, 1), run(slice(None), slice(None)))


@pytest.mark.skipif(GPU and torch.cuda.device_count() < 2, reason="needs two GPUs, or none")
@pytest.mark.parametrize("way", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_workers(saved, way):
    model = saved("granite_swa")
    with engine(model.name_or_path, distributed_executor_backend="mp", **{way: 2}) as llm:
        assert_matches(model, generate(llm, models.prompts(60, 7), 5))
