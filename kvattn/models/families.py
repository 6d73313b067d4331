"""One entry for each `model_type`: the keys that its code in transformers reads, and their defaults.

`tests/models/test_sweep.py` holds every entry to that code.
"""

from typing import Any

from kvattn.common import checks
from kvattn.models import rope, rules
from kvattn.models.family import FULL, HEADS, LAYERS, ORIGINAL, POSITIONS, SLIDING, UNREAD, Family, Fixed
from kvattn.models.rules import INDEXED, LINEAR, cycle, every, full_if, is_last, is_sliding

_Keys = dict[str, Any]
_PATTERN, _EVERY = "sliding_window_pattern", "global_attn_every_n_layers"


def _thetas(sliding: float, full: float, **in_full: Any) -> _Keys:
    return {SLIDING: {"rope_theta": sliding}, FULL: {"rope_theta": full, **in_full}}


# Default rope dicts.
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}
_APERTUS = {**_LLAMA3, "rope_theta": 1.2e7, "factor": 8.0}
_CWM = {**_LLAMA3, "rope_theta": 1e6, "factor": 16.0}
_YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
_GPT_OSS = {**_YARN, "factor": 32.0, "truncate": False, ORIGINAL: 4096}
_MINISTRAL3 = {**_YARN, "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0, ORIGINAL: 16384}
_ZAYA = {kind: {"rope_theta": theta, "partial_rotary_factor": 0.5} for kind, theta in (("hybrid", 5e6), ("hybrid_sliding", 1e4))}

# Other spellings.
_GPT2 = {LAYERS: f"{LAYERS} n_layer", HEADS: f"{HEADS} n_head", "hidden_size": "hidden_size n_embd", POSITIONS: f"{POSITIONS} n_positions"}
_MPT = {LAYERS: f"{LAYERS} n_layers", HEADS: f"{HEADS} n_heads", "hidden_size": "hidden_size d_model", POSITIONS: f"{POSITIONS} max_seq_len"}
_BLOCK_TYPES = {"layer_types": "layers_block_type layer_types"}
_NEOX_ROPE = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}

