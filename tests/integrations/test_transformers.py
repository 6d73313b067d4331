"""`enable(model)` against eager attention, on whichever transformers is installed."""

import copy
import itertools
import pickle
import re
from pathlib import Path

import pytest
import torch
import transformers

from kvattn import AttentionBackend, SummaryDecode
from kvattn.integrations.transformers import enable
from kvattn.integrations.transformers.cache import PagedLayer
from tests.integrations import models
from tests.support.harness import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # 5.17 has no other name for it

GREEDY = {"max_new_tokens": 20, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def pair(kind, summary=None, **overrides):
    """A model on eager attention, and a copy on kvattn."""
    eager = models.build(kind, **overrides).to(DEVICE)
    enable(ours := copy.deepcopy(eager), summary)
    return eager, ours


def left_padded(prompts):
    width = max(map(len, prompts))
    tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=DEVICE)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def is_paged(cache):
    return [isinstance(layer, PagedLayer) for layer in cache.layers]


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=0)


def assert_same(expected, got):
    assert got.sequences.tolist() == expected.sequences.tolist()
    assert_close(got.logits, expected.logits)


BATCH = left_padded(models.prompts(45, 1, 16, 30))
ONE = left_padded(models.prompts(40))


@pytest.mark.parametrize(
    "kind", ["llama", "mistral", "gemma2", "granite_swa", "gemma4_text", "gpt2", "gpt_neox", "qwen3", "lfm2"]
)
def test_a_left_padded_batch_gives_eager_attentions_tokens(kind):
    eager, ours = pair(kind)
    assert ours.config._attn_implementation == "kvattn"
    assert_same(eager.generate(**BATCH, **GREEDY), ours.generate(**BATCH, **GREEDY))


@pytest.mark.checkpoint
def test_example_in_the_docs_runs():
    page, names = (Path(__file__).parents[2] / "docs/transformers.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert "Paris" in names["tokenizer"].decode(names["out"][0])


@pytest.mark.checkpoint
def test_smollm2_gives_eager_attentions_answers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOLLM2, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        models.SMOLLM2, dtype=torch.float32, attn_implementation="eager"
    ).to(DEVICE)
    batch = tokenizer(["The capital of France is", "One, two,"], padding=True, return_tensors="pt").to(DEVICE)
    expected = model.generate(**batch, **GREEDY)
    enable(model)
    assert_same(expected, model.generate(**batch, **GREEDY))
    assert "Paris" in tokenizer.decode(expected.sequences[0])


def test_each_layer_gets_only_the_new_keys_and_each_step_is_planned_once(monkeypatch):
    _, ours = pair("llama")
    calls, forward = [], AttentionBackend.forward

    def spy(self, layer, q, k, v, plan, **options):
        calls.append((len(k), plan))
        return forward(self, layer, q, k, v, plan, **options)

    monkeypatch.setattr(AttentionBackend, "forward", spy)
    ours.generate(**BATCH, max_new_tokens=3, do_sample=False)
    assert [rows for rows, _ in calls] == [92, 92, 4, 4, 4, 4]
    assert len({plan for _, plan in calls}) == 3


def test_the_cache_grows_far_past_its_first_size():
    eager, ours = pair("gemma2")
    batch, options = left_padded(models.prompts(3, 2)), GREEDY | {"max_new_tokens": 150}
    assert_same(eager.generate(**batch, **options), ours.generate(**batch, **options))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gemma4_text"])
def test_beam_search(kind):
    eager, ours = pair(kind)
    options = GREEDY | {"num_beams": 3, "num_return_sequences": 2}
    assert_same(eager.generate(**BATCH, **options), ours.generate(**BATCH, **options))


