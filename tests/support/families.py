"""Every decoder family of the installed transformers, built small with seeded random weights."""

import copy
import dataclasses
import warnings
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

DECODERS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 128
LAYERS = 6  # enough for a full layer among sliding ones
_MOST_WEIGHTS = 20_000_000

# A size, and every name that some config has for it. A family is given only the names that it declares.
_SIZES = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"),
    (64, "hidden_size n_embd d_model emb_dim embed_dim embedding_size word_embed_proj_dim lru_width"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads"),
    (4, "swa_num_attention_heads index_n_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads"),
    (16, "head_dim swa_head_dim v_head_dim d_head dim_head kv_channels index_head_dim"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    (16, "kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input laurel_rank"),
    (32, "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff dim_ff ffn_hidden_size"),
    (32, "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size intermediate_size_mlp"),
    (32, "moe_shared_expert_intermediate_size dense_intermediate_size expert_ffn_hidden_size"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_k moe_topk top_k_experts"),
    (1, "n_group topk_group mamba_n_groups n_groups"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size mamba_chunk_size"),
    (16, "mamba_d_head mamba_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim"),
    (128, "mamba_d_ssm"),
    (4, "linear_num_key_heads linear_num_value_heads linear_num_heads"),
    (0, "num_kv_shared_layers"),
    (True, "is_decoder"),
]
_WINDOWS = "sliding_window sliding_window_size attention_window_size window_size local_attention attention_chunk_size"
# What the sizes above leave inconsistent, or without a layer of each kind.
_EVERY_OTHER = {"attn_layer_period": 2, "attn_layer_offset": 1}
_CONVOLVED = {"layer_types": ["conv", "full_attention"] * 3}
_OWN = {
    "bamba": {"attn_layer_indices": [1, 4]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {
        **{f"swa_{name}": 4 for name in ("num_attention_heads", "num_key_value_heads")},
        **{f"swa_{name}": 16 for name in ("q_lora_rank", "kv_lora_rank", "head_dim", "v_head_dim")},
        "swa_qk_nope_head_dim": 8,
        "head_dim": 16,
    },
    "gemma4_text": {"global_head_dim": 32},
    "gemma4_unified_text": {"global_head_dim": 32},
    "gemma4_unified_vision": {"mm_embed_dim": 64, "output_proj_dims": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 3]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 3},
    "jamba": _EVERY_OTHER,
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": _CONVOLVED,
    "lfm2_moe": _CONVOLVED,
    "longcat_flash": {"num_layers": 3, "head_dim": 8},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"attn_layers": ["local"] * 2, "axial_pos_embds_dim": [32, 32]},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": _EVERY_OTHER,
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 3},
    "zaya": {"num_experts_per_tok": 1},
}


class UnbuildableError(Exception):
    """Says why a family has no small model that runs."""


def settings(family, window=None):
    """What a small model's config changes from the family's defaults. `window` applies where the family has one."""
    return _shrink(transformers.CONFIG_MAPPING[family], window)


def _shrink(kind, window):
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    small = {name: size for size, names in _SIZES for name in names.split() if name in defaults}
    if "kv_lora_rank" in defaults:  # latent attention has no groups, and derives its head size
        small = {name: size for name, size in small.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    for name, default in defaults.items():
        if name.endswith(("_token_id", "_token_index")) and default not in (None, *range(VOCABULARY)):
            small[name] = 0 if name == "pad_token_id" else VOCABULARY - 1
        if name in ("initializer_range", "init_std"):  # peaks the attention, so that a wrong key changes the answer
            small[name] = 0.15
    if window is not None:
        small |= {name: window for name in _WINDOWS.split() if name in defaults}
        small |= {name: on for name, on in (("use_sliding_window", True), ("max_window_layers", 2)) if name in defaults}
    for name, part in kind.sub_configs.items():
        if part is not transformers.AutoConfig:
            small[name] = _shrink(part, window)
        elif (default := getattr(kind(), name)) is not None:
            small[name] = _shrink(type(default), window) | {"model_type": default.model_type}
    return small | copy.deepcopy(_OWN.get(kind.model_type, {}))


def build(family, window=None, seed=0, **overrides):
    """A float32 causal language model with eager attention, on the CPU, which has run once."""
    try:
        # Some model files fetch kernels from the Hub as they are imported.
        with warnings.catch_warnings(), mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
            warnings.simplefilter("ignore")
            return _build(transformers.CONFIG_MAPPING[family](**settings(family, window) | overrides), seed)
    except Exception as error:
        reason = " ".join(str(error).split())[:200]
        raise UnbuildableError(f"{type(error).__name__}: {reason}") from error


def _build(config, seed):
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config, **options).num_parameters()
    if weights > _MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, **options).eval().requires_grad_(False)
    if not model(tokens(3), use_cache=False).logits.isfinite().all():
        raise ValueError("its logits are not finite")
    return model


def tokens(count, seed=0):
    """`[1, count]`, with no special token among them."""
    return torch.randint(4, VOCABULARY - 1, (1, count), generator=torch.Generator().manual_seed(seed))
