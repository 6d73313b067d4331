"""examples/deepseek_v4.py, against the attention in transformers' own DeepSeek V4 layers."""

import functools
from unittest import mock

import deepseek_v4 as example
import pytest
import torch

pytest.importorskip("transformers", minversion="5.27")

from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

from tests.support import families
from tests.support.harness import DEVICE

KINDS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}
WINDOW, TOP_K, TOKENS = 6, 3, 45
# Prompts in chunks that split an entry's tokens, a request with no entry yet, and decodes beside them.
STEPS = [{"a": 30, "b": 2}, {"b": 23, "a": 1}, *[{"a": 1, "b": 1}] * 9, {"a": 5}, {"b": 11}]


@functools.cache
def recorded():
    """For each kind of layer, what went into its attention and what came out, over two requests."""
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 32, "index_n_heads": 16, "o_groups": 2}
    model = families.build("deepseek_v4", WINDOW, **sizes, layer_types=[*KINDS], compress_rates=KINDS, index_topk=TOP_K)
    layers, eager = {kind: {} for kind in KINDS}, modeling.eager_attention_forward

    def attention(module, q, keys, *args, **options):
        out, weights = eager(module, q, keys, *args, **options)
        kv, entries = keys.transpose(1, 2).tensor_split([TOKENS], 1)
        layers[module.layer_type] |= {"q": q.transpose(1, 2), "kv": kv, "entries": entries, "out": out}
        return out, weights

    def score(scorer, inputs):
        q, keys, hidden = inputs
        index = {"index_q": q, "weights": scorer.weights_proj(hidden), "index_keys": keys[:, :, None]}
        layers["compressed_sparse_attention"] |= index

    for kind, layer in zip(KINDS, model.model.layers, strict=True):
        layers[kind]["sinks"] = layer.self_attn.sinks.normal_(1, 1)
    model.model.layers[0].self_attn.compressor.indexer.scorer.register_forward_pre_hook(score)
    with mock.patch.object(modeling, "eager_attention_forward", attention):
        model(torch.cat([families.tokens(TOKENS, seed) for seed in (0, 1)]), use_cache=False)
    return {kind: {name: x.to(DEVICE) for name, x in seen.items()} for kind, seen in layers.items()}


def largest_error(kind, **mistakes):
    seen, ratio, lengths = recorded()[kind], KINDS[kind], {"a": 0, "b": 0}
    options = {"window": WINDOW, "ratio": ratio, "top_k": TOP_K if "index_q" in seen else None, "index_dim": 16}
    layer = example.CompressedAttention(**{"sinks": seen["sinks"], **options, **mistakes}, dim=32, dtype=torch.float32)

    def rows(name, per=1):
        parts = [seen[name]["ab".index(r), lengths[r] // per : (lengths[r] + n) // per] for r, n in new.items()]
        return torch.cat(parts)

    errors = []
    for new in STEPS:
        index = example.Index(rows("index_q"), rows("weights"), rows("index_keys", ratio)) if layer.top_k else None
        errors.append((layer.step(new, rows("q"), rows("kv"), rows("entries", ratio), index) - rows("out")).abs().max())
        lengths |= {request: lengths[request] + count for request, count in new.items()}
    assert set(lengths.values()) == {TOKENS}
    return torch.stack(errors).max()


@pytest.mark.parametrize("kind", KINDS)
def test_the_example_gives_the_layers_attention(kind):
    assert largest_error(kind) < 1e-5


@pytest.mark.parametrize(
    "mistake",
    [{"window": WINDOW + 1}, {"top_k": TOP_K + 1}, {"sinks": torch.zeros(4, device=DEVICE)}],
    ids=lambda m: next(iter(m)),
)
def test_the_window_the_picks_and_the_sink_each_count(mistake):
    assert largest_error("compressed_sparse_attention", **mistake) > 0.01


def test_the_example_runs(capsys):
    example.main()
    assert "{'first': 304, 'second': 45}" in (printed := capsys.readouterr().out)
    assert "nan" not in printed
