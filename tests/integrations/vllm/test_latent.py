"""Latent attention in the real engine, against transformers' eager attention."""

import inspect
import itertools
from types import SimpleNamespace

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

from kvattn.integrations.vllm.latent import builder
from tests.integrations import models
from tests.integrations.vllm import harness
from tests.integrations.vllm.harness import DECODE_GRAPHS, assert_matches, builders, counter, errors, generate
from tests.integrations.vllm.latent_models import (
    CHUNK,
    add_mtp_layer,
    attention_layers,
    counting,
    paged_step,
    save,
)
from tests.support.harness import DEVICE, E4M3

# The first two are expanded over a context, beside decodes. The short ones are absorbed.
PROMPTS = models.prompts(3 * CHUNK - 5, 5, CHUNK + 70, 1, 17)


def engine(model, **options):
    return harness.engine(model.name_or_path, **{"max_num_batched_tokens": CHUNK} | options)


def impls(llm):
    return [type(layer.impl).__name__ for layer in attention_layers(llm)]


@pytest.mark.parametrize(("kind", "page_size"), [("deepseek_v2", 16), ("deepseek_v3", 32)])
def test_chunked_prompts_and_prefix_hits_give_eager_log_probabilities(saved, monkeypatch, kind, page_size):
    model = save(saved, kind)
    # vLLM then takes a context 64 tokens at a time.
    monkeypatch.setattr(MLACommonMetadataBuilder, "determine_chunked_prefill_workspace_size", lambda *_: 64)
    with engine(model, block_size=page_size, max_num_batched_tokens=2 * CHUNK) as llm:
        assert impls(llm) == ["LatentImpl"] * 2
        with counting("attend_ragged") as expanded:
            assert_matches(model, generate(llm, PROMPTS, 4))
            assert max(rows for rows, _ in expanded) == 2 * CHUNK < len(PROMPTS[0])

            # One step of two prompts: the first has three chunks of context, and the second none.
            expanded.clear()
            hit, miss = generate(llm, [PROMPTS[0][:160] + PROMPTS[2][:70], PROMPTS[2][:-76:-1]], 2)
            assert (hit.num_cached_tokens, miss.num_cached_tokens) == (160, 0)
            assert [rows for rows, _ in expanded] == [145, 70, 70, 70] * 2
            assert_matches(model, [hit, miss])


def test_on_hopper_a_longer_chunk_is_absorbed_if_its_context_is_long(saved, monkeypatch):
    """Whichever provider is here takes Hopper's figure."""
    model, hopper = save(saved, "deepseek_v3"), builder._TOKENS_PER_EXPANSION["hopper"]
    monkeypatch.setattr(builder, "_TOKENS_PER_EXPANSION", dict.fromkeys(["torch", "triton"], hopper))
    prefix, short, long, other = models.prompts(128, 100, 300, 100)
    with engine(model, block_size=None, max_num_batched_tokens=512) as llm:
        assert llm.llm_engine.vllm_config.cache_config.block_size == 64
        generate(llm, [prefix], 1)
        with counting("attend") as absorbed, counting("attend_ragged") as expanded:
            assert_matches(model, generate(llm, [prefix + long, prefix + short], 1) + generate(llm, [other], 1))
    assert [rows for rows, _ in absorbed] == [100] * 2
    assert [rows for rows, _ in expanded] == [300] * 4 + [100] * 2


def test_an_fp8_cache_rounds_with_the_layers_scale(saved):
    model, scale = save(saved, "deepseek_v3"), 0.3

    def rounded(x):
        return (x / scale).to(E4M3).float() * scale

    def rounding(module, q, k, v, *others, **options):
        k = torch.cat([k[..., :-64], rounded(k[..., -64:])], -1)
        return inspect.getmodule(module).eager_attention_forward(module, q, k, v, *others, **options)

    with engine(model, kv_cache_dtype="fp8") as llm:
        for layer in attention_layers(llm):
            assert layer.kv_cache.element_size() == 1
            layer._k_scale.fill_(scale)
            # An expanded chunk sees its own tokens unrounded. Rounding them first leaves one right answer.
            layer.register_forward_pre_hook(lambda _, inputs: (inputs[0], *map(rounded, inputs[1:])))
        results = generate(llm, PROMPTS[:2], 6)
    unrounded = torch.cat([errors(model, result) for result in results])
    AttentionInterface.register("latent_fp8", rounding)
    AttentionMaskInterface.register("latent_fp8", eager_mask)
    model.set_attn_implementation("latent_fp8")
    for layer in model.model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(lambda _, __, latent: rounded(latent))
    # The two can round a borderline value differently, so they are compared by the error that rounding explains.
    assert torch.cat([errors(model, result) for result in results]).norm() < unrounded.norm() / 10


def drafts(**options):
    return {"speculative_config": {"num_speculative_tokens": 2, **options}, **DECODE_GRAPHS}


