"""Time vLLM end to end on kvattn and on its own backend, with random weights."""

import argparse
import contextlib
import gc
import importlib.util
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks import report

VOCABULARY, CONTEXT = 32_000, 73_728
OTHER_BYTES = 6 << 30  # of an engine: embeddings, activations, graphs and its CUDA context


class Model(NamedTuple):
    kind: str
    architecture: str
    shape: dict[str, Any]  # where it differs from that kind's defaults
    layer_bytes: int
    token_bytes: int  # in each layer's cache
    peer: str


MODELS = {
    "llama": Model(
        "llama", "LlamaForCausalLM", {"intermediate_size": 14336, "num_key_value_heads": 8}, 436_224_000, 4096, "fa3"
    ),
    # What one of eight GPUs holds of DeepSeek V3's dense layers.
    "deepseek": Model(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        {
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "intermediate_size": 2304,
            "first_k_dense_replace": 1000,
        },
        173_000_000,
        1152,
        "default",
    ),
}


class Load(NamedTuple):
    title: str
    groups: int
    size: int  # requests in each group
    shared: int  # tokens that a group's prompts begin with
    own: int
    new: int
    one_step: bool = False  # time a decode step, not the whole answer

    @property
    def requests(self) -> int:
        return self.groups * self.size


LOADS = {
    "chat": Load("128 x (1k + 128 new)", 1, 128, 0, 1024, 128),
    "long": Load("4 x (32k + 128 new)", 1, 4, 0, 32768, 128),
    "agents": Load("64 share 16k, 128 new", 1, 64, 16384, 128, 128),
    "rollouts": Load("8 groups of 16 share 4k, 256 new", 8, 16, 4096, 1, 256),
    "step": Load("one decode step of 6 x 64k", 1, 6, 0, 65536, 80, one_step=True),
}
BACKENDS: dict[str, dict[str, Any]] = {
    "default": {},
    "fa3": {"attention_backend": "FLASH_ATTN"},
    "flashmla": {"attention_backend": "FLASHMLA"},
    "kvattn": {"attention_backend": "CUSTOM"},
    "kvattn-unshared": {"attention_backend": "CUSTOM", "additional_config": {"kvattn": {"share_prefixes": False}}},
    "kvattn-page16": {"attention_backend": "CUSTOM", "block_size": 16},
    "kvattn-k6v4": {"attention_backend": "CUSTOM", "kv_cache_dtype": "k6v4"},
    "kvattn-summary": {"attention_backend": "CUSTOM", "additional_config": {"kvattn": {"summary_budget": 4096}}},
}
BACKENDS["kvattn-k6v4-summary"] = BACKENDS["kvattn-k6v4"] | BACKENDS["kvattn-summary"]

_llm: Any = None  # each engine has a process to itself


def _import_vllm(name: str) -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    from vllm import LLM, ModelRegistry  # noqa: F401

    # vLLM would start another interpreter to inspect a model class that it has not imported.
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def _start(model: Model, layers: int, options: dict[str, Any]) -> None:
    global _llm
    from transformers import AutoConfig
    from vllm import LLM

    sizes = {"vocab_size": VOCABULARY, "num_hidden_layers": layers, "max_position_embeddings": CONTEXT}
    config = AutoConfig.for_model(model.kind, architectures=[model.architecture], **sizes, **model.shape)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        _llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, **options)


