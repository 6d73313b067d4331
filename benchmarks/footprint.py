"""Measure what kvattn costs before it serves, beside FlashInfer: disk, import time, and a cold first token."""

import argparse
import importlib.util
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks import report

LIBRARIES = {"kvattn": "kvattn", "flashinfer": "FlashInfer"}
_IMPORT = "import time, torch; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"
_FIRST_TOKEN = "from benchmarks import first_token; print(first_token.seconds({!r}))"


def installed_megabytes(name: str) -> float:
    """The package's own files, without bytecode or the packages that it requires."""
    files = (path for folder in _folders(name) for path in Path(folder).rglob("*") if path.is_file())
    return sum(path.stat().st_size for path in files if path.suffix != ".pyc") / 1e6


def import_seconds(name: str, timeout: float, runs: int = 5) -> float:
    """The median, once torch is loaded. An earlier run writes the bytecode."""
    return statistics.median([in_fresh_process(_IMPORT.format(name), timeout) for _ in range(runs + 1)][1:])


def first_token_seconds(name: str, timeout: float) -> float:
    return in_fresh_process(_FIRST_TOKEN.format(name), timeout)


def in_fresh_process(code: str, timeout: float) -> float:
    """Run `code` with empty compile caches, and return the number that it prints last."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        environment = os.environ | {"TRITON_CACHE_DIR": f"{caches}/triton", "FLASHINFER_WORKSPACE_BASE": caches}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        command, root = [sys.executable, "-c", code], Path(__file__).parents[1]
        with subprocess.Popen(
            command, cwd=root, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
        ) as process:
            try:
                output, _ = process.communicate(timeout=timeout)
            except BaseException:
                os.killpg(process.pid, signal.SIGKILL)  # and the compilers that it started
                raise
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return float(output.split()[-1])


def _folders(name: str) -> list[str]:
    spec = importlib.util.find_spec(name)
    return list(spec.submodule_search_locations or []) if spec else []


def _cell(label: str, measure: Callable[[str], float], name: str) -> str:
    """One failure does not cost the other figures, and each is shown as it comes."""
    try:
        cell = f"{measure(name):.2f}"
    except subprocess.TimeoutExpired as error:
        cell = f"stopped after {error.timeout:.0f} s"
    except subprocess.CalledProcessError:
        cell = "failed"
    print(f"{LIBRARIES[name]}: {label}: {cell}", file=sys.stderr, flush=True)
    return cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=LIBRARIES)
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each process (default: %(default)s)")
    options = parser.parse_args()
    if options.only and not _folders(options.only):
        sys.exit(f"error: {options.only} is not installed")
    names = [options.only] if options.only else [name for name in LIBRARIES if _folders(name)]
    measures: dict[str, Callable[[str], float]] = {
        "Installed size, MB": installed_megabytes,
        "Import after torch, s": partial(import_seconds, timeout=options.timeout),
    }
    if gpu := torch.cuda.is_available():
        measures["First token with empty compile caches, s"] = partial(first_token_seconds, timeout=options.timeout)
    rows = [[label, *(_cell(label, measure, name) for name in names)] for label, measure in measures.items()]

    print(report.setting() if gpu else "There is no CUDA GPU, so the first token is not timed.")
    print(f"\n{report.markdown(['Footprint', *(LIBRARIES[name] for name in names)], rows)}")
    if "flashinfer" in names and _folders("flashinfer_jit_cache"):
        print("\nFlashInfer loads prebuilt kernels from flashinfer-jit-cache, whose size is not counted.")
    if any("failed" in row for row in rows):
        sys.exit(1)


if __name__ == "__main__":
    main()
