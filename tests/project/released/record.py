"""Records what version 0.1.0 promised, in `signatures.txt` and `saved.pt` beside this file.

Both were made at commit 4e8fb2e, with torch 2.13 on a CPU. Never make them again with a later kvattn:

    git worktree add ../released 4e8fb2e
    PYTHONPATH=../released python tests/project/released/record.py
"""

import importlib
import inspect
from pathlib import Path

import torch

import kvattn
from kvattn import AttentionBackend, AttentionSpec, PageAllocator, PagedKVCache, Rotary, SummaryDecode

HERE = Path(__file__).parent
MODULES = ("kvattn", "kvattn.ops", "kvattn.path", "kvattn.compat.flashinfer", "kvattn.integrations.transformers")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
OPTIONS = {
    "plain": {},
    "fp8": {"kv_dtype": torch.float8_e4m3fn, "scale": 0.2},
    "summaries": {"summary": SummaryDecode(16, block_size=4, local_window=4, dense_below=0)},
    "rotary": {"rotary": Rotary(500.0, 128, dim=8, scaling=YARN), "window": 20, "soft_cap": 3.0},
}
LAYERS, PAGES, PAGE_SIZE = 2, 8, 8


def public_names():
    """Each public name and member, with its parameters if it can be called."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            has_constructor = thing not in (kvattn.Plan, PagedKVCache, kvattn.OutOfPagesError)
            yield path, parameters(thing) if has_constructor else None
            if inspect.isclass(thing):
                owners = [each for each in thing.__mro__ if each.__module__.startswith("kvattn")]
                for member in sorted({each for owner in owners for each in vars(owner) if not each.startswith("_")}):
                    yield f"{path}.{member}", parameters(getattr(thing, member))


def parameters(thing):
    if not callable(thing):
        return None
    return inspect.Signature(
        [each.replace(annotation=each.empty) for each in inspect.signature(thing).parameters.values()]
    )


def make_spec(case):
    return AttentionSpec(2, 1, 16, torch.float16, **OPTIONS[case])


def random_tokens(count):
    """q, k and v of each layer."""
    return [[torch.randn(count, heads, 16).half() for heads in (2, 1, 1)] for _ in range(LAYERS)]


def run_step(backend, metadata, tokens):
    plan = backend.plan(metadata)
    return torch.stack([backend.forward(layer, *qkv, plan) for layer, qkv in enumerate(tokens)])


def resume(saved, provider="torch"):
    """One more step, in which a fork copies a shared page and a new request takes a free one."""
    backend = AttentionBackend.from_cache(saved["spec"], saved["cache"], provider)
    return run_step(backend, saved["allocator"].grow({"a": 1, ("fork", 1): 3, "new": 2}), saved["next"])


def make_state(case):
    """A prompt of 37 tokens and a fork of it, on pages that are out of order."""
    backend = AttentionBackend(make_spec(case), num_layers=LAYERS, num_pages=PAGES, page_size=PAGE_SIZE, device="cpu")
    if case == "fp8":
        for layer in range(LAYERS):
            backend.cache.set_scales(layer, 0.5 + layer, 0.25)
    allocator = PageAllocator(backend.cache)
    allocator.grow({"gone": 20, "gone too": 1})
    allocator.release("gone")
    allocator.release("gone too")
    run_step(backend, allocator.grow({"a": 37}), random_tokens(37))
    allocator.fork("a", ("fork", 1))
    return {"spec": backend.spec, "cache": backend.cache, "allocator": allocator, "next": random_tokens(6)}


def main():
    if kvattn.__version__ != "0.1.0":
        raise SystemExit(f"this records kvattn 0.1.0, and {kvattn.__file__} is {kvattn.__version__}")
    lines = [f"{name}{signature or ''}\n" for name, signature in public_names()]
    (HERE / "signatures.txt").write_text("".join(lines), encoding="utf-8")
    states = {}
    for seed, case in enumerate(OPTIONS):
        torch.manual_seed(seed)
        states[case] = make_state(case)
        torch.manual_seed(seed)
        states[case]["out"] = resume(make_state(case))  # on a twin, so that the saved one is yet to take this step
    torch.save(states, HERE / "saved.pt")


if __name__ == "__main__":
    main()
