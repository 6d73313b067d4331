"""Holds `from_hf_config` to each family's own attention. `python -m tests.models.sweep` rewrites the results' page."""

import contextlib
import copy
import json
import re
import warnings
from pathlib import Path

import torch
import transformers

from kvattn import AttentionSpec
from kvattn.models.families import REFUSED, WRAPPERS
from tests.models.observe import observe
from tests.support import families

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
EXACT, SOME_LAYERS = "Read exactly", "Read exactly, and layers with other or no attention are refused"
THROUGH_TEXT, OWN_ROTARY = "Read exactly, through `text_config`", "Read exactly with `rotary=None`, and else refused"
NORMS_LAST = "Read exactly, but q or k is scaled by channel after rotary"
WINDOW = 5

# What a model supplies beside its spec.
SCALES_Q_FIRST = {"opt", "xglm", "xlm"}
ALIBI = {"bloom", "mpt"}
SCALES_AFTER_ROTARY = {"hunyuan_v1_dense", "hunyuan_v1_moe", "dory"}
ROTATES_ITSELF = {"nanochat"}

_SLIDING, _FULL = "sliding_attention", "full_attention"
_YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
# Every family gets each of these, whether or not it reads the keys. It may fail to build with them.
CHANGES = {
    "a wider head": {"head_dim": 32},
    "one KV head": {"num_key_value_heads": 1},
    "other families' keys": {
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 7,
        "attention_multiplier": 0.4,
        "scale_attn_by_inverse_layer_idx": True,
        "rope_local_base_freq": 50.0,
        "sliding_window": WINDOW,
        "sliding_window_pattern": 3,
        "global_attn_every_n_layers": 2,
        "full_attention_interval": 2,
        "no_rope_layer_interval": 2,
    },
    "layer_types": {"sliding_window": WINDOW, "use_sliding_window": True, "layer_types": [_FULL, _SLIDING, _SLIDING, _FULL, _SLIDING, _FULL], "no_rope_layers": [1, 0, 1, 1, 1, 0], "scale_attn_weights": False},
    "rope_theta and partial_rotary_factor": {"rope_theta": 300.0, "partial_rotary_factor": 0.75},
    "the first rope_scaling": {"rope_theta": 300.0, "rope_scaling": {"type": "yarn", **_YARN}},
    "rope_scaling beside rope_parameters": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
        "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    },
}
# Where one of those is refused, and with what words. None marks a change that is not compared.
EXCEPTIONS = {
    ("dbrx", "rope_theta and partial_rotary_factor"): "attn_config.rope_theta",
    ("dbrx", "the first rope_scaling"): "attn_config.rope_theta",
    ("gpt_neox", "a wider head"): "config.head_dim",
    **{(family, "the first rope_scaling"): "undoes its gain" for family in ("hunyuan_v1_dense", "hunyuan_v1_moe")},
    # transformers drops the scaling without a word.
    **{(family, "the first rope_scaling"): "beside a type of 'yarn'" for family in ("gemma3_text", "gemma3n_text", "modernbert-decoder", "olmo3")},
    # These two have tests of their own: such a file loads as a Ministral, and Moshi's window is in its cache.
    ("mistral", "layer_types"): None,
    ("moshi", "layer_types"): None,
    ("moshi", "other families' keys"): None,
    # Their attention is in layers called "hybrid".
    ("zamba", "layer_types"): None,
    ("zamba2", "layer_types"): None,
}
# Keys and spellings that only some families have. These must build.
OWN_CHANGES = {
    "bert": [{"is_decoder": False}],
    "bloom": [{"n_embed": 32}],
    "cohere2_moe": [
        {"first_k_dense_replace": 2, "prefix_dense_intermediate_size": 32},
        {"first_k_dense_replace": 3, "prefix_dense_intermediate_size": 32, "prefix_dense_sliding_window_pattern": 2},
    ],
    "ergo": [{"global_attention_every_n_layers": 2, "local_attention_window": 3}],
    "exaone": [{"num_layers": 3}],
    "exaone4": [{"sliding_window": None, "layer_types": [_FULL] * 6}],
    "falcon": [{"multi_query": False}, {"new_decoder_architecture": True, "num_kv_heads": 2}, {"alibi": True}],
    "gemma3_text": [{"rope_theta": 300.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}],
    "gemma3n_text": [{"rope_scaling": {"rope_type": "yarn", **_YARN}}],
    "gemma4_text": [
        {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        {"num_global_key_value_heads": 1, "layer_types": [_FULL, _SLIDING] * 3},
        {"per_layer_config": {"5": {"head_dim": 48, "num_key_value_heads": 4}}},
        {"layer_types": [_SLIDING, _FULL] * 3, "num_kv_shared_layers": 2, "use_bidirectional_attention": "vision"},
    ],
    "gpt_bigcode": [{"multi_query": False}],
    "gpt_neox": [{"rotary_pct": 0.5, "rotary_emb_base": 300}],
    "granite_swa": [{"layer_rope_theta": [300.0, 0, 1e4, 0, 50.0, 300.0]}],
    "granitemoehybrid": [{"position_embedding_type": "rope"}],
    "hunyuan_v1_dense": [{"rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}}],
    "laguna": [{"num_attention_heads_per_layer": [4, 6, 4, 8, 2, 4]}],
    "lfm2": [{"layer_types": None, "full_attn_idxs": [0, 4]}],
    "llama": [{"original_max_position_embeddings": 64, "rope_scaling": {"rope_type": "yarn", **_YARN}}],
    "mellum": [{"layer_types": [_SLIDING, _FULL] * 3, "rope_parameters": {_SLIDING: {"rope_theta": 50.0}, _FULL: {"rope_theta": 300.0, "rope_type": "yarn", **_YARN}}}],
    "mimo_v2_flash": [{"sliding_window_size": 3, "v_head_dim": 8}],
    "minimax_m2": [{"rotary_dim": 8}],
    "modernbert-decoder": [
        {"global_rope_theta": 300.0, "local_rope_theta": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    ],
    "mpt": [{"attn_config": {"softmax_scale": 0.4}}],
    "nemotron_h": [{"hybrid_override_pattern": "*M-*E"}],
    "olmo3": [{"rope_scaling": {"rope_type": "yarn", **_YARN}}],
    "olmo_hybrid": [{"rope_parameters": {"rope_type": "default", "rope_theta": None}}],
    "phi3": [{"rope_scaling": {"type": "su", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}}],
    "roformer": [{"is_decoder": False}],
    "zamba2": [{"use_mem_rope": True}],
    "zaya": [{"layer_types": ["hybrid", "hybrid_sliding"] * 3}],
}
# What the small model needs for its attention to be one that kvattn serves.
SERVED = {
    "big_bird": {"attention_type": "original_full"},
    "cohere_compass_text": {"rope_parameters": {kind: {"rope_theta": 300.0} for kind in (_FULL, _SLIDING)}},
    "mimo_v2_flash": {"head_dim": 24},  # a third of it is rotated
}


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


def refusal(family):
    return REFUSED.get(family) or REFUSED.get(WRAPPERS.get(family))


def sweep(family):
    """Hold the family's entry to small models with every change, and return its result."""
    result = compare(family, WINDOW if family != "moshi" else None)
    if family in WRAPPERS:
        return THROUGH_TEXT
    for name, changes in CHANGES.items():
        if (refused := EXCEPTIONS.get((family, name), "")) is not None:
            with contextlib.suppress(families.UnbuildableError):
                compare(family, None, changes, refused)
    for changes in OWN_CHANGES.get(family, ()):
        compare(family, WINDOW, changes)
    return result


def compare(family, window=None, changes=None, refused=""):
    """Build a model, and hold each form of its config to each layer. A refusal may only be one that says `refused`."""
    __tracebackhide__ = True
    changes = SERVED.get(family, {}) | (changes or {})
    model = families.build(family, window, **copy.deepcopy(changes))
    if family not in SCALES_AFTER_ROTARY:
        _vary_constants(model)
    overrides = {"rotary": None} if family in ROTATES_ITSELF else {}
    calls = observe(model, unrotated=not overrides)
    assert calls, f"{family} with {changes}: no attention was seen"
    given = {"model_type": family, **families.settings(family, window), **changes}
    forms = {"object": model.config, "saved file": saved(model.config), "keys as given": given}

    result = OWN_ROTARY if overrides else NORMS_LAST if family in SCALES_AFTER_ROTARY else EXACT
    config = model.config.get_text_config()
    # HRM counts each layer once for each time that it runs.
    for layer in range(getattr(config, "num_layers_per_stack", config.num_hidden_layers)):
        own = [call for call in calls if call.layer == layer]
        for spec, form in {read(keys, layer, **overrides): form for form, keys in forms.items()}.items():
            where = f"{family} with {changes}, from the {form}: layer {layer}"
            if isinstance(spec, str):
                other_kind = f"layer {layer} must be" in spec and (not own or "got indexed_attention" in spec)
                assert other_kind or (refused and refused in spec), f"{where} is refused: {spec}"
                result = SOME_LAYERS
                continue
            assert own, f"{where} has no attention, but is read as {spec}"
            for call in own[:2]:
                error = call.error(spec, **_supplied(family, config, spec))
                assert not error, f"{where} is read as {spec}, but {error}"
    return result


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
    return {"alibi_slopes": slopes if family in ALIBI else None, "q_scale": spec.head_dim**-0.5 if family in SCALES_Q_FIRST else 1}


def published():
    """The page's result for each family."""
    rows = re.findall(r"^\| (.+?) \| \d+ \| (.+) \|$", PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    return {family: result for result, names in rows for family in names.split(", ")}


def published_version():
    return re.search(r"^With transformers (\S+):$", PAGE.read_text(encoding="utf-8"), re.MULTILINE)[1]


def result_of(family):
    if reason := refusal(family):
        return f"Refused: {reason}"
    try:
        return sweep(family)
    except families.UnbuildableError as error:
        if family in WRAPPERS and "ImportError" in str(error):  # its vision tower needs another library
            return THROUGH_TEXT
        raise


def table(results, version):
    order = [EXACT, SOME_LAYERS, NORMS_LAST, OWN_ROTARY, THROUGH_TEXT]
    rows = [f"With transformers {version}:", "", "| Result | Count | `model_type` |", "|---|---|---|"]
    for result in order + sorted(set(results.values()) - set(order)):
        if names := sorted(family for family in results if results[family] == result):
            rows.append(f"| {result} | {len(names)} | {', '.join(names)} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    fresh = table({family: result_of(family) for family in families.DECODERS}, transformers.__version__)
    page = re.sub(r"^With transformers .*\n\n(\|.*\n)*", fresh, PAGE.read_text(encoding="utf-8"), flags=re.MULTILINE)
    PAGE.write_text(page, encoding="utf-8")
