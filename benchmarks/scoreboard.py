"""Time kvattn beside whichever peers are installed, check every output, and write a table and a chart."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks import report
from benchmarks.cases import TABLES, Case, Workload
from benchmarks.contestants import OURS, PEERS, missing
from benchmarks.timing import microseconds_per_layer

OUR_WORST_ERROR = 5e-3
PEER_WORST_ERROR = 0.1  # some peers round queries to fp8; past this they computed something else


def measure(case: Case, ours: list[str], peers: list[str], rounds: int = 25) -> report.Row:
    work = Workload(case)
    runs, errors = {}, {}
    for name in (*ours, *peers):
        try:
            if run := (OURS | PEERS)[name](work):
                errors[name], runs[name] = work.error(run(0)), run
        except (RuntimeError, ValueError) as error:  # a peer has no kernel for some shapes
            if name in ours:
                raise
            tqdm.write(f"{case.name}: {name} is left out: {str(error).strip().splitlines()[0]}")
    times = microseconds_per_layer(runs, len(work.layers), rounds)
    sound = [name for name in peers if name in runs and errors[name] <= PEER_WORST_ERROR]
    for name in sorted(runs.keys() - {*sound, *ours}):
        tqdm.write(f"{case.name}: {name} is left out, with an error of {errors[name]:.1e}")
    return report.Row(case.name, times, errors, min(sound, key=times.__getitem__, default=None))


def check_errors(rows: list[report.Row], ours: list[str]) -> None:
    if wrong := [f"{name} on {row.case}" for row in rows for name in ours if not row.errors[name] <= OUR_WORST_ERROR]:
        sys.exit(f"error: above the limit of {OUR_WORST_ERROR} on relative error: {', '.join(wrong)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scoreboard", description=__doc__)
    parser.add_argument("--table", choices=list(TABLES), default="scoreboard", help="which set of cases")
    parser.add_argument("--cases", default="", help="run only the cases whose name contains this")
    parser.add_argument("--ours", nargs="*", choices=list(OURS)[1:], help="other settings of kvattn; default: all")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), help="default: all that are installed")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the table and the chart")
    args = parser.parse_args()
    report.need_gpu()
    if not (cases := [case for case in TABLES[args.table] if args.cases in case.name]):
        sys.exit(f"error: no case's name contains {args.cases!r}")
    peers = list(PEERS) if args.peers is None else args.peers
    for peer in filter(missing, peers):
        if args.peers:
            sys.exit(f"error: {peer} cannot run: {missing(peer)}")
        print(f"skipping {peer}: {missing(peer)}")

    torch.manual_seed(0)
    ours = list(OURS) if args.ours is None else ["kvattn", *args.ours]
    peers = [peer for peer in peers if not missing(peer)]
    rows = [measure(case, ours, peers) for case in tqdm(cases, disable=None)]
    text = f"{report.setting()}\n\n{report.table(rows, ours)}\n"
    print(text)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"{args.table}.md").write_text(text)
    (args.out / f"{args.table}.json").write_text(json.dumps([dataclasses.asdict(row) for row in rows], indent=1))
    report.chart(rows, report.setting(), args.out / f"{args.table}.png")
    check_errors(rows, ours)


if __name__ == "__main__":
    main()
