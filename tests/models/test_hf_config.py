"""Rotary scalings and model configs, against transformers itself."""

import importlib
import json
import re
import types

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, Rotary
from tests.models.page import PAGE
from tests.support.harness import BF16, DEVICE, FP32, make_backend, make_spec

ORIGINAL = {"original_max_position_embeddings": 512}
LONGROPE = {
    "short_factor": [1 + pair / 50 for pair in range(32)],
    "long_factor": [1.0 + pair for pair in range(32)],
    **ORIGINAL,
}
SCALINGS = [
    {"rope_type": "default"},
    {"type": "linear", "factor": 4.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    {"type": "yarn", "factor": 4.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 4.0, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False, **ORIGINAL},
    {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.7, **ORIGINAL},
    {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5, **ORIGINAL},
    {"type": "longrope", **LONGROPE},
    {"rope_type": "longrope", "factor": 16.0, **LONGROPE},
    {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.5},
]


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: "-".join(map(str, list(scaling.values())[:2]))[:24])
def test_scalings_match_the_tables_of_transformers(provider, scaling):
    config = transformers.LlamaConfig(
        head_dim=64, max_position_embeddings=2048, rope_parameters={"rope_theta": 5e4, **scaling}
    )
    k, positions = (
        torch.randn(5, 1, 64, generator=torch.Generator().manual_seed(0)),
        torch.tensor([0, 1, 37, 600, 2047]),
    )
    want, _ = apply_rotary_pos_emb(k[None], k[None], *LlamaRotaryEmbedding(config)(k, positions[None]), unsqueeze_dim=2)
    backend = make_backend(provider, make_spec((1, 1), dtype=FP32, rotary=Rotary(5e4, 2048, scaling=scaling)))
    backend.write(0, k.to(DEVICE), k.to(DEVICE), slot_mapping=range(5), positions=positions)
    # transformers holds its angles in float32, which at position 2,047 is worth 2e-4 radians.
    torch.testing.assert_close(backend.cache.key(0)[0, :5].cpu(), want[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"type": "dynamic", "factor": 2.0}, "rope_type must be one of"),
        ({"type": "linear", "rope_type": "yarn", "factor": 2.0}, "rope_type must be one of"),
        ({"factor": 2.0}, r"does not take \['factor'\]"),
        ({"rope_type": "default", "mrope_section": [8, 12, 12]}, "mrope_section"),
        ({"rope_type": "llama3", "factor": 8.0}, "needs"),
        ({"rope_type": "linear", "factor": -1}, "positive"),
        ({"rope_type": "default", "rope_theta": 5.0}, "must equal theta"),
        ({"rope_type": "longrope", **LONGROPE, "long_factor": [1.0]}, "32 entries"),
    ],
)
def test_scaling_that_cannot_be_applied_is_refused(scaling, message):
    with pytest.raises(ValueError, match=message):
        make_spec(rotary=Rotary(1e4, 64, scaling=scaling))


def test_one_longrope_factor_for_every_pair_is_refused_by_name():
    with pytest.raises(TypeError, match="long_factor"):
        Rotary(1e4, 64, scaling={"type": "longrope", **LONGROPE, "long_factor": 2.0})