# What several families share.
_ONE_SIZE: _Keys = {"kv": UNREAD, "head_dim": UNREAD}
_UNROTATED: _Keys = {**_ONE_SIZE, "rotates": False}
_BERT: _Keys = {**_UNROTATED, "is_decoder": False}
_COHERE2: _Keys = {"sliding_window": 4096, _PATTERN: 4, "interleaved": True}
_EVERY_4TH: _Keys = {_EVERY: 4, "layer_types": every(_EVERY)}
_EXAONE4: _Keys = {"sliding_window": 4096, _PATTERN: 4, "layer_types": rules.exaone4_kind, "rotates": rules.sliding_or_windowless}
_GEMMA2: _Keys = {"sliding_window": 4096, "layer_types": every(2), "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50.0}
_GEMMA3: _Keys = {"rope_local_base_freq": 1e4, "rope": rope.local_and_global()}
_GEMMA4: _Keys = {"attention_multiplier": Fixed(1.0), "layer_types": Fixed(rules.gemma4_kind), "rope_parameters": _thetas(1e4, 1e6, rope_type="proportional", partial_rotary_factor=0.25), "per_layer_config": rules.gemma4_heads, "global_head_dim": 512, "num_global_key_value_heads": None, "attention_k_eq_v": False}
_GPT2_SCALES: _Keys = {**_UNROTATED, "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "names": _GPT2}
_GPTJ: _Keys = {**_ONE_SIZE, "rotary_dim": 64, "rope": rope.sinusoids, "interleaved": True, "names": _GPT2}
_GRANITE_SWA: _Keys = {"attention_multiplier": 1.0, "sliding_window": 128, "layer_types": every(4, first=True), "layer_rope_theta": None, "rope": rope.theta_by_layer}
_BY_KIND: _Keys = {"partial_rotary_factor": Fixed(1.0), "rope": rope.fraction_by_kind}
_NEOX: _Keys = {**_ONE_SIZE, "names": _NEOX_ROPE}
_PHI3: _Keys = {"sliding_window": None, "partial_rotary_factor": 1.0, ORIGINAL: 4096}
_QWEN: _Keys = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN3_NEXT: _Keys = {"partial_rotary_factor": 0.25, "full_attention_interval": 4, "layer_types": every("full_attention_interval", LINEAR)}
_ZAMBA: _Keys = {"head_dim": rules.zamba_head_dim, "query_pre_attn_scalar": Fixed(lambda layer: layer["head_dim"] / 2), "names": {**_BLOCK_TYPES, "head_dim": "head_dim attention_head_dim"}}

# Family(layers, hidden size, heads, positions, ...)
FAMILIES = {
    "afmoe": Family(32, 2048, 16, 16384, head_dim=128, sliding_window=1024, **_EVERY_4TH, rotates=is_sliding),
    "apertus": Family(32, 4096, 32, 65536, theta=1.2e7, rope_parameters=_APERTUS),
    "apertus1p5_text": Family(32, 4096, 32, 65536, theta=1.2e7, rope_parameters=_APERTUS),
    "arcee": Family(32, 2560, 32, 4096),
    "aria_text": Family(32, 4096, 32, 2048),
    "bamba": Family(32, 4096, 32, 262144, kv=8, partial_rotary_factor=Fixed(0.5), attn_layer_indices=None, layer_types=Fixed(full_if(lambda layer: layer.index in (layer["attn_layer_indices"] or ()), LINEAR))),
    "beam": Family(52, 5120, 48, 8192, kv=8, head_dim=128, sliding_window=512, layer_types=full_if(lambda layer: layer.index % 6 == 5 or is_last(layer)), rope_parameters={SLIDING: {"rope_theta": 1e4}, FULL: None}),
    "bert": Family(12, 768, 12, 512, **_BERT),
    "bert-generation": Family(24, 1024, 16, 512, **_BERT),
    "big_bird": Family(12, 768, 12, 4096, **_BERT, attention_type="block_sparse", layer_types=Fixed(full_if(lambda layer: layer["attention_type"] == "original_full", "block_sparse"))),
    "biogpt": Family(24, 1024, 16, 1024, **_UNROTATED),
    "bitnet": Family(30, 2560, 20, 2048, kv=5, theta=5e5),
    "bloom": Family(2, 64, 8, None, **_UNROTATED, names={**_GPT2, "hidden_size": "n_embed hidden_size"}),
    "camembert": Family(12, 768, 12, 512, **_BERT),
    "codegen": Family(28, 4096, 16, 2048, **_GPTJ),
    "cohere": Family(40, 8192, 64, 8192, theta=5e5, interleaved=True),
    "cohere2": Family(40, 8192, 64, 8192, **_COHERE2, layer_types=every(_PATTERN), rotates=is_sliding),
    "cohere2_moe": Family(40, 8192, 64, 8192, head_dim=128, **_COHERE2, rope_scaling=UNREAD, layer_types=rules.cohere2_moe_kind, first_k_dense_replace=0, prefix_dense_sliding_window_pattern=1, mlp_layer_types=None, rotates=rules.cohere2_moe_rotates),
    "cohere_compass_text": Family(40, 8192, 64, 8192, sliding_window=4096, layer_types=cycle(FULL)),
    "ctrl": Family(48, 1280, 16, 256, **_UNROTATED, names=_GPT2),
    "cwm": Family(64, 6144, 48, 131072, kv=8, head_dim=128, theta=1e6, sliding_window=8192, layer_types=every(4, first=True), rope_parameters=_CWM),
    "data2vec-text": Family(12, 768, 12, 512, **_BERT),
    "dbrx": Family(24, 2048, 16, 2048, kv=Fixed(rules.in_attn_config("kv_n_heads", checks.integer, 1)), head_dim=UNREAD, attn_config=None, rope=rope.dbrx, names=_MPT),
    "diffllama": Family(16, 2048, 32, 2048),
    "dory": Family(Fixed(rules.dory_layers), 2560, 16, 8192, kv=4, head_dim=256, sliding_window=1024, layer_types=Fixed(rules.dory_kind), rope_parameters=_thetas(1e4, 1e7)),
    "dots1": Family(62, 4608, 32, 2048, kv=32, sliding_window=4096, max_window_layers=62, layer_types=rules.by_depth),
    "electra": Family(12, 256, 4, 512, **_BERT),
    "emu3_text_model": Family(32, 4096, 32, 9216, kv=8, theta=1e6),
    "ergo": Family(64, 8192, 64, 524288, kv=8, theta=1e6, head_dim=UNREAD, sliding_window=512, **_EVERY_4TH, rope=rope.sliding_only, interleaved=True, names={"sliding_window": "local_attention_window sliding_window", _EVERY: "global_attention_every_n_layers"}),
    "ernie": Family(12, 768, 12, 512, **_BERT),
    "ernie4_5": Family(18, 1024, 16, 131072, kv=2, head_dim=128, theta=5e5, interleaved=True),
    "ernie4_5_moe": Family(28, 2560, 20, 131072, kv=4, theta=5e5, interleaved=True),
    "exaone": Family(32, 4096, 32, 4096, kv=8, theta=5e5, names={LAYERS: f"num_layers {LAYERS}"}),
    "exaone4": Family(32, 4096, 32, 2048, kv=32, **_EXAONE4),
    "exaone_moe": Family(32, 4096, 32, 2048, kv=32, **_EXAONE4),
    "falcon": Family(32, 4544, 71, 2048, kv=Fixed(rules.falcon_kv_heads), head_dim=UNREAD, num_kv_heads=None, multi_query=True, new_decoder_architecture=False, alibi=False, rotates=lambda layer: not layer["alibi"], names={"hidden_size": "n_embed hidden_size"}),
    "falcon_h1": Family(32, 4096, 32, 8192, kv=8),
    "flex_olmo": Family(32, 4096, 32, 4096, theta=5e5),
    "flint": Family(49, 2048, 32, 262144, kv=4, head_dim=128, sliding_window=513, layer_types=full_if(lambda layer: layer.index < 2 or layer.index % 4 == 1 or is_last(layer)), rotates=is_sliding),
    "gemma": Family(28, 3072, 16, 8192, kv=16, head_dim=256),
    "gemma2": Family(26, 2304, 8, 8192, kv=4, head_dim=256, **_GEMMA2),
    "gemma3_text": Family(26, 2304, 8, 131072, kv=4, head_dim=256, theta=1e6, **_GEMMA3, sliding_window=4096, query_pre_attn_scalar=256, sliding_window_pattern=6, layer_types=every(_PATTERN)),
    "gemma3n_text": Family(35, 2048, 8, 32768, kv=2, head_dim=256, theta=1e6, **_GEMMA3, sliding_window=512, attention_multiplier=Fixed(1.0), layer_types=every(5)),
    "gemma4_text": Family(30, 2304, 8, 131072, kv=4, head_dim=256, **_GEMMA4, sliding_window=512),
    "gemma4_unified_text": Family(30, 2304, 8, 262144, kv=4, head_dim=256, **_GEMMA4, sliding_window=1024),
    "git": Family(6, 768, 12, 1024, **_UNROTATED),
    "glm": Family(40, 4096, 32, 131072, kv=2, head_dim=128, partial_rotary_factor=0.5, interleaved=True),
    "glm4": Family(40, 4096, 32, 131072, kv=2, head_dim=128, partial_rotary_factor=0.5, interleaved=True),
    "glm4_moe": Family(46, 4096, 96, 131072, kv=8, partial_rotary_factor=0.5),
    "gpt-sw3": Family(12, 768, 12, 1024, **_GPT2_SCALES),
    "gpt2": Family(12, 768, 12, 1024, **_GPT2_SCALES),
    "gpt_bigcode": Family(12, 768, 12, 1024, kv=Fixed(lambda layer: 1 if layer["multi_query"] else None), head_dim=UNREAD, multi_query=True, scale_attn_weights=True, rotates=False, names=_GPT2),
    "gpt_neo": Family(24, 2048, 16, 2048, **_UNROTATED, attention_multiplier=Fixed(1.0), sliding_window=256, attention_types=None, layer_types=Fixed(rules.gpt_neo_kind), names={LAYERS: f"{LAYERS} num_layers", HEADS: f"{HEADS} num_heads", "sliding_window": "window_size"}),
    "gpt_neox": Family(44, 6144, 64, 2048, **_NEOX, partial_rotary_factor=0.25),
    "gpt_neox_japanese": Family(32, 2560, 32, 2048, **_NEOX, partial_rotary_factor=1.0),
    "gpt_oss": Family(36, 2880, 64, 131072, kv=8, head_dim=64, theta=1.5e5, sliding_window=128, layer_types=every(2), rope_parameters=_GPT_OSS),
    "gptj": Family(28, 4096, 16, 2048, **_GPTJ),
    "granite": Family(32, 4096, 32, 2048, attention_multiplier=1.0),
    "granite_swa": Family(24, 2560, 20, 8192, kv=4, **_GRANITE_SWA),
    "granitemoe": Family(32, 4096, 32, 2048, attention_multiplier=1.0),
    "granitemoe_swa": Family(32, 4096, 32, 2048, **_GRANITE_SWA),
    "granitemoehybrid": Family(32, 4096, 32, 2048, attention_multiplier=1.0, layer_types=cycle(LINEAR), position_embedding_type=None, rotates=lambda layer: layer["position_embedding_type"] == "rope", names=_BLOCK_TYPES),
    "granitemoeshared": Family(32, 4096, 32, 2048, attention_multiplier=1.0),
    "helium": Family(24, 2560, 20, 4096, kv=20, head_dim=128, theta=1e5, interleaved=True),
    "hrm_text": Family(Fixed(rules.hrm_layers), 1536, 12, 2048, head_dim=128, kv=UNREAD, num_layers_per_stack=None, H_cycles=2, L_cycles=3),
    "hunyuan_v1_dense": Family(32, 4096, 32, 2048, rope=rope.ntk_alpha),
    "hunyuan_v1_moe": Family(32, 4096, 32, 2048, rope=rope.ntk_alpha),
    "hy_v3": Family(80, 4096, 64, 131072, kv=8, head_dim=128, theta=11158840.0),
    "hyperclovax": Family(32, 4096, 32, 2048, attention_multiplier=None),
    "internlm3": Family(48, 4096, 32, 32768, kv=2, head_dim=128),
    "iquestcoder": Family(80, 5120, 40, 131072, kv=8, head_dim=128),
    "jais2": Family(32, 3328, 26, 8192),
    "jamba": Family(32, 4096, 32, 262144, kv=8, attn_layer_period=8, attn_layer_offset=4, layer_types=Fixed(full_if(rules.periodic, LINEAR)), rotates=False),
    "kolibri1": Family(50, 2560, 48, 262144, kv=4, head_dim=128, sliding_window=513, layer_types=every(5), rotates=rules.sliding_or_windowless),
    "kolibri1_1": Family(50, 2560, 48, 262144, kv=4, head_dim=128, sliding_window=513, layer_types=cycle(*[SLIDING] * 4, INDEXED)),
    "laguna": Family(40, 2048, 48, 131072, kv=8, head_dim=128, **_BY_KIND, layer_types=cycle(FULL), sliding_window=512, num_attention_heads_per_layer=None, rope_parameters=_thetas(1e4, 5e5, partial_rotary_factor=0.5)),
    "lara_mini": Family(34, 1024, 16, 131072, kv=4, head_dim=128, sliding_window=512, layer_types=cycle(LINEAR, SLIDING, LINEAR, FULL, SLIDING), rotates=is_sliding),
    "lfm2": Family(32, 2560, 32, 128000, kv=8, theta=1e6, attn_layer_indices=None, layer_types=rules.lfm2_kind, names={"attn_layer_indices": "full_attn_idxs"}),
    "lfm2_moe": Family(32, 2048, 32, 128000, kv=8, theta=1e6, layer_types=rules.must_be_stated),
    "lfm3": Family(24, 2048, 16, 128000, kv=4, head_dim=128, theta=1e6, sliding_window=256, layer_types=lambda layer: cycle(SLIDING, "conv", FULL, "conv")(layer) if layer.index else "conv", rope_parameters=_thetas(1e4, 1e6, rope_type="proportional", partial_rotary_factor=0.5)),
    "llama": Family(32, 4096, 32, 2048),
    "megatron-bert": Family(24, 1024, 16, 512, **_BERT),
    "mellum": Family(28, 2304, 32, 131072, kv=4, head_dim=128, **_BY_KIND, layer_types=cycle(FULL), sliding_window=1024, rope_parameters=_thetas(1e4, 5e5)),
    "mimo_v2_flash": Family(48, 4096, 64, 131072, kv=Fixed(rules.mimo_kv_heads), v_head_dim=128, sliding_window=Fixed(rules.mimo_window), sliding_window_size=None, layer_types=full_if(lambda layer: layer.index == 0 or layer.index % 6 == 5), partial_rotary_factor=Fixed(0.334), rope=rope.fraction_by_kind, rope_parameters=_thetas(1e4, 5e6)),
    "minicpm5_moe": Family(28, 2048, 32, 524288, kv=2, head_dim=128, theta=5e6),
    "minimax": Family(32, 4096, 32, 131072, kv=8, theta=1e6, sliding_window=None, layer_types=cycle(FULL, LINEAR), slides=rules.has_window),
    "minimax_m2": Family(62, 3072, 48, 196608, kv=8, head_dim=128, theta=5e6, rotary_dim=None, partial_rotary_factor=lambda layer: (layer["rotary_dim"] or 0) / layer.require("head_dim")),
    "minimax_m3_vl_text": Family(60, 6144, 64, 524288, kv=4, head_dim=128, theta=5e6, partial_rotary_factor=1.0, sparse_attention_config=None, layer_types=rules.minimax_m3_kind),
    "ministral": Family(32, 4096, 32, 131072, kv=8, sliding_window=4096, layer_types=rules.by_depth),
    "ministral3": Family(34, 4096, 32, 262144, kv=8, head_dim=128, sliding_window=None, rope_parameters=_MINISTRAL3, rope=rope.without_query_scale),
    "mistral": Family(32, 4096, 32, 131072, kv=8, sliding_window=4096),
    "mixtral": Family(32, 4096, 32, 131072, kv=8, theta=1e6, sliding_window=None),
    "mllama_text_model": Family(40, 4096, 32, 131072, kv=8, theta=5e5, head_dim=UNREAD, cross_attention_layers=lambda layer: range(3, 39, 5), layer_types=Fixed(full_if(lambda layer: layer.index not in layer["cross_attention_layers"], "cross_attention"))),
    "modernbert-decoder": Family(22, 768, 12, 8192, theta=1.6e5, **_ONE_SIZE, local_attention=128, sliding_window=lambda layer: layer.require("local_attention") // 2, global_attn_every_n_layers=3, layer_types=every(_EVERY, first=True), rope_local_base_freq=1e4, rope=rope.local_and_global(scales_both=True), names={"rope_theta": "global_rope_theta", "rope_local_base_freq": "local_rope_theta"}),
    "moshi": Family(32, 4096, 32, 3000, sliding_window=3000),
    "mpt": Family(24, 2048, 16, None, **_UNROTATED, attn_config=None, attention_multiplier=Fixed(rules.in_attn_config("softmax_scale", checks.positive)), names=_MPT),
    "nanochat": Family(12, 768, 6, 2048, rope=rope.backwards),
    "nemotron": Family(32, 6144, 48, 4096, partial_rotary_factor=0.5),
    "nemotron_h": Family(Fixed(lambda layer: len(rules.nemotron_h_kinds(layer))), 4096, 32, 4096, kv=8, head_dim=128, hybrid_override_pattern=None, layer_types=Fixed(lambda layer: rules.nemotron_h_kinds(layer)[layer.index]), rotates=False, names=_BLOCK_TYPES),
    "olmo": Family(32, 4096, 32, 2048),
    "olmo2": Family(32, 4096, 32, 2048),
    "olmo3": Family(32, 4096, 32, 2048, theta=5e5, sliding_window=4096, layer_types=every(4), rope_local_base_freq=Fixed(5e5), rope=rope.local_and_global()),
    "olmo_hybrid": Family(32, 3840, 30, 65536, layer_types=full_if(lambda layer: layer.index % 4 == 3 or (layer.index < 3 and is_last(layer)), LINEAR), rope=rope.unless_theta_is_null),
    "olmoe": Family(16, 2048, 16, 4096),
    "openai-gpt": Family(12, 768, 12, 512, **_UNROTATED, names=_GPT2),
    "opt": Family(12, 768, 12, 2048, **_UNROTATED),
    "param2moe": Family(21, 2048, 32, 32768, kv=8, head_dim=64, theta=5e5, partial_rotary_factor=1.0),
    "persimmon": Family(36, 4096, 64, 16384, **_ONE_SIZE, partial_rotary_factor=0.5),
    "phi": Family(24, 2048, 32, 2048, partial_rotary_factor=0.5),
    "phi3": Family(32, 3072, 32, 4096, **_PHI3),
    "phi4_multimodal": Family(32, 3072, 32, 131072, kv=8, **_PHI3),
    "phimoe": Family(32, 4096, 32, 131072, kv=8, theta=1e6, sliding_window=None),
    "qwen2": Family(32, 4096, 32, 32768, kv=32, **_QWEN, max_window_layers=28, layer_types=rules.by_depth),
    "qwen2_moe": Family(24, 2048, 16, 32768, kv=16, **_QWEN, max_window_layers=28, layer_types=rules.qwen2_moe_kind),
    "qwen3": Family(32, 4096, 32, 32768, kv=32, head_dim=128, **_QWEN, max_window_layers=28, layer_types=rules.by_depth),
    "qwen3_5_moe_text": Family(40, 2048, 16, 32768, kv=2, head_dim=256, **_QWEN3_NEXT),
    "qwen3_5_text": Family(32, 4096, 16, 32768, kv=4, head_dim=256, **_QWEN3_NEXT),
    "qwen3_moe": Family(24, 2048, 32, 32768, kv=4, **_QWEN),
    "qwen3_next": Family(48, 2048, 16, 32768, kv=2, head_dim=256, **_QWEN3_NEXT),
    "recurrent_gemma": Family(26, 2560, 10, checks.MAX_CONTEXT, sliding_window=2048, partial_rotary_factor=0.5, block_types=("recurrent", "recurrent", "attention"), layer_types=Fixed(rules.recurrent_gemma_kind), names={"sliding_window": "sliding_window attention_window_size"}),
    "rembert": Family(32, 1152, 18, 512, **_BERT),
    "roberta": Family(12, 768, 12, 512, **_BERT),
    "roberta-prelayernorm": Family(12, 768, 12, 512, **_BERT),
    "roc_bert": Family(12, 768, 12, 512, **_BERT),
    "roformer": Family(12, 768, 12, 1536, **_ONE_SIZE, is_decoder=False, rotary_value=False, rope=rope.sinusoids, interleaved=True),
    "sarvam_moe": Family(19, 4096, 64, 131072, kv=4, head_dim=64, theta=8e6, partial_rotary_factor=1.0),
    "seed_oss": Family(64, 4096, 80, 524288, kv=8, head_dim=128),
    "smollm3": Family(36, 2048, 16, 32768, kv=4, theta=2e6, use_sliding_window=False, sliding_window=None, no_rope_layer_interval=4, no_rope_layers=lambda layer: (layer.index + 1) % layer.require("no_rope_layer_interval"), rotates=lambda layer: layer["no_rope_layers"], layer_types=full_if(lambda layer: not rules.has_window(layer) or layer["no_rope_layers"])),
    "solar_open": Family(48, 4096, 64, 131072, kv=8, head_dim=128, theta=1e6, partial_rotary_factor=1.0),
    "stablelm": Family(32, 2560, 32, 4096, kv=32, head_dim=UNREAD, partial_rotary_factor=0.25),
    "starcoder2": Family(30, 3072, 24, 4096, kv=2, sliding_window=None),
    "vaultgemma": Family(26, 2304, 8, 8192, kv=4, head_dim=256, **_GEMMA2),
    "xglm": Family(24, 1024, 16, 2048, **_UNROTATED, names={LAYERS: f"{LAYERS} num_layers", HEADS: f"{HEADS} attention_heads", "hidden_size": "hidden_size d_model"}),
    "xlm": Family(12, 2048, 16, 512, **_BERT, names={**_MPT, "hidden_size": "hidden_size emb_dim", "is_decoder": "causal"}),
    "xlm-roberta": Family(12, 768, 12, 512, **_BERT),
    "xlm-roberta-xl": Family(36, 2560, 32, 514, **_BERT),
    "xmod": Family(12, 768, 12, 512, **_BERT),
    "zamba": Family(76, 3712, 16, 4096, kv=16, **_ZAMBA, attn_layer_period=6, attn_layer_offset=4, layer_types=full_if(lambda layer: layer.index == 2 or (layer.index > 2 and rules.periodic(layer, 3)), LINEAR), rotates=False),
    "zamba2": Family(54, 2560, 32, Fixed(rules.zamba2_positions), **_ZAMBA, layer_types=full_if(lambda layer: layer.index in (*range(6, 43, 6), 47, 51), LINEAR), use_long_context=False, use_mem_rope=False, rotates=lambda layer: layer["use_mem_rope"]),
    "zaya": Family(40, 2048, 8, 131072, kv=2, head_dim=128, sliding_window=None, layer_types=cycle("hybrid"), **_BY_KIND, rope_parameters=_ZAYA),
}

# A family that we have never heard of: a Llama with no sizes of its own, and the keys that mean the same in many families.
GUESS = Family(None, None, None, None, layer_types=rules.guessed_kind, **dict.fromkeys(("sliding_window", _PATTERN, "no_rope_layers", "no_rope_layer_interval", "alibi")), **dict.fromkeys(("partial_rotary_factor", "rope_local_base_freq", "attn_logit_softcapping")), **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "scale_attn_by_inverse_layer_idx")), use_sliding_window=True, scale_attn_weights=True, rotates=rules.guessed_rotates, rope=rope.guessed, names={**_GPT2, **{key: f"{key} {old}" for key, old in _NEOX_ROPE.items()}})


def _by_name(groups: dict[str, str]) -> dict[str, str]:
    return {name: group for group, names in groups.items() for name in names.split()}


# What each family has that a spec cannot describe.
REFUSED = _by_name({
    "latent attention (MLA)": ("axk1 axk2 bailing_hybrid deepseek_v2 deepseek_v3 deepseek_v32 dots3_note_text glm4_moe_lite glm_moe_dsa "
"hy_v4 kimi_linear longcat_flash minicpm3 sarvam_mla youtu"),
    "chunked attention": "llama4_text",
    "attention over compressed keys": "deepseek_v4",
    "attention over keys that an indexer picks": "qwen4_text qwen4_exp_text qwen4_moe_text",
    "a learned bias on its scores": "cpmant doge inkling_text inkling2_text inkling2_loop_text xlnet",
    "query heads that take turns over the KV heads": "jetmoe",
    "hashed or chunked attention": "reformer",
    "several stacks of layers": ("bart bigbird_pegasus blenderbot blenderbot-small blt marian mbart musicgen musicgen_melody mvp pegasus "
"plbart prophetnet trocr whisper"),
    "attention over another model's cache": "gemma4_assistant gemma4_unified_assistant",
    "a recurrence in place of attention": "falcon_mamba mamba mamba2 rwkv xlstm",
})

# The family of a multimodal model's `text_config`, where that has no `model_type` of its own.
WRAPPERS = _by_name({
    "apertus1p5_text": "apertus1p5",
    "aria_text": "aria",
    "cohere2": "aya_vision cohere2_vision",
    "opt": "blip-2 instructblip instructblipvideo",
    "cohere_compass_text": "cohere_compass",
    "llama": ("deepseek_vl deepseek_vl_hybrid idefics3 janus llava llava_next llava_next_video perception_lm smolvlm "
"video_llava vipllava"),
    "dots3_note_text": "dots3_note",
    "emu3_text_model": "emu3",
    "exaone4": "exaone4_5",
    "qwen2": "fast_vlm got_ocr2 internvl llava_onevision ovis2 pp_chart2table video_llama_3",
    "bart": "florence2",
    "persimmon": "fuyu",
    "gemma3_text": "gemma3 shieldgemma2",
    "gemma3n_text": "gemma3n",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4_unified",
    "hyperclovax": "hyperclovax_vision_v2",
    "mistral": "idefics2 mistral3",
    "inkling2_text": "inkling2",
    "inkling2_loop_text": "inkling2_loop",
    "inkling_text": "inkling_mm_model",
    "deepseek_v3": "kimi_k25",
    "lfm2": "lfm2_vl",
    "lfm3": "lfm3_vl",
    "qwen3": "lighton_ocr llava_onevision1_5 moss_transcribe_diarize ovis2_5 qianfan_ocr",
    "llama4_text": "llama4",
    "qwen3_5_text": "minicpm_ocr minicpmv4_6 minicpmv4_7 qwen3_5",
    "minimax_m3_vl_text": "minimax_m3_vl",
    "mllama_text_model": "mllama",
    "nemotron_h": "nemotron_h_omni",
    "gemma": "paligemma",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen4_text": "qwen4",
    "qwen4_exp_text": "qwen4_exp",
    "qwen4_moe_text": "qwen4_moe",
})
