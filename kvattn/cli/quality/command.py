"""Compare summary decode's budgets and the cache's formats with exact attention, through real decode steps."""

import argparse
import math
import re
import sys
from pathlib import Path

import torch

from kvattn.cli.quality import settings, texts
from kvattn.cli.quality.settings import FORMATS, Allowance
from kvattn.common import checks

# Each flag's default, and its default with --quick.
_SIZES = {
    "tokens": (8192, 2048),
    "last": (128, 32),
    "depths": (8, 1),
    "budgets": (["1/4", "1/8", "1/16", "1/32"], ["1/4", "1/16"]),
    "formats": (list(FORMATS), list(FORMATS)[:2]),
}


def parse(argv: list[str] | None) -> argparse.Namespace:
    def says(name: str, meaning: str) -> str:
        full, quick = (" ".join(size) if isinstance(size, list) else size for size in _SIZES[name])
        return f"{meaning} (default: {full}; quick: {quick})"

    parser = argparse.ArgumentParser(prog="python -m kvattn quality", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a folder")
    add("--text", nargs="+", default=list(texts.BUILT_IN), help="UTF-8 files (default: Python's reference and code)")
    add("--max-kl", type=float, default=0.01, help="name the cheapest setting within this (default: %(default)s)")
    add("--quick", action="store_true", help="smaller defaults, for a laptop")
    add("--tokens", type=int, help=says("tokens", "how much of each text to use"))
    add("--last", type=int, help=says("last", "how many of those tokens are decoded and judged"))
    add("--depths", type=int, help=says("depths", "passkeys to hide in each text, each of which costs a prefill"))
    add("--budgets", nargs="*", help=says("budgets", "counts of tokens, or shares of --tokens"))
    add("--formats", nargs="+", choices=FORMATS, help=says("formats", "of the cache"))
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="default: %(default)s")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="of the weights (default: bfloat16 on a GPU)")
    add("--out", type=Path, default=Path("results"), help="folder for the table and the plot (default: %(default)s)")
    args = parser.parse_args(argv)
    for name, sizes in _SIZES.items():
        if getattr(args, name) is None:
            setattr(args, name, sizes[args.quick])
    if not 0 < args.last < args.tokens:
        parser.error(f"--last must be from 1 to --tokens less 1, got {args.last} and {args.tokens}")
    if args.depths < 0:
        parser.error(f"--depths must be 0 or more, got {args.depths}")
    if not 0 < args.max_kl < math.inf:
        parser.error(f"--max-kl must be a positive number, got {args.max_kl}")
    return args


def read_budget(given: str, tokens: int) -> Allowance:
    if not (parts := re.fullmatch(r"(\d+)(?:/([1-9]\d*))?", given)):
        raise ValueError(f"a budget must be a count of tokens such as 512, or a share such as 1/8, got {given!r}")
    count = int(parts[1]) * tokens // int(parts[2]) if parts[2] else int(parts[1])
    if count >= tokens:
        raise ValueError(f"a budget of {given} holds all {tokens} tokens, so it would test nothing: raise --tokens")
    return Allowance(given, count)


def run(args: argparse.Namespace) -> None:
    compared = settings.combine(args.formats, [read_budget(given, args.tokens) for given in args.budgets])
    if len(compared) == 1:
        raise ValueError("there is nothing to compare with exact attention: give a budget, or another format")
    device = checks.device(args.device)
    dtype = args.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    # Only now, so that --help and a bad flag need no optional package, and do not wait for one.
    from transformers import logging

    from kvattn.cli.quality import checkpoint, decoder, measure, report

    logging.set_verbosity_error()  # or a table of the weights comes before our one line about them
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    tokenizer = checkpoint.load_tokenizer(args.model)
    tokenized = texts.tokenize(tokenizer, args.text, args.tokens)
    trials = {name: list(texts.trials(tokenizer, ids, args.last, args.depths)) for name, ids in tokenized.items()}
    args.out.mkdir(parents=True, exist_ok=True)

    model = checkpoint.load_model(args.model, getattr(torch, dtype), device)
    highest_id = max(max(*trial.prompt, *trial.decoded) for some in trials.values() for trial in some)
    checkpoint.check_suits(model, args.model, args.tokens, highest_id)
    outcomes = measure.measure(decoder.Decoder(model, compared), compared, trials, args.tokens)
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    title = f"{args.model}, last {args.last} of {args.tokens} tokens, {dtype} weights, {card}"
    report.write(outcomes, title, args.max_kl, args.out)


def main(argv: list[str] | None = None) -> None:
    try:
        run(parse(argv))
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error.name} is missing: run pip install 'kvattn[quality]'")
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)
