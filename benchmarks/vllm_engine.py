"""Time vLLM end to end on kvattn and on FlashAttention-3, with a Llama-3-8B-shaped model of random weights."""

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import report

MODEL, VOCABULARY = "LlamaForCausalLM", 32_000
BYTES_PER_TOKEN_AND_LAYER = 2 * 8 * 128 * 2
SUMMARY = {"kvattn": {"summary_budget": 4096}}


class Load(NamedTuple):
    requests: int
    prompt: int
    new: int


WHOLE = {"128 x (1k + 128 new)": Load(128, 1024, 128), "4 x (32k + 128 new)": Load(4, 32768, 128)}
STEP_NAME, STEP = "Decode step, 6 x 64k, summary budget 4096", Load(6, 65536, 256)

_llm: Any = None  # each engine has a process to itself


def _import_vllm() -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    from vllm import LLM, ModelRegistry  # noqa: F401

    # vLLM would start another interpreter to inspect a model class that it has not imported.
    ModelRegistry.register_model(MODEL, ModelRegistry.models[MODEL].load_model_cls())


def _start(layers: int, loads: list[Load], compiled: bool, **options: Any) -> None:
    global _llm
    from transformers import LlamaConfig
    from vllm import LLM

    config = LlamaConfig(
        architectures=[MODEL],
        vocab_size=VOCABULARY,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_key_value_heads=8,
        max_position_embeddings=73728,
    )
    tokens = max(load.requests * (load.prompt + load.new + 64) for load in loads)
    if not compiled:
        options["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        _llm = LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            dtype="bfloat16",
            enable_prefix_caching=False,
            max_num_seqs=max(load.requests for load in loads),
            # Room for every request, and its summaries. A fixed size also lets two engines share the card.
            kv_cache_memory_bytes=int(1.12 * tokens * layers * BYTES_PER_TOKEN_AND_LAYER),
            gpu_memory_utilization=0.1,
            kernel_config={"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
            **options,
        )


def _requests(load: Load) -> tuple[list[dict[str, list[int]]], Any]:
    from vllm import SamplingParams

    rows = torch.randint(VOCABULARY, (load.requests, load.prompt), generator=torch.Generator().manual_seed(0))
    sampling = SamplingParams(max_tokens=load.new, ignore_eos=True, temperature=0, detokenize=False)
    return [{"prompt_token_ids": row} for row in rows.tolist()], sampling


def _seconds_to_answer(load: Load) -> float:
    prompts, sampling = _requests(load)
    begin = time.perf_counter()
    results = _llm.generate(prompts, sampling, use_tqdm=False)
    seconds = time.perf_counter() - begin
    assert all(len(result.outputs[0].token_ids) == load.new for result in results)
    return seconds


def _seconds_per_step(load: Load) -> float:
    """The median of the steps in which every request decodes."""
    engine, (prompts, sampling) = _llm.llm_engine, _requests(load)
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), prompt, sampling)
    seconds = []
    while engine.has_unfinished_requests():
        begin = time.perf_counter()
        if len(engine.step()) == load.requests:
            seconds.append(time.perf_counter() - begin)
    return statistics.median(seconds)


def _process() -> ProcessPoolExecutor:
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    pool.submit(_import_vllm)
    return pool


def whole_requests(layers: int, compiled: bool, rounds: int) -> dict[str, list[float]]:
    """Both engines stay up and take turns, since a card slows as it heats."""
    with _process() as theirs, _process() as ours:
        loads = list(WHOLE.values())
        pools = {"FLASH_ATTN": theirs, "CUSTOM": ours}
        for start in [
            pool.submit(_start, layers, loads, compiled, attention_backend=name) for name, pool in pools.items()
        ]:
            start.result()
        times = {}
        for name, load in WHOLE.items():
            seconds: dict[ProcessPoolExecutor, list[float]] = {theirs: [], ours: []}
            for pool in seconds:
                pool.submit(_seconds_to_answer, load._replace(requests=load.requests // 4, new=4)).result()
            for turn in range(rounds):
                for pool in (theirs, ours)[:: -1 if turn % 2 else 1]:
                    seconds[pool].append(pool.submit(_seconds_to_answer, load).result())
            print(f"{name}: FlashAttention-3 {seconds[theirs]}, kvattn {seconds[ours]}")
            times[name] = [statistics.median(each) for each in seconds.values()]
    return times


def decode_step(layers: int, compiled: bool, pools: list[ProcessPoolExecutor]) -> dict[str, list[float]]:
    """One engine after the other, since each fills most of the card."""
    contestants = [{"attention_backend": "FLASH_ATTN"}, {"attention_backend": "CUSTOM", "additional_config": SUMMARY}]
    seconds = []
    for pool, options in zip(pools, contestants, strict=True):
        with pool:
            pool.submit(_start, layers, [STEP], compiled, **options).result()
            seconds.append(pool.submit(_seconds_per_step, STEP).result())
        print(f"{STEP_NAME}: {options['attention_backend']} {seconds[-1]}")
    return {STEP_NAME: seconds}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm_engine", description=__doc__)
    parser.add_argument("--only", choices=["dense", "summary"], help="default: both")
    parser.add_argument("--layers", type=int, default=32, help="fewer, for a quick look or a card under 80 GB")
    parser.add_argument("--rounds", type=int, default=4, help="turns that each engine takes at each dense load")
    parser.add_argument("--compiled", action="store_true", help="vLLM's default mode, not decode graphs alone")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the table")
    args = parser.parse_args()
    if not torch.cuda.is_available() or importlib.util.find_spec("vllm") is None:
        sys.exit("error: this benchmark needs a CUDA GPU, and vLLM with kvattn installed beside it")
    if min(args.layers, args.rounds) < 1:
        sys.exit("error: --layers and --rounds must be at least 1")

    later = [] if args.only == "dense" else [_process(), _process()]  # they import vLLM in the meantime
    times = {} if args.only == "summary" else whole_requests(args.layers, args.compiled, args.rounds)
    if later:
        times |= decode_step(args.layers, args.compiled, later)
    rows = [[name, f"{1e3 * fa3:.1f}", f"{1e3 * ours:.1f}", f"{fa3 / ours:.3f}"] for name, (fa3, ours) in times.items()]
    text = f"{report.setting()}\n\n{report.markdown(['Load', 'FA3, ms', 'kvattn, ms', 'Ratio'], rows)}\n"
    print(text)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "vllm.md").write_text(text)


if __name__ == "__main__":
    main()
