"""Families with latent attention (MLA). Their spec is the absorbed one: a single KV head, which is the cached row."""

from kvattn.models import rope
from kvattn.models.family import FULL, LAYERS, POSITIONS, RANK, ROTATED, UNREAD, Family, Fixed, Keys, LayerConfig
from kvattn.models.rules import LINEAR, every


def _plain_scale(layer: LayerConfig) -> float:
    """That of the expanded heads, which the model was trained with."""
    return float((layer.require("qk_nope_head_dim") + layer.require(ROTATED)) ** -0.5)


def _kimi_linear_kind(layer: LayerConfig) -> str:
    """Its checkpoints list the layers of each kind, counting from 1."""
    listed = layer["linear_attn_config"] or {}
    if {"full_attn_layers", "kda_layers"} <= listed.keys():
        return FULL if layer.index + 1 in listed["full_attn_layers"] else LINEAR
    return FULL if layer.index and layer.index % 4 == 0 else LINEAR


def _longcat_layers(layer: LayerConfig) -> int:
    """Each of its blocks attends twice."""
    return 2 * int((layer.stated(LAYERS) or 0) // 2 or layer.require("num_layers"))


def _latent(rank: int = 512, unrotated: int = 128, rotated: int = 64, **keys: object) -> Keys:
    return {
        RANK: rank,
        "qk_nope_head_dim": unrotated,
        ROTATED: rotated,
        "kv": Fixed(1),
        "head_dim": Fixed(lambda layer: layer.require(RANK) + layer.require(ROTATED)),
        "v_head_dim": Fixed(lambda layer: layer[RANK]),
        "attention_multiplier": Fixed(lambda layer: _plain_scale(layer) * rope.score_gain(layer)),
        "interleaved": True,
        **keys,
    }


_EITHER_PAIRING: Keys = {"rope_interleave": True, "interleaved": lambda layer: layer["rope_interleave"]}
_MODEL_MAX_LENGTH = {POSITIONS: f"{POSITIONS} model_max_length"}

# Family(layers, hidden size, heads, positions, ...)
FAMILIES = {
    "axk1": Family(61, 7168, 64, 32768, **_latent(**_EITHER_PAIRING)),
    "axk2": Family(48, 2048, 32, 131072, **_latent(128, 64, 32)),
    "bailing_hybrid": Family(42, 2560, 32, 262144, **_latent(), theta=6e6, layer_group_size=6,
        layer_types=every("layer_group_size", LINEAR), names=_MODEL_MAX_LENGTH),
    "deepseek_v2": Family(32, 4096, 32, 2048, **_latent()),
    "deepseek_v3": Family(61, 7168, 128, 4096, **_latent(**_EITHER_PAIRING)),
    "deepseek_v32": Family(61, 7168, 128, 163840, **_latent()),
    "glm4_moe_lite": Family(47, 2048, 20, 202752, **_latent(unrotated=192, **_EITHER_PAIRING),
        names={ROTATED: f"head_dim {ROTATED}"}),
    "glm_moe_dsa": Family(78, 6144, 64, 202752, **_latent(unrotated=192)),
    "hy_v4": Family(34, 2816, 32, 262144, **_latent(unrotated=192)),
    "kimi_linear": Family(27, 2304, 32, UNREAD, **_latent(attention_multiplier=Fixed(_plain_scale)), rotates=False,
        linear_attn_config=None, layer_types=_kimi_linear_kind),
    "longcat_flash": Family(Fixed(_longcat_layers), 6144, 64, 131072, **_latent(), theta=1e7, num_layers=28),
    "minicpm3": Family(62, 2560, 40, 32768, **_latent(256, 64, 32, interleaved=False)),
    "sarvam_mla": Family(32, 4096, 64, 4096, **_latent(**_EITHER_PAIRING), rope=rope.deepseek_yarn),
    "youtu": Family(32, 2048, 16, 131072, **_latent(**_EITHER_PAIRING)),
}  # fmt: skip
