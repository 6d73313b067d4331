"""Every decoder family of transformers is read exactly or refused by name, as docs/models.md says."""

import dataclasses

import pytest

from tests.models import page

TABLE, RELEASE, RESULTS = page.published()
transformers = pytest.importorskip("transformers", minversion=RELEASE)

from kvattn.models.families import FAMILIES  # noqa: E402
from kvattn.models.families.others import REFUSED, WRAPPERS  # noqa: E402
from tests.models import sweep  # noqa: E402
from tests.models.observe import observe  # noqa: E402
from tests.models.sweep import read  # noqa: E402
from tests.support import families  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
# A later release may add families, or drop them.
same_release = pytest.mark.skipif(page.release(transformers.__version__) != RELEASE, reason=f"the page is of {RELEASE}")


def installed(names):
    return sorted(name for name in names if name in transformers.CONFIG_MAPPING)


@pytest.mark.parametrize("family", installed(RESULTS))
def test_a_family_is_read_exactly_or_refused_as_the_page_says(family):
    assert sweep.result_of(family) == RESULTS[family]


@same_release
def test_the_page_is_current():
    assert sorted(RESULTS) == families.DECODERS, "run `python -m tests.models.page`"
    assert page.table(RELEASE, RESULTS) == TABLE
    assert FAMILIES.keys() <= {*RESULTS, *(WRAPPERS.get(family) for family in RESULTS)}
    assert list(RESULTS.values()).count(sweep.EXACT) >= 60


@pytest.mark.parametrize("family", installed(FAMILIES))
def test_what_a_config_leaves_out_is_what_transformers_assumes(family):
    needed = {"lfm2_moe": {"layer_types": ["full_attention"] * 32}}
    for stated in ({}, {"use_sliding_window": True}, {"hidden_size": 3840, "num_attention_heads": 80}):
        stated = stated | needed.get(family, {})
        if (config := sweep.default_config(family, **stated)) is None:
            assert stated != needed.get(family, {})
            continue
        config = config.to_dict()
        for layer in range(100):  # and past the last, which both refuse
            want = read(config, layer)
            assert read({"model_type": family, **stated}, layer) == want
            if isinstance(want, str) and want.startswith("layer must be from"):
                break


@same_release
def test_a_text_config_with_no_model_type_is_of_the_family_that_transformers_takes_it_for():
    taken_for = {}
    for name, kind in transformers.CONFIG_MAPPING.items():
        if "text_config" in kind.sub_configs and name not in REFUSED and (config := sweep.default_config(name)):
            taken_for[name] = getattr(config.text_config, "model_type", None)
    assert {name: text for name, text in taken_for.items() if text in FAMILIES | REFUSED} == WRAPPERS


@pytest.mark.parametrize("wrapper", installed(WRAPPERS))
def test_what_a_text_config_leaves_out_is_what_transformers_assumes(wrapper):
    for stated in ({}, {"rope_theta": 300.0}):
        text = {"model_type": WRAPPERS[wrapper], **stated}
        if config := sweep.default_config(wrapper, text_config=dict(text)):
            for layer in (0, 5, 29):
                got, want = read({"model_type": wrapper, "text_config": text}, layer), read(config, layer)
                assert got == want or (isinstance(got, str) and isinstance(want, str))


@pytest.mark.parametrize(
    "mistake",
    [{"scale": 0.26}, {"window": 6}, {"window": None}, {"soft_cap": None}, {"rotary": None}, {"num_kv_heads": 4}],
    ids=str,
)
def test_the_sweep_sees_a_spec_that_is_a_little_wrong(mistake):
    model = families.build("gemma2", 5, query_pre_attn_scalar=16, attn_logit_softcapping=5.0)
    call, spec = observe(model)[0], read(model.config, 0)
    assert not call.error(spec)
    assert call.error(dataclasses.replace(spec, **mistake))


@pytest.mark.parametrize(
    ("family", "mistake"),
    [("deepseek_v3", {"scale": 24**-0.5}), ("deepseek_v3", {"rotary": None}), ("llama4_text", {"chunk": 6})],
    ids=str,
)
def test_the_sweep_sees_a_wrong_latent_or_chunked_spec(family, mistake):
    model = families.build(family, 5)
    call, spec = observe(model)[0], read(model.config, 0)
    assert not call.error(spec)
    assert call.error(dataclasses.replace(spec, **mistake))


def test_moshis_window_is_that_of_its_cache():
    model = families.build("moshi", 4)
    cache = model(families.tokens(9), use_cache=True).past_key_values
    step = model(families.tokens(1), past_key_values=cache, output_attentions=True)
    assert {weights.shape[-1] for weights in step.attentions} == {read(model.config, 0).window} == {4}


def test_a_mistral_file_with_layer_types_is_read_as_transformers_loads_it(tmp_path):
    config = transformers.MistralConfig(num_hidden_layers=2, layer_types=["full_attention", "sliding_attention"])
    config.save_pretrained(tmp_path)
    for form in (sweep.saved(config), transformers.AutoConfig.from_pretrained(tmp_path)):
        assert [read(form, layer).window for layer in range(2)] == [None, 4096]
    assert [read(config, layer).window for layer in range(2)] == [4096, 4096]
