"""Summary decode while vLLM shares, frees and reuses the pages that hold the summaries."""

import pytest
import torch
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d

from kvattn import SummaryDecode
from kvattn.integrations.transformers import enable
from tests.integrations import models
from tests.integrations.vllm import connectors
from tests.integrations.vllm.harness import (
    CHUNK,
    DECODE_GRAPHS,
    TOLERANCE,
    assert_matches,
    chosen,
    counter,
    engine,
    errors,
    generate,
    layers,
)
from tests.support.harness import DEVICE

SUMMARY = SummaryDecode(64, local_window=16, dense_below=0)
SETTINGS = {"summary_budget": 64, "summary_local_window": 16, "summary_dense_below": 0}


@torch.no_grad()
def assert_as_from_a_fresh_cache(model, results):
    """Against the same summary decode under transformers, where each request has a new cache to itself."""
    model.to(DEVICE)  # providers round their scores differently, and so may select other blocks
    for result in results:
        tokens, values = chosen(result)
        assert errors(model, result).max() > 10 * TOLERANCE, "this should differ from dense attention"
        enable(model, SUMMARY)
        prompt = torch.tensor([result.prompt_token_ids], device=DEVICE)
        fresh = model.generate(prompt, max_new_tokens=len(tokens), return_dict_in_generate=True, output_logits=True)
        model.set_attn_implementation("eager")
        best = torch.cat(fresh.logits).cpu().log_softmax(-1).max(-1)
        assert tokens == best.indices.tolist()
        torch.testing.assert_close(values, best.values, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("layout", ["LBNHC", "BLHNC"])
def test_summaries_count_in_vllms_budget_and_serve_prefix_hits(saved, monkeypatch, layout):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    model, budget = saved("gemma2"), 4 << 20
    prefix, *endings = models.prompts(4 * CHUNK, 9, 30)
    with engine(model.name_or_path, SETTINGS, kv_cache_memory_bytes=budget, max_num_batched_tokens=256) as llm:
        results = [result for ending in endings for result in generate(llm, [prefix + ending], 5)]
        windowed, full = layers(llm)
        assert windowed.impl.spec.summary is None
        page = full.kv_cache[0].nbytes + full.impl.spec.summary_bytes(16)
        assert llm.llm_engine.vllm_config.cache_config.num_gpu_blocks == budget // page
    assert results[1].num_cached_tokens == len(prefix)
    assert_as_from_a_fresh_cache(model, results)


def test_summaries_stay_right_under_preemption_and_reuse(saved):
    """With one layer, the keys that a preempted request recomputes are the ones that it had."""
    model = saved("llama", num_hidden_layers=1)
    sizes = {"num_gpu_blocks_override": 21, "max_model_len": 256, "max_num_batched_tokens": 512}
    with engine(model.name_or_path, SETTINGS, enable_prefix_caching=False, **sizes) as llm:
        kept, preempted = generate(llm, models.prompts(156, 150), 10)
        assert counter(llm, "num_preemptions") == 1
        later = generate(llm, models.prompts(220, seed=1), 8)
    assert_as_from_a_fresh_cache(model, [kept, *later])
    # The step that resumes a request is a prefill, and so dense. Every other must be as from a fresh cache.
    tokens, _ = chosen(preempted)
    dense = errors(model, preempted) < TOLERANCE
    assert dense.sum() == 2
    resumed = int(dense.nonzero()[1])
    preempted.prompt_token_ids += tokens[:resumed]
    preempted.outputs[0].token_ids, preempted.outputs[0].logprobs = (
        tokens[resumed:],
        preempted.outputs[0].logprobs[resumed:],
    )
    assert_as_from_a_fresh_cache(model, [preempted])


def test_a_prompts_last_chunk_of_one_token_is_dense(saved):
    model = saved("llama")
    with engine(model.name_or_path, SETTINGS) as llm:
        assert_matches(model, generate(llm, models.prompts(3 * CHUNK + 1), 1))


@pytest.mark.parametrize("name", ["ExampleConnector", "OffloadingConnector"])
def test_pages_from_a_connector_get_their_summaries(saved, tmp_path, name):
    """Each prompt is stored, and then loaded into pages that have held nothing."""
    model, prompts = saved("llama"), models.prompts(12 * 16 + 2, 150)
    with connectors.connected(name, tmp_path) as options, engine(model.name_or_path, SETTINGS, **options) as llm:
        computed = generate(llm, prompts, 6)
        connectors.forget_pages(llm)
        loaded = generate(llm, prompts, 6)
        assert counter(llm, "external_prefix_cache_hits") == 12 * 16 + 9 * 16
    assert [chosen(result)[0] for result in loaded] == [chosen(result)[0] for result in computed]
    assert_as_from_a_fresh_cache(model, loaded)


def test_drafts_leave_the_tokens_of_summary_decode_unchanged(saved):
    """The drafter is the same model with dense attention, so some of its drafts are accepted and some are not."""
    model = saved("llama", num_hidden_layers=1)
    drafts = {"method": "draft_model", "model": model.name_or_path, "num_speculative_tokens": 3}
    sizes = {"max_num_batched_tokens": 128, **DECODE_GRAPHS}
    with engine(model.name_or_path, SETTINGS, speculative_config=drafts, **sizes) as llm:
        assert [layer.impl.spec.summary is not None for layer in layers(llm)] == [True, False]
        results = generate(llm, models.prompts(75, 105), 12)
        assert counter(llm, "spec_decode_num_draft_tokens") > counter(llm, "spec_decode_num_accepted_tokens") > 3
    assert_as_from_a_fresh_cache(model, results)


def test_layers_of_unlike_heads_and_layers_that_share_a_cache(saved):
    model = saved("gemma4_text")
    with engine(model.name_or_path, SETTINGS) as llm:
        results = generate(llm, models.prompts(170), 6)
        windowed, full = (layer.kv_cache for layer in layers(llm)[:2])
        assert (windowed.shape[2], full.shape[2]) == (32, 16)  # so that neither page is mostly padding
    assert_as_from_a_fresh_cache(model, results)


def convolve_one_token(x, conv_state, weight, bias, activation, conv_state_indices):
    """In place of an operator that only vLLM's CPU wheel has."""
    state = conv_state[conv_state_indices]
    out = causal_conv1d.causal_conv1d_update_torch(x[..., None], state, weight, bias, activation)
    conv_state[conv_state_indices] = state
    return out[..., 0]


def test_a_hybrids_pages_keep_their_summaries_when_vllm_copies_them(saved, monkeypatch):
    """Its long state makes its pages long, and the second prompt's cached prefix ends inside one."""
    monkeypatch.setattr(causal_conv1d, "causal_conv1d_update_cpu", convolve_one_token)
    model = saved("lfm2", conv_L_cache=129, num_hidden_layers=4, layer_types=2 * ["conv", "full_attention"])
    prefix, ending = models.prompts(240, 20)
    with engine(model.name_or_path, SETTINGS, prefix_match_unit=16, max_num_batched_tokens=512, **DECODE_GRAPHS) as llm:
        results = [generate(llm, [prompt], 6)[0] for prompt in (prefix, prefix + ending)]
        assert results[1].num_cached_tokens % llm.llm_engine.vllm_config.cache_config.block_size > 64
        assert_matches(model, generate(llm, models.prompts(40, 3, seed=1), 4))  # within the budget
    assert_as_from_a_fresh_cache(model, results)
