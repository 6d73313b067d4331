"""Decode context parallelism: each worker holds some of a request's latents, and vLLM merges their results."""

import pytest
import torch

from kvattn.integrations.vllm.shards import Shard
from tests.integrations import models
from tests.integrations.vllm.harness import assert_matches, counter, engine, generate
from tests.integrations.vllm.latent_models import CHUNK, add_mtp_layer, paged_step, save
from tests.support.harness import GPU

TWO_RANKS = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "distributed_executor_backend": "mp"}


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    """Under tensor parallelism vLLM compiles a helper or two, which on a CPU takes a minute."""
    if not GPU:
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")


@pytest.mark.parametrize(("ranks", "run"), [(2, 1), (4, 1), (3, 4), (2, 16)])
def test_a_shard_counts_and_places_the_tokens_that_are_dealt_to_it(ranks, run):
    for rank in range(ranks):
        shard, held = Shard(rank, ranks, run), [at for at in range(70) if at // run % ranks == rank]
        assert shard.held(torch.arange(70)).tolist() == [sum(at < end for at in held) for end in range(70)]
        places = [held.index(at) if at in held else -1 for at in range(-1, 70)]
        assert shard.places(torch.arange(-1, 70)).tolist() == places


@pytest.mark.parametrize(("rank", "seen"), [(0, [2, 3, 3, 1, 0]), (1, [2, 2, 3, 0, 0])])
def test_each_draft_sees_its_ranks_share_of_the_keys_up_to_itself(rank, seen):
    """Three drafts after three cached tokens, a request of one token, and a request and a row of padding."""
    tokens = Shard(rank, 2, 1).by_token(paged_step([0, 3, 4, 4], [6, 1, 0], [[7], [8], [0]], rows=5))
    assert tokens.query_start.tolist() == [0, 1, 2, 3, 4, 5]
    assert tokens.kv_lens.tolist() == seen
    assert tokens.block_table[:4].tolist() == [[7], [7], [7], [8]]


@pytest.mark.skipif(GPU and torch.cuda.device_count() < 2, reason="needs two GPUs, or none")
def test_two_workers_serve_chunked_prompts_and_drafts(saved):
    model = save(saved, "deepseek_v3", num_nextn_predict_layers=1)
    add_mtp_layer(model)
    options = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}, "cp_kv_cache_interleave_size": 4}
    with engine(model.name_or_path, also=["DeepSeekMTPModel"], **TWO_RANKS, **options) as llm:
        assert_matches(model, generate(llm, models.prompts(60, 1, 7), 5))  # at first, a rank holds none of the second
        assert counter(llm, "spec_decode_num_draft_tokens") > 0


@pytest.mark.skipif(GPU, reason="vLLM's own indexer rounds to fp8")
def test_two_workers_serve_picked_keys(saved):
    model = save(saved, "deepseek_v32")
    with engine(model.name_or_path, **TWO_RANKS, block_size=64, max_num_batched_tokens=CHUNK) as llm:
        assert_matches(model, generate(llm, models.prompts(CHUNK + 30, 1), 3))
