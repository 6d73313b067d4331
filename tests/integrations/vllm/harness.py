"""Starts the real vLLM on kvattn, and compares its answers with transformers'."""

import contextlib
import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import tokenizers
import torch
from transformers import AutoConfig, PreTrainedTokenizerFast
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.v1.attention.backend import CommonAttentionMetadata

from tests.integrations import models
from tests.support.harness import DEVICE, GPU

# Of a log-probability, between two float32 implementations of one model.
TOLERANCE = 1e-3
CHUNK = 48

OPTIONS = {
    "attention_backend": "CUSTOM",
    "dtype": "float32",
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": CHUNK,
    "block_size": 16,
    "kv_cache_memory_bytes": 16 << 20,
    "gpu_memory_utilization": 0.05,
    "skip_tokenizer_init": True,
    "disable_log_stats": False,
    "kernel_config": {"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
    # On a GPU, every step then replays a graph.
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL" if GPU else "NONE", "custom_ops": ["none"]},
}
DECODE_GRAPHS = {"compilation_config": OPTIONS["compilation_config"] | {"cudagraph_mode": "FULL_DECODE_ONLY"}}
DECODE_GRAPHS = DECODE_GRAPHS if GPU else {}


@contextlib.contextmanager
def engine(folder, kvattn=None, base=OPTIONS, also=(), **options):
    # vLLM would start another interpreter to inspect a model class that it has not imported.
    for name in (*AutoConfig.from_pretrained(folder).architectures, *also):
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    llm, options = None, base | ({"additional_config": {"kvattn": kvattn}} if kvattn else {}) | options
    # vLLM collects garbage ten times to measure a GPU's memory, which on a CPU is half of the time of a test.
    with contextlib.nullcontext() if GPU else mock.patch.object(gc, "collect"):
        try:
            yield (llm := LLM(folder, **options))
        finally:
            if llm:
                llm.llm_engine.engine_core.shutdown()
            del llm
            cleanup_dist_env_and_memory()
    gc.collect()


def in_a_new_process(function, *arguments):
    """For an engine that changes torch for good, or has to before CUDA starts."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def save_with_tokenizer(model, folder):
    """vLLM wants a tokenizer for pooling and for images, even if it is given token ids. Returns the options."""
    words = tokenizers.models.WordLevel({str(id): id for id in range(model.config.get_text_config().vocab_size)}, "0")
    for part in (model, PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))):
        part.save_pretrained(folder)
    return {"folder": str(folder), "skip_tokenizer_init": False}


def greedy(tokens):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0, detokenize=False)


def generate(llm, prompts, tokens=8, **options):
    prompts = [prompt if isinstance(prompt, dict) else {"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(prompts, greedy(tokens), use_tqdm=False, **options)


def chosen(result):
    """The answer's tokens, and the log-probability that vLLM gave each."""
    answer = result.outputs[0]
    values = [top[token].logprob for token, top in zip(answer.token_ids, answer.logprobs, strict=True)]
    return list(answer.token_ids), torch.tensor(values)


def errors(model, result):
    """How far each of vLLM's log-probabilities is from the model's."""
    tokens, values = chosen(result)
    return (models.logprobs(model, result.prompt_token_ids, tokens)[range(len(tokens)), tokens] - values).abs()


def assert_matches(model, results):
    """vLLM gave the model's greedy tokens, with the model's log-probabilities."""
    assert results
    for result in results:
        tokens, values = chosen(result)
        best = models.logprobs(model, result.prompt_token_ids, tokens).max(-1)
        assert tokens == best.indices.tolist()
        torch.testing.assert_close(values, best.values, atol=TOLERANCE, rtol=0)


def counter(llm, name):
    (metric,) = (metric for metric in llm.get_metrics() if metric.name == f"vllm:{name}")
    return metric.value


def layers(llm):
    """The attention layers of an engine that runs in this process."""
    return list(llm.llm_engine.vllm_config.compilation_config.static_forward_context.values())


def builders(llm):
    """The target's metadata builder for each layer's name."""
    groups = llm.llm_engine.model_executor.driver_worker.model_runner.attn_groups
    return {name: each.get_metadata_builder() for group in groups for each in group for name in each.layer_names}


def step_of(requests, host_starts=None):
    """A step of requests given as (cached tokens, new tokens). Each has 32 pages of 16 tokens to itself."""
    cached, new = torch.tensor(requests, dtype=torch.int32).T
    starts = torch.nn.functional.pad(new.cumsum(0, dtype=torch.int32), (1, 0))
    host_starts = starts.clone() if host_starts is None else torch.tensor(host_starts, dtype=torch.int32)
    table = torch.arange(1, 1 + 32 * len(requests), dtype=torch.int32).view(-1, 32)
    slots = [16 * table[row, 0] + first + torch.arange(count) for row, (first, count) in enumerate(requests)]
    return CommonAttentionMetadata(
        query_start_loc=starts.to(DEVICE),
        query_start_loc_cpu=host_starts,
        seq_lens=(cached + new).to(DEVICE),
        seq_lens_cpu_upper_bound=cached + new,
        num_reqs=len(requests),
        num_actual_tokens=int(starts[-1]),
        max_query_len=int(host_starts.diff().max()),
        max_seq_len=int((cached + new).max()),
        block_table_tensor=table.to(DEVICE),
        slot_mapping=torch.cat(slots).to(DEVICE),
    )
