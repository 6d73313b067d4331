"""Image spans, chunks, encoders and encoder-decoders through `enable`, against eager attention."""

import copy

import pytest
import torch
import transformers

from kvattn import SummaryDecode
from kvattn.integrations.transformers import enable
from tests.integrations import models
from tests.integrations.test_transformers import BATCH, ONE, assert_close, assert_same, is_paged, left_padded, pair
from tests.support.harness import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

GREEDY = {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
IMAGE = [299] * 4
# Two images in one row, one at the very start of a padded row, and a row with none.
WITH_IMAGES = left_padded([[5, *IMAGE, *range(10, 40), *IMAGE, 6], [*IMAGE, 7, 8], [9, 10, 11]])
IS_IMAGE = (WITH_IMAGES["input_ids"] == IMAGE[0]).long()


def on_kvattn(eager, **options):
    enable(ours := copy.deepcopy(eager), **options)
    return ours


def build(kind, config):
    torch.manual_seed(0)
    return kind.from_config(config, attn_implementation="eager").to(DEVICE).eval()


def gemma3():
    model = models.gemma3_with_images()
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.3)  # it starts as zeros
    return model, {"pixel_values": torch.randn(3, 3, 8, 8, device=DEVICE), "token_type_ids": IS_IMAGE}


def gemma4():
    text = models.CONFIGS["gemma4_text"] | {"vocab_size": 300, "vocab_size_per_layer_input": 300, "pad_token_id": 0}
    text |= {"initializer_range": 0.12, "use_bidirectional_attention": "vision", "eos_token_id": None}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"num_key_value_heads": 1, "head_dim": 16, "patch_size": 2, "pooling_kernel_size": 2}
    vision |= {"position_embedding_size": 4}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, image_token_id=IMAGE[0])
    model = build(transformers.AutoModelForCausalLM, config)
    patches = torch.cartesian_prod(*[torch.arange(4, device=DEVICE)] * 2).expand(3, -1, -1)
    images = {"pixel_values": torch.rand(3, 16, 12, device=DEVICE), "image_position_ids": patches}
    return model, images | {"mm_token_type_ids": IS_IMAGE}


@pytest.mark.parametrize("family", [gemma3, gemma4])
@torch.no_grad()
def test_an_images_tokens_see_each_other(family):
    eager, images = family()
    ours, inputs, real = on_kvattn(eager.to(DEVICE)), WITH_IMAGES | images, WITH_IMAGES["attention_mask"].bool()
    expected = eager(**inputs).logits[real]
    for use_cache in (False, True):
        assert_close(ours(**inputs, use_cache=use_cache).logits[real], expected)
    causal = {name: x * 0 if name.endswith("type_ids") else x for name, x in inputs.items()}
    assert (eager(**causal).logits[real] - expected).abs().max() > 0.1
    assert_same(eager.generate(**inputs, **GREEDY), got := ours.generate(**inputs, **GREEDY))
    assert all(is_paged(got.past_key_values)[:2])


def spans_mask(model, groups, cache=None, **overlays):
    embeds = torch.zeros(*groups.shape, 1, device=DEVICE)
    return transformers.masking_utils.create_causal_mask(model.config, embeds, None, cache, **overlays)


@pytest.mark.parametrize("cached", [0, 30])
@torch.no_grad()
def test_spans_that_touch_outgrow_the_window_or_follow_cached_tokens(cached):
    groups = torch.tensor([[-1] * cached + [0] * 2 + [1] * 7 + [-1] * (31 - cached)], device=DEVICE)
    masks, tokens = transformers.masking_utils, ONE["input_ids"]

    def run(model, cache):
        both = {
            "or_mask_function": masks.blockwise_overlay(groups),
            "and_mask_function": masks.sliding_window_overlay(4),
        }
        mask = spans_mask(model, groups[:, cached:], cache, **both)
        return model(
            tokens[:, cached:], {"sliding_attention": mask, "full_attention": mask}, past_key_values=cache
        ).logits

    eager, ours = pair("gemma2", sliding_window=4, layer_types=["sliding_attention"] * 2)
    caches = [model(tokens[:, :cached]).past_key_values if cached else None for model in (eager, ours, eager)]
    expected = run(eager, caches[0])
    assert_close(run(ours, caches[1]), expected)
    assert_close(run(ours, caches[2]), expected)  # whose layers have dropped their first keys


def test_tokens_that_see_each_other_across_others_are_refused():
    groups = torch.tensor([[0, 0, -1, 0, 0]], device=DEVICE)
    with pytest.raises(ValueError, match="another pattern"):
        spans_mask(pair("llama")[1], groups, or_mask_function=transformers.masking_utils.blockwise_overlay(groups))


def llama4(**overrides):
    sizes = {"head_dim": 32, "intermediate_size_mlp": 128, "moe_layers": [], "attention_chunk_size": 12}
    return pair("llama4_text", **sizes | {"no_rope_layers": [1, 0]} | overrides)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prefill_chunk_size": 16}, {"use_cache": False}], ids=str)
def test_chunked_attention_past_its_first_chunk(options):
    (eager, ours), options = llama4(), GREEDY | {"max_new_tokens": 14} | options
    assert_same(eager.generate(**BATCH, **options), got := ours.generate(**BATCH, **options))
    assert got.past_key_values is None or is_paged(got.past_key_values) == [True, True]


