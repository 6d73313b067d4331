"""Families whose layers all attend alike, with rotary, and whose keys are named as Llama's are."""

from kvattn.models import rope
from kvattn.models.family import LAYERS, ORIGINAL, UNREAD, Family, Fixed, Keys, LayerConfig


def _hrm_layers(layer: LayerConfig) -> int:
    """A layer has a cache for each time that it runs. A saved config has counted them already."""
    runs = 1 if layer["num_layers_per_stack"] else layer.require("H_cycles") * (layer.require("L_cycles") + 1)
    return int((layer.stated(LAYERS) or 16) * runs)


_APERTUS = {**rope.LLAMA3, "rope_theta": 1.2e7, "factor": 8.0}
_MINISTRAL3 = {**rope.YARN, "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0, ORIGINAL: 16384}
_PHI3: Keys = {"sliding_window": None, "partial_rotary_factor": 1.0, ORIGINAL: 4096}

# Family(layers, hidden size, heads, positions, ...)
FAMILIES = {
    "apertus": Family(32, 4096, 32, 65536, theta=1.2e7, rope_parameters=_APERTUS),
    "apertus1p5_text": Family(32, 4096, 32, 65536, theta=1.2e7, rope_parameters=_APERTUS),
    "arcee": Family(32, 2560, 32, 4096),
    "aria_text": Family(32, 4096, 32, 2048),
    "bitnet": Family(30, 2560, 20, 2048, kv=5, theta=5e5),
    "cohere": Family(40, 8192, 64, 8192, theta=5e5, interleaved=True),
    "diffllama": Family(16, 2048, 32, 2048),
    "emu3_text_model": Family(32, 4096, 32, 9216, kv=8, theta=1e6),
    "ernie4_5": Family(18, 1024, 16, 131072, kv=2, head_dim=128, theta=5e5, interleaved=True),
    "ernie4_5_moe": Family(28, 2560, 20, 131072, kv=4, theta=5e5, interleaved=True),
    "exaone": Family(32, 4096, 32, 4096, kv=8, theta=5e5, names={LAYERS: f"num_layers {LAYERS}"}),
    "flex_olmo": Family(32, 4096, 32, 4096, theta=5e5),
    "gemma": Family(28, 3072, 16, 8192, kv=16, head_dim=256),
    "glm": Family(40, 4096, 32, 131072, kv=2, head_dim=128, partial_rotary_factor=0.5, interleaved=True),
    "glm4": Family(40, 4096, 32, 131072, kv=2, head_dim=128, partial_rotary_factor=0.5, interleaved=True),
    "glm4_moe": Family(46, 4096, 96, 131072, kv=8, partial_rotary_factor=0.5),
    "granite": Family(32, 4096, 32, 2048, attention_multiplier=1.0),
    "granitemoe": Family(32, 4096, 32, 2048, attention_multiplier=1.0),
    "granitemoeshared": Family(32, 4096, 32, 2048, attention_multiplier=1.0),
    "helium": Family(24, 2560, 20, 4096, kv=20, head_dim=128, theta=1e5, interleaved=True),
    "hrm_text": Family(Fixed(_hrm_layers), 1536, 12, 2048, head_dim=128, kv=UNREAD, num_layers_per_stack=None,
        H_cycles=2, L_cycles=3),
    "hunyuan_v1_dense": Family(32, 4096, 32, 2048, use_qk_norm=Fixed(True), rope=rope.ntk_alpha),
    "hunyuan_v1_moe": Family(32, 4096, 32, 2048, use_qk_norm=Fixed(True), rope=rope.ntk_alpha),
    "hy_v3": Family(80, 4096, 64, 131072, kv=8, head_dim=128, theta=11158840.0),
    "hyperclovax": Family(32, 4096, 32, 2048, attention_multiplier=None),
    "internlm3": Family(48, 4096, 32, 32768, kv=2, head_dim=128),
    "iquestcoder": Family(80, 5120, 40, 131072, kv=8, head_dim=128),
    "jais2": Family(32, 3328, 26, 8192),
    "llama": Family(32, 4096, 32, 2048),
    "minicpm5_moe": Family(28, 2048, 32, 524288, kv=2, head_dim=128, theta=5e6),
    "minimax_m2": Family(62, 3072, 48, 196608, kv=8, head_dim=128, theta=5e6, rotary_dim=None,
        partial_rotary_factor=lambda layer: (layer["rotary_dim"] or 0) / layer.require("head_dim")),
    "ministral3": Family(34, 4096, 32, 262144, kv=8, head_dim=128, sliding_window=None, rope_parameters=_MINISTRAL3,
        rope=rope.without_query_scale),
    "mistral": Family(32, 4096, 32, 131072, kv=8, sliding_window=4096),
    "mixtral": Family(32, 4096, 32, 131072, kv=8, theta=1e6, sliding_window=None),
    "moshi": Family(32, 4096, 32, 3000, sliding_window=3000),
    "nanochat": Family(12, 768, 6, 2048, rope=rope.backwards),
    "nemotron": Family(32, 6144, 48, 4096, partial_rotary_factor=0.5),
    "olmo": Family(32, 4096, 32, 2048),
    "olmo2": Family(32, 4096, 32, 2048),
    "olmoe": Family(16, 2048, 16, 4096),
    "param2moe": Family(21, 2048, 32, 32768, kv=8, head_dim=64, theta=5e5, partial_rotary_factor=1.0),
    "phi": Family(24, 2048, 32, 2048, partial_rotary_factor=0.5),
    "phi3": Family(32, 3072, 32, 4096, **_PHI3),
    "phi4_multimodal": Family(32, 3072, 32, 131072, kv=8, **_PHI3),
    "phimoe": Family(32, 4096, 32, 131072, kv=8, theta=1e6, sliding_window=None),
    "qwen3_moe": Family(24, 2048, 32, 32768, kv=4, use_sliding_window=False, sliding_window=4096),
    "sarvam_moe": Family(19, 4096, 64, 131072, kv=4, head_dim=64, theta=8e6, partial_rotary_factor=1.0),
    "seed_oss": Family(64, 4096, 80, 524288, kv=8, head_dim=128),
    "solar_open": Family(48, 4096, 64, 131072, kv=8, head_dim=128, theta=1e6, partial_rotary_factor=1.0),
    "stablelm": Family(32, 2560, 32, 4096, kv=32, head_dim=UNREAD, partial_rotary_factor=0.25),
    "starcoder2": Family(30, 3072, 24, 4096, kv=2, sliding_window=None),
}  # fmt: skip
