"""Time the steps of a simulated engine, through a static plan as vLLM makes it, beside FlashAttention-3."""

import argparse
import json
import statistics
import sys
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks import report, traffic
from benchmarks.cases import Shape
from benchmarks.contestants import missing
from benchmarks.scoreboard import check_errors, measure

# One GPU's heads, at each model's usual tensor parallelism. The schedule's costs were fitted on the first set.
MODELS = {
    "tuning": {
        "Llama 3.1 8B": Shape((32, 8, 128)),
        "Llama 3.3 70B, TP 8": Shape((8, 1, 128)),
        "Qwen3 235B, TP 4": Shape((16, 1, 128)),
        "Qwen3-Next 80B": Shape((16, 2, 256)),
        "MiMo-V2-Flash, TP 4": Shape((16, 1, 192), value_dim=128),
        "Gemma 3 27B, TP 2, local": Shape((16, 8, 128), window=1024),
        "Llama 3.2 1B": Shape((32, 8, 64)),
        "Llama 3.2 3B": Shape((24, 8, 128)),
        "OLMo 3 7B, TP 2": Shape((16, 16, 128)),
    },
    "held-out": {
        "GLM-4.5, TP 4": Shape((24, 2, 128)),
        "Qwen2.5 7B": Shape((28, 4, 128)),
        "Qwen3 32B, TP 2": Shape((32, 4, 128)),
        "Mistral Small 3, TP 2": Shape((16, 4, 128)),
        "Llama 4 Scout, TP 8": Shape((5, 1, 128)),
        "MiniMax-M2, TP 4": Shape((12, 2, 128)),
        "gpt-oss 120B, TP 2": Shape((32, 4, 64), sinks=True),
        "Phi-3.5 mini": Shape((32, 32, 96)),
        "Gemma 3 12B, local": Shape((16, 8, 256), window=1024),
    },
}
LOSS = 0.97  # a ratio under this is beyond the noise


def table(results: dict[str, list[report.Row]]) -> str:
    def line(name: str, rows: list[report.Row]) -> list[str]:
        ratios = [row.ratio() for row in rows]
        means = [
            f"{statistics.geometric_mean(row.ratio() for row in rows if row.case.endswith(kind)):.2f}"
            for kind in ("decode", "mixed", "")
        ]
        return [name, str(len(rows)), *means, f"{min(ratios):.2f}", str(sum(ratio < LOSS for ratio in ratios))]

    header = ["Model", "Steps", "Decode", "Mixed", "Both", "Worst", f"Under {LOSS}"]
    every = [row for rows in results.values() for row in rows]
    return report.markdown(header, [line(*each) for each in (*results.items(), ("All", every))])


def chart(results: dict[str, list[report.Row]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.4 + 0.35 * len(results)), layout="constrained")
    axes = figure.subplots()
    for kind, colour, shift in (("decode", "#2d6fa8", -0.15), ("mixed", "#c4622d", 0.15)):
        points = [
            (row.ratio(), place + shift)
            for place, rows in enumerate(results.values())
            for row in rows
            if row.case.endswith(kind)
        ]
        axes.scatter(*zip(*points, strict=True), s=12, color=colour, alpha=0.7, linewidths=0, label=f"{kind} steps")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), list(results))
    axes.set_xlabel("kvattn's speed over FlashAttention-3, one dot for each step")
    axes.set_title(title, fontsize=8)
    axes.legend(frameon=False, fontsize=8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--models", choices=list(MODELS), default="held-out")
    parser.add_argument("--seed", type=int, default=1, help="of the traffic; 0 was used for tuning")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the table and the chart")
    args = parser.parse_args()
    report.need_gpu()
    if reason := missing("fa3"):
        sys.exit(f"error: fa3 cannot run: {reason}")

    torch.manual_seed(0)
    results = {
        name: [measure(case, ["kvattn"], ["fa3"], rounds=10) for case in traffic.sample(shape, f"{name} {args.seed}")]
        for name, shape in tqdm(MODELS[args.models].items(), disable=None)
    }
    text = f"{report.setting()}\n\n{table(results)}\n"
    print(text)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "serving.md").write_text(text)
    (args.out / "serving.json").write_text(json.dumps(results, default=vars, indent=1))
    chart(results, report.setting(), args.out / "serving.png")
    check_errors([row for rows in results.values() for row in rows], ["kvattn"])


if __name__ == "__main__":
    main()