def test_beams_read_a_long_prompt_once(monkeypatch):
    eager, ours = pair("llama")
    plans, plan = [], AttentionBackend.plan
    monkeypatch.setattr(AttentionBackend, "plan", lambda *given: plans.append(plan(*given)) or plans[-1])
    batch, options = left_padded(models.prompts(390)), GREEDY | {"num_beams": 4, "max_new_tokens": 3}
    assert_same(eager.generate(**batch, **options), ours.generate(**batch, **options))
    stats = plans[-1].stats()
    assert stats.keys_needed - stats.keys_read == 3 * 384


def test_repeated_calls_do_not_affect_each_other():
    eager, ours = pair("gemma2")
    for batch in (BATCH, ONE, BATCH):
        assert_same(eager.generate(**batch, **GREEDY), ours.generate(**batch, **GREEDY))


def test_a_prompt_in_chunks():
    eager, ours = pair("gemma2")
    assert_same(eager.generate(**BATCH, **GREEDY), ours.generate(**BATCH, **GREEDY, prefill_chunk_size=16))


def test_rejected_drafts_are_rolled_back():
    eager, ours = pair("llama")
    _, assistant = pair("llama", seed=1)
    assert_same(eager.generate(**ONE, **GREEDY), ours.generate(**ONE, **GREEDY, assistant_model=assistant))


def test_a_second_turn_continues_the_users_cache_past_padding_in_the_middle():
    def two_turns(model):
        cache = transformers.DynamicCache()
        first = model.generate(**BATCH, **GREEDY, past_key_values=cache).sequences
        reply = left_padded(models.prompts(2, 19, 5, 9, seed=1))
        tokens = torch.cat([first, reply["input_ids"]], 1)
        mask = torch.cat([BATCH["attention_mask"], first.new_ones(4, 20), reply["attention_mask"]], 1)
        assert cache.get_seq_length() == first.shape[1] - 1
        return model.generate(tokens, attention_mask=mask, **GREEDY, past_key_values=cache)

    assert_same(*map(two_turns, pair("llama")))
    with pytest.raises(ValueError, match="spans no padding"):
        two_turns(pair("mistral")[1])


def test_copies_of_a_prompts_cache_are_independent():
    eager, ours = pair("llama")
    with torch.no_grad():
        cache = ours(ONE["input_ids"]).past_key_values
    for ending in models.prompts(3, 12, seed=2):
        batch = left_padded([ONE["input_ids"][0].tolist() + ending])
        assert_same(
            eager.generate(**batch, **GREEDY), ours.generate(**batch, **GREEDY, past_key_values=copy.deepcopy(cache))
        )


def test_a_cache_that_an_earlier_release_saved_goes_on():
    eager, ours = pair("llama")
    with torch.no_grad():
        cache = ours(ONE["input_ids"][:, :-1]).past_key_values
    for layer in cache.layers:
        for name in vars(layer).keys() - {"shared", "is_initialized", "_columns", "_tensors", "_pages"}:
            delattr(layer, name)
    cache = pickle.loads(pickle.dumps(cache, 2).replace(b"BatchTable", b"Table"))
    assert_same(eager.generate(**ONE, **GREEDY), ours.generate(**ONE, **GREEDY, past_key_values=cache))


def test_a_cache_can_be_repeated_selected_from_and_reset():
    eager, ours = pair("llama")
    cache = ours(**BATCH).past_key_values
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([1, 0, 7]))
    batch = {
        name: torch.cat([x[[0, 0, 3]], x.new_tensor([[5], [6], [7]]).clamp(max=x.max())], 1)
        for name, x in BATCH.items()
    }
    got = ours(batch["input_ids"][:, -1:], attention_mask=batch["attention_mask"], past_key_values=cache).logits
    assert_close(got[:, -1], eager(**batch).logits[:, -1])
    cache.reset()
    assert_same(eager.generate(**ONE, **GREEDY), ours.generate(**ONE, **GREEDY, past_key_values=cache))


