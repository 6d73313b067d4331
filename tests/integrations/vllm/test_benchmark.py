"""The end-to-end benchmark's loads, on a small model."""

import pytest

from benchmarks import vllm_engine
from benchmarks.vllm_engine import Load
from tests.integrations import models
from tests.integrations.vllm.harness import counter, engine, layers
from tests.integrations.vllm.latent_models import counting, save


@pytest.mark.parametrize("one_step", [False, True])
def test_a_load_shares_its_groups_prefixes_and_nothing_with_an_earlier_pass(saved, monkeypatch, capsys, one_step):
    monkeypatch.setattr(vllm_engine, "VOCABULARY", models.VOCABULARY)
    with engine(saved("llama").name_or_path) as llm:
        monkeypatch.setattr(vllm_engine, "_llm", llm)
        for seed in (0, 1):
            assert vllm_engine._seconds(Load("", 2, 2, 32, 1, 8, one_step), seed) > 0
        assert (counter(llm, "prefix_cache_hits"), counter(llm, "generation_tokens")) == (2 * 2 * 32, 2 * 4 * 8)
    assert "warning: vLLM's prefix cache" not in capsys.readouterr().out


@pytest.mark.parametrize(("kind", "kv_cache_dtype"), [("llama", "k6v4"), ("deepseek_v3", "auto")])
def test_a_timed_step_attends_to_noise_in_place_of_its_prompts(saved, monkeypatch, kind, kv_cache_dtype):
    model = saved(kind, head_dim=64, pad_token_id=None) if kind == "llama" else save(saved, kind, pad_token_id=None)
    monkeypatch.setattr(vllm_engine, "VOCABULARY", models.VOCABULARY)
    options = {"kv_cache_dtype": kv_cache_dtype, "num_gpu_blocks_override": 40, "enforce_eager": True}
    with engine(model.name_or_path, **options) as llm, counting("attend") as calls:
        monkeypatch.setattr(vllm_engine, "_llm", llm)
        vllm_engine._seconds(Load("", 1, 2, 0, 100, 10, one_step=True), 0)
        assert max(rows for rows, _ in calls) == 2
        assert all(layer.kv_cache.any(-1).all() for layer in layers(llm))


def test_the_table_compares_medians_with_the_first_backends():
    lines = vllm_engine.table({"agents": {"fa3": [4, 9, 3], "kvattn": [2], "kvattn-unshared": []}}).splitlines()
    assert lines[0] == "| Load | fa3, ms | kvattn, ms | kvattn-unshared, ms | Ratio: kvattn | Ratio: kvattn-unshared |"
    assert lines[2] == "| agents: 64 share 16k, 128 new | 4000.0 | 2000.0 |  | 2.000 |  |"
