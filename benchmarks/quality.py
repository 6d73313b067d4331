"""Measure what summary decode costs a model: KL from dense attention, perplexity and passkey retrieval."""

import argparse
import inspect
import json
import random
import sys
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from tqdm import tqdm
from transformers import logging

from benchmarks import report
from benchmarks.probe import PAGE_SIZE, Probe, load_tokenizer, sparse_spec
from benchmarks.timing import microseconds_per_layer
from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, SummaryDecode

BUILT_IN = {
    "reference": lambda: "\n".join(topics[name] for name in ("execmodel", "objects", "types", "specialnames")),
    "code": lambda: inspect.getsource(argparse),
}


@dataclass
class Outcome:
    """Of one budget. The dicts go by text."""

    label: str
    budget: int | None
    gain: float = 1.0
    kl: dict[str, float] = field(default_factory=dict)
    perplexity: dict[str, float] = field(default_factory=dict)
    passkeys: list[bool] = field(default_factory=list)


def read_text(name: str) -> str:
    if name in BUILT_IN and not Path(name).exists():
        return BUILT_IN[name]()
    try:
        text = Path(name).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} must be text in UTF-8: {error}") from None
    if "\0" in text:
        raise ValueError(f"{name} must be text in UTF-8, and it has NUL bytes, as UTF-16 does")
    return text


def measure_text(probe: Probe, name: str, ids: list[int], last: int, outcomes: list[Outcome], bar: tqdm) -> None:
    """`ids` has one token more than is fed, so that every prediction has a target."""
    targets, dense = torch.tensor(ids[-last:], device=probe.device), None
    for outcome in outcomes:
        predicted = probe.log_probabilities(ids[:-1], last, outcome.budget)
        dense = predicted if dense is None else dense
        outcome.kl[name] = float((dense.exp() * (dense - predicted)).sum(-1).mean())
        outcome.perplexity[name] = float(torch.nn.functional.nll_loss(predicted, targets).exp())
        bar.update()


def measure_passkeys(
    probe: Probe, tokenizer: Any, ids: list[int], depths: int, outcomes: list[Outcome], bar: tqdm
) -> None:
    """Hide a number in the text. It is found if greedy decoding would give its digits. The question is decoded too."""
    encode = partial(tokenizer.encode, add_special_tokens=False)
    for depth in reversed(range(depths)):  # deepest first, so that the text before it stays cached
        key = random.Random(depth + sum(ids)).randrange(10000, 100000)
        needle = encode(f"\n\nThe pass key is {key}. Remember it. {key} is the pass key.\n\n")
        ending = encode(f"\n\nWhat is the pass key? The pass key is {key}")
        # Only the digits are judged. Whether a space or "the" follows "is" says nothing about retrieval.
        count = next(count for count in range(1, len(ending)) if str(key) in tokenizer.decode(ending[-count:]))
        answer = ending[-count:]
        filler = ids[: len(ids) - len(needle) - len(ending)]
        cut = int(len(filler) * (depth + 0.5) / depths)
        prompt = filler[:cut] + needle + filler[cut:] + ending
        for outcome in outcomes:
            predicted = probe.log_probabilities(prompt[:-1], len(ending) - 1, outcome.budget)
            outcome.passkeys.append(predicted[-len(answer) :].argmax(-1).tolist() == answer)
            bar.update()


