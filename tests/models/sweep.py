"""Holds `from_hf_config` to each family's own attention. `python -m tests.models.sweep` rewrites the results' page."""

import copy
import functools
import json
import re
import textwrap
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
SCALES_AFTER_ROTARY = {"hunyuan_v1_dense", "hunyuan_v1_moe", "dory", "ergo"}

_SLIDING, _FULL = "sliding_attention", "full_attention"
_YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
# Every family gets each of these, whether or not it reads the keys. It may fail to build with them.
CHANGES = {
    "a wider head": {"head_dim": 32},
    "one KV head": {"num_key_value_heads": 1},
    "other families' scores": {
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 7,
        "attention_multiplier": 0.4,
        "scale_attn_by_inverse_layer_idx": True,
        "no_rope_layers": [1, 0, 1, 1, 1, 0],
        "rope_local_base_freq": 50.0,
    },
    "other families' patterns": {
        "sliding_window": WINDOW,
        "sliding_window_pattern": 3,
        "global_attn_every_n_layers": 2,
        "full_attention_interval": 2,
        "no_rope_layer_interval": 2,
        "scale_attn_weights": False,
    },
    "layer_types": {"sliding_window": WINDOW, "layer_types": [_FULL, _SLIDING, _SLIDING, _FULL, _SLIDING, _FULL]},
    "rope_theta and partial_rotary_factor": {"rope_theta": 300.0, "partial_rotary_factor": 0.75},
    "the first rope_scaling": {"rope_theta": 300.0, "rope_scaling": {"type": "yarn", **_YARN}},
    "rope_scaling beside rope_parameters": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
        "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    },
}
# Keys and spellings that only some families have. These must build.
OWN_CHANGES = {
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
    "bert": [{"is_decoder": False}],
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


def compare(family, window=None, changes=None):
    """Build a model, and hold each form of its config to each layer. Returns the family's result."""
    changes = SERVED.get(family, {}) | (changes or {})
    model = families.build(family, window, **copy.deepcopy(changes))
    if family not in SCALES_AFTER_ROTARY:
        _vary_constants(model)
    calls = observe(model)
    forms = {"object": model.config, "saved file": saved(model.config)}
    forms["keys as given"] = {"model_type": family, **families.settings(family, window), **changes}
    attending = {call.layer for call in calls}
    others = set(range(model.config.get_text_config().num_hidden_layers)) - attending
    assert attending, "no attention was seen"
    for layer in others if family != "hrm_text" else ():
        for form, config in forms.items():
            assert re.match(f"layer {layer} must be", str(read(config, layer))), f"{form}: layer {layer} is read"
    result = SOME_LAYERS if others and family != "hrm_text" else EXACT
    for call in calls:
        specs = {read(config, call.layer): form for form, config in forms.items()}
        for spec, form in specs.items():
            assert not isinstance(spec, str), f"{form}: layer {call.layer} is refused: {spec}"
            error = call.error(spec, **_supplied(family, model.config, spec))
            assert not error, f"{form}: layer {call.layer} is read as {spec}, but {error}"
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
