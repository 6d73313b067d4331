"""Small latent models that SGLang can run."""

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 64}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "rope_parameters": YARN,  # without which SGLang has no rotary for these models on a CPU
    "max_position_embeddings": 2560,
    "moe_layer_freq": 1,
    "first_k_dense_replace": 2,  # SGLang's experts need compiled kernels
}
MODELS = {
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT | {"q_lora_rank": 48},
}