@pytest.mark.parametrize("kind", ["gemma2", "gemma4_text"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_plain_forward_with_padding_on_the_right(kind, use_cache):
    eager, ours = pair(kind)
    batch = {name: x.flip(1) for name, x in BATCH.items()}
    real = batch["attention_mask"].bool()
    expected, got = (model(**batch, use_cache=use_cache).logits[real] for model in (eager, ours))
    assert_close(got, expected)


def test_bfloat16_is_as_close_to_float32_as_eager_attention_is():
    eager, ours = pair("llama")
    exact = eager(**ONE).logits
    theirs, mine = (
        (models.cast_weights(model, torch.bfloat16)(**ONE).logits - exact).norm() for model in (eager, ours)
    )
    assert mine < 1.1 * theirs


def test_a_vision_model_keeps_its_encoders_attention():
    eager = models.gemma3_with_images().to(DEVICE)
    enable(ours := copy.deepcopy(eager))
    assert ours.config.vision_config._attn_implementation == "eager"
    options = GREEDY | {"token_type_ids": torch.zeros_like(BATCH["input_ids"])}
    assert_same(eager.generate(**BATCH, **options), ours.generate(**BATCH, **options))


def test_it_can_be_turned_off_again():
    eager, ours = pair("llama")
    paged = ours(**ONE).past_key_values
    ours.set_attn_implementation("sdpa")
    assert_same(eager.generate(**BATCH, **GREEDY), ours.generate(**BATCH, **GREEDY))
    tokens = torch.cat([ONE["input_ids"], ONE["input_ids"][:, :1]], 1)
    assert_close(ours(tokens[:, -1:], past_key_values=paged).logits[:, -1], eager(tokens).logits[:, -1])


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_summary_decode_is_exact_within_its_budget_and_sparse_past_it(options):
    eager, ours = pair("gemma2", SummaryDecode(64, local_window=16, dense_below=0))
    options = GREEDY | options
    assert_same(eager.generate(**ONE, **options), ours.generate(**ONE, **options))
    batch = left_padded(models.prompts(300, 200))
    expected, got = eager.generate(**batch, **options), ours.generate(**batch, **options)
    assert_close(got.logits[0], expected.logits[0])  # the prompt is dense
    assert (got.logits[1] - expected.logits[1]).abs().max() > 0.01


def test_a_prompts_last_chunk_of_one_token_is_dense():
    eager, ours = pair("llama", SummaryDecode(64, local_window=16, dense_below=0))
    batch, options = left_padded(models.prompts(301, 200)), GREEDY | {"max_new_tokens": 2}
    expected = eager.generate(**batch, **options)
    for model in (ours, copy.deepcopy(ours)):
        got = model.generate(**batch, **options, prefill_chunk_size=100)
        assert_close(got.logits[0], expected.logits[0])
        assert (got.logits[1] - expected.logits[1]).abs().max() > 0.01  # the decode after it is sparse


def test_a_chunk_that_padding_leaves_one_token_of_is_dense():
    eager, ours = pair("llama", SummaryDecode(64, local_window=16, dense_below=0))
    tokens = left_padded(models.prompts(304))["input_ids"]
    mask = (torch.arange(304, device=DEVICE) < 301)[None].long()
    got = ours(tokens[:, 300:], mask, past_key_values=ours(tokens[:, :300]).past_key_values).logits[:, 0]
    assert_close(got, eager(tokens[:, :301]).logits[:, -1])


def test_summaries_survive_the_caches_growth():
    _, ours = pair("llama", SummaryDecode(64, local_window=16, dense_below=0), num_hidden_layers=1)
    grown = ours.generate(**ONE, **GREEDY | {"max_new_tokens": 200})
    # With one layer, keys do not depend on how earlier tokens attended. So a fresh cache must give the same step.
    cache = ours(grown.sequences[:, :-2]).past_key_values
    fresh = ours(grown.sequences[:, -2:-1], past_key_values=cache).logits[:, 0]
    assert_close(grown.logits[-1], fresh)


def test_summary_decode_picks_the_same_keys_from_a_copy_as_from_pages():
    _, ours = pair("llama", SummaryDecode(64, local_window=16, dense_below=0))
    tokens = left_padded(models.prompts(300))["input_ids"]
    paged, plain = (ours(tokens[:, :-1]).past_key_values for _ in range(2))
    assert all(layer.keys.shape[2] == 299 for layer in plain.layers)
    from_pages, from_a_copy = (ours(tokens[:, -1:], past_key_values=cache).logits for cache in (paged, plain))
    assert (is_paged(paged), is_paged(plain)) == ([True, True], [False, False])
    assert_close(from_a_copy, from_pages)
    assert (from_a_copy[:, 0] - ours(tokens).logits[:, -1]).abs().max() > 0.01


def test_a_window_that_only_the_cache_has_is_kept():
    """Moshi's mask is plain causal. So its prompt sees every key, and a decode sees four."""
    eager, ours = pair("moshi", sliding_window=4, ffn_dim=128)
    for options in ({}, {"prefill_chunk_size": 16}, {"num_beams": 2}):
        assert_same(eager.generate(**BATCH, **GREEDY, **options), ours.generate(**BATCH, **GREEDY, **options))


def test_gemma_4s_drafter_sees_the_whole_context():
    """The target checks each draft, so its tokens would hide a blind drafter. This compares the drafter's logits."""
    eager, ours = pair("gemma4_text")
    text = models.CONFIGS["gemma4_text"] | {"vocab_size": models.VOCABULARY, "initializer_range": 0.12}
    text |= {"num_kv_shared_layers": 4, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = transformers.Gemma4AssistantConfig(
        text_config=transformers.Gemma4TextConfig(**text), backbone_hidden_size=128
    )
    drafter = transformers.Gemma4AssistantForCausalLM._from_config(config, attn_implementation="eager")
    drafter.to(DEVICE).eval().generation_config.num_assistant_tokens = 3

    def run(model):
        drafts = []
        (assistant := copy.deepcopy(drafter)).register_forward_hook(lambda *call: drafts.append(call[2].logits))
        return model.generate(**ONE, **GREEDY | {"max_new_tokens": 8}, assistant_model=assistant), torch.cat(drafts)

    (expected, expected_drafts), (got, drafts) = run(eager), run(ours)
    assert_same(expected, got)
    assert_close(drafts, expected_drafts)
    assert is_paged(got.past_key_values)[:2] == [True, True]


def test_keys_that_outlive_their_place_in_the_cache_are_refused():
    _, ours = pair("gemma4_text")
    first = ours(**ONE, return_shared_kv_states=True)
    first.past_key_values.crop(-30)
    ours(**left_padded(models.prompts(5)) | {"attention_mask": None}, past_key_values=first.past_key_values)
    with pytest.raises(ValueError, match="has changed since"):
        first.shared_kv_states["full_attention"][0].sum()


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}])
def test_a_model_can_choose_it_by_name(saved, kind, options):
    eager = saved(kind).to(DEVICE)
    ours = transformers.AutoModelForCausalLM.from_pretrained(eager.name_or_path, attn_implementation="kvattn")
    expected = eager.generate(**BATCH, **GREEDY, **options)
    for first_layer_is_paged in (kind == "llama", True):  # Gemma 2's window has dropped keys before kvattn meets it
        assert_same(expected, got := ours.to(DEVICE).generate(**BATCH, **GREEDY, **options))
        assert is_paged(got.past_key_values) == [first_layer_is_paged, True]