def engine_options(model: Model, loads: list[Load], layers: int, compiled: bool, summaries: bool) -> dict[str, Any]:
    """What every backend's engine is given. A cache of fixed size lets several engines share the card."""
    tokens = max(CONTEXT, *(load.groups * load.shared + load.requests * (load.own + load.new + 64) for load in loads))
    return {
        "dtype": "bfloat16",
        "max_num_seqs": max(load.requests for load in loads),
        "kv_cache_memory_bytes": int((1.12 if summaries else 1.01) * tokens * layers * model.token_bytes),
        "gpu_memory_utilization": 0.1,
        "kernel_config": {"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
        **({} if compiled else {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}),
    }


def _seconds(load: Load, seed: int) -> float:
    """Each seed gives new prompts, so the prefix cache has nothing from an earlier pass."""
    from vllm import SamplingParams

    generator = torch.Generator().manual_seed(seed)
    prefixes = torch.randint(VOCABULARY, (load.groups, load.shared), generator=generator)
    endings = torch.randint(VOCABULARY, (load.requests, load.own), generator=generator)
    rows = torch.cat([prefixes.repeat_interleave(load.size, 0), endings], 1).tolist()
    prompts = [{"prompt_token_ids": row} for row in rows]
    sampling = SamplingParams(max_tokens=load.new, ignore_eos=True, temperature=0)
    gc.collect()  # or an earlier pass's garbage is collected in some timings and not in others
    if load.one_step:
        return _seconds_per_step(prompts, sampling)
    begin = time.perf_counter()
    results = _llm.generate(prompts, sampling, use_tqdm=False)
    seconds = time.perf_counter() - begin
    assert all(len(result.outputs[0].token_ids) == load.new for result in results)
    hits, shared = sum(result.num_cached_tokens for result in results), (load.requests - load.groups) * load.shared
    if hits != shared:
        print(f"warning: vLLM's prefix cache gave {hits} tokens, and this load shares {shared}", flush=True)
    return seconds


def _seconds_per_step(prompts: list[dict[str, list[int]]], sampling: Any) -> float:
    """The median of the steps in which every request decodes.

    The prompts would take twenty times as long as those steps, so the model skips them, and their pages hold noise.
    """
    engine, seconds = _llm.llm_engine, []
    model = engine.model_executor.driver_worker.model_runner.model
    _fill_cache(engine.vllm_config)
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), prompt, sampling)
    width, dtype = engine.model_config.get_hidden_size(), engine.model_config.dtype

    def skip(_: object, positions: torch.Tensor, **others: Any) -> torch.Tensor:
        return positions.new_zeros(len(positions), width, dtype=dtype)

    with mock.patch.object(type(model), "__call__", skip):
        while engine.has_unfinished_requests() and len(engine.step()) < len(prompts):
            pass
    while engine.has_unfinished_requests():
        begin = time.perf_counter()
        if len(engine.step()) == len(prompts):
            seconds.append(time.perf_counter() - begin)
    return statistics.median(seconds)


@torch.inference_mode()
def _fill_cache(config: Any) -> None:
    """Through each backend's own write, so that its format and its summaries are as a prompt would leave them."""
    cache, dtype = config.cache_config, config.model_config.dtype
    for layer in config.compilation_config.static_forward_context.values():
        device, write = layer.kv_cache.device, layer.impl.do_kv_cache_update
        for slots in torch.arange(cache.num_gpu_blocks * cache.block_size, device=device).split(1 << 16):
            k, v = torch.randn(2, len(slots), layer.num_kv_heads, layer.head_size, dtype=dtype, device=device)
            if config.model_config.use_mla:
                latent, rotary = k[:, 0, : layer.kv_lora_rank], k[..., layer.kv_lora_rank :]
                write(latent, rotary, layer.kv_cache, slots, layer.kv_cache_dtype, layer._k_scale)
            else:
                write(layer, k, v, layer.kv_cache, slots)


def _take_turns(
    engines: dict[str, ProcessPoolExecutor], load: Load, rounds: int, seed: int
) -> Iterator[tuple[str, float]]:
    """A card slows as it heats, so the order is reversed in every other round."""
    for backend, engine in () if load.one_step else engines.items():
        engine.submit(_seconds, load._replace(new=2), seed).result()  # to warm up
        alone = engine.submit(_seconds, load._replace(new=1), seed + 1).result()
        print(f"{load.title}, {backend}: prompts alone {alone:.4f} s", flush=True)
    for turn in range(rounds):
        for backend in list(engines)[:: -1 if turn % 2 else 1]:
            seconds = engines[backend].submit(_seconds, load, seed + 2 + turn).result()
            print(f"{load.title}, {backend}: {seconds:.4f} s", flush=True)
            yield backend, seconds


