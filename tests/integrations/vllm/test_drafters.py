"""EAGLE and MTP drafters, which run on kvattn with the target's hidden states.

Each is given the weights of a target of one layer, and ignores those states. It then predicts as the target does,
but for the first token of the prompt, which it never sees. So it is mostly right, unless its attention is wrong.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.integrations import models
from tests.integrations.vllm.harness import DECODE_GRAPHS, assert_matches, counter, engine, generate, layers

PROMPTS = models.prompts(100, 70)


def one_layer(saved, kind):
    """Its embeddings are already normalised, since a drafter has one norm more or less."""
    model = saved(kind, num_hidden_layers=1, tie_word_embeddings=False, pad_token_id=None)
    embeddings = model.model.embed_tokens.weight.data
    embeddings /= embeddings.square().mean(-1, keepdim=True).sqrt()
    model.save_pretrained(model.name_or_path)
    return model


def eagle(saved, folder):
    model = one_layer(saved, "llama")
    weights = {f"layers.0.{name}": x for name, x in model.model.layers[0].state_dict().items() if "input_" not in name}
    save_file(weights | {"fc.weight": torch.eye(128, 256)}, folder / "model.safetensors")
    model.config.save_pretrained(folder)
    return model, {"method": "eagle", "model": str(folder), "num_speculative_tokens": 3}


def mtp(saved, _):
    """MiMo is Qwen2 with a drafter in its checkpoint."""
    model = one_layer(saved, "qwen2")
    folder, own = Path(model.name_or_path), model.model.layers[0].state_dict()
    own |= {f"{name}_layernorm.weight": torch.ones(128) for name in ("token", "hidden", "final")}
    own |= {"input_proj.weight": torch.eye(128, 256).roll(128, 1)}
    weights = model.state_dict() | {f"model.mtp_layers.0.{name}": x.clone() for name, x in own.items()}
    save_file(weights, folder / "model.safetensors")
    config = model.config.to_dict() | {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return model, {"method": "mtp", "num_speculative_tokens": 1}


@pytest.mark.parametrize(("make", "architecture"), [(eagle, "EagleLlamaForCausalLM"), (mtp, "MiMoMTPModel")])
def test_a_drafter_that_mirrors_its_target_is_mostly_accepted(saved, tmp_path, make, architecture):
    model, drafts = make(saved, tmp_path)
    with engine(model.name_or_path, speculative_config=drafts, also=[architecture], **DECODE_GRAPHS) as llm:
        assert [type(layer.impl).__name__ for layer in layers(llm)] == ["KvattnImpl"] * 2
        assert_matches(model, generate(llm, PROMPTS, 13))
        assert counter(llm, "spec_decode_num_accepted_tokens") > 0.7 * counter(llm, "spec_decode_num_draft_tokens")
