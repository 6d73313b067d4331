"""The end-to-end benchmark's loads, on a small model."""

import pytest

from benchmarks import vllm_engine
from benchmarks.vllm_engine import Load
from tests.integrations import models
from tests.integrations.vllm.harness import counter, engine


@pytest.mark.parametrize("one_step", [False, True])
def test_a_load_shares_its_groups_prefixes_and_nothing_with_an_earlier_pass(saved, monkeypatch, capsys, one_step):
    monkeypatch.setattr(vllm_engine, "VOCABULARY", models.VOCABULARY)
    with engine(saved("llama").name_or_path) as llm:
        monkeypatch.setattr(vllm_engine, "_llm", llm)
        for seed in (0, 1):
            assert vllm_engine._seconds(Load("", 2, 2, 32, 1, 4, one_step), seed) > 0
        assert (counter(llm, "prefix_cache_hits"), counter(llm, "generation_tokens")) == (2 * 2 * 32, 2 * 4 * 4)
    assert "warning: vLLM's prefix cache" not in capsys.readouterr().out


def test_the_table_compares_medians_with_the_first_backends():
    lines = vllm_engine.table({"agents": {"fa3": [4, 9, 3], "kvattn": [2], "kvattn-unshared": []}}).splitlines()
    assert lines[0] == "| Load | fa3, ms | kvattn, ms | kvattn-unshared, ms | Ratio: kvattn | Ratio: kvattn-unshared |"
    assert lines[2] == "| agents: 64 share 16k, 128 new | 4000.0 | 2000.0 |  | 2.000 |  |"
