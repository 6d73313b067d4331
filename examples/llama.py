"""A Llama-family model whose rotary and attention are kvattn's."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kvattn import AttentionBackend, Plan

Config = dict[str, Any]

# These differ only in biases, a norm on q and k, and settings that `AttentionSpec.from_hf_config` reads.
ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")

_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES: dict[str, Config] = {
    name: dict(zip(_KEYS, sizes, strict=True))
    | {"model_type": "llama", "rope_theta": 500000.0, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5}
    for name, sizes in {
        "tiny": (512, 128, 256, 2, 2, 1),
        "smollm2-135m": (49152, 576, 1536, 30, 9, 3),
        "llama-3-8b": (128256, 4096, 14336, 32, 32, 8),
    }.items()
}


class UnsupportedModelError(ValueError):
    pass


class Attention(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        width, heads = config["hidden_size"], config["num_attention_heads"]
        kv_heads = config.get("num_key_value_heads") or heads
        self.layer, self.dim = layer, config.get("head_dim") or width // heads
        bias = config.get("attention_bias", False)
        qkv_bias = bias or config["model_type"] == "qwen2"
        self.q_proj = nn.Linear(width, heads * self.dim, qkv_bias)
        self.k_proj = nn.Linear(width, kv_heads * self.dim, qkv_bias)
        self.v_proj = nn.Linear(width, kv_heads * self.dim, qkv_bias)
        self.o_proj = nn.Linear(heads * self.dim, width, bias)
        normed = config["model_type"] == "qwen3"
        self.q_norm, self.k_norm = (
            nn.RMSNorm(self.dim, config["rms_norm_eps"]) if normed else nn.Identity() for _ in "qk"
        )

    def forward(self, x: torch.Tensor, backend: AttentionBackend, plan: Plan) -> torch.Tensor:
        q, k, v = (project(x).unflatten(1, (-1, self.dim)) for project in (self.q_proj, self.k_proj, self.v_proj))
        out = backend.forward(self.layer, self.q_norm(q), self.k_norm(k), v, plan)  # rotate, store, attend
        return self.o_proj(out.flatten(1))


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, inner, bias = config["hidden_size"], config["intermediate_size"], config.get("mlp_bias", False)
        self.gate_proj, self.up_proj = nn.Linear(width, inner, bias), nn.Linear(width, inner, bias)
        self.down_proj = nn.Linear(inner, width, bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.mlp = FeedForward(config)

    def forward(self, x: torch.Tensor, backend: AttentionBackend, plan: Plan) -> torch.Tensor:
        x = x + self.self_attn(self.input_layernorm(x), backend, plan)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config["num_hidden_layers"]))
        self.norm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.lm_head = nn.Linear(config["hidden_size"], config["vocab_size"], bias=False)

    def forward(self, tokens: torch.Tensor, backend: AttentionBackend, plan: Plan) -> torch.Tensor:
        """Every request's new tokens, end to end, to hidden states `[tokens, width]` for `lm_head`."""
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, backend, plan)
        return self.norm(x)


def with_random_weights(shape: str, device: torch.device, dtype: torch.dtype) -> Llama:
    with torch.device("meta"):
        model = Llama(SHAPES[shape]).to(dtype)
    for weight in model.to_empty(device=device).requires_grad_(False).parameters():
        weight.fill_(1) if weight.ndim == 1 else weight.normal_(0, 0.02)
    return model


def fetch(name: str) -> Path:
    """The folder of a checkpoint. One on the hub is downloaded, if its config is one that we can run."""
    if Path(name).is_dir():
        read_config(Path(name))
        return Path(name)
    from huggingface_hub import hf_hub_download, snapshot_download

    snapshot = Path(hf_hub_download(name, "config.json")).parent  # named for its commit
    read_config(snapshot)
    files = [
        "config.json",
        "generation_config.json",
        "tokenizer*",
        "special_tokens_map.json",
        "*.jinja",
        "model*.safetensors",
    ]
    return Path(snapshot_download(name, revision=snapshot.name, allow_patterns=files))


def read_json(file: Path, encoding: str = "utf-8-sig") -> Config:
    try:
        return {**json.loads(file.read_text(encoding=encoding))}
    except (ValueError, TypeError) as error:
        raise UnsupportedModelError(f"{file} is not a JSON object in UTF-8: {error}") from None


def read_config(folder: Path) -> Config:
    config = {"rms_norm_eps": 1e-6} | read_json(file := folder / "config.json")
    if config.get("model_type") not in ARCHITECTURES:
        raise UnsupportedModelError(
            f"{file} must have a model_type of {', '.join(ARCHITECTURES)}, got {config.get('model_type')!r}"
        )
    if (activation := config.get("hidden_act", "silu")) != "silu":
        raise UnsupportedModelError(f"hidden_act in {file} must be 'silu', got {activation!r}")
    if config.get("quantization_config"):
        raise UnsupportedModelError(f"this example runs unquantised models, and {file} has a quantization_config")
    if missing := [key for key in _KEYS[:-1] if config.get(key) is None]:
        raise UnsupportedModelError(f"{file} lacks {', '.join(missing)}")
    for key in (*_KEYS, "head_dim"):
        if config.get(key) is not None and not (type(config[key]) is int and config[key] > 0):
            raise UnsupportedModelError(f"{key} in {file} must be a positive integer, got {config[key]!r}")
    if type(eps := config["rms_norm_eps"]) not in (int, float) or not 0 <= eps < 1:
        raise UnsupportedModelError(f"rms_norm_eps in {file} must be a number from 0 to 1, got {eps!r}")
    for key in ("attention_bias", "mlp_bias", "tie_word_embeddings"):
        if config.get(key) not in (None, False, True):
            raise UnsupportedModelError(f"{key} in {file} must be true or false, got {config[key]!r}")
    return config


def load(folder: Path, device: torch.device, dtype: torch.dtype) -> Llama:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    weights, files = {}, sorted(folder.glob("model*.safetensors"))
    if not files:
        raise UnsupportedModelError(f"{folder} has no model*.safetensors")
    for file in files:
        try:
            weights |= {name.removeprefix("model."): x.to(device, dtype) for name, x in load_file(file).items()}
        except SafetensorError as error:
            raise UnsupportedModelError(f"{file} cannot be read: {error}") from None
    with torch.device("meta"):
        model = Llama(read_config(folder))
    if model.config.get("tie_word_embeddings") and "embed_tokens.weight" in weights:
        weights["lm_head.weight"] = weights["embed_tokens.weight"]
    wanted = {name: x.shape for name, x in model.state_dict().items()}
    found = {name: x.shape for name, x in weights.items() if not name.endswith("rotary_emb.inv_freq")}
    if odd := sorted(name for name in wanted.keys() | found.keys() if wanted.get(name) != found.get(name)):
        raise UnsupportedModelError(f"the safetensors in {folder} do not match its config, starting with {odd[0]}")
    model.load_state_dict({name: weights[name] for name in wanted}, assign=True)
    return model.requires_grad_(False)
