"""kvattn beside the latent backend that vLLM would choose, in bfloat16 and with CUDA graphs, on the same weights."""

import os

import pytest
import torch

from tests.integrations import models
from tests.integrations.vllm import harness
from tests.integrations.vllm.latent_models import add_mtp_layer, attention_layers, save

pytestmark = pytest.mark.gpu

# DeepSeek's attention, with the 16 heads that one of eight GPUs has.
SHAPE = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    "initializer_range": 0.03,
    "num_nextn_predict_layers": 1,
}
INDEXER = {"index_topk": 2048, "index_n_heads": 64}
PROMPTS = models.prompts(5000, 1, 17, 700, 64, 2040, 5, 260, 33)
OPTIONS = {
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_num_batched_tokens": 1024,
    "max_num_seqs": 16,
    "kv_cache_memory_bytes": 1 << 30,
    "gpu_memory_utilization": 0.05,
    "kernel_config": harness.OPTIONS["kernel_config"],
    **harness.DECODE_GRAPHS,  # vLLM's compiled mode needs a later torch than we do
}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}


def answers(folder, options, rounds, environment):
    os.environ.update(environment)
    with harness.engine(folder, base=OPTIONS, **options) as llm:
        graphs = llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        used = {type(part).__module__ for each in attention_layers(llm) for part in (each.impl, each.prefill_backend)}
        return graphs, used, [result for prompts in rounds for result in harness.generate(llm, prompts, 32)]


def in_a_new_process(model, options, rounds, **environment):
    return harness.in_a_new_process(answers, model.name_or_path, options, rounds, environment)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("deepseek_v3", {}),
        ("deepseek_v3", {"kv_cache_dtype": "fp8"}),
        ("deepseek_v3", MTP),
        ("deepseek_v32", {}),
        ("deepseek_v32", {"kv_cache_dtype": "fp8_ds_mla"}),
        ("deepseek_v32", MTP),
    ],
)
def test_log_probabilities_are_as_close_to_float32_as_the_default_backends(saved, kind, options):
    model = save(saved, kind, **SHAPE | (INDEXER if kind == "deepseek_v32" else {}))
    if "speculative_config" in options:
        add_mtp_layer(model)
    # The later rounds hit the prefix cache. The last adds chunks that are absorbed only because of it.
    rounds = [PROMPTS, PROMPTS, [PROMPTS[0] + PROMPTS[7], PROMPTS[5] + PROMPTS[3][:100]]]
    _, default, theirs = in_a_new_process(model, options, rounds)
    graphs, used, ours = in_a_new_process(model, options | {"attention_backend": "CUSTOM"}, rounds)
    assert graphs
    assert all(name.startswith("kvattn.") for name in used)
    assert not any(name.startswith("kvattn.") for name in default)

    for dtype in (torch.bfloat16, torch.float32):  # the weights that vLLM had, in float32 arithmetic
        models.cast_weights(model.cuda(), dtype)
    rounding, error = (torch.cat([harness.errors(model, result) for result in each]) for each in (theirs, ours))
    their_rms, our_rms = (float(each.square().mean().sqrt()) for each in (rounding, error))
    print(f"RMS distance from float32: {their_rms:.4f} for {sorted(default)}, and {our_rms:.4f} for kvattn")
    assert their_rms < 0.2, "the yardstick is more than rounding"
    assert our_rms < 1.2 * their_rms
    assert error.max() < 2 * rounding.max()


def test_with_batch_invariance_a_request_has_the_same_bits_alone_and_among_others(saved):
    model, options = (
        save(saved, "deepseek_v3", **SHAPE),
        {"attention_backend": "CUSTOM", "enable_prefix_caching": False},
    )
    rounds = [PROMPTS, *([prompt] for prompt in PROMPTS)]
    _, _, results = in_a_new_process(model, options, rounds, VLLM_BATCH_INVARIANT="1")
    for together, alone in zip(results[: len(PROMPTS)], results[len(PROMPTS) :], strict=True):
        (tokens, values), (tokens_alone, values_alone) = map(harness.chosen, (together, alone))
        assert tokens == tokens_alone
        assert torch.equal(values, values_alone)
