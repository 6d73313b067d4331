"""The real SGLang engine on a CPU, against transformers' eager attention."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest
import sglang
import torch
import transformers
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.models.gemma3_mm import Gemma3ForConditionalGeneration

from kvattn.integrations.sglang.layer import check_model, spec_of
from tests.integrations import models
from tests.integrations.sglang import graph_hooks, saved_keys

OPTIONS = {
    "attention_backend": "kvattn",
    "device": "cpu",
    "host": "127.0.0.1",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "context_length": 512,
    "max_total_tokens": 2048,
    "max_running_requests": 4,
    "chunked_prefill_size": 48,
    "page_size": 16,
    "watchdog_timeout": 900,
}


def _answer(folder, batches, options):
    engine = sglang.Engine(model_path=folder, **OPTIONS | options)
    try:
        sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        rounds = [engine.generate(input_ids=batch, sampling_params=sampling, return_logprob=True) for batch in batches]
        return [result for results in rounds for result in results]
    finally:
        engine.shutdown()


def answer(folder, *batches, **options):
    """From a process of its own, since SGLang kills the one that started it if its scheduler fails."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_answer, folder, batches, options).result()


def assert_matches(model, prompts, results):
    for prompt, result in zip(prompts, results, strict=True):
        best = models.logprobs(model, prompt, result["output_ids"]).max(-1)
        assert len(best.indices) == 8
        assert result["output_ids"] == best.indices.tolist()
        values = torch.tensor([value for value, *_ in result["meta_info"]["output_token_logprobs"]])
        torch.testing.assert_close(values, best.values, atol=1e-3, rtol=0)


@pytest.mark.checkpoint
def test_smollm2_with_chunks_mixed_batches_and_a_prefix_hit():
    model = transformers.AutoModelForCausalLM.from_pretrained(
        models.SMOLLM2, dtype=torch.float32, attn_implementation="eager"
    )
    prefix = "Paged attention keeps keys and values in pages, so that requests can share them. " * 4
    texts = ["The capital of France is", prefix + "In short,", prefix + "The reason is"]
    prompts = transformers.AutoTokenizer.from_pretrained(models.SMOLLM2)(texts).input_ids
    results = answer(models.SMOLLM2, prompts[:2], prompts[2:], enable_mixed_chunk=True)
    assert_matches(model, prompts, results)
    assert results[2]["meta_info"]["cached_tokens"] == 64


@pytest.mark.parametrize(
    ("kind", "options", "shares"),
    [
        ("granite_swa", {"attention_backend": graph_hooks.NAME}, True),
        ("gemma2", {"page_size": 1}, True),
        ("llama", {"attention_backend": "kvattn_unshared"}, False),
    ],
    ids=["windows and sinks through the graph hooks", "windows and a cap in pages of one", "with sharing off"],
)
def test_features_and_a_prefix_that_four_requests_share(saved, capfd, kind, options, shares):
    model, (prefix, *endings) = saved(kind), models.prompts(384, 1, 2, 9, 20, seed=1)
    first, second = [*models.prompts(5, 105, 1, 40, 17), prefix], [prefix + ending for ending in endings]
    assert_matches(model, first + second, answer(model.name_or_path, first, second, **options))
    assert saved_keys.most(capfd.readouterr().err) == (3 * len(prefix) if shares else 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"is_cross_attention": True}, "cross attention"),
        ({"attn_type": AttentionType.ENCODER_ONLY}, "not causal"),
        ({"use_irope": True}, "chunked attention"),
        ({"logit_cap": 30.0, "logit_capping_method": "clip"}, "other than tanh"),
    ],
)
def test_a_layer_that_it_cannot_serve_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        spec_of(RadixAttention(4, 64, 0.125, 2, 0, **options), torch.bfloat16, torch.bfloat16)


def test_the_fp8_of_an_mi300_is_refused():
    with pytest.raises(ValueError, match=r"a cache in torch\.float8_e4m3fnuz"):
        spec_of(RadixAttention(4, 64, 0.125, 2, 0), torch.bfloat16, torch.float8_e4m3fnuz)


def test_gemma_3_is_refused_only_if_it_may_be_sent_images(tmp_path):
    models.gemma3_with_images().save_pretrained(tmp_path)
    model = object.__new__(Gemma3ForConditionalGeneration)  # its constructor needs a running engine
    torch.nn.Module.__init__(model)
    check_model(model, ModelConfig(str(tmp_path)))
    with pytest.raises(ValueError, match="attend both ways"):
        check_model(model, ModelConfig(str(tmp_path), enable_multimodal=True))


def test_the_transformers_fallback_stops_the_engine_as_it_starts(saved, capfd):
    with pytest.raises((BrokenProcessPool, RuntimeError)):
        answer(saved("llama").name_or_path, model_impl="transformers")
    assert "kvattn cannot serve SGLang's transformers fallback" in capfd.readouterr().err
