"""`VLLM_BATCH_INVARIANT`: a token's bits depend on neither its batch nor how its prompt was cut."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.layers import layernorm

from tests.integrations import models
from tests.integrations.vllm.harness import (
    assert_matches,
    builders,
    chosen,
    engine,
    generate,
    in_a_new_process,
    layers,
    step_of,
)
from tests.support.harness import DEVICE, GPU

LONG = 70


@pytest.fixture(autouse=True)
def invariant(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")  # or vLLM's invariant products would round float32 to ten bits
    if not GPU:  # where vLLM's invariant products and norms would take minutes in Triton's interpreter
        monkeypatch.setattr(batch_invariant, "init_batch_invariance", lambda: None)
        monkeypatch.setattr(layernorm, "envs", SimpleNamespace(VLLM_BATCH_INVARIANT=False))


@torch.inference_mode()
def attend_in_chunks(layer, builder, qkv, cuts, neighbour):
    """One request's rows. It comes after a prompt of `neighbour` tokens in each step."""
    rows = []
    for begin, end in itertools.pairwise(cuts):
        step = step_of([(0, neighbour), (begin, end - begin)])
        q, k, v = (torch.cat([x[:neighbour].flip(0), x[begin:end]]) for x in qkv)
        layer.impl.do_kv_cache_update(layer, k, v, layer.kv_cache, step.slot_mapping)
        out = layer.impl.forward(layer, q, k, v, layer.kv_cache, builder.build(0, step), torch.empty_like(q))
        rows.append(out[neighbour:])
    return torch.cat(rows)


def test_attention_has_the_same_bits_however_a_prompt_is_cut_or_batched(saved):
    """On a CPU the rest of vLLM is not invariant, so this feeds the layers. One has a window, and both have sinks."""
    model = saved("granite_swa")
    in_a_new_process(check_each_layer, model) if GPU else check_each_layer(model)


def check_each_layer(model):
    with engine(model.name_or_path, max_num_batched_tokens=128) as llm:
        assert_matches(model, generate(llm, models.prompts(40, 1), 3))
        qkv = [torch.randn(LONG, heads, 32, device=DEVICE) for heads in (4, 2, 2)]
        for layer in layers(llm):
            builder = builders(llm)[layer.layer_name]
            whole = attend_in_chunks(layer, builder, qkv, [0, LONG], 0)
            assert torch.equal(attend_in_chunks(layer, builder, qkv, [0, 1, 38, 39, LONG - 1, LONG], 7), whole)


def together_and_alone(folder, prompts):
    with engine(folder, dtype="bfloat16", enable_prefix_caching=False) as llm:
        return generate(llm, prompts, 16), [generate(llm, [prompt], 16)[0] for prompt in prompts]


@pytest.mark.gpu
def test_log_probabilities_have_the_same_bits_alone_and_in_a_batch(saved):
    """With Llama-3-8B's heads. Among others, a prompt is also cut at other places."""
    model = saved("llama", num_attention_heads=32, num_key_value_heads=8, head_dim=128)
    results = in_a_new_process(together_and_alone, model.name_or_path, models.prompts(300, 5, 77, 130))
    for together, alone in zip(*results, strict=True):
        (tokens, values), (tokens_alone, values_alone) = chosen(together), chosen(alone)
        assert tokens == tokens_alone
        assert torch.equal(values, values_alone)
