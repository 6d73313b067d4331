"""kvattn against SGLang's Triton backend on a GPU, under SGLang's own graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.integrations import models
from tests.integrations.sglang import drafts
from tests.integrations.sglang.harness import GREEDY, SUMMARY_VARIABLES, answer, expected_logprobs, logprobs
from tests.integrations.sglang.latent_models import MODELS
from tests.integrations.sglang.plugins import tell_replays

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_a_gpu")]

ON_A_GPU = {"device": "cuda", "dtype": "float16", "sampling_backend": "pytorch", "chunked_prefill_size": 256}
ON_A_GPU |= {"cuda_graph_bs_decode": [1, 2, 4], "cuda_graph_bs_prefill": [64, 256]}
ON_A_GPU["mem_fraction_static"] = 0.9  # `max_total_tokens` sizes the pool. This only lets others take memory meanwhile.
TRITON = {"attention_backend": "triton", "plugins": []}
DEEPSEEK = MODELS["deepseek_v3"] | {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
DEEPSEEK |= {"v_head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 16, "initializer_range": 0.05}
TOLERANCE = 0.05  # in nats. Both round to float16, in different places.

PREFIX, *ENDINGS = models.prompts(384, 1, 9, 20, seed=1)
BATCHES = [*models.prompts(5, 300, 1), PREFIX], [PREFIX + ending for ending in ENDINGS]  # three pad a graph of four


def run(folder, *batches, **options):
    batches = [{"input_ids": batch, "top_logprobs_num": 2} for batch in batches]
    return answer(folder, *batches, **ON_A_GPU | {"plugins": [tell_replays]} | options)


def side_by_side(folder, *engines):
    with ThreadPoolExecutor(len(engines)) as pool:
        return list(pool.map(lambda options: run(folder, *BATCHES, **options), engines))


def assert_replayed(capfd, *modes):
    errors = capfd.readouterr().err
    assert not [mode for mode in modes if f"a graph is replayed for {mode}" not in errors], errors


def assert_agree(ours, theirs, tolerance=TOLERANCE):
    """Up to the first token that they choose differently, which must be a near tie."""
    compared = 0
    for got, expected in zip(ours, theirs, strict=True):
        pairs = list(zip(got["output_ids"], expected["output_ids"], strict=True))
        same = next((place for place, (a, b) in enumerate(pairs) if a != b), len(pairs))
        torch.testing.assert_close(logprobs(got)[: same + 1], logprobs(expected)[: same + 1], atol=tolerance, rtol=0)
        if same < len(pairs):
            (best, *_), (second, *_) = expected["meta_info"]["output_top_logprobs"][same]
            assert best - second < 2 * tolerance
        compared += same
    assert compared > len(ours) * GREEDY["max_new_tokens"] / 2


@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        ("llama", {"head_dim": 128}, {}),
        ("gemma2", {"sliding_window": 512}, {"page_size": 1}),
        ("granite_swa", {}, {}),
        ("deepseek_v3", DEEPSEEK, {}),
        ("deepseek_v3", DEEPSEEK, {"cuda_graph_backend_prefill": "disabled"}),
        ("llama", {"head_dim": 128}, {"speculative_algorithm": "NGRAM", "page_size": 1}),
    ],
    ids=["llama", "a cap", "windows and sinks", "latent", "latent, expanded", "n-gram trees"],
)
def test_it_agrees_with_the_triton_backend(saved, capfd, kind, shape, options):
    folder = saved(kind, **shape).name_or_path
    assert_agree(*side_by_side(folder, options, options | TRITON))
    prompts = [] if "cuda_graph_backend_prefill" in options else ["EXTEND"]
    assert_replayed(capfd, *prompts, "TARGET_VERIFY" if "speculative_algorithm" in options else "DECODE")


def test_gemma_2s_window_agrees_with_transformers(saved):
    """When it decodes, the Triton backend gives this model's window one key too few."""
    model, prompts = saved("gemma2"), [prompt for batch in BATCHES for prompt in batch]
    results = run(model.name_or_path, *BATCHES)
    got = torch.cat([logprobs(result) for result in results])
    torch.testing.assert_close(got, expected_logprobs(model, prompts, results), atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(("breadth", "page_size"), [(1, 16), (2, 1)], ids=["chains", "trees"])
def test_a_draft_model_changes_no_answer(saved, capfd, breadth, page_size):
    folder = saved("llama", head_dim=128).name_or_path
    drafter = drafts.from_a_model(folder, 3, breadth) | {"speculative_draft_attention_backend": "triton"}
    ours, theirs = side_by_side(folder, drafter | {"page_size": page_size}, TRITON)
    assert min(result["meta_info"]["spec_verify_ct"] for result in ours) < GREEDY["max_new_tokens"] - 1
    assert_agree(ours, theirs)
    assert_replayed(capfd, "TARGET_VERIFY")


def test_an_fp8_cache_agrees_with_the_triton_backends(saved):
    """That one attends to a step's own keys before it rounds them, so they differ by about what rounding costs."""
    folder = saved("llama", head_dim=128, initializer_range=0.05).name_or_path
    options = {"kv_cache_dtype": "fp8_e4m3"}
    assert_agree(*side_by_side(folder, options, options | TRITON))


def test_a_deterministic_answer_has_the_same_bits_alone_and_among_others(saved):
    folder, prompts = saved("llama", head_dim=128).name_or_path, models.prompts(150, 5, 1, 300)
    options = {"enable_deterministic_inference": True, "dtype": "bfloat16"}
    results = run(folder, prompts[-1:], prompts, disable_radix_cache=True, **options)
    assert logprobs(results[0]).tolist() == logprobs(results[-1]).tolist()


def test_summary_decode_gives_in_a_graph_what_it_gives_eagerly(saved, capfd):
    folder, options = saved("llama", head_dim=128).name_or_path, {"environment": SUMMARY_VARIABLES}
    assert_agree(*side_by_side(folder, options, options | {"disable_cuda_graph": True}))
    assert_replayed(capfd, "DECODE")
