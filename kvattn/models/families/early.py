"""Families in the line of GPT-2 and BERT. Many have no rotary, or names of their own for their keys."""

from collections.abc import Callable
from typing import Any

from kvattn.common import checks
from kvattn.models import rope
from kvattn.models.family import (
    FULL,
    HEADS,
    LAYERS,
    POSITIONS,
    SLIDING,
    UNREAD,
    Family,
    Fixed,
    Keys,
    LayerConfig,
    Rule,
)


def _big_bird_kind(layer: LayerConfig) -> str:
    return FULL if layer["attention_type"] == "original_full" else "block_sparse"


def _falcon_kv_heads(layer: LayerConfig) -> int | None:
    return layer["num_kv_heads"] if layer["new_decoder_architecture"] or not layer["multi_query"] else 1


def _gpt_neo_kind(layer: LayerConfig) -> str:
    index = layer.index
    for kinds, count in layer["attention_types"] or [[["global", "local"], 12]]:
        if index < len(kinds) * count:
            return {"global": FULL, "local": SLIDING}.get(kind := kinds[index % len(kinds)], kind)
        index -= len(kinds) * count
    raise ValueError(f"config.attention_types must cover layer {layer.index}, and does not")


def _in_attn_config(key: str, check: Callable[[str, Any], Any], default: Any = None) -> Rule:
    def read(layer: LayerConfig) -> Any:
        value = (layer["attn_config"] or {}).get(key)
        return default if value is None else check(f"config.attn_config.{key}", value)

    return read


GPT2_NAMES = {
    LAYERS: f"{LAYERS} n_layer",
    HEADS: f"{HEADS} n_head",
    "hidden_size": "hidden_size n_embd",
    POSITIONS: f"{POSITIONS} n_positions",
}
_MPT_NAMES = {
    LAYERS: f"{LAYERS} n_layers",
    HEADS: f"{HEADS} n_heads",
    "hidden_size": "hidden_size d_model",
    POSITIONS: f"{POSITIONS} max_seq_len",
}
NEOX_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_ONE_SIZE: Keys = {"kv": UNREAD, "head_dim": UNREAD}
_UNROTATED: Keys = {**_ONE_SIZE, "rotates": False}
_BERT: Keys = {**_UNROTATED, "is_decoder": False}
_GPT2_SCALES: Keys = {
    **_UNROTATED,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "names": GPT2_NAMES,
}
_GPTJ: Keys = {**_ONE_SIZE, "rotary_dim": 64, "rope": rope.sinusoids, "interleaved": True, "names": GPT2_NAMES}
_NEOX: Keys = {**_ONE_SIZE, "names": NEOX_NAMES}

# Family(layers, hidden size, heads, positions, ...)
FAMILIES = {
    "bert": Family(12, 768, 12, 512, **_BERT),
    "bert-generation": Family(24, 1024, 16, 512, **_BERT),
    "big_bird": Family(12, 768, 12, 4096, **_BERT, attention_type="block_sparse", layer_types=Fixed(_big_bird_kind)),
    "biogpt": Family(24, 1024, 16, 1024, **_UNROTATED),
    "bloom": Family(2, 64, 8, None, **_UNROTATED, names={**GPT2_NAMES, "hidden_size": "n_embed hidden_size"}),
    "camembert": Family(12, 768, 12, 512, **_BERT),
    "codegen": Family(28, 4096, 16, 2048, **_GPTJ),
    "ctrl": Family(48, 1280, 16, 256, **_UNROTATED, names=GPT2_NAMES),
    "data2vec-text": Family(12, 768, 12, 512, **_BERT),
    "dbrx": Family(24, 2048, 16, 2048, kv=Fixed(_in_attn_config("kv_n_heads", checks.integer, 1)), head_dim=UNREAD,
        attn_config=None, rope=rope.dbrx, names=_MPT_NAMES),
    "electra": Family(12, 256, 4, 512, **_BERT),
    "ernie": Family(12, 768, 12, 512, **_BERT),
    "falcon": Family(32, 4544, 71, 2048, kv=Fixed(_falcon_kv_heads), head_dim=UNREAD, num_kv_heads=None,
        multi_query=True, new_decoder_architecture=False, alibi=False, rotates=lambda layer: not layer["alibi"],
        names={"hidden_size": "n_embed hidden_size"}),
    "git": Family(6, 768, 12, 1024, **_UNROTATED),
    "gpt-sw3": Family(12, 768, 12, 1024, **_GPT2_SCALES),
    "gpt2": Family(12, 768, 12, 1024, **_GPT2_SCALES),
    "gpt_bigcode": Family(12, 768, 12, 1024, kv=Fixed(lambda layer: 1 if layer["multi_query"] else None),
        head_dim=UNREAD, multi_query=True, scale_attn_weights=True, rotates=False, names=GPT2_NAMES),
    "gpt_neo": Family(24, 2048, 16, 2048, **_UNROTATED, attention_multiplier=Fixed(1.0), sliding_window=256,
        attention_types=None, layer_types=Fixed(_gpt_neo_kind),
        names={LAYERS: f"{LAYERS} num_layers", HEADS: f"{HEADS} num_heads", "sliding_window": "window_size"}),
    "gpt_neox": Family(44, 6144, 64, 2048, **_NEOX, partial_rotary_factor=0.25),
    "gpt_neox_japanese": Family(32, 2560, 32, 2048, **_NEOX, partial_rotary_factor=1.0),
    "gptj": Family(28, 4096, 16, 2048, **_GPTJ),
    "megatron-bert": Family(24, 1024, 16, 512, **_BERT),
    "mpt": Family(24, 2048, 16, None, **_UNROTATED, attn_config=None,
        attention_multiplier=Fixed(_in_attn_config("softmax_scale", checks.positive)), names=_MPT_NAMES),
    "openai-gpt": Family(12, 768, 12, 512, **_UNROTATED, names=GPT2_NAMES),
    "opt": Family(12, 768, 12, 2048, **_UNROTATED),
    "persimmon": Family(36, 4096, 64, 16384, **_ONE_SIZE, partial_rotary_factor=0.5),
    "rembert": Family(32, 1152, 18, 512, **_BERT),
    "roberta": Family(12, 768, 12, 512, **_BERT),
    "roberta-prelayernorm": Family(12, 768, 12, 512, **_BERT),
    "roc_bert": Family(12, 768, 12, 512, **_BERT),
    "roformer": Family(12, 768, 12, 1536, **_ONE_SIZE, is_decoder=False, rotary_value=False, rope=rope.sinusoids,
        interleaved=True),
    "xglm": Family(24, 1024, 16, 2048, **_UNROTATED,
        names={LAYERS: f"{LAYERS} num_layers", HEADS: f"{HEADS} attention_heads",
            "hidden_size": "hidden_size d_model"}),
    "xlm": Family(12, 2048, 16, 512, **_BERT,
        names={**_MPT_NAMES, "hidden_size": "hidden_size emb_dim", "is_decoder": "causal"}),
    "xlm-roberta": Family(12, 768, 12, 512, **_BERT),
    "xlm-roberta-xl": Family(36, 2560, 32, 514, **_BERT),
    "xmod": Family(12, 768, 12, 512, **_BERT),
}  # fmt: skip
