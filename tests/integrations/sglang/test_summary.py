"""Summary decode, against the same in transformers, which has other pages and summaries."""

import copy
import re

import pytest
import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.model_executor.forward_context import get_kv_layers

from kvattn import SummaryDecode
from kvattn.integrations.sglang.settings import summary_from
from kvattn.integrations.transformers import enable
from tests.integrations import models
from tests.integrations.sglang import drafts, graph_hooks
from tests.integrations.sglang.harness import SUMMARY_VARIABLES, answer, assert_refused, expected_logprobs, logprobs
from tests.integrations.sglang.plugins import hurry_the_log_line

SUMMARY = SummaryDecode(96, local_window=16, dense_below=0)


def store_ahead_of_the_backend():
    """As SGLang's fused rotary kernel does on a GPU."""

    def forward(layer, q, k, v, batch, *, positions=None, forward=RadixAttention.forward):
        q, k = (q, k) if positions is None else layer.rotary_emb(positions, q, k)
        k, v = (x.view(len(x), layer.tp_k_head_num, -1) for x in (k, v))
        get_kv_layers().layer(layer.layer_id).store(layer, KVWriteLoc.for_batch(batch), k, v)
        return forward(layer, q, k, v, batch, save_kv_cache=False)

    RadixAttention.forward = forward


@pytest.mark.parametrize(
    ("kind", "plugins"),
    [("gemma2", [graph_hooks.install]), ("llama", [store_ahead_of_the_backend])],
    ids=["beside a window, through the graph hooks", "when the model stores the keys"],
)
def test_decodes_are_sparse_and_prompts_are_not(saved, capfd, kind, plugins):
    model, (long, ending, short) = saved(kind), models.prompts(6 * 48 + 1, 30, 20)  # the first ends in a chunk of one
    prompts = [long, long[:200] + ending, short]
    options = {"environment": SUMMARY_VARIABLES, "plugins": [*plugins, hurry_the_log_line], "log_level": "info"}
    results = answer(model.name_or_path, prompts[:1], prompts[1:], **options)
    lines = re.findall(r"summaries saved ([\d.]+)% of the keys; about ([\d.]+)% of the", capfd.readouterr().err)
    assert 40 < max(float(saved) for saved, _ in lines) < 100 * (1 - 80 / 297)
    assert all(0 < float(missed) < 100 for _, missed in lines)
    assert results[1]["meta_info"]["cached_tokens"] == 192
    assert_sparse(model, prompts, results)


def test_a_draft_models_chains_change_no_sparse_answer(saved):
    model, prompts = saved("llama", num_attention_heads=2, num_key_value_heads=1), models.prompts(140, 9)
    options = {"environment": SUMMARY_VARIABLES, "plugins": [drafts.install, graph_hooks.install]}
    drafter = drafts.from_a_model(model.name_or_path) | {"speculative_draft_attention_backend": "triton"}
    results = answer(model.name_or_path, prompts, chunked_prefill_size=-1, **options, **drafter)
    assert_sparse(model, prompts, results)
    assert results[0]["meta_info"]["spec_verify_ct"] < 7  # so a sparse draft was accepted


def assert_sparse(model, prompts, results):
    got = torch.cat([logprobs(result) for result in results])
    assert (got - expected_logprobs(model, prompts, results)).abs().max() > 0.02

    enable(sparse := copy.deepcopy(model), SUMMARY)
    for prompt, result in zip(prompts, results, strict=True):
        options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        best = torch.cat(sparse.generate(torch.tensor([prompt]), **options).logits).log_softmax(-1).max(-1)
        assert result["output_ids"] == best.indices.tolist()
        torch.testing.assert_close(logprobs(result), best.values, atol=1e-3, rtol=0)


def test_its_settings_are_read_from_the_environment():
    assert summary_from(SUMMARY_VARIABLES) == SUMMARY
    assert summary_from({"KVATTN_CHECK": "1"}) is None


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"KVATTN_SUMMARY_BUDGT": "4096"}, "got KVATTN_SUMMARY_BUDGT"),
        ({"KVATTN_SUMMARY_BUDGET": "4k"}, "KVATTN_SUMMARY_BUDGET must be a whole number"),
        ({"KVATTN_SUMMARY_BLOCK_SIZE": "8"}, "KVATTN_SUMMARY_BLOCK_SIZE needs KVATTN_SUMMARY_BUDGET"),
    ],
)
def test_a_bad_setting_is_refused(variables, message):
    with pytest.raises(ValueError, match=message):
        summary_from(variables)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"page_size": 1}, "page_size must be a multiple of summary.block_size"),
        ({"speculative_algorithm": "NGRAM", "speculative_ngram_max_bfs_breadth": 1}, "trees of drafts"),
        ({"prefill_attention_backend": "torch_native"}, "another backend for prefill or decode"),
    ],
)
def test_an_engine_whose_pages_would_lack_summaries_is_refused(saved, capfd, options, message):
    assert_refused(
        capfd, message, saved("llama").name_or_path, environment=SUMMARY_VARIABLES, plugins=[drafts.install], **options
    )