def test_chosen_by_name_it_runs_image_encoders_and_cross_attention_too():
    eager = models.gemma3_with_images().to(DEVICE)
    (ours := copy.deepcopy(eager)).set_attn_implementation("kvattn")
    assert ours.config.vision_config._attn_implementation == "kvattn"
    image = torch.randn(2, 3, 8, 8, device=DEVICE)
    assert_close(*(model.model.vision_tower(image).last_hidden_state for model in (ours, eager)))

    sizes = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": models.VOCABULARY, "init_std": 0.2}
    config = transformers.BartConfig(**sizes, encoder_attention_heads=4, decoder_attention_heads=4)
    eager = transformers.BartModel._from_config(config, attn_implementation="eager").to(DEVICE).eval()
    (ours := copy.deepcopy(eager)).set_attn_implementation("kvattn")
    inputs = BATCH | {"decoder_input_ids": ONE["input_ids"].repeat(4, 1), "use_cache": False}
    assert_close(*(model(**inputs).last_hidden_state for model in (ours, eager)))


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("head", ["Model", "ForSequenceClassification"])
def test_embedders_and_rerankers(head, use_cache):
    config = models.build("qwen3", use_cache=use_cache).config
    eager = getattr(transformers, f"Qwen3{head}")._from_config(config, attn_implementation="eager").to(DEVICE).eval()
    enable(ours := copy.deepcopy(eager))
    assert ours.config._attn_implementation == "kvattn"
    real = BATCH["attention_mask"].bool() if head == "Model" else slice(None)
    assert_close(ours(**BATCH)[0][real], eager(**BATCH)[0][real])


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kind", ["qwen3", "mistral"])
def test_an_embedder_may_attend_both_ways(kind, use_cache):
    real, inputs = BATCH["attention_mask"].bool(), BATCH | {"use_cache": use_cache}
    eager, ours = pair(kind, is_causal=False)
    assert_close(got := ours(**inputs).logits[real], eager(**inputs).logits[real])
    assert (got - pair(kind)[0](**inputs).logits[real]).abs().max() > 0.1


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_it_continues_a_cache_that_another_implementation_filled(kind):
    eager, ours = pair(kind)
    positions = (BATCH["attention_mask"].cumsum(1) - 1).clamp(min=0)
    batch = {name: x[[0, 2, 3]] for name, x in BATCH.items()}
    with torch.no_grad():
        start = {name: x[:, :-3] for name, x in batch.items()}
        cache = eager(**start, position_ids=positions[[0, 2, 3], :-3]).past_key_values
    assert_same(eager.generate(**batch, **GREEDY), ours.generate(**batch, **GREEDY, past_key_values=cache))
    assert is_paged(cache) == [kind == "llama", True]


