"""Turns timings into a table and a chart."""

import importlib.metadata
import sys
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass
class Row:
    case: str
    times: dict[str, float]  # microseconds per layer
    errors: dict[str, float]
    best_peer: str | None

    def ratio(self, name: str = "kvattn") -> float | None:
        return self.times[self.best_peer] / self.times[name] if self.best_peer else None


def need_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("error: this benchmark needs a CUDA GPU")


def setting() -> str:
    """The card and the versions."""
    parts = [torch.cuda.get_device_name()]
    for package in ("torch", "triton", "flashinfer-python", "vllm"):
        try:
            parts.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            continue
    return ", ".join(parts)


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def table(rows: list[Row], ours: list[str]) -> str:
    """Each of our contestants as the best peer's time over its own."""
    header = ["Case", "kvattn, µs", "Best peer, µs", "FA3, µs", *(f"Ratio: {name}" for name in ours), "kvattn's error"]
    lines = []
    for row in rows:
        peer = f"{row.times[row.best_peer]:.1f} {row.best_peer}" if row.best_peer else "none"
        fa3 = f"{row.times['fa3']:.1f}" if "fa3" in row.times else ""
        ratios = [f"{ratio:.2f}" if (ratio := row.ratio(name)) else "" for name in ours]
        lines.append([row.case, f"{row.times['kvattn']:.1f}", peer, fa3, *ratios, f"{row.errors['kvattn']:.1e}"])
    return markdown(header, lines)


def chart(rows: list[Row], title: str, path: Path) -> None:
    """Speed over the best peer, or plain times if no peer ran."""
    from matplotlib.figure import Figure

    compared = all(row.best_peer for row in rows)
    values = [row.ratio() if compared else row.times["kvattn"] for row in rows]
    figure = Figure(figsize=(8, 1.4 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["#c4622d" if compared and round(value, 2) < 1 else "#2d6fa8" for value in values]
    bars = axes.barh([row.case for row in rows], values, color=colours)
    labels = [
        f"{value:.2f} x {row.best_peer}" if compared else f"{value:.1f}"
        for row, value in zip(rows, values, strict=True)
    ]
    axes.bar_label(bars, labels, padding=4, fontsize=8)
    if compared:
        axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("kvattn's speed over the best peer for each case" if compared else "microseconds per layer")
    axes.set_title(title, fontsize=8)
    axes.margins(x=0.22, y=0.01)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
