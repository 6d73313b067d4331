"""What an operator reads in vLLM's log."""

import logging
import re
from types import SimpleNamespace

import pytest
import torch

from kvattn.integrations import savings
from kvattn.integrations.vllm import logs
from tests.integrations import models
from tests.integrations.vllm.harness import OPTIONS, engine, generate
from tests.support.harness import GPU

SUMMARY = {"summary_budget": 64, "summary_local_window": 16, "summary_dense_below": 0}


@pytest.fixture
def lines(caplog, monkeypatch):
    """vLLM's loggers keep to themselves, and its first engine resets them."""
    monkeypatch.setattr(logs, "_log", logging.getLogger(__name__))
    logs._fall_back.cache_clear()
    with caplog.at_level(logging.INFO, __name__):
        yield lambda text: [record.getMessage() for record in caplog.records if text in record.getMessage()]
    logs.savings.cache_clear()


def test_a_fallback_is_logged_once_and_savings_after_each_period(saved, monkeypatch, lines):
    """The model has a windowed layer and a full one, and float32 is not for the Hopper kernel."""
    eager = OPTIONS["compilation_config"] | {"cudagraph_mode": "NONE"}
    with engine(saved("gemma2").name_or_path, SUMMARY, max_num_batched_tokens=256, compilation_config=eager) as llm:
        logs.savings.cache_clear()
        monkeypatch.setattr(savings, "time", SimpleNamespace(monotonic=lambda: 0.0))
        generate(llm, models.prompts(255), 2)  # a prompt of 255 keys, and a decode that reads 64 of 256
        assert not lines("saved")
        monkeypatch.setattr(savings, "time", SimpleNamespace(monotonic=lambda: 60.0))
        generate(llm, models.prompts(1), 1)
        if GPU:  # the totals reach the host after that step
            torch.cuda.synchronize()
            generate(llm, models.prompts(1), 1)

    assert len(lines("kvattn serves 1 layers")) == 2
    (fallback,) = lines("slower kernel than its hopper one")
    assert re.search("float32|sm_90" if GPU else "needs a GPU", fallback)
    (line,) = lines("summaries saved")
    shared, saved_keys, missed = map(float, re.findall(r"([\d.]+)%", line))
    assert (shared, saved_keys) == (0, round(100 * (256 - 64) / (255 + 256), 1))
    assert 0 < missed < 100
