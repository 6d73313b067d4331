"""Small latent models with random weights, and what the tests of them share."""

import contextlib
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from vllm.v1.attention.backend import CommonAttentionMetadata

from kvattn import AttentionBackend
from tests.support.harness import DEVICE, E4M3

CHUNK = 80  # more than kvattn absorbs
TOP_K = 96
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 256,  # with the rotary part, the narrowest row that vLLM admits
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 48,
    "q_lora_rank": 32,
    "first_k_dense_replace": 8,  # vLLM's experts do not run on a CPU
    "tie_word_embeddings": False,
}
_SPARSE = _LATENT | {"index_topk": TOP_K, "index_n_heads": 32, "index_head_dim": 128}
CONFIGS = {
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": _SPARSE | {"num_hidden_layers": 3, "index_topk_pattern": "FSF", "indexer_rope_interleave": True},
}


def save(saved, kind, **overrides):
    return saved(kind, **CONFIGS[kind] | overrides)


def add_mtp_layer(model):
    """transformers has none, so the saved model gets a copy of its first layer, with what goes around it."""
    path, width = Path(model.name_or_path, "model.safetensors"), model.config.hidden_size
    weights = load_file(path)
    first = "model.layers.0."
    layer = {name.removeprefix(first): value for name, value in weights.items() if name.startswith(first)}
    layer |= {f"{name}.weight": torch.ones(width) for name in ("enorm", "hnorm", "shared_head.norm")}
    layer |= {"eh_proj.weight": torch.eye(width).repeat(1, 2), "shared_head.head.weight": weights["lm_head.weight"]}
    layer |= {"embed_tokens.weight": weights["model.embed_tokens.weight"]}
    last = f"model.layers.{model.config.num_hidden_layers}."
    save_file(weights | {last + name: value.clone() for name, value in layer.items()}, path)


def unpack(rows):
    """`fp8_ds_mla`, from its documented bytes."""
    codes, scales, rotary = (part.contiguous() for part in rows.split([512, 16, 128], -1))
    latent = codes.view(E4M3).float() * scales.view(torch.float32).repeat_interleave(128, -1)
    return torch.cat([latent, rotary.view(torch.bfloat16).float()], -1)


@contextlib.contextmanager
def counting(method):
    """Lists the rows of q and the options of each call to one of `AttentionBackend`'s methods."""
    calls, real = [], getattr(AttentionBackend, method)

    def counted(*arguments, **options):
        result = real(*arguments, **options)
        calls.append((len(result[0] if isinstance(result, tuple) else result), options))
        return result

    with mock.patch.object(AttentionBackend, method, counted):
        yield calls


def attention_layers(llm):
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return [layer for layer in layers if hasattr(layer, "impl")]


def paged_step(starts, kv_lens, block_table, *, host_starts=None, rows=None, causal=True):
    host_starts, host_lens = (torch.tensor(each, dtype=torch.int32) for each in (host_starts or starts, kv_lens))
    return CommonAttentionMetadata(
        query_start_loc=torch.tensor(starts, dtype=torch.int32, device=DEVICE),
        query_start_loc_cpu=host_starts,
        seq_lens=host_lens.to(DEVICE, copy=True),
        seq_lens_cpu_upper_bound=host_lens,
        num_reqs=len(kv_lens),
        num_actual_tokens=rows or starts[-1],
        max_query_len=int(host_starts.diff().max()),
        max_seq_len=max(kv_lens),
        block_table_tensor=torch.tensor(block_table, dtype=torch.int32, device=DEVICE),
        slot_mapping=torch.full([rows or starts[-1]], -1, device=DEVICE),
        causal=causal,
    )
