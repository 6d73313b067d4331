"""Models whose rows see other than the keys up to their own: encoders, images and chunks."""

import functools

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.layers.rotary_embedding import RotaryEmbedding

from tests.integrations import models
from tests.integrations.sglang.harness import answer, assert_matches, assert_refused

WHOLE_PROMPTS = {"chunked_prefill_size": -1}


def encode(engine, batches):
    return [result["embedding"] for batch in batches for result in engine.encode(input_ids=batch)]


def rerank(engine, batches):
    return [result["embedding"] for batch in batches for result in engine.rerank(batch)]


@pytest.mark.checkpoint
@torch.no_grad()
def test_minilm_embeds_a_ragged_batch_as_transformers_does():
    name = models.downloaded("sentence-transformers/all-MiniLM-L6-v2")
    texts = ["Paged attention keeps keys and values in pages. " * 9, "Why?", "The capital of France is Paris."]
    prompts = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    got = torch.tensor(answer(name, prompts, use=encode, disable_radix_cache=True, **WHOLE_PROMPTS))
    # SGLang pools by the first token, whatever the checkpoint says.
    firsts = torch.stack([model(torch.tensor([prompt])).last_hidden_state[0, 0] for prompt in prompts])
    torch.testing.assert_close(got, torch.nn.functional.normalize(firsts), atol=1e-4, rtol=0)


@pytest.mark.checkpoint
@torch.no_grad()
def test_a_cross_encoder_scores_as_transformers_does():
    name = models.downloaded("cross-encoder/ms-marco-MiniLM-L6-v2")
    pairs = [["Where is the Louvre?", text] for text in ("It is a museum in Paris.", "Pages hold keys. " * 20)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager")
    got = answer(name, pairs, use=rerank, skip_tokenizer_init=False, disable_radix_cache=True, **WHOLE_PROMPTS)
    expected = model(**tokenizer(*map(list, zip(*pairs, strict=True)), padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(torch.tensor(got).flatten(), expected.flatten(), atol=1e-3, rtol=0)


def attend_both_ways():
    """As SGLang's rerankers do to a decoder's layers."""
    RadixAttention.__init__ = functools.partialmethod(RadixAttention.__init__, attn_type=AttentionType.ENCODER_ONLY)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "not causal in a model that generates"),
        ({"is_embedding": True, **WHOLE_PROMPTS}, "pass --disable-radix-cache"),
    ],
)
def test_an_encoder_is_refused_where_a_request_could_have_cached_tokens(saved, capfd, options, message):
    assert_refused(capfd, message, saved("llama").name_or_path, plugins=[attend_both_ways], **options)


@torch.no_grad()
def test_embeddinggemma_matches_past_a_window_that_reaches_both_ways(tmp_path):
    settings = models.CONFIGS["gemma2"] | {"attn_logit_softcapping": None, "use_bidirectional_attention": True}
    torch.manual_seed(0)
    config = transformers.Gemma3TextConfig(vocab_size=models.VOCABULARY, initializer_range=0.12, **settings)
    model = transformers.Gemma3TextModel._from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(tmp_path)
    prompts = models.prompts(5, 70, 30)
    got = torch.tensor(answer(str(tmp_path), prompts, use=encode))
    model = transformers.Gemma3TextModel.from_pretrained(tmp_path, attn_implementation="eager")
    expected = torch.stack([model(torch.tensor([prompt])).last_hidden_state[0].mean(0) for prompt in prompts])
    torch.testing.assert_close(got, torch.nn.functional.normalize(expected), atol=1e-4, rtol=0)


def rotate_pairs_in_place():
    """SGLang's Llama 4 counts on that, and on the reordered weights that only its multimodal class loads."""

    def forward(rotary, positions, *given):
        rotary.is_neox_style = False
        return [x.copy_(turned) for x, turned in zip(given, rotary.forward_native(positions, *given), strict=True)]

    RotaryEmbedding.__call__ = forward