def test_a_layer_whose_tensors_are_read_takes_edits_and_the_others_stay_paged():
    def edit(model):
        with torch.no_grad():
            cache = model(**BATCH).past_key_values
            cache.layers[0].values[:, :, -1] = 3
            cache.reorder_cache(rows := torch.tensor([3, 3, 0, 2], device=DEVICE))
            mask = torch.nn.functional.pad(BATCH["attention_mask"][rows], (0, 1), value=1)
            return model(rows[:, None] + 1, attention_mask=mask, past_key_values=cache)

    expected, got = map(edit, pair("llama"))
    assert_close(got.logits, expected.logits)
    assert is_paged(got.past_key_values) == [False, True]


def test_a_model_that_first_reads_its_keys_after_beams_have_forked():
    def read_keys_from_the_third_step(model):
        cache, calls = transformers.DynamicCache(), itertools.count()

        def update(keys, values, layer, *others, **options):
            pair = transformers.DynamicCache.update(cache, keys, values, layer, *others, **options)
            return [x.clone() for x in pair] if layer == 1 and next(calls) >= 2 else pair

        cache.update = update
        return model.generate(**BATCH, **GREEDY, num_beams=3, past_key_values=cache)

    expected, got = map(read_keys_from_the_third_step, pair("llama"))
    assert_same(expected, got)
    assert is_paged(got.past_key_values) == [True, False]


@torch.no_grad()
def test_a_compiled_model_starts_a_cache_or_continues_a_paged_one():
    eager, ours = pair("gemma2")
    compiled, tokens = torch.compile(ours, backend="eager"), ONE["input_ids"]
    for first in (compiled, ours):
        got = compiled(tokens[:, -1:], past_key_values=first(tokens[:, :-1]).past_key_values)
        assert_close(got.logits[:, 0], eager(tokens).logits[:, -1])


