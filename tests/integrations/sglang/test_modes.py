"""The engine's modes: an fp8 cache, deterministic inference, and two workers."""

import copy
import itertools
import sys

import pytest
import torch
from sglang.srt.layers.radix_attention import RadixAttention
from transformers.models.deepseek_v3 import modeling_deepseek_v3
from transformers.models.llama import modeling_llama

from kvattn.integrations.sglang.backend import KvattnBackend
from kvattn.integrations.sglang.layer import spec_of
from kvattn.integrations.sglang.settings import Settings
from tests.integrations import models
from tests.integrations.sglang.harness import answer, assert_matches, expected_logprobs, generate, logprobs
from tests.integrations.sglang.latent_models import MODELS
from tests.integrations.sglang.plugins import replace_backend

SCALES = [(0.02, 0.7), (0.03, 0.11)]  # each layer's, for keys and for values


def rounded(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def round_heads(model, monkeypatch):
    def attend(module, q, k, v, *others, attend=modeling_llama.eager_attention_forward, **options):
        return attend(module, q, *map(rounded, (k, v), SCALES[module.layer_idx]), *others, **options)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attend)


def round_latents(model, monkeypatch):
    """The key's scale serves the whole row."""
    for layer, (scale, _) in zip(model.model.layers, SCALES, strict=True):
        layer.self_attn.kv_a_layernorm.register_forward_hook(lambda *call, scale=scale: rounded(call[2], scale))
    scales = itertools.cycle(SCALES)

    def rotate(*arguments, rotate=modeling_deepseek_v3.apply_rotary_pos_emb_interleave):
        q, k = rotate(*arguments)
        return q, rounded(k, next(scales)[0])

    monkeypatch.setattr(modeling_deepseek_v3, "apply_rotary_pos_emb_interleave", rotate)


def with_an_fp8_pool():
    """On a CPU, SGLang makes one only for its own backend. So ours is handed one, and scales as a checkpoint has."""

    def create(runner, share_prefixes):
        runner, pool, fp8 = copy.copy(runner), runner.token_to_kv_pool, torch.float8_e4m3fn
        sizes = (pool.kv_lora_rank, pool.qk_rope_head_dim) if runner.use_mla_backend else (pool.head_num, pool.head_dim)
        runner.token_to_kv_pool = type(pool)(pool.size, pool.page_size, fp8, *sizes, pool.layer_num, "cpu", False)
        runner.kv_cache_dtype = fp8
        for layer in runner.model.modules():
            if isinstance(layer, RadixAttention):
                layer.k_scale_float, layer.v_scale_float = SCALES[layer.layer_id]
                layer.k_scale, layer.v_scale = torch.tensor(SCALES[layer.layer_id])
        return KvattnBackend(runner, share_prefixes)

    replace_backend(create)


@pytest.mark.parametrize(("kind", "round_keys"), [("llama", round_heads), ("deepseek_v3", round_latents)])
def test_an_fp8_cache_gives_attention_over_keys_rounded_at_each_layers_scales(saved, monkeypatch, kind, round_keys):
    model, prompts = saved(kind, **MODELS.get(kind, {})), models.prompts(5, 60, 22)
    results = answer(model.name_or_path, prompts, plugins=[with_an_fp8_pool])
    plain = expected_logprobs(model, prompts, results)
    round_keys(model, monkeypatch)
    expected = expected_logprobs(model, prompts, results)
    # The two can round a borderline value differently, so they are compared by the error that rounding explains.
    assert (torch.cat([logprobs(result) for result in results]) - expected).norm() < (plain - expected).norm() / 10


def exact_products():
    """In place of SGLang's batch-invariant products, which need a GPU. Rounding from float64 hides a sum's order."""
    from sglang.srt import batch_invariant_ops

    def in_float64(function):
        def call(*tensors, out=None):
            if sys._getframe(1).f_globals["__name__"].startswith("kvattn."):  # whose order is under test
                return function(*tensors, out=out)
            result = function(*(x if x is None else x.double() for x in tensors)).to(tensors[0].dtype)
            return result if out is None else out.copy_(result)

        return call

    def enable():
        torch.nn.functional.linear = in_float64(torch.nn.functional.linear)
        torch.matmul, torch.bmm = in_float64(torch.matmul), in_float64(torch.bmm)

    batch_invariant_ops.enable_batch_invariant_mode = enable


def forget_the_first(engine, batches):
    first = generate(engine, batches[:1])
    engine.flush_cache()
    return first + generate(engine, batches[1:])


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_a_deterministic_answer_has_the_same_bits_alone_among_others_and_from_the_cache(saved, kind):
    model, (other, prompt, short) = saved(kind, **MODELS.get(kind, {})), models.prompts(21, 55, 1)
    prompts = [prompt, other, prompt, short, prompt]  # behind the other, it is cut in other places
    options = {"enable_deterministic_inference": True, "plugins": [exact_products]}
    results = answer(model.name_or_path, prompts[:1], prompts[1:4], prompts[4:], use=forget_the_first, **options)
    assert_matches(model, prompts, results)
    assert [result["meta_info"]["cached_tokens"] for result in results[::2]] == [0, 0, 48]
    assert len({tuple(logprobs(result).tolist()) for result in results[::2]}) == 1


def test_deterministic_inference_asks_for_bits_that_do_not_depend_on_where_a_prompt_is_cut():
    """On a CPU, the test above passes without it too. Only the one in test_gpu.py can tell."""
    settings = Settings(torch.bfloat16, torch.bfloat16, deterministic=True)
    assert spec_of(RadixAttention(4, 64, 0.125, 2, 0), settings).step_invariant


def test_two_workers_each_take_half_of_the_heads(saved):
    model, prompts = saved("gemma2"), models.prompts(5, 60, 22)
    environment = {"SGLANG_CPU_OMP_THREADS_BIND": "0|0", "SGLANG_NCCL_SO_PATH": "none"}  # so that they talk by gloo
    results = answer(model.name_or_path, prompts, tp_size=2, sleep_on_idle=True, environment=environment)
    assert_matches(model, prompts, results)
