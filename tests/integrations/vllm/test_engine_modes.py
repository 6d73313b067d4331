"""Modes of vLLM that ask nothing new of attention, but change its steps or its memory."""

import json

import pytest
import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from tests.integrations import models
from tests.integrations.vllm.harness import CHUNK, DECODE_GRAPHS, assert_matches, engine, generate, layers

PROMPTS = models.prompts(2 * CHUNK + 9, 1, 40, 31)


def test_chunked_local_attention(saved):
    """vLLM makes each chunk a request, so a step has more than `max_num_seqs`. Two answers cross into a new chunk."""
    dense = {"moe_layers": [], "interleave_moe_layer_step": 3, "intermediate_size_mlp": 128}
    model = saved("llama4_text", attention_chunk_size=16, no_rope_layers=[1, 0], head_dim=32, **dense)
    with engine(model.name_or_path, max_num_seqs=2, **DECODE_GRAPHS) as llm:
        assert [type(layer).__name__ for layer in layers(llm)] == ["ChunkedLocalAttention", "Attention"]
        assert_matches(model, generate(llm, PROMPTS, 9))


def test_requests_with_and_without_a_lora_share_their_steps_and_not_their_pages(saved, tmp_path):
    model, weights = saved("llama"), {}
    tuned = models.build("llama")
    for name, module in tuned.named_modules():
        if name.endswith(("q_proj", "k_proj", "v_proj")):
            down, up = 0.1 * torch.randn(8, module.in_features), 0.1 * torch.randn(module.out_features, 8)
            weights |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
            module.weight.data += up @ down
    save_file(weights, tmp_path / "adapter_model.safetensors")
    adapter = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "k_proj", "v_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    with engine(model.name_or_path, enable_lora=True, max_lora_rank=8) as llm:
        adapters = [None, LoRARequest("tuned", 1, str(tmp_path))]
        plain, adapted = generate(llm, [PROMPTS[2]] * 2, 5, lora_request=adapters)
    assert_matches(model, [plain])
    assert_matches(tuned, [adapted])


@pytest.mark.gpu
def test_answers_are_the_same_after_sleep(saved):
    """vLLM discards the cache's memory, and maps new memory at its address. ALiBi's slopes must outlive that."""
    model = saved("bloom")
    with engine(model.name_or_path, enable_sleep_mode=True) as llm:
        assert_matches(model, generate(llm, PROMPTS))
        llm.sleep(level=1)
        llm.wake_up()
        assert_matches(model, generate(llm, PROMPTS))
