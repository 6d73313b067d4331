"""Each feature of attention, in the real engine, against transformers' eager attention."""

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym, kNvfp4Dynamic

from tests.integrations import models
from tests.integrations.vllm.harness import (
    CHUNK,
    DECODE_GRAPHS,
    assert_matches,
    builders,
    counter,
    engine,
    errors,
    generate,
    layers,
    step_of,
)
from tests.support.harness import DEVICE, E4M3, E5M2

# More prompts than run at once. They are chunked, and share their steps with decodes.
PROMPTS = models.prompts(5, 2 * CHUNK + 9, 1, 40, 17)
LOOKUP = {"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


@pytest.mark.parametrize("kind", ["gemma2", "granite_swa", "bloom", "gemma4_text"])
def test_windows_caps_sinks_alibi_and_shared_caches(saved, kind):
    model = saved(kind)
    with engine(model.name_or_path) as llm:
        assert_matches(model, generate(llm, PROMPTS))


def test_windowed_and_full_layers_that_share_a_block_table(saved):
    model = saved("gemma2")
    with engine(model.name_or_path, disable_hybrid_kv_cache_manager=True, block_size=32) as llm:
        assert_matches(model, generate(llm, PROMPTS[:2], 4))


def test_the_triton_kernels_work_in_vllms_own_memory(saved):
    model = saved("llama")
    with engine(model.name_or_path, {"provider": "triton"}) as llm:
        assert_matches(model, generate(llm, PROMPTS[2:], 3))
        for layer in layers(llm):
            _, backend, cache = layer.impl._kv_view_cache
            assert "decode: triton" in backend.explain()
            assert cache.key(0).data_ptr() == layer.kv_cache.data_ptr()
            assert layer.kv_cache.any()


@pytest.mark.parametrize(("name", "dtype"), [("fp8", E4M3), ("fp8_e5m2", E5M2)])
def test_an_fp8_cache_rounds_with_the_layers_scales(saved, name, dtype):
    model, k_scale, v_scale = saved("llama"), 0.3, 0.07

    def rounding(module, q, k, v, *others, **options):
        k, v = ((x / scale).to(dtype).float() * scale for x, scale in ((k, k_scale), (v, v_scale)))
        return eager_attention_forward(module, q, k, v, *others, **options)

    with engine(model.name_or_path, kv_cache_dtype=name) as llm:
        for layer in layers(llm):
            assert layer.kv_cache.element_size() == 1
            layer._k_scale.fill_(k_scale)
            layer._v_scale.fill_(v_scale)
        results = generate(llm, PROMPTS[:3], 6)
    unrounded = torch.cat([errors(model, result) for result in results])
    AttentionInterface.register(name, rounding)
    AttentionMaskInterface.register(name, eager_mask)
    model.set_attn_implementation(name)
    # The two can round a borderline value differently, so they are compared by the error that rounding explains.
    assert torch.cat([errors(model, result) for result in results]).norm() < unrounded.norm() / 10


def test_drafts_from_the_prompt_are_verified(saved):
    model = saved("llama")
    every_token = list(range(1, models.VOCABULARY))  # so that there is always a draft
    with engine(model.name_or_path, speculative_config=LOOKUP, max_num_batched_tokens=256) as llm:
        assert_matches(model, generate(llm, [every_token, *PROMPTS[:1]]))
        assert counter(llm, "spec_decode_num_draft_tokens") > counter(llm, "spec_decode_num_accepted_tokens")


def drafting_for_itself(model):
    drafts = {"method": "draft_model", "model": model.name_or_path, "num_speculative_tokens": 3}
    return engine(model.name_or_path, speculative_config=drafts, **DECODE_GRAPHS)


def test_a_draft_model_runs_on_kvattn_too(saved):
    """The model drafts for itself, so a draft is rejected only if the drafter's attention is wrong."""
    model = saved("llama")
    with drafting_for_itself(model) as llm:
        assert [type(layer.impl).__name__ for layer in layers(llm)] == ["KvattnImpl"] * 4
        assert_matches(model, generate(llm, PROMPTS[:3], 13))
        assert counter(llm, "spec_decode_num_accepted_tokens") == counter(llm, "spec_decode_num_draft_tokens") > 0


@pytest.fixture(scope="class")
def llama(tmp_path_factory):
    models.build("llama").save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    with engine(str(folder)) as llm:
        yield llm


class TestOneLayer:
    @torch.inference_mode()
    def test_an_fp8_output_is_the_result_over_its_scale_saturated(self, llama):
        layer, step = layers(llama)[0], step_of([(0, 3)])
        assert layer.impl.fused_output_quant_supported(kFp8StaticTensorSym)
        assert not layer.impl.fused_output_quant_supported(kNvfp4Dynamic)
        q, scale = torch.zeros(3, 4, 32, device=DEVICE), torch.tensor(0.25, device=DEVICE)
        v = torch.tensor([1.0, 2.0, -900.0], device=DEVICE)[:, None, None].repeat(1, 2, 32)
        layer.impl.do_kv_cache_update(layer, v, v, layer.kv_cache, step.slot_mapping)
        out, metadata = torch.empty_like(q, dtype=E4M3), builders(llama)[layer.layer_name].build(0, step)
        layer.impl.forward(layer, q, v, v, layer.kv_cache, metadata, out, output_scale=scale)
        assert out.float().flatten(1).unique(dim=1).flatten().tolist() == [4, 6, -448]

    @torch.inference_mode()
    def test_only_a_step_with_a_prompt_and_no_graph_is_planned_from_the_hosts_lengths(self, llama, monkeypatch):
        builder = builders(llama)[layers(llama)[0].layer_name]
        for mode, new, from_host in [
            (CUDAGraphMode.FULL_AND_PIECEWISE, 8, True),
            (CUDAGraphMode.FULL_DECODE_ONLY, 8, True),
            (CUDAGraphMode.FULL_DECODE_ONLY, 1, False),
            (CUDAGraphMode.FULL, 8, False),
        ]:
            monkeypatch.setattr(builder.vllm_config.compilation_config, "cudagraph_mode", mode)
            step = step_of([(0, 1), (0, new)])
            given = builder.build(0, step).source.query_start
            assert given is (step.query_start_loc_cpu if from_host else step.query_start_loc)


def test_drafts_that_adaptive_verification_deals_unevenly_are_all_attended(saved):
    """vLLM allows it only with CUDA graphs, so this builds a drafter's step: 4 and 2 rows, called 3 and 3."""
    model = saved("llama")
    with drafting_for_itself(model) as llm:
        config = llm.llm_engine.vllm_config
        config.speculative_config.enable_adaptive_verification = True
        runner = llm.llm_engine.model_executor.driver_worker.model_runner
        group = runner.speculator.attn_groups[0][0]
        layer = config.compilation_config.static_forward_context[group.layer_names[0]]
        step = step_of([(0, 4), (0, 2)], [0, 3, 6])
        q, v = torch.zeros(6, 4, 32, device=DEVICE), torch.arange(6.0, device=DEVICE)[:, None, None].repeat(1, 2, 32)
        with torch.inference_mode():
            layer.impl.do_kv_cache_update(layer, v, v, layer.kv_cache, step.slot_mapping)
            metadata = group.get_metadata_builder().build(0, step)
            out = layer.impl.forward(layer, q, v, v, layer.kv_cache, metadata, torch.empty_like(q))
    assert out[:, 0, 0].tolist() == pytest.approx([0, 0.5, 1, 1.5, 4, 4.5])  # the mean of the values in sight