def test_llama_4_attends_within_chunks(saved):
    layers = {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "head_dim": 32, "attention_chunk_size": 32}
    no_experts = {"interleave_moe_layer_step": 5, "intermediate_size_mlp": 128}
    model = saved("llama4_text", **layers, **no_experts, use_qk_norm=False, attn_temperature_tuning=False)
    prompts = models.prompts(5, 105, 28)  # the last enters a new chunk as it decodes
    assert_matches(model, prompts, answer(model.name_or_path, prompts, plugins=[rotate_pairs_in_place]))


BEGIN, END, IMAGE = 297, 298, 299


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    """SGLang wants a processor beside the weights, though it is sent tokens and pixels."""
    model, special = models.gemma3_with_images(), {"boi_token": BEGIN, "eoi_token": END, "image_token": IMAGE}
    model.config.boi_token_index, model.config.eoi_token_index = BEGIN, END
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)  # or all images are zeros
    model.config.vision_config.hidden_act = "quick_gelu"  # which SGLang has, whatever the config says
    model.model.vision_tower.encoder.layers[0].mlp.activation_fn = transformers.activations.QuickGELUActivation()
    names = {BEGIN: "<start_of_image>", END: "<end_of_image>", IMAGE: "<image_soft_token>"}
    words = tokenizers.models.WordLevel({names.get(token, f"w{token}"): token for token in range(300)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words),
        extra_special_tokens={role: names[token] for role, token in special.items()},
    )
    pixels = transformers.Gemma3ImageProcessor(size={"height": 8, "width": 8})
    model.name_or_path = str(tmp_path_factory.mktemp("gemma3"))
    for part in (model, transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=4)):
        part.save_pretrained(model.name_or_path)
    weights = load_file(path := f"{model.name_or_path}/model.safetensors")  # SGLang knows only the published names
    weights = {name.replace("vision_tower.", "vision_tower.vision_model."): x for name, x in weights.items()}
    save_file({name: x for name, x in weights.items() if ".head." not in name}, path)
    return model


@torch.no_grad()
def test_the_tokens_of_a_gemma_3_image_see_each_other(gemma3):
    image, (a, b, c, d, text) = [BEGIN, *4 * [IMAGE], END], models.prompts(13, 30, 2, 6, 9)
    pixels = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    # The first image is at 14 to 17, across a page's end. The last prompt finds the page cached, and not the next.
    requests = [(a + image + c, pixels[:1]), (text, None), (b + image + b + image, pixels), (a + image + d, pixels[:1])]
    inputs = [
        None if own is None else [{"format": "processor_output", "input_ids": torch.tensor([ids]), "pixel_values": own}]
        for ids, own in requests
    ]
    batches = [
        {"input_ids": [ids for ids, _ in requests[part]], "image_data": inputs[part], "top_logprobs_num": 8}
        for part in (slice(3), slice(3, 4))
    ]
    results = answer(gemma3.name_or_path, *batches, enable_multimodal=True, **WHOLE_PROMPTS)
    assert results[3]["meta_info"]["cached_tokens"] == 16

    for (prompt, own), result in zip(requests, results, strict=True):
        ids = torch.tensor([prompt + result["output_ids"]])
        both_ways, causal = (
            gemma3(ids, own, token_type_ids=types).logits[0, len(prompt) - 1 : -1].log_softmax(-1).topk(8).values
            for types in ((ids == IMAGE).long(), torch.zeros_like(ids))
        )
        got = torch.tensor([[value for value, *_ in top] for top in result["meta_info"]["output_top_logprobs"]])
        torch.testing.assert_close(got, both_ways, atol=1e-3, rtol=0)
        assert own is None or (both_ways - causal).abs().max() > 0.01


def test_images_are_refused_where_a_chunk_could_cut_one(gemma3, capfd):
    assert_refused(capfd, "pass --chunked-prefill-size -1", gemma3.name_or_path, enable_multimodal=True)
