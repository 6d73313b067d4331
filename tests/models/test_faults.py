"""Configs that are easily misread, and damaged ones. None of these needs transformers."""

import pytest

from kvattn import AttentionSpec, Rotary
from kvattn.models.families import FAMILIES
from kvattn.models.families.unknown import UNKNOWN
from kvattn.models.family import Fixed
from kvattn.rotary import frequencies

read = AttentionSpec.from_hf_config

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 6}
LLAMA = {"model_type": "llama", **SIZES}
SLIDING, FULL = "sliding_attention", "full_attention"


def test_rope_scaling_wins_over_rope_parameters():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    config = LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}, "rope_scaling": yarn}
    assert read(config).rotary == Rotary(1e4, 8192, scaling=yarn)


@pytest.mark.parametrize(
    "ignored",
    [
        {"attn_logit_softcapping": 30.0},
        {"query_pre_attn_scalar": 7},
        {"attention_multiplier": 0.4},
        {"sliding_window": 4, "layer_types": [SLIDING] * 6},
        {"no_rope_layers": [0] * 6},
        {"partial_rotary_factor": 0.5},
    ],
    ids=lambda keys: next(iter(keys)),
)
@pytest.mark.filterwarnings("error")
def test_a_key_that_llamas_code_ignores_has_no_effect(ignored):
    spec = read(LLAMA | ignored)
    assert spec == read(LLAMA)
    assert (spec.scale, spec.window, spec.soft_cap, spec.rotary) == (0.25, None, None, Rotary(1e4, 2048))


@pytest.mark.filterwarnings("error")
def test_gemma3s_text_config_needs_no_model_type():
    local, full = (read({"model_type": "gemma3", "text_config": SIZES}, layer) for layer in (0, 5))
    assert (local.head_dim, local.scale, local.window, local.rotary) == (256, 1 / 16, 4096, Rotary(1e4, 131072))
    assert (full.window, full.rotary) == (None, Rotary(1e6, 131072))


@pytest.mark.parametrize("family", ["gemma3n_text", "gemma4_text"])
def test_gemma_3n_and_4_do_not_scale_their_scores(family):
    assert {read({"model_type": family, **SIZES}, layer).scale for layer in range(6)} == {1}


def test_gemma4s_full_layers_have_their_own_heads_and_proportional_rotary():
    own = {"per_layer_config": {"5": {"head_dim": 32, "num_key_value_heads": 1}}}
    local, full = (read({"model_type": "gemma4_text", **SIZES, "head_dim": 16, **own}, layer) for layer in (0, 5))
    assert (local.num_kv_heads, local.head_dim, local.rotary) == (2, 16, Rotary(1e4, 131072))
    assert (full.num_kv_heads, full.head_dim) == (1, 32)
    assert full.rotary == Rotary(1e6, 131072, scaling={"rope_type": "proportional", "partial_rotary_factor": 0.25})


def test_exaone4s_full_layers_have_no_rotary():
    specs = [read({"model_type": "exaone4", **SIZES}, layer) for layer in (2, 3)]
    assert [(spec.window, spec.rotary) for spec in specs] == [(4096, Rotary(1e4, 2048)), (None, None)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2"])
def test_deepseeks_yarn_scales_the_score_and_not_cos_and_sin(family):
    yarn = {
        "type": "yarn",
        "factor": 40,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    }
    config = {"model_type": family, "num_attention_heads": 128, "rope_scaling": yarn}
    spec = read(config)
    assert (spec.latent, spec.num_q_heads, spec.num_kv_heads, spec.head_dim, spec.value_dim) == (True, 128, 1, 576, 512)
    assert spec.scale == read(config, rotary=None).scale == pytest.approx(0.135234, abs=1e-6)
    assert (spec.rotary.dim, spec.rotary.interleaved, frequencies(spec.rotary, 576)[1]) == (64, True, 1)


def test_llama4s_layers_with_rotary_are_chunked():
    specs = [read({"model_type": "llama4", "text_config": SIZES}, layer) for layer in (2, 3)]
    assert [(spec.chunk, spec.window, bool(spec.rotary)) for spec in specs] == [(8192, None, True), (None, None, False)]


def test_deepseek_v4_is_refused_by_name():
    with pytest.raises(ValueError, match="'deepseek_v4' has attention over compressed keys"):
        read({"model_type": "deepseek_v4", **SIZES, "sliding_window": 128, "rope_theta": 1e4})


def test_a_multimodal_config_may_have_its_language_models_keys_at_the_top():
    with pytest.warns(UserWarning, match="no text_config, so it is read as 'llama'") as caught:
        assert read({"model_type": "fuyu", **SIZES}) == read({"model_type": "persimmon", **SIZES})
        assert read({"model_type": "llava", **SIZES}) == read(LLAMA)
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(ValueError, match="must have text_config"):
        read({"model_type": "llava"})


def test_keys_that_a_llama_lacks_are_not_guessed_at_in_silence_without_a_model_type():
    with pytest.warns(UserWarning, match="no model_type.*sliding_window"):
        assert read(SIZES | {"max_position_embeddings": 64, "sliding_window": 4}).window == 4


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        ({"num_attention_heads": 0}, ValueError, "config.num_attention_heads must be from 1"),
        ({"num_key_value_heads": 0}, ValueError, "config.num_key_value_heads must be from 1"),
        ({"num_key_value_heads": 3}, ValueError, "config.num_key_value_heads must divide"),
        ({"hidden_size": "32"}, TypeError, "config.hidden_size must be an integer, got '32'"),
        ({"rope_theta": "1e6"}, TypeError, "config.rope_theta must be a number"),
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, TypeError, "config.rope_scaling.factor must be a number"),
        ({"layer_types": [FULL] * 2}, ValueError, "config.layer_types must have an entry for each of 6 layers, got 2"),
        ({"model_type": 7}, TypeError, "config.model_type"),
        ({"text_config": "llama"}, TypeError, "config.text_config"),
        ({"torch_dtype": "bf16"}, TypeError, "dtype must be"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_damaged_config_gets_an_error_that_names_the_key(damage, error, message):
    with pytest.raises(error, match=message):
        read({"model_type": "ministral", **SIZES, **damage})


DAMAGE = [None, 0, -1, 1.5, "4", [], ["x"], [0], {}, {"x": "y"}, {SLIDING: 3, FULL: 3}, {"rope_type": ["x"]}]


@pytest.mark.filterwarnings("ignore:model_type 'unheard_of'")
@pytest.mark.parametrize("name", [*FAMILIES, "unheard_of"])
def test_damage_to_any_key_gives_a_spec_or_an_error_about_the_config(name):
    family = FAMILIES.get(name, UNKNOWN)
    config = {"model_type": name} | ({} if name in FAMILIES else {**SIZES, "max_position_embeddings": 64})
    keys = [key for key, default in family.keys.items() if not (isinstance(default, Fixed) and default.value is None)]
    for key in (spelling for each in keys for spelling in family.names.get(each, [each])):
        for index, value in enumerate(DAMAGE):
            try:
                read({**config, key: value}, index % 2 * 3)
            except (TypeError, ValueError) as error:
                assert str(error).startswith(("config", "layer ", "model_type ")), f"{key} = {value!r}: {error}"
