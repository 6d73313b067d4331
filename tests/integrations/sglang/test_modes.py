"""The engine's modes: an fp8 cache, deterministic inference, and two workers."""

import copy
import inspect

import torch
import transformers
from sglang.srt.layers.radix_attention import RadixAttention
from transformers.masking_utils import eager_mask

from kvattn.integrations.sglang.backend import KvattnBackend
from tests.integrations import models
from tests.integrations.sglang.harness import answer, assert_matches, assert_refused, expected_logprobs, logprobs
from tests.integrations.sglang.plugins import replace_backend

SCALES = [(0.02, 0.7), (0.03, 0.11)]  # each layer's, for keys and for values


def round_to_fp8(model):
    def rounding(module, q, k, v, *others, **options):
        pairs = zip((k, v), SCALES[module.layer_idx], strict=True)
        k, v = ((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale for x, scale in pairs)
        return inspect.getmodule(module).eager_attention_forward(module, q, k, v, *others, **options)

    transformers.AttentionInterface.register("fp8", rounding)
    transformers.AttentionMaskInterface.register("fp8", eager_mask)
    model.set_attn_implementation("fp8")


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


def test_an_fp8_cache_gives_attention_over_keys_rounded_at_each_layers_scales(saved):
    model, prompts = saved("llama"), models.prompts(5, 60, 22)
    results = answer(model.name_or_path, prompts, plugins=[with_an_fp8_pool])
    plain = expected_logprobs(model, prompts, results)
    round_to_fp8(model)
    rounded = expected_logprobs(model, prompts, results)
    # The two can round a borderline value differently, so they are compared by the error that rounding explains.
    assert (torch.cat([logprobs(result) for result in results]) - rounded).norm() < (plain - rounded).norm() / 10


def exact_products():
    """In place of SGLang's batch-invariant products, which need a GPU. Rounding from float64 hides a sum's order."""
    from sglang.srt import batch_invariant_ops

    def in_float64(function):
        return lambda *tensors: function(*(x if x is None else x.double() for x in tensors)).to(tensors[0].dtype)

    def enable():
        torch.nn.functional.linear = in_float64(torch.nn.functional.linear)
        torch.matmul = in_float64(torch.matmul)

    batch_invariant_ops.enable_batch_invariant_mode = enable


def test_a_deterministic_answer_has_the_same_bits_alone_and_among_others(saved):
    model, prompts = saved("llama"), models.prompts(150, 5, 300, 1)
    options = {"enable_deterministic_inference": True, "chunked_prefill_size": -1, "plugins": [exact_products]}
    alone, *together = answer(model.name_or_path, prompts[:1], prompts, **options)
    assert_matches(model, prompts, together)
    assert logprobs(alone).tolist() == logprobs(together[0]).tolist()


def test_deterministic_inference_is_refused_where_neighbours_decide_how_a_prompt_is_cut(saved, capfd):
    options = {"enable_deterministic_inference": True, "plugins": [exact_products]}
    assert_refused(capfd, "pass --chunked-prefill-size -1", saved("llama").name_or_path, **options)


def test_two_workers_each_take_half_of_the_heads(saved):
    model, prompts = saved("gemma2"), models.prompts(5, 60, 22)
    environment = {"SGLANG_CPU_OMP_THREADS_BIND": "0|0", "SGLANG_NCCL_SO_PATH": "none"}  # so that they talk by gloo
    results = answer(model.name_or_path, prompts, tp_size=2, sleep_on_idle=True, environment=environment)
    assert_matches(model, prompts, results)