WINDOW = {"sliding_window": 5}
FAMILIES = {
    "llama": {"rope_parameters": {"rope_theta": 5e5, **SCALINGS[2]}},
    "mistral": WINDOW,
    "ministral": WINDOW,
    "mixtral": {"num_local_experts": 2},
    "qwen2": {**WINDOW, "use_sliding_window": True, "max_window_layers": 2},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8},
    "smollm3": {},
    "gemma": {},
    "gemma2": {**WINDOW, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9},
    "gemma3_text": {**WINDOW, "sliding_window_pattern": 3},
    "gpt_oss": {**WINDOW, "num_local_experts": 2, "num_experts_per_tok": 1},
    "granite": {"attention_multiplier": 0.4},
    "olmo2": {},
    "phi": {},
    "phi3": {"partial_rotary_factor": 0.75},
    "cohere": {},
    "cohere2": WINDOW,
    "glm4": {},
    "gpt_neox": {},
    "stablelm": {},
    "starcoder2": WINDOW,
    "gpt2": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_spec_from_a_config_reproduces_the_models_attention(family, monkeypatch):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 4, "vocab_size": 32, "pad_token_id": 0}
    if not family.startswith(("gpt2", "gpt_neox")):
        sizes |= {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(family, **sizes, **FAMILIES[family], initializer_range=0.2)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    tokens = torch.randint(1, 32, (1, 12))
    want = model(tokens, use_cache=False).last_hidden_state

    def attention(layer, q, k, v, *_, s_aux=None, **__):
        spec = AttentionSpec.from_hf_config(config, layer.layer_idx)
        assert spec == AttentionSpec.from_hf_config(json.loads(config.to_json_string(use_diff=False)), layer.layer_idx)
        backend = AttentionBackend(spec, num_layers=1, num_pages=1, device="cpu")
        rows = (x[0].transpose(0, 1) for x in (q, k, v))
        return backend.forward(0, *rows, backend.plan(AttentionMetadata([0, 12], [12], [[0]])), sinks=s_aux)[None], None

    module = importlib.import_module(type(model).__module__)
    monkeypatch.setattr(module, "apply_rotary_pos_emb", lambda q, k, *_, **__: (q, k), raising=False)
    monkeypatch.setattr(module, "eager_attention_forward", attention)
    got = model(tokens, use_cache=False).last_hidden_state
    assert not torch.equal(got, want)
    torch.testing.assert_close(got, want, atol=2e-4, rtol=0)


OLD = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 6, "max_position_embeddings": 2048}


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": SCALINGS[1], "torch_dtype": "bfloat16"},
        {"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": False, "rope_scaling": SCALINGS[3]},
        {"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": True, "max_window_layers": 4},
        {"model_type": "mistral"},
        {"model_type": "cohere2"},
        {"model_type": "gemma2", "sliding_window": 64},
        {"model_type": "gemma3_text", "sliding_window": 64, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {"model_type": "gpt_neox", "rotary_pct": 0.5, "rotary_emb_base": 20000},
        {
            "model_type": "phi3",
            **ORIGINAL,
            "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32},
        },
    ],
    ids=lambda config: config["model_type"],
)
def test_config_json_in_old_spellings_reads_as_transformers_reads_it(config):
    written = json.dumps({**OLD, "num_key_value_heads": 4, **config})
    loaded = transformers.AutoConfig.for_model(**json.loads(written))
    for layer in range(6):
        assert AttentionSpec.from_hf_config(json.loads(written), layer) == AttentionSpec.from_hf_config(loaded, layer)


@pytest.mark.parametrize("stated", [{}, {"use_sliding_window": True}, {"use_sliding_window": True, **WINDOW}], ids=len)
@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_config_json_leaves_out_is_what_transformers_assumes(family, stated):
    written = {**OLD, "model_type": family, "num_attention_heads": 64, "hidden_size": 1024, "num_hidden_layers": 32}
    loaded = transformers.AutoConfig.for_model(**written, **stated)
    for layer in range(32):
        assert AttentionSpec.from_hf_config(written | stated, layer) == AttentionSpec.from_hf_config(loaded, layer)


def test_the_pages_example_runs():
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1], names := {})
    assert len(names["specs"]) == 6


def test_first_spelling_of_longrope():
    assert Rotary(1e4, 64, scaling={"type": "su", **LONGROPE}) == Rotary(1e4, 64, scaling=SCALINGS[7])


def test_overrides_and_nested_configs():
    config = types.SimpleNamespace(text_config={**OLD, "dtype": None}, dtype="bfloat16")
    assert AttentionSpec.from_hf_config(config, max_positions=99) == AttentionSpec(
        4, 4, 64, BF16, rotary=Rotary(1e4, 99)
    )
    assert AttentionSpec.from_hf_config(config, dtype=FP32, rotary=None) == AttentionSpec(4, 4, 64, FP32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv_lora_rank": 512}, "MLA"),
        ({"attention_chunk_size": 8192}, "chunked attention"),
        ({"is_causal": False}, "bidirectional"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 6}, "got linear_attention"),
        ({"num_hidden_layers": 2}, "layer must be from 0 to 1"),
        ({"num_attention_heads": None}, "must have num_attention_heads"),
    ],
)
def test_config_that_cannot_be_served_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        AttentionSpec.from_hf_config(OLD | change, 2)


def test_unknown_architecture_is_not_guessed_in_silence():
    with pytest.warns(UserWarning, match="read as a Llama"):
        assert AttentionSpec.from_hf_config(OLD | {"model_type": "new", "rope_theta": 1e6}).rotary.theta == 1e6
    with pytest.warns(UserWarning, match="read as a Llama"), pytest.raises(ValueError, match="no rope_theta"):
        AttentionSpec.from_hf_config(OLD | {"model_type": "new"})
