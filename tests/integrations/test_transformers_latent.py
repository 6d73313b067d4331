"""Latent attention and keys that an indexer picks, through `enable`, against eager attention."""

import copy
import pickle

import pytest
import torch
import transformers

from kvattn import AttentionBackend, SummaryDecode
from kvattn.integrations.transformers import enable
from tests.integrations import models
from tests.integrations.test_transformers import BATCH, ONE, assert_close, assert_same, is_paged, left_padded, pair
from tests.support.harness import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

GREEDY = {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
RANK, ROTATED, TOP_K = 32, 16, 12
YARN = {"rope_type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.7, "rope_theta": 1e4}
LATENT = {"kv_lora_rank": RANK, "q_lora_rank": 16, "qk_rope_head_dim": ROTATED, "qk_nope_head_dim": 24, "v_head_dim": 8}
LATENT |= {"num_key_value_heads": 4, "first_k_dense_replace": 2}
# With few heads, the ReLU leaves many keys a score of 0, and their order would decide which are picked.
INDEXER = {"index_topk": TOP_K, "index_n_heads": 16, "index_head_dim": 32}

HAS_INDEXERS = hasattr(transformers.cache_utils, "DynamicCompressedLayer")
V32 = pytest.param("deepseek_v32", marks=pytest.mark.skipif(not HAS_INDEXERS, reason="needs transformers 5.27"))
each_family = pytest.mark.parametrize("kind", ["deepseek_v3", V32])


def latent_pair(kind, **overrides):
    rope = {"rope_parameters": YARN | {"original_max_position_embeddings": 128}}
    return pair(kind, **LATENT | rope | (INDEXER if kind == "deepseek_v32" else {}) | overrides)


@pytest.fixture
def calls(monkeypatch):
    """The name of each call that attends, and whether its spec is latent."""
    seen = []
    for name in ("forward", "attend", "attend_ragged"):

        def spy(backend, *args, name=name, method=getattr(AttentionBackend, name), **options):  # noqa: B008
            seen.append((name, backend.spec.latent))
            return method(backend, *args, **options)

        monkeypatch.setattr(AttentionBackend, name, spy)
    return seen


@pytest.mark.parametrize("kind", ["deepseek_v2", "deepseek_v3"])
def test_a_prompt_is_expanded_and_decodes_read_latents_in_their_pages(kind, calls):
    eager, ours = latent_pair(kind)
    expected, got = (model.generate(**BATCH, **GREEDY) for model in (eager, ours))
    assert_same(expected, got)
    assert calls == [("attend_ragged", False)] * 2 + [("forward", True)] * 10
    for layer in got.past_key_values.layers:
        assert [tuple(pages.shape[1:]) for pages in layer._tensors] == [(16, 1, RANK + ROTATED)]


@pytest.mark.parametrize("kind", [V32])
def test_rows_attend_to_their_indexers_picks_past_its_top_k(kind, calls):
    eager, ours = latent_pair(kind)
    expected, got = (model.generate(**BATCH, **GREEDY) for model in (eager, ours))
    assert_same(expected, got)
    assert calls == [("forward", True)] * 12
    assert is_paged(got.past_key_values) == [True, True]
    dense = latent_pair(kind, index_topk=64)[0].generate(**BATCH, **GREEDY)
    assert (got.logits[0] - dense.logits[0]).abs().max() > 0.1


@each_family
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prefill_chunk_size": 16}, {"use_cache": False}], ids=str)
def test_beams_chunks_and_no_cache(kind, options):
    assert_same(*(model.generate(**BATCH, **GREEDY, **options) for model in latent_pair(kind)))


@each_family
def test_rejected_drafts_are_rolled_back(kind):
    (eager, ours), (_, assistant) = latent_pair(kind), pair("llama", seed=1)
    assert_same(eager.generate(**ONE, **GREEDY), ours.generate(**ONE, **GREEDY, assistant_model=assistant))


@each_family
@torch.no_grad()
def test_a_cache_is_saved_repeated_and_handed_to_or_from_eager_attention(kind):
    eager, ours = latent_pair(kind)
    batch = {name: x[[0, 2, 3]] for name, x in BATCH.items()}
    start = {name: x[:, :-3] for name, x in batch.items()}
    start["position_ids"] = (start["attention_mask"].cumsum(1) - 1).clamp(min=0)
    batch = {name: x.repeat_interleave(2, 0) for name, x in batch.items()}
    expected = eager.generate(**batch, **GREEDY)
    for first, second in ((ours, ours), (eager, ours), (ours, eager)):
        cache = pickle.loads(pickle.dumps(first(**start).past_key_values))
        cache.batch_repeat_interleave(2)
        assert_same(expected, second.generate(**batch, **GREEDY, past_key_values=cache))
        assert is_paged(cache) == [second is ours] * 2


@each_family
@torch.no_grad()
def test_a_cache_can_be_reset(kind):
    eager, ours = latent_pair(kind)
    (cache := ours(**BATCH).past_key_values).reset()
    assert_same(eager.generate(**ONE, **GREEDY), ours.generate(**ONE, **GREEDY, past_key_values=cache))


@each_family
def test_chosen_by_name_copied_and_turned_off(kind):
    eager, ours = latent_pair(kind)
    expected = eager.generate(**BATCH, **GREEDY)
    eager.set_attn_implementation("kvattn")
    assert_same(expected, got := eager.generate(**BATCH, **GREEDY))
    assert is_paged(got.past_key_values) == [True, True]
    twin = copy.deepcopy(ours)
    ours.model.layers[0].self_attn.kv_b_proj.weight.data.zero_()
    assert_same(expected, twin.generate(**BATCH, **GREEDY))
    twin.set_attn_implementation("eager")
    assert_same(expected, twin.generate(**BATCH, **GREEDY))


@each_family
def test_a_layer_whose_expansion_is_not_one_plain_weight_is_expanded_by_the_model(kind):
    eager, ours = latent_pair(kind)
    for model in (eager, ours):
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda linear, inputs, out: out.tanh())
    assert_same(eager.generate(**BATCH, **GREEDY), got := ours.generate(**BATCH, **GREEDY))
    assert is_paged(got.past_key_values) == [False, True]


def test_bfloat16_decodes_are_as_close_to_float32_as_eager_attentions_are():
    @torch.no_grad()
    def decodes(model):
        tokens = ONE["input_ids"]
        cache = model(tokens[:, :20]).past_key_values
        return torch.cat([model(token, past_key_values=cache).logits for token in tokens[:, 20:].split(1, 1)])

    eager, ours = latent_pair("deepseek_v3")
    exact = decodes(eager)
    theirs, mine = ((decodes(models.cast_weights(model, torch.bfloat16)) - exact).norm() for model in (eager, ours))
    assert mine < 1.1 * theirs


def test_summary_decode_and_int8_work_on_expanded_copies():
    eager, ours = latent_pair("deepseek_v3", qk_nope_head_dim=16, v_head_dim=32)
    enable(ours, SummaryDecode(64, local_window=16, dense_below=0))
    assert_same(eager.generate(**ONE, **GREEDY), ours.generate(**ONE, **GREEDY))
    batch = left_padded(models.prompts(300))
    assert (eager.generate(**batch, **GREEDY).logits[1] - ours.generate(**batch, **GREEDY).logits[1]).abs().max() > 0.01
    enable(ours, kv_format="int8")
    exact = eager(**ONE).logits
    assert 1e-4 < (ours(**ONE).logits - exact).norm() / exact.norm() < 0.05


@pytest.mark.parametrize("kind", [V32])
def test_summary_decode_is_refused_beside_an_indexer(kind):
    enable(ours := latent_pair(kind)[1], SummaryDecode(256))
    with pytest.raises(ValueError, match="an indexer picks with summary decode"):
        ours(**ONE)


@pytest.mark.skipif(HAS_INDEXERS, reason="it is served from transformers 5.27")
def test_an_indexer_that_computes_with_the_mask_is_refused():
    with pytest.raises(ValueError, match="computes with the mask itself"):
        latent_pair("deepseek_v32")[1](**ONE)


@torch.no_grad()
def test_fp8_ds_mla_keeps_a_token_in_656_bytes():
    eager, ours = latent_pair("deepseek_v3", kv_lora_rank=512, qk_rope_head_dim=64, initializer_range=0.05)
    enable(ours, kv_format="fp8_ds_mla")
    tokens = ONE["input_ids"].to(DEVICE)
    cache, own = (model(tokens[:, :-1]).past_key_values for model in (ours, eager))
    assert [layer._tensors[0].shape[2:] for layer in cache.layers] == [(1, 656)] * 2
    got = ours(tokens[:, -1:], past_key_values=(twin := copy.deepcopy(cache))).logits
    # Eager attention over the same rounded latents, the new token's among them, must agree.
    own.update = lambda keys, values, layer, **_: (twin.layers[layer].keys, twin.layers[layer].values)
    assert_close(got, eager(tokens[:, -1:], past_key_values=own).logits)
    assert 0 < (twin.layers[0].keys[:, :, :-1] - own.layers[0].keys).norm() < 0.05 * own.layers[0].keys.norm()
