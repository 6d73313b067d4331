"""A real checkpoint, offline and behind `vllm serve`."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
import torch
import transformers

from tests.integrations import models
from tests.integrations.vllm.harness import OPTIONS, assert_matches, engine, generate

pytestmark = pytest.mark.checkpoint

PREFIX = "Paged attention keeps keys and values in pages, so that requests can share them. " * 4
TOPICS = ["rain", "the sea", "a cat", "Paris", "tea", "chess", "a train", "the moon"]


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(
        models.SMOLLM2, dtype=torch.float32, attn_implementation="eager"
    )


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(models.SMOLLM2)


def test_offline_with_chunks_mixed_batches_and_a_prefix_hit(model, tokenizer):
    first = tokenizer(["The capital of France is", PREFIX + "In short,"]).input_ids
    with engine(models.downloaded(models.SMOLLM2), kv_cache_memory_bytes=64 << 20) as llm:
        results = generate(llm, first, 10)
        results += generate(llm, [tokenizer.encode(PREFIX + "The reason is")], 4)
    assert_matches(model, results)
    assert "Paris" in tokenizer.decode(results[0].outputs[0].token_ids)
    assert results[2].num_cached_tokens == 64


def test_summary_decode_finds_a_passkey(tokenizer):
    filler = "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again. "
    text = f"{filler * 15}The pass key is 58213. Remember it. 58213 is the pass key. {filler * 27}"
    prompt = tokenizer.encode(f"{text}What is the pass key? The pass key is")
    assert len(prompt) > 1024
    sizes = {"max_model_len": 2048, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 128 << 20}
    with engine(models.downloaded(models.SMOLLM2), {"summary_budget": 192, "summary_dense_below": 0}, **sizes) as llm:
        (result,) = generate(llm, [prompt], 7)
    assert "58213" in tokenizer.decode(result.outputs[0].token_ids)


@contextlib.contextmanager
def server(log):
    """Yields a function that makes requests of `vllm serve`, which has its engine in a process of its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        Path(sys.executable).with_name("vllm"),
        "serve",
        models.downloaded(models.SMOLLM2),
        "--attention-backend",
        "CUSTOM",
    ]
    command += ["--host", "127.0.0.1", "--port", port, "--dtype", "float32", "--max-model-len", 512]
    command += ["--block-size", 16, "--max-num-seqs", 16, "--max-num-batched-tokens", 128]
    command += ["--kv-cache-memory-bytes", 128 << 20, "--kernel-config", json.dumps(OPTIONS["kernel_config"])]
    command += ["--compilation-config", json.dumps(OPTIONS["compilation_config"])]

    def call(method, path, **options):
        session = requests.Session()
        session.trust_env = False  # no proxy
        return session.request(method, f"http://127.0.0.1:{port}{path}", timeout=600, **options)

    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + 900
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            with contextlib.suppress(requests.ConnectionError):
                if call("GET", "/health").ok:
                    break
            time.sleep(1)
        yield call
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def test_sixteen_clients_of_which_one_hangs_up(model, tokenizer, tmp_path):
    prompts = tokenizer([f"{start}Let me tell you about {topic}:" for start in ("", PREFIX) for topic in TOPICS])
    endless = 400

    def client(index):
        body = {"prompt": prompts.input_ids[index], "max_tokens": 6 if index else endless, "temperature": 0}
        body |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
        tokens = []
        with call("POST", "/v1/completions", json=body, stream=True) as response:
            response.raise_for_status()
            for line in response.iter_lines(chunk_size=None):
                if line.startswith(b"data: {"):
                    tokens += json.loads(line.removeprefix(b"data: "))["choices"][0]["token_ids"]
                if not index and len(tokens) >= 2:
                    break
        return tokens

    def metric(name):
        (line,) = (line for line in call("GET", "/metrics").text.splitlines() if line.startswith(f"vllm:{name}{{"))
        return float(line.split()[-1])

    with server(tmp_path / "log") as call, ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(client, range(16)))
        deadline = time.monotonic() + 120
        while metric("num_requests_running") and time.monotonic() < deadline:
            time.sleep(0.5)
        assert metric("num_requests_running") == 0
        assert metric("generation_tokens_total") < endless
        answers.append(client(1))  # on pages that the others have given up
    assert "kvattn serves 30 layers" in (tmp_path / "log").read_text()
    assert [len(answer) for answer in answers[1:]] == [6] * 16
    for prompt, answer in zip([*prompts.input_ids, prompts.input_ids[1]], answers, strict=True):
        assert answer == models.logprobs(model, prompt, answer).argmax(-1).tolist()
