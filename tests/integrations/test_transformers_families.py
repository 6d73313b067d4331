"""`enable` on every decoder family of the installed transformers, against eager attention.

The table in docs/transformers.md is the one record of the results: each family must do what its row says.
"""

import copy
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from kvattn import AttentionBackend
from kvattn.integrations.transformers import enable, sources
from tests.support import families

PAGE = (Path(__file__).parents[2] / "docs/transformers.md").read_text(encoding="utf-8").split("## Families")[1]
ROWS = [
    (result, int(count), re.findall(r"`(.+?)`", names))
    for result, count, names in re.findall(r"^\| (.+?) \| (\d+) \| (.+) \|$", PAGE, re.MULTILINE)
]
RESULTS = {family: result for result, _, names in ROWS for family in names}
SAME_RELEASE = f"transformers {'.'.join(transformers.__version__.split('.')[:2])}," in PAGE
REASONS = [reason for result, *_ in ROWS for reason in re.findall(r'^Refused: "(.+?)"', result)]

WINDOW, PROMPT, SHORT_PROMPT, NEW = 8, 19, 5, 6  # the short row passes its window while it decodes
TOLERANCE = 1e-3  # of the logits' standard deviation
MASK = (torch.arange(PROMPT) >= torch.tensor([[0], [PROMPT - SHORT_PROMPT]])).long()
BATCH = {"input_ids": torch.cat([families.tokens(PROMPT, seed) for seed in (0, 1)]) * MASK, "attention_mask": MASK}
GREEDY = {"max_new_tokens": NEW, "do_sample": False, "eos_token_id": None, "pad_token_id": 0, "use_cache": True}

OWN_SETTINGS = {"dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2}}
INDEXED = ("axk2", "deepseek_v32", "dots3_note_text", "glm_moe_dsa", "hy_v4")
OWN_SETTINGS |= {family: {"index_topk": WINDOW} for family in INDEXED}  # fewer than the prompt's tokens
# Its convolutions read attention's output at padded places. That is zeros in SDPA and kvattn, and junk in eager.
REFERENCES = {"recurrent_gemma": "sdpa"}


def forward(model):
    return model(**BATCH, use_cache=False).logits[MASK.bool()]


def generate(model):
    return torch.stack(model.generate(**BATCH, **GREEDY, return_dict_in_generate=True, output_logits=True).logits)


def error(got, expected):
    return (got - expected).abs().max() / expected.std()


def negated(method):
    run = getattr(AttentionBackend, method)
    return mock.patch.object(AttentionBackend, method, lambda *call: -run(*call))


def result_of(family, **settings):
    """Fails if kvattn is wrong, or stops for a reason that the page does not give."""
    try:
        model = families.build(family, WINDOW, **OWN_SETTINGS.get(family, {}) | settings)
    except families.UnbuildableError:
        return "Not built small"
    if family in REFERENCES:
        model.set_attn_implementation(REFERENCES[family])
    try:
        enable(ours := copy.deepcopy(model))
        got = forward(ours)
    except ValueError as refusal:
        known = REASONS if SAME_RELEASE else [*REASONS, "kvattn cannot serve"]
        if not (reasons := [reason for reason in known if reason in str(refusal)]):
            raise
        return f'Refused: "{reasons[0]}"'
    assert error(got, expected := forward(model)) < TOLERANCE
    with negated("_run"), negated("_run_ragged"):
        assert error(forward(ours), expected) > 10 * TOLERANCE, "these logits do not depend on kvattn"

    with mock.patch.object(sources, "_copied", wraps=sources._copied) as copies:
        assert error(generate(ours), expected := generate(model)) < TOLERANCE
    model.set_attn_implementation("kvattn")
    assert error(generate(model), expected) < TOLERANCE
    return "Matches, with copies" if copies.called else "Matches"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", families.DECODERS)
def test_a_family_matches_eager_attention_or_is_refused_as_the_page_says(family):
    result = result_of(family)
    if SAME_RELEASE:
        assert result == RESULTS.get(family)


@pytest.mark.skipif(not SAME_RELEASE, reason="the page is of another release of transformers")
def test_the_page_lists_each_family_once_and_counts_them():
    assert sorted(family for *_, names in ROWS for family in names) == families.DECODERS
    assert [count for _, count, _ in ROWS] == [len(names) for *_, names in ROWS]


@pytest.mark.skipif(not SAME_RELEASE, reason="the page is of another release of transformers")
@pytest.mark.parametrize(
    ("family", "settings", "result"),
    [
        ("falcon", {"alibi": True}, 'Refused: "computes with the mask itself"'),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "Matches"),
        ("gemma3n_text", {"num_kv_shared_layers": 1}, "Matches"),
        ("llama", {"sliding_window": WINDOW}, "Matches, with copies"),  # which reaches only its cache, as in Moshi
        ("dory", {"recurrent_kv_cache_mode": "last_loop"}, "Matches, with copies"),
    ],
)
def test_settings_that_change_a_familys_attention(family, settings, result):
    assert result_of(family, **settings) == result