def test_chunks_keep_their_edges_in_a_cache_that_has_dropped_keys():
    eager, options = llama4()[0], GREEDY | {"max_new_tokens": 14}
    expected = eager.generate(**BATCH, **options)
    eager.set_attn_implementation("kvattn")
    assert_same(expected, got := eager.generate(**BATCH, **options))
    assert is_paged(got.past_key_values) == [False, True]


def test_summary_decode_leaves_chunked_layers_dense():
    eager, ours = llama4()
    enable(ours, SummaryDecode(64, local_window=16, dense_below=0))
    assert_same(eager.generate(**ONE, **GREEDY), ours.generate(**ONE, **GREEDY))
    with pytest.raises(ValueError, match="without a sliding window"):
        enable(llama4(no_rope_layers=[1, 1])[0], SummaryDecode(256))


ENCODER = {"vocab_size": models.VOCABULARY, "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
ENCODER |= {"intermediate_size": 64, "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WINDOWED = {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 8}
WINDOWED |= {"layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("kind", "own"),
    [
        ("bert", {}),
        ("modernbert", {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}),
        ("gemma3_text", WINDOWED | {"use_bidirectional_attention": True}),  # EmbeddingGemma
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@torch.no_grad()
def test_an_encoder_with_padding_on_either_side(kind, own):
    eager = build(transformers.AutoModel, transformers.AutoConfig.for_model(kind, **ENCODER | own))
    ours = on_kvattn(eager)
    assert ours.config._attn_implementation == "kvattn"
    for batch in (BATCH, {name: x.flip(1) for name, x in BATCH.items()}):
        assert_close(*(model(**batch)[0][batch["attention_mask"].bool()] for model in (ours, eager)))


def bart():
    sizes = {f"{stack}_{name}": 2 for stack in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    sizes |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "forced_eos_token_id": None}
    return transformers.BartConfig(**sizes, d_model=64, vocab_size=models.VOCABULARY, init_std=0.2)


def t5gemma():
    stack = ENCODER | WINDOWED | {"sliding_window": 4}
    return transformers.T5GemmaConfig(encoder=dict(stack), decoder=dict(stack), vocab_size=models.VOCABULARY)


@pytest.mark.parametrize("config", [bart, t5gemma])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=str)
def test_an_encoder_decoder_pages_its_decoders_own_keys(config, options):
    eager = build(transformers.AutoModelForSeq2SeqLM, config())
    ours = on_kvattn(eager)
    assert {stack.config._attn_implementation for stack in (ours.get_encoder(), ours.get_decoder())} == {"kvattn"}
    assert_same(eager.generate(**BATCH, **GREEDY, **options), got := ours.generate(**BATCH, **GREEDY, **options))
    assert is_paged(got.past_key_values.self_attention_cache) == [True, True]


@torch.no_grad()
def test_cross_attention_does_not_take_its_keys_padding_for_its_queries():
    eager = build(transformers.AutoModelForSeq2SeqLM, bart())
    inputs = BATCH | {"decoder_input_ids": torch.ones_like(BATCH["input_ids"]).cumsum(1)}
    assert_close(on_kvattn(eager)(**inputs).logits, eager(**inputs).logits)


@torch.no_grad()
def test_a_compact_format_rounds_only_the_decoders_own_keys():
    eager = build(transformers.AutoModelForSeq2SeqLM, bart())
    got, expected = (model.generate(**ONE, **GREEDY) for model in (on_kvattn(eager, kv_format="int8"), eager))
    assert_close(*(on.get_encoder()(**ONE)[0] for on in (on_kvattn(eager, kv_format="k6v4"), eager)))
    assert got.past_key_values.self_attention_cache.layers[0]._tensors[0].dtype == torch.uint8
    assert 0 < (got.logits[0] - expected.logits[0]).norm() < 0.05 * expected.logits[0].norm()


def pretrained(kind, name):
    return kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").to(DEVICE)


@pytest.mark.checkpoint
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2"),
        (transformers.AutoModelForSequenceClassification, "cross-encoder/ms-marco-MiniLM-L6-v2"),
    ],
    ids=["embedder", "reranker"],
)
@torch.no_grad()
def test_minilm_gives_eager_attentions_answers(kind, name):
    passages = ["Paris is the capital of France, and its largest city.", "Bees make honey."]
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), pretrained(kind, name)
    batch = tokenizer(["Which city is France's capital?"] * 2, passages, padding=True, return_tensors="pt").to(DEVICE)
    expected = model(**batch)[0]
    enable(model)
    assert model.config._attn_implementation == "kvattn"
    assert_close(model(**batch)[0], expected)


@pytest.mark.checkpoint
def test_whisper_gives_eager_attentions_answers():
    model = pretrained(transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    time = torch.arange(32000) / 16000
    sound = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")(
        (time * time * 900).sin().numpy(), sampling_rate=16000, return_tensors="pt"
    ).to(DEVICE)
    expected = model.generate(**sound, **GREEDY, language="en")
    enable(model)
    assert model.config._attn_implementation == "kvattn"
    assert_same(expected, model.generate(**sound, **GREEDY, language="en"))
