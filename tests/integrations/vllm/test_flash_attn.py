"""kvattn beside vLLM's own FlashAttention backend, in bfloat16 and with CUDA graphs, on the same random weights."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.integrations import models
from tests.integrations.vllm import harness

pytestmark = pytest.mark.gpu

# Llama-3-8B's attention. The weights give scores a deviation of about 2.
SHAPE = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
PROMPTS = models.prompts(3000, 1, 17, 700, 64, 1500, 5, 260, 33)
COMMON = {"dtype": "bfloat16", "skip_tokenizer_init": True, "gpu_memory_utilization": 0.8}
MODES = {
    "defaults": COMMON,  # compiled, with piecewise graphs for prompts and full ones for decodes
    "full graphs": harness.OPTIONS
    | COMMON
    | {
        "max_model_len": 4096,
        "kv_cache_memory_bytes": 1 << 30,
        "max_num_batched_tokens": 256,
        "gpu_memory_utilization": 0.05,
    },
}


def answers(folder, options):
    with harness.engine(folder, base={}, **options) as llm:
        mode = llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.name
        # The second round hits the prefix cache, so that its steps are short enough for piecewise graphs.
        return mode, [result for _ in range(2) for result in harness.generate(llm, PROMPTS, 32)]


@pytest.mark.parametrize(("mode", "graphs"), [("defaults", "FULL_AND_PIECEWISE"), ("full graphs", "FULL")])
def test_log_probabilities_agree_to_bfloat16_rounding(saved, mode, graphs):
    model = saved("llama", **SHAPE, initializer_range=0.022).cuda()
    for dtype in (torch.bfloat16, torch.float32):  # the weights that vLLM will have, in float32 arithmetic
        models.cast_weights(model, dtype)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        small = {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.05}  # leaves the card to the other
        options = [
            MODES[mode] | small | {"attention_backend": "FLASH_ATTN"},
            MODES[mode] | {"attention_backend": "CUSTOM"},
        ]
        (_, theirs), (used, ours) = pool.map(answers, [model.name_or_path] * 2, options)
    assert used == graphs

    gaps = []
    for pair in zip(theirs, ours, strict=True):
        (their_tokens, their_values), (our_tokens, our_values) = map(harness.chosen, pair)
        same = (torch.tensor(their_tokens) == torch.tensor(our_tokens)).cumprod(0).bool()  # up to the first near tie
        gaps.append((their_values - our_values)[same])
    # What rounding alone does is FlashAttention's distance from float32.
    rounding, error = (torch.cat([harness.errors(model, result) for result in each]) for each in (theirs, ours))
    rms = {"between": torch.cat(gaps), "FLASH_ATTN from float32": rounding, "kvattn from float32": error}
    rms = {name: float(values.square().mean().sqrt()) for name, values in rms.items()}
    print(f"RMS of log-probability differences, {mode}, over {sum(map(len, gaps))} and {len(error)} tokens: {rms}")
    assert sum(map(len, gaps)) > len(error) / 4
    assert rms["FLASH_ATTN from float32"] < 0.05, "the yardstick is more than rounding"
    assert rms["kvattn from float32"] < 1.2 * rms["FLASH_ATTN from float32"]
    assert rms["between"] < 1.5 * rms["FLASH_ATTN from float32"]  # two independent roundings would give 1.41
    assert error.max() < 2 * rounding.max()