def measure(
    model: Model, loads: dict[str, Load], backends: dict[str, dict[str, Any]], layers: int, rounds: int, at_once: int
) -> Iterator[tuple[str, str, float]]:
    """Each timing, as (load, backend, seconds). Each backend's engine starts once, and `at_once` are up together."""
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        waiting = [(backend, stack.enter_context(ProcessPoolExecutor(1, spawn))) for backend in backends]
        for imported in [engine.submit(_import_vllm, model.architecture) for _, engine in waiting]:
            imported.result()
        for first in range(0, len(waiting), at_once):
            engines = dict(waiting[first : first + at_once])
            for started in [
                engine.submit(_start, model, layers, backends[backend]) for backend, engine in engines.items()
            ]:
                started.result()
            for index, (name, load) in enumerate(loads.items()):
                for backend, seconds in _take_turns(engines, load, rounds, seed=index * (rounds + 2)):
                    yield name, backend, seconds
            for engine in engines.values():
                engine.shutdown()


def table(times: dict[str, dict[str, list[float]]]) -> str:
    """Medians, and the first backend's time over each other's. A cell that is not yet timed is empty."""
    rows, backends = [], list(next(iter(times.values())))
    for name, timings in times.items():
        first, *others = medians = [statistics.median(each) if each else None for each in timings.values()]
        ratios = [f"{first / other:.3f}" if first and other else "" for other in others]
        rows.append([f"{name}: {LOADS[name].title}", *(f"{1e3 * x:.1f}" if x else "" for x in medians), *ratios])
    return report.markdown(["Load", *(f"{x}, ms" for x in backends), *(f"Ratio: {x}" for x in backends[1:])], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm_engine", description=__doc__)
    whole = [name for name, load in LOADS.items() if not load.one_step]
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=whole, help="default: all but step")
    parser.add_argument("--model", choices=MODELS, default="llama", help="whose shape it has (default: Llama-3-8B's)")
    parser.add_argument(
        "--backends", nargs="+", choices=BACKENDS, help="default: vLLM's own for that model, and kvattn"
    )
    parser.add_argument("--layers", type=int, default=32, help="fewer, for a quick look or a card under 80 GB")
    parser.add_argument("--rounds", type=int, default=4, help="turns that each engine takes at each load")
    parser.add_argument("--compiled", action="store_true", help="vLLM's default mode, not decode graphs alone")
    parser.add_argument("--invariant", action="store_true", help="every backend under VLLM_BATCH_INVARIANT")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the table")
    args = parser.parse_args()
    if min(args.layers, args.rounds) < 1:
        sys.exit("error: --layers and --rounds must be at least 1")
    if not torch.cuda.is_available() or importlib.util.find_spec("vllm") is None:
        sys.exit("error: this benchmark needs a CUDA GPU, and vLLM with kvattn installed beside it")

    model, loads = MODELS[args.model], {name: LOADS[name] for name in args.loads}
    names = args.backends or [model.peer, "kvattn"]
    summaries = any(name.endswith("summary") for name in names)
    common = engine_options(model, list(loads.values()), args.layers, args.compiled, summaries)
    invariant = args.invariant or os.environ.get("VLLM_BATCH_INVARIANT") == "1"
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(invariant))  # for the engines' processes
    backends = {name: common | BACKENDS[name] for name in names}
    each = common["kv_cache_memory_bytes"] + args.layers * model.layer_bytes + OTHER_BYTES
    at_once = max(torch.cuda.get_device_properties(0).total_memory // each, 1)
    shape = f"{args.model}, {args.layers} layers{', batch invariant' * invariant}"
    setting = f"{report.setting()}; {shape}; engines up at once: {min(at_once, len(backends))}"
    times: dict[str, dict[str, list[float]]] = {load: {backend: [] for backend in backends} for load in loads}
    args.out.mkdir(parents=True, exist_ok=True)
    for load, backend, seconds in measure(model, loads, backends, args.layers, args.rounds, at_once):
        times[load][backend].append(seconds)
        (args.out / "vllm.md").write_text(f"{setting}\n\n{table(times)}\n")  # so that a run cut short leaves its part
    print(f"{setting}\n\n{table(times)}")


if __name__ == "__main__":
    main()