def test_generate_batch_is_refused_by_transformers():
    with pytest.raises(ValueError, match="kvattn"):
        pair("llama")[1].generate_batch(models.prompts(3, 5), transformers.GenerationConfig(max_new_tokens=2))


def hide_a_cached_token(model):
    mask = torch.ones(1, 41, dtype=torch.long, device=DEVICE)
    mask[0, 3] = 0
    model(ONE["input_ids"][:, :1], attention_mask=mask, past_key_values=model(**ONE).past_key_values)


def pack_two_sequences(model):
    model(ONE["input_ids"], position_ids=torch.arange(40, device=DEVICE)[None] % 20, use_cache=False)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda model: model.generate(**ONE, **GREEDY, cache_implementation="static"), "DynamicCache"),
        (lambda model: model(ONE["input_ids"], torch.zeros(1, 1, 40, 40, device=DEVICE)), "2D attention_mask"),
        (lambda model: model(**ONE, output_attentions=True), "output_attentions"),
        (lambda model: model.train()(**ONE), "dropout"),
        (hide_a_cached_token, "the mask that filled the cache"),
        (pack_two_sequences, "another pattern"),
    ],
)
def test_what_it_cannot_serve_is_refused(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(pair("llama", attention_dropout=0.1)[1])


def test_gradients_are_refused():
    logits = pair("llama")[1](**ONE).logits
    with pytest.raises(RuntimeError, match="no gradients"):
        logits.sum().backward()


def test_models_that_it_cannot_serve_are_refused():
    with pytest.raises(ValueError, match="attention of its own"):
        enable(models.build("bloom"))
    with pytest.raises(ValueError, match="computes with the mask itself"):
        pair("doge")[1](**ONE)
    with pytest.raises(ValueError, match="without a sliding window"):
        enable(models.build("mistral"), SummaryDecode(256))
    with pytest.raises(ValueError, match="has no decoder"):
        enable(transformers.BertModel(transformers.BertConfig(hidden_size=12, num_hidden_layers=1)), kv_format="int8")
    with pytest.raises(TypeError, match="SummaryDecode"):
        enable(models.build("llama"), 4096)


@pytest.mark.parametrize(("kind", "kv_format"), [("llama", "int8"), ("gemma2", "k6v4")])
def test_a_compact_cache_gives_attention_over_its_rounded_keys(kind, kv_format):
    eager, ours = pair(kind)
    enable(ours, SummaryDecode(4096), kv_format=kv_format)
    plain = eager(**BATCH).logits[:, -1]
    models.round_like(kv_format, eager)
    want, got = (model.generate(**BATCH, **GREEDY | {"max_new_tokens": 5}, num_beams=2) for model in (eager, ours))
    assert got.sequences.tolist() == want.sequences.tolist()
    # The two can round a borderline value differently, so they are compared by the error that rounding explains.
    rounding = (want.logits[0][::2] - plain).norm()
    assert all((a - b).norm() < rounding / 3 for a, b in zip(got.logits, want.logits, strict=True))
    assert all(layer._tensors[0].dtype == torch.uint8 for layer in got.past_key_values.layers)


def test_a_compact_cache_keeps_its_format_and_can_be_handed_back():
    eager, ours = pair("llama")
    enable(ours, kv_format="int8")
    with torch.no_grad():
        want, cache = (model(**ONE).past_key_values for model in (eager, ours))
    enable(ours)
    with pytest.raises(ValueError, match="filled with kv_format=int8, and the model has kv_format=None"):
        ours(ONE["input_ids"][:, :1], past_key_values=cache)
    assert 0 < (cache.layers[0].keys - want.layers[0].keys).norm() < 0.01 * want.layers[0].keys.norm()
    with pytest.raises(ValueError, match="kv_format must be"):
        enable(ours, kv_format="fp8")
