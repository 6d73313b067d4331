"""The real SGLang engine on a CPU, against transformers' eager attention."""

import re
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import transformers
from sglang.srt.layers.radix_attention import RadixAttention

from kvattn.integrations.sglang import settings
from kvattn.integrations.sglang.layer import spec_of
from kvattn.integrations.sglang.settings import Settings
from tests.integrations import models
from tests.integrations.sglang import graph_hooks, saved_keys
from tests.integrations.sglang.harness import answer, assert_matches, assert_refused
from tests.integrations.sglang.plugins import hurry_the_log_line


@pytest.mark.checkpoint
def test_smollm2_with_chunks_mixed_batches_and_a_prefix_hit():
    model = transformers.AutoModelForCausalLM.from_pretrained(
        models.SMOLLM2, dtype=torch.float32, attn_implementation="eager"
    )
    prefix = "Paged attention keeps keys and values in pages, so that requests can share them. " * 4
    texts = ["The capital of France is", prefix + "In short,", prefix + "The reason is"]
    prompts = transformers.AutoTokenizer.from_pretrained(models.SMOLLM2)(texts).input_ids
    results = answer(models.downloaded(models.SMOLLM2), prompts[:2], prompts[2:], enable_mixed_chunk=True, forks=False)
    assert_matches(model, prompts, results)
    assert results[2]["meta_info"]["cached_tokens"] == 64


@pytest.mark.parametrize(
    ("kind", "options", "hooks", "shares"),
    [
        ("granite_swa", {}, True, True),
        ("gemma2", {"page_size": 1}, False, True),
        ("llama", {"attention_backend": "kvattn_unshared"}, False, False),
    ],
    ids=["windows and sinks through the graph hooks", "windows and a cap in pages of one", "with sharing off"],
)
def test_features_and_a_prefix_that_four_requests_share(saved, capfd, kind, options, hooks, shares):
    model, (prefix, *endings) = saved(kind), models.prompts(384, 1, 2, 9, 20, seed=1)
    first, second = [*models.prompts(5, 105, 1, 40, 17), prefix], [prefix + ending for ending in endings]
    plugins = [saved_keys.install, hurry_the_log_line, *[graph_hooks.install] * hooks]
    results = answer(model.name_or_path, first, second, plugins=plugins, log_level="info", **options)
    assert_matches(model, first + second, results)
    errors = capfd.readouterr().err
    assert saved_keys.most(errors) == (3 * len(prefix) if shares else 0)
    most = max(map(float, re.findall(r"kvattn: shared prefixes saved ([\d.]+)% of the keys", errors)))
    assert 60 < most < 75 if shares else most == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"is_cross_attention": True}, "cross attention"),
        ({"window_anchor_at_start": True}, "anchored at the start"),
        ({"logit_cap": 30.0, "logit_capping_method": "clip"}, "other than tanh"),
    ],
)
def test_a_layer_that_it_cannot_serve_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        spec_of(RadixAttention(4, 64, 0.125, 2, 0, **options), Settings(torch.bfloat16, torch.bfloat16))


def with_an_indexer():
    settings.is_deepseek_dsa = lambda _: True


def on_one_of_two_ranks():
    settings.get_parallel = lambda: SimpleNamespace(dcp_enabled=True)


def with_diffusion():
    settings.get_exec = lambda: Mock(**{"dllm.dllm_algorithm": "LowConfidence"})


@pytest.mark.parametrize(
    ("pretence", "message"),
    [
        (with_an_indexer, "sparse latent attention"),
        (on_one_of_two_ranks, "context parallelism"),
        (with_diffusion, "diffusion"),
    ],
)
def test_an_engine_that_it_cannot_serve_is_refused(saved, capfd, pretence, message):
    """SGLang starts none of these on a CPU, so a Llama's worker is told that it is one."""
    assert_refused(capfd, f"kvattn cannot serve {message}", saved("llama").name_or_path, plugins=[pretence])


def test_the_fp8_of_an_mi300_is_refused():
    with pytest.raises(ValueError, match=r"a cache in torch\.float8_e4m3fnuz"):
        spec_of(RadixAttention(4, 64, 0.125, 2, 0), Settings(torch.bfloat16, torch.float8_e4m3fnuz))


def test_the_transformers_fallback_stops_the_engine_as_it_starts(saved, capfd):
    message = "kvattn cannot serve SGLang's transformers fallback"
    assert_refused(capfd, message, saved("llama").name_or_path, model_impl="transformers")
