"""Modes of vLLM that ask nothing new of attention, but change its steps or its memory."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from tests.integrations import models
from tests.integrations.vllm import connectors
from tests.integrations.vllm.harness import (
    CHUNK,
    DECODE_GRAPHS,
    assert_matches,
    counter,
    engine,
    generate,
    in_a_new_process,
    layers,
)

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


def test_offloaded_pages_come_back(saved, tmp_path):
    model = saved("llama")
    with connectors.connected("OffloadingConnector", tmp_path) as options, engine(model.name_or_path, **options) as llm:
        computed = generate(llm, PROMPTS, 4)
        connectors.forget_pages(llm)
        assert_matches(model, computed + generate(llm, PROMPTS, 4))
        assert counter(llm, "external_prefix_cache_hits") == (6 + 2 + 1) * 16


def before_and_after_sleep(folder):
    with engine(folder, enable_sleep_mode=True) as llm:
        before = generate(llm, PROMPTS)
        # vLLM asserts that the card's free memory has not fallen, which another process can make false.
        with mock.patch.object(torch.accelerator, "get_memory_info", return_value=torch.accelerator.get_memory_info()):
            llm.sleep(level=1)
        llm.wake_up()
        return before + generate(llm, PROMPTS)


@pytest.mark.gpu
def test_answers_are_the_same_after_sleep(saved):
    """vLLM discards the cache's memory, and maps new memory at its address. ALiBi's slopes must outlive that."""
    model = saved("bloom")
    assert_matches(model, in_a_new_process(before_and_after_sleep, model.name_or_path))
