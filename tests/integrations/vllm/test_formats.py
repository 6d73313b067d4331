"""Compact formats through `--kv-cache-dtype`."""

import pytest
import torch
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.integrations import models
from tests.integrations.vllm.harness import OPTIONS, engine, errors, generate, layers


@pytest.mark.parametrize(
    ("kind", "name", "kv_format", "kvattn"),
    [
        ("llama", "int8", "int8", None),
        ("llama", "int8_per_token_head", "int8", {"summary_budget": 128}),
        ("gemma2", "k6v4", "k6v4", None),
    ],
)
def test_a_compact_cache_rounds_as_its_format_and_vllm_budgets_its_rows(saved, kind, name, kv_format, kvattn):
    model = saved(kind)
    with engine(model.name_or_path, kvattn, kv_cache_dtype=name) as llm:
        for layer in layers(llm):
            spec, cache = layer.impl.spec, layer.kv_cache
            assert (spec.kv_format, cache.shape[3] * cache.itemsize) == (kv_format, spec.row_bytes)
            assert cache.stride(2) == cache.shape[3], "a head's rows lie together"
        page = 16 * spec.num_kv_heads * spec.row_bytes + spec.summary_bytes(16)
        layers_in_a_page = 1 if kind == "gemma2" else 2  # a windowed layer and a full one take turns
        assert len(cache) == OPTIONS["kv_cache_memory_bytes"] // (page * layers_in_a_page)
        results = generate(llm, models.prompts(70, 5, 33), 6)
    unrounded = torch.cat([errors(model, result) for result in results])
    models.round_like(kv_format, model)
    # The two can round a borderline value differently, so they are compared by the error that rounding explains.
    assert torch.cat([errors(model, result) for result in results]).norm() < unrounded.norm() / 5


def test_the_command_line_takes_the_names():
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    assert parser.parse_args(["--kv-cache-dtype", "k6v4"]).kv_cache_dtype == "k6v4"
