"""The outcomes as a table, as data and as a plot."""

import json
import math
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

from kvattn.cli.quality.measure import Outcome, cheapest

_GAIN = "Times fewer bytes read"


def write(outcomes: list[Outcome], title: str, max_kl: float, folder: Path) -> None:
    print(text := f"{title}\n\n{table(outcomes)}\n\n{verdict(outcomes, max_kl)}")
    (folder / "quality.md").write_text(f"{text}\n", encoding="utf-8")
    (folder / "quality.json").write_text(json.dumps(list(map(_record, outcomes)), indent=1), encoding="utf-8")
    plot(outcomes, title, max_kl, folder / "quality.png")
    print(f"Wrote quality.md, quality.json and quality.png in {folder}")


def table(outcomes: list[Outcome]) -> str:
    """In Markdown, padded so that it reads as it is."""
    exact = outcomes[0]
    rows = [["Cache, budget", _GAIN, *(name.replace("|", "\\|") for name in exact.scores), "Passkeys found, lost"]]
    for outcome in outcomes:
        scores = (f"{each.kl:.4f}, {each.agreement:.0%}, {each.perplexity:.2f}" for each in outcome.scores.values())
        passkeys = f"{sum(outcome.passkeys)} of {len(outcome.passkeys)}, {outcome.passkeys_lost(exact)}"
        rows.append([outcome.setting.label, f"{outcome.gain:.1f}", *scores, passkeys])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = (f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
    return "\n".join(
        ["A text's cell is the KL from exact attention, the top tokens that agree, and perplexity.\n", *lines]
    )


def verdict(outcomes: list[Outcome], max_kl: float) -> str:
    best, bound = cheapest(outcomes, max_kl), f"within a KL of {max_kl:g} on every text, with no passkey lost"
    if best is outcomes[0]:
        return f"No setting that reads less than exact attention is {bound}."
    budget = f" ({best.setting.budget.tokens} tokens)" if best.setting.budget else ""
    return f"Cheapest {bound}: {best.setting.label}{budget}, which reads {best.gain:.1f} times fewer bytes."


def plot(outcomes: list[Outcome], title: str, max_kl: float, path: Path) -> None:
    """A line for each format, through its worst texts. The other texts are dots below it."""
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    drawn = (outcome for outcome in outcomes if 0 < outcome.worst_kl < math.inf)
    for format, alike in groupby(drawn, lambda outcome: outcome.setting.format):
        points = list(alike)
        (line,) = axes.plot([each.gain for each in points], [each.worst_kl for each in points], "o-", label=format)
        for each in points:
            kls, name = [score.kl for score in each.scores.values()], each.setting.label.removeprefix(f"{format}, ")
            axes.plot([each.gain] * len(kls), kls, ".", color=line.get_color(), alpha=0.4)
            axes.annotate(name, (each.gain, each.worst_kl), (0, 7), textcoords="offset points", ha="center", size=8)
    axes.axhline(max_kl, color="grey", linestyle=":", label=f"KL of {max_kl:g}")
    axes.set(xlabel=_GAIN, ylabel="KL from exact attention, nats")
    axes.set_yscale("log", nonpositive="mask")
    axes.set_title(title, fontsize=8, parse_math=False)
    axes.margins(0.06, 0.12)
    axes.legend(frameon=False, loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def _record(outcome: Outcome) -> dict[str, object]:
    format, budget = outcome.setting
    scores = {name: score._asdict() for name, score in outcome.scores.items()}
    tokens = budget and budget.tokens
    return {"format": format, "budget": tokens, "gain": outcome.gain, "texts": scores, "passkeys": outcome.passkeys}
