"""`enable` on each family of encoder and encoder-decoder that docs/transformers.md lists, against eager attention."""

import re
from pathlib import Path

import pytest
import torch
import transformers

from kvattn.integrations.transformers import enable
from tests.integrations.test_transformers_families import BATCH, GREEDY, TOLERANCE, WINDOW, error, negated
from tests.support import families

PAGE = (Path(__file__).parents[2] / "docs/transformers.md").read_text(encoding="utf-8")
CASES = [
    (auto, result, family)
    for auto, result, names in re.findall(r"^\| `(AutoModelFor\w+)` \| (.+?) \| (.+) \|$", PAGE, re.MULTILINE)
    for family in re.findall(r"`(.+?)`", names)
    if family in transformers.CONFIG_MAPPING
]
INPUTS = {name: x.flip(1) for name, x in BATCH.items()}  # encoders are padded on the right


def build(auto, family):
    if family == "encoder-decoder":
        bert = families.settings("bert") | {"model_type": "bert"}
        settings = {"encoder": bert | {"is_decoder": False}, "decoder": bert | {"add_cross_attention": True}}
    else:
        settings = {name: value for name, value in families.settings(family, WINDOW).items() if name != "is_decoder"}
    torch.manual_seed(0)
    config = transformers.CONFIG_MAPPING[family](**settings)
    return getattr(transformers, auto).from_config(config, attn_implementation="eager").eval()


@torch.no_grad()
def logits(model):
    if not model.config.is_encoder_decoder:
        return model(**INPUTS).logits[INPUTS["attention_mask"].bool()]
    options = GREEDY | {"decoder_start_token_id": 3, "forced_eos_token_id": None, "num_beams": 1}
    return torch.stack(model.generate(**INPUTS, **options, return_dict_in_generate=True, output_logits=True).logits)


def test_the_page_lists_both_kinds():
    assert {auto for auto, *_ in CASES} == {"AutoModelForMaskedLM", "AutoModelForSeq2SeqLM"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("auto", "result", "family"), CASES, ids=[family for *_, family in CASES])
def test_a_family_matches_eager_attention_or_is_refused_as_the_page_says(auto, result, family):
    model = build(auto, family)
    if result != "Matches":
        reason = result.split('"')[1]
        if "t5" in family and transformers.__version__.startswith("5.17."):  # which cannot switch its two stacks
            reason = "attention of its own"
        with pytest.raises(ValueError, match=reason):
            enable(model)
            logits(model)
        return
    expected = logits(model)
    enable(model)
    assert error(logits(model), expected) < TOLERANCE
    with negated("_run_ragged"):
        assert error(logits(model), expected) > 10 * TOLERANCE, "these logits do not depend on kvattn"
