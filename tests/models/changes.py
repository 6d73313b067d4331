"""The keys that the sweep sets in each family's small model."""

WINDOW = 5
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
    "layer_types": {
        "sliding_window": WINDOW,
        "use_sliding_window": True,
        "layer_types": [_FULL, _SLIDING, _SLIDING, _FULL, _SLIDING, _FULL],
        "no_rope_layers": [1, 0, 1, 1, 1, 0],
        "scale_attn_weights": False,
    },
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
    **{
        (family, "the first rope_scaling"): "undoes its gain"
        for family in ("hunyuan_v1_dense", "hunyuan_v1_moe", "llama4_text")
    },
    # transformers drops the scaling without a word.
    **{
        (family, "the first rope_scaling"): "beside a type of 'yarn'"
        for family in ("gemma3_text", "gemma3n_text", "modernbert-decoder", "olmo3")
    },
    # These two have tests of their own: such a file loads as a Ministral, and Moshi's window is in its cache.
    ("mistral", "layer_types"): None,
    ("moshi", "layer_types"): None,
    ("moshi", "other families' keys"): None,
    # Their attention is in layers called "hybrid".
    ("zamba", "layer_types"): None,
    ("zamba2", "layer_types"): None,
}
_LATENT = "axk1 axk2 deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe_lite glm_moe_dsa hy_v4 longcat_flash minicpm3 youtu"
_MSCALE = {"rope_scaling": {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7, **_YARN}}
_UNLIKE_PARTS = {"kv_lora_rank": 32, "qk_nope_head_dim": 24, "v_head_dim": 12}
# Keys and spellings that only some families have. These must build.
OWN_CHANGES = {
    **{family: [_MSCALE, _UNLIKE_PARTS, {"rope_interleave": False}] for family in _LATENT.split()},
    "bailing_hybrid": [_MSCALE, _UNLIKE_PARTS | {"layer_group_size": 2}],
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
    "kimi_linear": [_MSCALE, {"linear_attn_config": {"full_attn_layers": [2, 6], "kda_layers": [1, 3, 4, 5]}}],
    "laguna": [{"num_attention_heads_per_layer": [4, 6, 4, 8, 2, 4]}],
    "lfm2": [{"layer_types": None, "full_attn_idxs": [0, 4]}],
    "llama": [{"original_max_position_embeddings": 64, "rope_scaling": {"rope_type": "yarn", **_YARN}}],
    "llama4_text": [
        {"use_qk_norm": False, "no_rope_layers": [], "rope_scaling": {"rope_type": "yarn", **_YARN}},
        {"attention_chunk_size": None},
        {"layer_types": [_FULL, "chunked_attention"] * 3},
    ],
    "mellum": [
        {
            "layer_types": [_SLIDING, _FULL] * 3,
            "rope_parameters": {
                _SLIDING: {"rope_theta": 50.0},
                _FULL: {"rope_theta": 300.0, "rope_type": "yarn", **_YARN},
            },
        }
    ],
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
    "sarvam_mla": [
        _UNLIKE_PARTS,
        {"rope_scaling": _MSCALE["rope_scaling"] | {"type": "deepseek_yarn"}, "head_dim": 24},
    ],
    "zamba2": [{"use_mem_rope": True}],
    "zaya": [{"layer_types": ["hybrid", "hybrid_sliding"] * 3}],
}
# What the small model needs for its attention to be one that kvattn serves.
SERVED = {
    "big_bird": {"attention_type": "original_full"},
    "cohere_compass_text": {"rope_parameters": {kind: {"rope_theta": 300.0} for kind in (_FULL, _SLIDING)}},
    "mimo_v2_flash": {"head_dim": 24},  # a third of it is rotated
}