def gain(spec: AttentionSpec, tokens: int, budget: int, batch: int, device: torch.device) -> float:
    """One layer's speed over dense attention on a GPU. Elsewhere, how many times fewer bytes it reads."""
    sparse, pages = sparse_spec(spec, budget), -(-tokens // PAGE_SIZE)
    if device.type != "cuda":
        token_bytes = spec.num_kv_heads * (spec.head_dim + spec.value_dim) * spec.kv_dtype.itemsize
        return tokens * token_bytes / (budget * token_bytes + pages * sparse.summary_bytes(PAGE_SIZE))
    ours = AttentionBackend(sparse, num_layers=4, num_pages=batch * pages, device=device)
    for layer in range(4):
        ours.cache.key(layer).normal_()
        ours.refresh_summaries(layer, range(batch * pages))
    metadata = AttentionMetadata(range(batch + 1), [tokens] * batch, torch.randperm(batch * pages).view(batch, -1))
    q = torch.randn(batch, spec.num_q_heads, spec.head_dim, dtype=spec.dtype, device=device)
    backends = {"sparse": ours, "dense": AttentionBackend.from_cache(spec, ours.cache)}
    runs = {name: partial(backend.attend, q=q, plan=backend.plan(metadata)) for name, backend in backends.items()}
    times = microseconds_per_layer(runs, 4)
    return times["dense"] / times["sparse"]


def table(outcomes: list[Outcome], gain_name: str) -> str:
    dense, rows = outcomes[0], []
    for outcome in outcomes:
        lost = sum(theirs and not ours for theirs, ours in zip(dense.passkeys, outcome.passkeys, strict=True))
        cells = [f"{outcome.kl[name]:.4f}, {outcome.perplexity[name]:.2f}" for name in dense.kl]
        passkeys = f"{sum(outcome.passkeys)} of {len(outcome.passkeys)}, {lost}"
        rows.append([outcome.label, *cells, passkeys, f"{outcome.gain:.1f}"])
    header = ["Budget", *(f"{name}: KL, perplexity" for name in dense.kl), "Passkeys found, lost", gain_name]
    return report.markdown(header, rows)


def plot(outcomes: list[Outcome], gain_name: str, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure, sparse = Figure(figsize=(6.5, 4), layout="constrained"), outcomes[1:]
    axes = figure.subplots()
    for name in sparse[0].kl:
        axes.plot([outcome.gain for outcome in sparse], [outcome.kl[name] for outcome in sparse], "o-", label=name)
    for outcome in sparse:
        top = outcome.gain, max(outcome.kl.values())
        axes.annotate(outcome.label, top, xytext=(0, 7), textcoords="offset points", ha="center", fontsize=8)
    axes.set(xlabel=gain_name, ylabel="KL from dense attention, nats", yscale="log")
    axes.set_title(title, fontsize=8)
    axes.margins(y=0.12)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    shown = argparse.ArgumentDefaultsHelpFormatter
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__, formatter_class=shown)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--text", nargs="+", default=list(BUILT_IN), help="files, or Python's own reference or code")
    parser.add_argument("--tokens", type=int, default=8192, help="how much of each text to use")
    parser.add_argument("--last", type=int, default=128, help="how many of those tokens are decoded and judged")
    parser.add_argument("--shares", type=int, nargs="+", default=[4, 8, 16, 32], help="8 is a budget of tokens / 8")
    parser.add_argument("--depths", type=int, default=8, help="passkeys to hide in each text; each costs a prefill")
    parser.add_argument("--batch", type=int, default=64, help="requests, when a GPU times the speed-up")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="as torch names it")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the weights")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the table and the plot")
    args = parser.parse_args(argv)
    if not 0 < args.last < args.tokens or min(args.shares) < 2 or args.depths < 0 or args.batch < 1:
        parser.error("need 0 < --last < --tokens, --shares of 2 or more, --depths of 0 or more and a positive --batch")
    return args


def run(args: argparse.Namespace) -> None:
    outcomes = [Outcome("dense", None)]
    for share in sorted(set(args.shares)):
        outcomes.append(Outcome(f"1/{share}", SummaryDecode(args.tokens // share).budget))
    tokenizer, texts = load_tokenizer(args.model), {}
    distinct = len({Path(name).name for name in args.text}) == len(args.text)
    for name in args.text:
        ids = tokenizer.encode(read_text(name), verbose=False)
        if len(ids) <= args.tokens:
            raise ValueError(f"{name} must have over {args.tokens} tokens, and has {len(ids)}: lower --tokens")
        texts[Path(name).name if distinct else name] = ids[: args.tokens + 1]
    args.out.mkdir(parents=True, exist_ok=True)

    device = torch.empty(0, device=args.device).device
    probe = Probe(args.model, args.tokens, device, getattr(torch, args.dtype))
    if (top := max(map(max, texts.values()))) >= (size := probe.model.get_input_embeddings().num_embeddings):
        raise ValueError(f"the tokenizer of {args.model} does not suit it: it gave {top}, and vocab_size is {size}")
    if not (full := [spec for spec in probe.specs if not spec.window]):
        raise ValueError(f"every layer of {args.model} has a sliding window, so none can use summary decode")
    with tqdm(total=len(texts) * (1 + args.depths) * len(outcomes), disable=None) as bar:
        for name, ids in texts.items():
            measure_text(probe, name, ids, args.last, outcomes, bar)
            measure_passkeys(probe, tokenizer, ids, args.depths, outcomes, bar)
    for outcome in outcomes[1:]:
        outcome.gain = gain(full[0], args.tokens, outcome.budget, args.batch, device)

    timed = device.type == "cuda"
    gain_name = f"Attention's speed-up, {args.batch} requests" if timed else "Times fewer bytes read"
    title = f"{args.model}, last {args.last} of {args.tokens} tokens, {report.setting() if timed else device}"
    print(text := f"{title}\n\n{table(outcomes, gain_name)}\n")
    (args.out / "quality.md").write_text(text, encoding="utf-8")
    (args.out / "quality.json").write_text(json.dumps([asdict(outcome) for outcome in outcomes], indent=1))
    plot(outcomes, gain_name, title, args.out / "quality.png")


def main(argv: list[str] | None = None) -> None:
    try:
        run(parse_arguments(argv))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")


if __name__ == "__main__":
    logging.set_verbosity_error()  # or a table of the weights comes before our one line about them
    main()
