"""vLLM's prefix cache gives requests the same pages, and kvattn reads those once."""

import pytest

from kvattn.integrations.vllm.builder import KvattnBuilder
from tests.integrations import models
from tests.integrations.vllm.harness import assert_matches, chosen, engine, generate

SHARED = 384
PREFIX, *ENDINGS = models.prompts(SHARED, 1, 2, 20, 70)
PROMPTS = [PREFIX + ending for ending in ENDINGS]


def run(model, monkeypatch, settings):
    """The results, and for each kind of layer, by its window, the most keys that any step saved."""
    saved_keys, build = {}, KvattnBuilder.build

    def counting(*args, **kwargs):
        metadata = build(*args, **kwargs)
        for backend, plan in metadata.plans.items():
            stats, window = plan.stats(), backend.spec.window
            saved_keys[window] = max(saved_keys.get(window, 0), stats.keys_needed - stats.keys_read)
        return metadata

    with engine(model.name_or_path, settings, max_num_batched_tokens=512) as llm, monkeypatch.context() as patch:
        patch.setattr(KvattnBuilder, "build", counting)
        return generate(llm, PROMPTS, 4), saved_keys


@pytest.mark.parametrize(("kind", "provider"), [("llama", "triton")])
def test_a_prefix_is_read_once_unless_that_is_turned_off_and_the_tokens_are_the_same(
    saved, monkeypatch, kind, provider
):
    """Behind a window, vLLM gives every request the same null page, which is no prefix."""
    model = saved(kind)
    on, saved_on = run(model, monkeypatch, {"provider": provider})
    off, saved_off = run(model, monkeypatch, {"provider": provider, "share_prefixes": False})
    assert saved_on.pop(None) == (len(PROMPTS) - 1) * SHARED
    assert not any([*saved_on.values(), *saved_off.values()])
    assert [chosen(result)[0] for result in on] == [chosen(result)[0] for result in off]
    assert_matches(model, on + off)
