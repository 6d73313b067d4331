"""What each cache format loses, against its bytes: `python -m benchmarks.cache_loss MODEL [MODEL ...]`.

It is `python -m kvattn quality` with no budgets, on several models, and with vLLM's 4-bit scheme among the formats.
"""

import argparse
from pathlib import Path
from unittest import mock

import torch
from matplotlib.figure import Figure

from kvattn.cli.quality import checkpoint, decoder, measure, report, settings, texts
from kvattn.cli.quality.measure import Outcome
from kvattn.cli.quality.settings import Setting
from kvattn.formats import hadamard

INT4 = "vLLM's int4"
FORMATS = ("16-bit", "fp8_e4m3", "int8", "k6v4", INT4)


def as_int4(heads: torch.Tensor) -> torch.Tensor:
    """vLLM's `int4_per_token_head`, with our rotation's signs: 16 levels over a head's range, and a zero point."""
    turned = hadamard.rotate(heads.float())
    low, high = turned.aminmax(dim=-1, keepdim=True)
    step = ((high - low) / 15).clamp(min=1e-6)
    zero = (-low / step).round().clamp(0, 15)
    return hadamard.restore((turned / step + zero).round().clamp(0, 15) - zero, step).to(heads.dtype)


def as_stored(format: str, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return (as_int4(k), as_int4(v)) if format == INT4 else settings.as_stored(format, k, v)


def compare(name: str, args: argparse.Namespace) -> list[Outcome]:
    tokenizer = checkpoint.load_tokenizer(name)
    model = checkpoint.load_model(name, torch.float32, torch.device(args.device))
    tokens = min(args.tokens, model.config.max_position_embeddings)
    tokenized = texts.tokenize(tokenizer, args.text, tokens)
    trials = {text: list(texts.trials(tokenizer, ids, args.last, args.depths)) for text, ids in tokenized.items()}
    compared = [Setting(format, None) for format in FORMATS]
    with mock.patch.dict(settings.FORMATS, {INT4: {}}), mock.patch.object(decoder, "as_stored", as_stored):
        outcomes = measure.measure(runner := decoder.Decoder(model, compared), compared, trials, tokens)
    print(f"{name}, last {args.last} of {tokens} tokens")
    channels = runner.layers[0].head_dim + runner.layers[0].value_dim
    outcomes[-1].gain = 2 * channels / (channels / 2 + 8)  # a float32 scale for the key, and one for the value
    return outcomes


def plot(results: dict[str, list[Outcome]], path: Path) -> None:
    figure = Figure(figsize=(4 * len(results), 3.6), layout="constrained")
    for axes, (name, outcomes) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for outcome in outcomes[1:]:
            kls = [score.kl for score in outcome.scores.values()]
            axes.plot([100 / outcome.gain] * len(kls), kls, "o", alpha=0.7, label=outcome.setting.format)
        axes.set(title=Path(name).name, xlabel="Bytes, % of 16-bit", yscale="log", xlim=(20, 65))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("KL on each text, nats")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--text", nargs="+", default=list(texts.BUILT_IN))
    parser.add_argument("--tokens", type=int, default=8192, help="or a model's context, if that is less")
    parser.add_argument("--last", type=int, default=128)
    parser.add_argument("--depths", type=int, default=8)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("results"))
    args, results = parser.parse_args(), {}
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.models:
        try:
            results[name] = compare(name, args)
        except (ValueError, OSError) as error:
            raise SystemExit(f"error: {' '.join(str(error).split())}") from None
        print(f"\n{report.table(results[name])}\n", flush=True)
        plot(results, args.out / "cache_loss.png")


if __name__ == "__main__":
    main()
