"""Real embedders, rerankers and Whisper, whose attention has no cache, or another sequence's."""

import numpy as np
import pytest
import torch
import transformers
from vllm.config import PoolerConfig

from tests.integrations import models
from tests.integrations.vllm.harness import (
    DECODE_GRAPHS,
    TOLERANCE,
    chosen,
    engine,
    generate,
    layers,
    save_with_tokenizer,
)

TEXTS = ["Hi", "Paris is the capital of France.", "Paged attention keeps keys and values in pages. " * 4]
TEXTS += ["Cats sleep.", "The Seine flows through the French capital."]
START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>"]
POOLING = {"runner": "pooling", "skip_tokenizer_init": False, "max_model_len": 64, "max_num_batched_tokens": 64}


def reference(auto, name):
    return auto.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").requires_grad_(False)


def kinds(llm):
    return {(layer.attn_type, layer.backend.name) for layer in layers(llm)}


@pytest.mark.checkpoint
def test_an_embedder():
    name = models.downloaded("sentence-transformers/all-MiniLM-L6-v2")
    with engine(name, **POOLING) as llm:
        assert kinds(llm) == {("encoder_only", "CUSTOM")}
        results = llm.embed(TEXTS, use_tqdm=False)
    model = reference(transformers.AutoModel, name)
    for result in results:
        mean = model(torch.tensor([result.prompt_token_ids])).last_hidden_state[0].mean(0)
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), mean / mean.norm(), atol=1e-5, rtol=0)


@pytest.mark.checkpoint
def test_a_reranker():
    name, question = models.downloaded("cross-encoder/ms-marco-MiniLM-L6-v2"), "What is the capital of France?"
    with engine(name, **POOLING) as llm:
        scores = torch.tensor([result.outputs.score for result in llm.score(question, TEXTS, use_tqdm=False)])
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    pairs = tokenizer([question] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")
    logits = reference(transformers.AutoModelForSequenceClassification, name)(**pairs).logits[:, 0]
    torch.testing.assert_close(scores, logits, atol=TOLERANCE, rtol=0)
    assert scores.argmax() == 1


def test_an_encoders_window_reaches_both_ways(tmp_path):
    shape = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
    ids = dict.fromkeys((f"{name}_token_id" for name in ("pad", "bos", "eos", "cls", "sep")), 0)
    config = transformers.ModernBertConfig(vocab_size=models.VOCABULARY, local_attention=8, **shape, **ids)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for layer in model.layers:
        layer.attn.Wqkv.weight.normal_(0, 0.2)
        layer.attn.Wo.weight.normal_(0, 0.2)
    prompts = [{"prompt_token_ids": prompt} for prompt in models.prompts(30, 1, 11)]
    pooling = POOLING | save_with_tokenizer(model, tmp_path)
    with engine(**pooling, pooler_config=PoolerConfig(pooling_type="MEAN")) as llm:
        assert [layer.impl.spec.window for layer in layers(llm)] == [None, 5]
        results = llm.embed(prompts, use_tqdm=False)
    for result in results:
        mean = model(torch.tensor([result.prompt_token_ids])).last_hidden_state[0].mean(0)
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), mean / mean.norm(), atol=1e-5, rtol=0)


@pytest.mark.checkpoint
def test_whisper(monkeypatch):
    """Its 1,500 keys are more than its decoder's longest context."""
    assert_transcribes_as_transformers(models.downloaded("openai/whisper-tiny"), monkeypatch)


def test_a_random_whisper(tmp_path, monkeypatch):
    """For a machine that cannot download."""
    shape = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    shape = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in shape.items()}
    ids = dict.fromkeys((f"{name}_token_id" for name in ("pad", "bos", "eos")), 0) | {"decoder_start_token_id": 1}
    config = transformers.WhisperConfig(vocab_size=64, d_model=64, init_std=0.2, **shape, **ids)
    config.begin_suppress_tokens = None
    words = ["<|endoftext|>", *START, *map(str, range(60))]
    tokenizer = transformers.WhisperTokenizer({word: id for id, word in enumerate(words)}, [])
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer).save_pretrained(tmp_path)
    torch.manual_seed(0)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(tmp_path)
    assert_transcribes_as_transformers(str(tmp_path), monkeypatch)


def assert_transcribes_as_transformers(name, monkeypatch):
    processor, rate = transformers.AutoProcessor.from_pretrained(name), 16_000
    start = processor.tokenizer.convert_tokens_to_ids(START)
    seconds = np.arange(rate, dtype=np.float32) / rate
    sounds = [np.sin(pitch * seconds**2) for pitch in (900, 5000)]
    prompts = [
        {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (sound, rate)}},
            "decoder_prompt": {"prompt_token_ids": start},
        }
        for sound in sounds
    ]
    sizes = {"max_model_len": 448, "max_num_batched_tokens": 1500, "kv_cache_memory_bytes": 64 << 20}
    options = {"skip_tokenizer_init": False, "skip_mm_profiling": True, "mm_encoder_attn_backend": "TORCH_SDPA"}
    # On a GPU, the audio encoder's convolutions and vLLM's own choice of its attention would round to TF32.
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    with engine(name, **options, **sizes, **DECODE_GRAPHS) as llm:
        assert kinds(llm) == {("decoder", "CUSTOM"), ("encoder_decoder", "CUSTOM")}
        results = generate(llm, prompts, 4)
    model = reference(transformers.WhisperForConditionalGeneration, name)
    for sound, result in zip(sounds, results, strict=True):
        tokens, values = chosen(result)
        features = processor(sound, sampling_rate=rate, return_tensors="pt").input_features
        logits = model(features, decoder_input_ids=torch.tensor([start + tokens[:-1]])).logits[0, len(start) - 1 :]
        best = logits.log_softmax(-1).max(-1)
        assert tokens == best.indices.tolist()
        torch.testing.assert_close(values, best.values, atol=TOLERANCE, rtol=0)
