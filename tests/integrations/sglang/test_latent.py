"""Latent models, absorbed and expanded."""

import re
import sys

import pytest

from kvattn import AttentionBackend
from tests.integrations import models
from tests.integrations.sglang import graph_hooks
from tests.integrations.sglang.harness import answer, assert_matches, assert_refused
from tests.integrations.sglang.latent_models import MODELS


def tell_each_way():
    def attend(backend, layer, q, plan, *, attend=AttentionBackend.attend, **options):
        if len(q) > graph_hooks.BATCH:
            print("kvattn prefills absorbed", file=sys.stderr, flush=True)
        return attend(backend, layer, q, plan, **options)

    def attend_ragged(backend, q, k, *others, attend=AttentionBackend.attend_ragged, **options):
        way = "in_chunks" if options.get("return_lse") else "with_the_cache" if len(k) > len(q) else "alone"
        print(f"kvattn prefills expanded_{way}", file=sys.stderr, flush=True)
        return attend(backend, q, k, *others, **options)

    AttentionBackend.attend, AttentionBackend.attend_ragged = attend, attend_ragged


@pytest.mark.parametrize(("kind", "graphs"), [("deepseek_v2", []), ("deepseek_v3", [graph_hooks.install])])
def test_deepseek_matches_whichever_way_a_prompt_is_run(saved, capfd, kind, graphs):
    # A prompt's four chunks find 0, 48, 96 and 144 tokens cached. The last shares its step with a prompt that has none.
    model, prompts = saved(kind, **MODELS[kind]), models.prompts(160, 9, 1)
    limits = {"SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD": "64", "SGLANG_MAX_KV_CHUNK_CAPACITY": "150"}
    results = answer(model.name_or_path, prompts, plugins=[tell_each_way, *graphs], environment=limits)
    assert_matches(model, prompts, results)
    ways = set(re.findall(r"kvattn prefills (\w+)", capfd.readouterr().err))
    assert ways == {"expanded_alone", "absorbed", "expanded_with_the_cache", "expanded_in_chunks"}


def test_summary_decode_is_refused(saved, capfd):
    folder = saved("deepseek_v2", **MODELS["deepseek_v2"]).name_or_path
    assert_refused(
        capfd,
        "ValueError: summary cannot be combined with latent",
        folder,
        environment={"KVATTN_SUMMARY_BUDGET": "128"},
    )
