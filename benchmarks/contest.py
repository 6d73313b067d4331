"""Tables whose rows each bring their own tensors, peers and float32 reference: check every output, then time them."""

import argparse
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.contestants import Run
from benchmarks.scoreboard import PEER_WORST_ERROR, check_errors
from benchmarks.timing import microseconds_per_layer

Error = Callable[[torch.Tensor], float]  # of layer 0's output


@dataclasses.dataclass
class Contest:
    name: str
    layers: int
    ours: Run
    peers: Mapping[str, Callable[[], Run | None]]  # each gives None if it does not take the case
    error: Error
    own_errors: Mapping[str, Error] = dataclasses.field(default_factory=dict)  # for those that compute something else

    def error_of(self, name: str, run: Run) -> float:
        return self.own_errors.get(name, self.error)(run(0))


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.float() - want).norm() / want.norm())


def measure(contest: Contest) -> report.Row:
    runs, errors = {"kvattn": contest.ours}, {"kvattn": contest.error_of("kvattn", contest.ours)}
    for name, make in contest.peers.items():
        try:
            if run := make():
                errors[name] = contest.error_of(name, run)
                if not errors[name] <= PEER_WORST_ERROR:
                    raise ValueError(f"its error is {errors[name]:.1e}")
                runs[name] = run
        except (ImportError, RuntimeError, ValueError, AssertionError) as error:  # not installed, or no such kernel
            print(f"{contest.name}: {name} is left out: {error!r:.200}", flush=True)
    times = microseconds_per_layer(runs, contest.layers)
    return report.Row(contest.name, times, errors, min(runs.keys() - {"kvattn"}, key=times.__getitem__, default=None))


def table(rows: list[report.Row]) -> str:
    """Every peer's time, and the best one's over ours."""
    names = list(dict.fromkeys(name for row in rows for name in row.times))
    lines = []
    for row in rows:
        times = [f"{row.times[name]:.1f}" if name in row.times else "" for name in names]
        lines.append([row.case, *times, f"{row.ratio():.2f}" if row.best_peer else "", f"{row.errors['kvattn']:.1e}"])
    return report.markdown(["Case", *(f"{name}, µs" for name in names), "Ratio", "kvattn's error"], lines)


def main(module: str, description: str, tables: Mapping[str, Callable[[], Iterator[Contest]]]) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    parser.add_argument("--tables", nargs="+", choices=list(tables), default=list(tables))
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the tables")
    args = parser.parse_args()
    report.need_gpu()
    torch.manual_seed(0)
    args.out.mkdir(parents=True, exist_ok=True)
    every_row = []
    for name in args.tables:
        rows, path = [], args.out / f"{module}-{name}"
        for row in map(measure, tables[name]()):  # written as they come, so that a run cut short leaves its part
            rows.append(row)
            path.with_suffix(".md").write_text(f"{report.setting()}\n\n{table(rows)}\n")
            path.with_suffix(".json").write_text(json.dumps([dataclasses.asdict(row) for row in rows], indent=1))
        print(path.with_suffix(".md").read_text(), flush=True)
        every_row += rows
    check_errors(every_row, ["kvattn"])
