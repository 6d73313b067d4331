"""Image tokens that attend both ways. Requests come already processed, since random models have no tokenizer."""

import importlib
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

from tests.integrations import models
from tests.integrations.vllm.harness import DECODE_GRAPHS, TOLERANCE, chosen, engine, greedy, save_with_tokenizer

IMAGE, NEW = 299, 4
# Text, and images at these offsets. The second prompt's first image would straddle two chunks.
LAYOUTS = [(12, [1, 6]), (70, [34, 60]), (9, []), (23, [16])]


@pytest.fixture(autouse=True)
def no_processor(monkeypatch):
    """vLLM imports names from transformers' image processors, whose default versions need torchvision."""
    for family in ("gemma3", "gemma4"):
        name = f"transformers.models.{family}.image_processing"
        module = importlib.import_module(f"{name}_pil_{family}")
        monkeypatch.setitem(sys.modules, f"{name}_{family}", module)
        monkeypatch.setattr(module, "Gemma3ImageProcessor", None, raising=False)
    info = importlib.import_module("vllm.model_executor.models.gemma3_mm").Gemma3ProcessingInfo
    monkeypatch.setattr(info, "get_mm_max_tokens_per_item", lambda *_, **__: {"image": 4})


def gemma3():
    model = models.gemma3_with_images()
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    model.model.language_model.embed_tokens.weight.data *= 0.1  # or it only repeats its last token
    model.model.language_model.norm.weight.data += 9
    return model, lambda count: {"pixel_values": torch.randn(count, 3, 8, 8)}, "token_type_ids"


def gemma4():
    """Only its windowed layers attend both ways. Its window is shorter than an image, and still limits the left."""
    text = models.CONFIGS["gemma4_text"] | {"vocab_size": 300, "vocab_size_per_layer_input": 300, "sliding_window": 3}
    text |= {"use_bidirectional_attention": "vision", "initializer_range": 0.12}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16, "patch_size": 2}
    vision |= {"num_attention_heads": 1, "num_key_value_heads": 1, "pooling_kernel_size": 2}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, image_token_id=IMAGE)
    config.vision_config.default_output_length = 4
    torch.manual_seed(0)
    model = transformers.Gemma4ForConditionalGeneration._from_config(config, attn_implementation="eager").eval()

    def pixels(count):
        places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).repeat(count, 1, 1)
        return {"pixel_values": torch.rand(count, 16, 12), "image_position_ids": places}

    return model, pixels, "mm_token_type_ids"


def request(tokens, offsets, images):
    if not offsets:
        return tokens_input(tokens)
    fields = {name.replace("image_", "pixel_"): values for name, values in images.items()}
    layout = dict.fromkeys(fields, MultiModalFieldConfig.batched("image"))
    if len(fields) == 1:  # Gemma 3's may be cut into crops
        fields["num_patches"] = ones = torch.ones(len(offsets), dtype=torch.int64)
        layout = {"pixel_values": MultiModalFieldConfig.flat_from_sizes("image", ones)}
        layout["num_patches"] = MultiModalFieldConfig.batched("image")
    return mm_input(
        tokens,
        MultiModalKwargsItems.from_hf_inputs(transformers.BatchFeature(fields), layout),
        {"image": [f"{len(tokens)}-{offset}" for offset in offsets]},
        {"image": [PlaceholderRange(offset, 4) for offset in offsets]},
    )


def best_tokens(model, ids, images, **types):
    return model(ids, **(images if IMAGE in ids else {}), **types).logits[0, -NEW:].log_softmax(-1).max(-1)


@pytest.mark.parametrize("make", [gemma3, gemma4])
@torch.no_grad()
def test_an_images_tokens_see_each_other(tmp_path, make):
    model, pixels, types = make()
    prompts, images = models.prompts(*(length for length, _ in LAYOUTS)), [pixels(len(at)) for _, at in LAYOUTS]
    for prompt, (_, offsets) in zip(prompts, LAYOUTS, strict=True):
        for offset in offsets:
            prompt[offset : offset + 4] = [IMAGE] * 4
    options = {"limit_mm_per_prompt": {"image": 2, "video": 0}, "skip_mm_profiling": True, "mm_processor_cache_gb": 0}
    options |= {"mm_encoder_attn_backend": "TORCH_SDPA"}  # on a GPU, vLLM's own choice would round to TF32
    options |= save_with_tokenizer(model, tmp_path)
    if make is gemma3:  # vLLM knows its vision tower by the names in Google's checkpoints
        weights = load_file(file := tmp_path / "model.safetensors")
        save_file({name.replace("tower.", "tower.vision_model."): x.clone() for name, x in weights.items()}, file)
    with engine(disable_chunked_mm_input=True, **options, **DECODE_GRAPHS) as llm:
        for index, given in enumerate(map(request, prompts, (at for _, at in LAYOUTS), images)):
            llm.llm_engine.add_request(str(index), given, greedy(NEW))
        results = []
        while llm.llm_engine.has_unfinished_requests():
            results += [result for result in llm.llm_engine.step() if result.finished]
    results.sort(key=lambda result: result.request_id)

    for prompt, given, result in zip(prompts, images, results, strict=True):
        tokens, values = chosen(result)
        ids = torch.tensor([prompt + tokens[:-1]])
        best = best_tokens(model, ids, given, **{types: (ids == IMAGE).long()})
        assert tokens == best.indices.tolist()
        torch.testing.assert_close(values, best.values, atol=TOLERANCE, rtol=0)
        if prompt is prompts[0]:
            causal = best_tokens(model, ids, given, **{types: torch.zeros_like(ids)})
            assert (values - causal.values).abs().max() > 10 * TOLERANCE, "this should differ from causal attention"
