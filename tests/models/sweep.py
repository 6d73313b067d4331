"""Holds `from_hf_config` to a family's own attention, and says what came of it."""

import contextlib
import copy
import json
import warnings

import torch
import transformers

from kvattn import AttentionSpec
from kvattn.models.families.others import REFUSED, WRAPPERS
from tests.models.changes import CHANGES, EXCEPTIONS, OWN_CHANGES, SERVED, WINDOW
from tests.models.observe import observe
from tests.support import families

EXACT = "Read exactly"
SOME_LAYERS = "Read exactly, and layers with other or no attention are refused"
THROUGH_TEXT = "Read as its `text_config`"
NORMS_LAST = "Read exactly, but the model scales q or k by channel after rotary"
WHOLE_ONLY = "Read exactly without blocks, and refused with them"
PICKS = "Read exactly, and the model's indexer supplies `picked`"
OWN_ROTARY = "Read exactly with `rotary=None`, and refused without it"
SPECIAL = {
    **dict.fromkeys(("dory", "hunyuan_v1_dense", "hunyuan_v1_moe"), NORMS_LAST),
    **dict.fromkeys(("axk2", "deepseek_v32", "glm_moe_dsa", "hy_v4"), PICKS),
    "big_bird": WHOLE_ONLY,
    "nanochat": OWN_ROTARY,
}
# What a model supplies beside its spec.
SCALES_Q_FIRST, ALIBI = {"opt", "xglm", "xlm"}, {"bloom", "mpt"}


def read(config, layer, **overrides):
    """A spec, or the message of a refusal. A warning is an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            return AttentionSpec.from_hf_config(config, layer, **overrides)
        except ValueError as error:
            return str(error)


def saved(config):
    """What `save_pretrained` writes."""
    return json.loads(config.to_json_string())


def default_config(family, **stated):
    """None where transformers makes no such config."""
    with contextlib.suppress(Exception):
        return transformers.CONFIG_MAPPING[family](**stated)


def result_of(family):
    """Fails if the family is read wrongly, or is refused for no reason."""
    if reason := REFUSED.get(WRAPPERS.get(family, family)):
        _check_refusal(family, reason)
        return f"Refused: {reason}"
    if family in WRAPPERS:
        _check_wrapper(family)
        return THROUGH_TEXT
    every_layer = compare(family, None if family == "moshi" else WINDOW)
    for name, changes in CHANGES.items():
        refused = EXCEPTIONS.get((family, name), "")
        if refused is not None and not (name == "one KV head" and changes.keys() <= families.settings(family).keys()):
            with contextlib.suppress(families.UnbuildableError):
                compare(family, None, changes, refused)
    for changes in OWN_CHANGES.get(family, ()):
        compare(family, WINDOW, changes)
    if SPECIAL.get(family) in (WHOLE_ONLY, OWN_ROTARY):
        assert isinstance(read(default_config(family), 0), str)
    return SPECIAL.get(family, EXACT if every_layer else SOME_LAYERS)


def compare(family, window=None, changes=None, refused=""):
    """Hold each form of a small model's config to each layer, and return whether all of them were served.

    A refusal must be of a layer that has no attention, or say `refused`.
    """
    changes = SERVED.get(family, {}) | (changes or {})
    model = families.build(family, window, **copy.deepcopy(changes))
    if SPECIAL.get(family) != NORMS_LAST:
        _vary_constants(model)
    overrides = {"rotary": None} if SPECIAL.get(family) == OWN_ROTARY else {}
    calls = observe(model, unrotated=not overrides)
    assert calls, f"{family} with {changes}: no attention was seen"
    given = {"model_type": family, **families.settings(family, window), **changes}
    forms = {"object": model.config, "saved file": saved(model.config), "keys as given": given}

    every_layer, config = True, model.config.get_text_config()
    # HRM counts each layer once for each time that it runs.
    for layer in range(getattr(config, "num_layers_per_stack", config.num_hidden_layers)):
        own = [call for call in calls if call.layer == layer]
        for spec, form in {read(keys, layer, **overrides): form for form, keys in forms.items()}.items():
            where = f"{family} with {changes}, from the {form}: layer {layer}"
            if isinstance(spec, str):
                other_kind = f"layer {layer} must be" in spec and (not own or "got indexed_attention" in spec)
                assert other_kind or (refused and refused in spec), f"{where} is refused: {spec}"
                every_layer = False
                continue
            assert own, f"{where} has no attention, but is read as {spec}"
            for call in own[:2]:
                error = call.error(spec, **_supplied(family, config, spec))
                assert not error, f"{where} is read as {spec}, but {error}"
    return every_layer


def _check_wrapper(family):
    text = families.settings(family, WINDOW)["text_config"] | SERVED.get(WRAPPERS[family], {})
    try:
        compare(family, WINDOW, {"text_config": text})
    except families.UnbuildableError as error:
        if "ImportError" not in str(error):  # its vision tower needs another library
            raise
        config = transformers.CONFIG_MAPPING[family](text_config=text)
        for layer in range(families.LAYERS):
            assert read(config, layer) == read(saved(config), layer) == read(config.text_config, layer)


def _check_refusal(family, reason):
    """It is refused by name, and to read it as a Llama would serve none of its layers."""
    assert f"has {reason}" in read({"model_type": family}, 0)
    assert f"has {reason}" in read({"model_type": family, "text_config": {} if family in WRAPPERS else None}, 0)
    if (config := default_config(family)) is None:
        return
    assert f"has {reason}" in read(config, 0)
    assert f"has {reason}" in read(saved(config), 0)
    if _as_a_llama(config) and not family.endswith("_assistant"):  # which cannot run alone
        _vary_constants(model := families.build(family, WINDOW))
        specs = _as_a_llama(model.config)
        assert all(call.error(specs[call.layer]) for call in observe(model, unrotated=False) if call.layer in specs)


def _as_a_llama(config):
    keys = getattr(config, "text_config", config).to_dict() | {"model_type": "unheard_of"}
    specs = {}
    for layer in range(families.LAYERS):
        with contextlib.suppress(ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            specs[layer] = AttentionSpec.from_hf_config(keys, layer, rotary=None)
    return specs


def _vary_constants(model):
    """Norms start as ones and biases as zeros, which would hide where in a layer they apply."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.is_floating_point() and (weight == weight.flatten()[:1]).all():
            weight += 0.2 * torch.rand(weight.shape, generator=generator)


def _supplied(family, config, spec):
    slopes = 2 ** (-8 * torch.arange(1, spec.num_q_heads + 1) / spec.num_q_heads)
    if family == "falcon" and config.alibi:
        return {"alibi_slopes": slopes * spec.head_dim**-0.5}
    if family in ALIBI:
        return {"alibi_slopes": slopes}
    return {"q_scale": spec.head_dim**-0.5} if family in SCALES_Q_FIRST else {}
