"""Starts the real SGLang, and compares its answers with transformers' eager attention."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import pytest
import sglang
import torch

from tests.integrations import models
from tests.integrations.sglang.plugins import choose
from tests.support.harness import GPU

OPTIONS = {
    "attention_backend": "kvattn",
    "device": "cpu",
    "host": "127.0.0.1",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "context_length": 512,
    "max_total_tokens": 2048,
    "mem_fraction_static": 0.5,
    "max_running_requests": 4,
    "chunked_prefill_size": 48,
    "page_size": 16,
    "watchdog_timeout": 900,
}
GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
SUMMARY_VARIABLES = {
    "KVATTN_SUMMARY_BUDGET": "96",
    "KVATTN_SUMMARY_LOCAL_WINDOW": "16",
    "KVATTN_SUMMARY_DENSE_BELOW": "0",
}


def generate(engine, batches):
    """A batch is a list of prompts, or arguments of `generate`."""
    batches = [batch if isinstance(batch, dict) else {"input_ids": batch} for batch in batches]
    rounds = [engine.generate(**{"sampling_params": GREEDY, "return_logprob": True} | batch) for batch in batches]
    return [result for results in rounds for result in results]


def _serve(folder, options, environment, forks, use, arguments):
    os.environ.update(environment)
    if forks:
        multiprocessing.set_start_method("fork", force=True)
        mock.patch("multiprocessing.set_start_method").start()
    engine = sglang.Engine(model_path=folder, **OPTIONS | options)
    try:
        return use(engine, arguments)
    finally:
        engine.shutdown()


def answer(folder, *batches, use=generate, plugins=(), environment=None, forks=not GPU, **options):
    """From a process of its own, since SGLang kills the one that started it if its scheduler fails.

    SGLang spawns its processes, and each spends far longer on imports than on a test. `forks` saves that.
    """
    if forks:
        import sglang.srt.entrypoints.engine
        import sglang.srt.models.registry  # noqa: F401
    environment = choose(*plugins) | (environment or {})
    context = multiprocessing.get_context("fork" if forks else "spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, context) as pool:
        # Torch's TCP store would listen on every interface, at a port that another engine may have picked too.
        environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/store"
        return pool.submit(_serve, folder, options, environment, forks, use, batches).result()


def assert_refused(capfd, message, folder, **options):
    with pytest.raises((BrokenProcessPool, RuntimeError)):
        answer(folder, **options)
    errors = capfd.readouterr().err
    assert message in errors, errors


def logprobs(result):
    return torch.tensor([value for value, *_ in result["meta_info"]["output_token_logprobs"]])


def expected_logprobs(model, prompts, results):
    """Of the tokens that the engine chose, request after request."""
    pairs = [(prompt, result["output_ids"]) for prompt, result in zip(prompts, results, strict=True)]
    return torch.cat([models.logprobs(model, prompt, ids)[range(len(ids)), ids] for prompt, ids in pairs])


def assert_matches(model, prompts, results):
    for prompt, result in zip(prompts, results, strict=True):
        best = models.logprobs(model, prompt, result["output_ids"]).max(-1)
        assert len(best.indices) == 8
        assert result["output_ids"] == best.indices.tolist(), f"after {len(prompt)} tokens"
        torch.testing.assert_close(logprobs(result), best.values, atol=1e-3, rtol=0)