def test_drafts_from_the_models_mtp_layer_are_verified(saved):
    model = save(saved, "deepseek_v3", num_nextn_predict_layers=1)
    add_mtp_layer(model)
    with engine(model, also=["DeepSeekMTPModel"], **drafts(method="mtp")) as llm:
        assert impls(llm) == ["LatentImpl"] * 3
        assert_matches(model, generate(llm, PROMPTS[1:3], 5))
        assert counter(llm, "spec_decode_num_draft_tokens") > 0


def test_a_latent_target_takes_an_ordinary_drafter(saved):
    model, drafter = save(saved, "deepseek_v3"), saved("llama")
    with engine(model, also=["LlamaForCausalLM"], **drafts(method="draft_model", model=drafter.name_or_path)) as llm:
        assert impls(llm) == ["LatentImpl"] * 2 + ["KvattnImpl"] * 2
        assert_matches(model, generate(llm, PROMPTS[1:3], 4))
        assert counter(llm, "spec_decode_num_draft_tokens") > 0


def means(layer, metadata, rows):
    """With q = 0 and value j at position j, each row's output is the mean of the positions that it sees."""
    layer.kv_cache[1:3] = torch.arange(16.0, device=DEVICE)[:, None]
    out, _ = layer.impl.forward_mqa(torch.zeros(rows, 4, 320, device=DEVICE), layer.kv_cache, metadata, layer)
    return pytest.approx(out[:, 0, 0].tolist())


def test_a_latent_drafter_and_the_steps_that_graphs_replay(saved):
    """The model drafts for itself, so a draft is rejected only if the drafter's attention is wrong."""
    model = save(saved, "deepseek_v2")  # vLLM would take a V3 for its MTP layer
    with engine(model, **drafts(method="draft_model", model=model.name_or_path)) as llm, torch.inference_mode():
        assert_matches(model, generate(llm, PROMPTS[1:3], 7))
        assert counter(llm, "spec_decode_num_accepted_tokens") == counter(llm, "spec_decode_num_draft_tokens") > 0
        layer = attention_layers(llm)[0]
        builder, tables = builders(llm)[layer.layer_name], [[1], [2], [0]]

        # A graph keeps the metadata of its capture, which later steps must refill. This step is padded.
        captured = builder.build_for_cudagraph_capture(paged_step([0, 3, 6, 9], [3, 3, 3], tables))
        builder.build(0, step := paged_step([0, 1, 2, 2], [3, 6, 0], tables, rows=3))
        assert means(layer, captured, 3) == [1, 2.5, 0]

        # A drafter advances its lengths on the device.
        metadata = builder.build(0, step)
        step.seq_lens[:2] += 1
        builder.update_draft_decode_metadata(metadata)
        assert means(layer, captured, 3) == [1.5, 3, 0]

        # Adaptive verification deals 3 and 1 tokens, and tells the host 2 and 2.
        builder.vllm_config.speculative_config.enable_adaptive_verification = True
        metadata = builder.build(0, paged_step([0, 3, 4], [3, 5], tables[:2], host_starts=[0, 2, 4]))
        assert means(layer, metadata, 4) == [0, 0.5, 1, 2]

        # Some drafters make a block of drafts that see each other.
        builder.non_causal_multi_token_decode = True
        assert means(layer, builder.build(0, paged_step([0, 2, 4], [3, 5], tables[:2], causal=False)), 4) == [
            1,
            1,
            2,
            2,
        ]


def test_with_batch_invariance_attention_has_the_same_bits_however_a_prompt_is_cut_or_batched(saved, monkeypatch):
    """vLLM's own invariant kernels would take minutes on a CPU, and outlast the test. So one layer is fed directly."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr("vllm.model_executor.determinism.batch_invariant.init_batch_invariance", lambda: None)
    monkeypatch.setattr("vllm.model_executor.layers.layernorm.envs", SimpleNamespace(VLLM_BATCH_INVARIANT=False))
    model, length = save(saved, "deepseek_v3"), 270
    with engine(model, max_num_batched_tokens=512, **DECODE_GRAPHS) as llm, torch.inference_mode():
        with counting("attend_ragged") as expanded:
            assert_matches(model, generate(llm, PROMPTS[1:3], 2))
        assert not expanded

        layer = attention_layers(llm)[0]
        builder, q = builders(llm)[layer.layer_name], torch.randn(length, 4, 320, device=DEVICE)
        layer.kv_cache.normal_()

        def attend(begin, end, neighbour):
            metadata = builder.build(0, harness.step_of([(0, neighbour), (begin, end - begin)]))
            rows = torch.cat([q[:neighbour], q[begin:end]]).split([256, 64], -1)
            return layer.impl.forward_mqa(rows, layer.kv_cache, metadata, layer)[0][neighbour:]

        cuts = itertools.pairwise([0, 1, 38, 200, length - 1, length])
        assert torch.equal(torch.cat([attend(*cut, 7) for cut in cuts]), attend(0, length, 0))
