"""vLLM's prefix cache gives requests the same pages, and kvattn reads those once."""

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


def test_a_prefix_is_read_once_unless_that_is_turned_off_and_the_tokens_are_the_same(saved, monkeypatch):
    """The model has sinks, and a windowed layer: behind its window, vLLM gives every request the same null page."""
    model = saved("granite_swa")
    on, saved_on = run(model, monkeypatch, None)
    off, saved_off = run(model, monkeypatch, {"share_prefixes": False})
    assert saved_on == {None: (len(PROMPTS) - 1) * SHARED, models.WINDOW: 0}
    assert saved_off == {None: 0, models.WINDOW: 0}
    assert [chosen(result)[0] for result in on] == [chosen(result)[0] for result in off]
    assert_matches(model, on + off)
