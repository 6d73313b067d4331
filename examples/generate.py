"""Generate text with a Llama-family model whose rotary and attention are kvattn's."""

import argparse
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import llama
import torch
from engine import Engine, Request

from kvattn import AttentionBackend, AttentionSpec, OutOfPagesError, SummaryDecode

PAGE_SIZE = 16
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """On a damaged file, transformers and its libraries raise anything at all, and seldom name the file."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{what} cannot be used: {type(error).__name__}: {error}") from None


class ChatText:
    """A checkpoint's tokenizer, chat template and stop tokens."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        for file in (*folder.glob("tokenizer*.json"), *folder.glob("special_tokens_map.json")):
            llama.read_json(file, "utf-8")  # as transformers will, but with the file's name in any error
        with blaming(f"the tokenizer in {folder}"):
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder)
            if not self.tokenizer.encode("hello", add_special_tokens=False):
                raise ValueError("it knows no words, as when tokenizer.json is missing")
        with blaming(f"the chat template in {folder}"):
            if "hello" not in (text := self._as_chat("hello")):
                raise ValueError("it leaves out the prompt")
            if text.startswith("\ufeff"):
                raise ValueError("it begins with a byte-order mark, which the model would read")
        self.stop = {self.tokenizer.eos_token_id}
        for file in (folder / "config.json", folder / "generation_config.json"):
            given = llama.read_json(file).get("eos_token_id") if file.exists() else None
            ids = given if isinstance(given, list) else [given]
            if not all(each is None or type(each) is int for each in ids):
                raise ValueError(f"eos_token_id in {file} must be token ids, got {given!r}")
            self.stop.update(ids)

    def _as_chat(self, prompt: str) -> str:
        if self.tokenizer.chat_template is None:
            return prompt
        chat = [{"role": "user", "content": prompt}]
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def encode(self, prompt: str) -> list[int]:
        plain = self.tokenizer.chat_template is None  # a template writes the special tokens itself
        return self.tokenizer.encode(self._as_chat(prompt), add_special_tokens=plain, verbose=False)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class ByteText:
    """For random weights, which know no language: bytes go in, and token ids come out."""

    stop = frozenset[int]()

    def encode(self, prompt: str) -> list[int]:
        return list(prompt.encode())

    def decode(self, tokens: list[int]) -> str:
        return " ".join(map(str, tokens))


class Printer:
    """Streams the answers in order. Later ones, generated meanwhile, catch up when their turn comes."""

    def __init__(self, headings: list[str], requests: list[Request], text: ChatText | ByteText) -> None:
        self.queue, self.text = list(zip(headings, requests, strict=True)), text
        self.shown: int | None = None  # characters of the current answer, once its heading is printed

    def update(self) -> None:
        while self.queue:
            heading, request = self.queue[0]
            if self.shown is None:
                print(heading)
            answer = self.text.decode(request.answer)
            if not request.done:
                answer = answer.rstrip("\ufffd")  # a character whose bytes have not all arrived
            print(answer[self.shown :], end="\n\n" if request.done else "", flush=True)
            self.shown = None if request.done else len(answer)
            if not request.done:
                return
            self.queue.pop(0)


def headings(prompts: list[str], answers: int) -> list[str]:
    numbers = [f" ({number} of {answers})" for number in range(1, answers + 1)] if answers > 1 else [""]
    return [f"> {text if len(text) <= 200 else text[:200] + '...'}{number}" for text in prompts for number in numbers]


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, got {text}")
    return int(text)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    source.add_argument("--random-weights", choices=llama.SHAPES, help="run this shape with no checkpoint")
    parser.add_argument("--prompt", action="append", help="repeat it to batch several")
    parser.add_argument("--answers", type=count, default=1, help="how many to sample for each prompt (default: 1)")
    parser.add_argument("--max-new-tokens", type=count, default=128, help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    parser.add_argument("--seed", type=int, default=0, help="for sampling and random weights")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="default: bfloat16 on a GPU")
    parser.add_argument("--provider", default="auto", help="auto, hopper, triton or torch")
    parser.add_argument("--chunk", type=count, default=512, help="most new tokens in a step (default: %(default)s)")
    parser.add_argument("--max-batch", type=count, default=32, help="most requests in a step (default: %(default)s)")
    parser.add_argument("--num-pages", type=count, help=f"cache size, in pages of {PAGE_SIZE} (default: enough)")
    parser.add_argument("--kv-format", choices=["int8", "k6v4"], help="a compact cache (default: in --dtype)")
    parser.add_argument("--summary-budget", type=count, help="decode long requests from about this many tokens")
    parser.add_argument("--no-graphs", action="store_true", help="decode without CUDA graphs")
    parser.add_argument("--no-sharing", action="store_true", help="have each answer read its prompt for itself")
    args = parser.parse_args(argv)
    if not 0 <= args.temperature < math.inf:
        parser.error(f"argument --temperature: must be 0 or more, got {args.temperature}")
    if args.answers > 1 and not args.temperature:
        parser.error("argument --answers: greedy answers are all alike, so also give a --temperature")
    args.prompt = args.prompt or ["What is the capital of France?"]
    return args


def check_prompt(number: int, tokens: list[int], max_new_tokens: int, context: int, vocab_size: int) -> None:
    if not tokens:
        raise ValueError(f"prompt {number} is empty")
    if max(tokens) >= vocab_size:
        raise ValueError(
            f"the tokenizer does not suit the model: it gave {max(tokens)}, and vocab_size is {vocab_size}"
        )
    if len(tokens) + max_new_tokens > context:
        raise ValueError(
            f"prompt {number} is too long: its {len(tokens)} tokens and {max_new_tokens} new ones "
            f"exceed the model's context of {context}"
        )


@torch.no_grad()
def run(args: argparse.Namespace) -> None:
    torch.manual_seed(args.seed)
    try:
        device = torch.empty(0, device=args.device).device
    except (RuntimeError, AssertionError):
        raise ValueError(f"device {args.device!r} is not available") from None
    dtype = getattr(torch, args.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
    folder = None if args.random_weights else llama.fetch(args.model)
    config = llama.read_config(folder) if folder else llama.SHAPES[args.random_weights]
    layers = config["num_hidden_layers"]
    options = {"dtype": dtype, "summary": args.summary_budget and SummaryDecode(args.summary_budget)}
    options["share_prefixes"] = not args.no_sharing
    with blaming("the model's config.json"):
        spec, *others = {AttentionSpec.from_hf_config(config, layer, **options) for layer in range(layers)}
    if others:
        raise llama.UnsupportedModelError("this example runs models whose layers all attend alike")
    spec = replace(spec, kv_format=args.kv_format)

    text = ChatText(folder) if folder else ByteText()
    prompts = [text.encode(prompt) for prompt in args.prompt]
    for number, tokens in enumerate(prompts, 1):
        check_prompt(number, tokens, args.max_new_tokens, spec.rotary.max_positions, config["vocab_size"])
    requests = [Request(tokens, args.max_new_tokens) for tokens in prompts for _ in range(args.answers)]
    max_batch = min(args.max_batch, len(requests))
    # A prompt's answers share its full pages. Each may need a copy of its last one.
    prompt_pages = sum(sorted(len(tokens) // PAGE_SIZE for tokens in prompts)[-max_batch:])
    num_pages = args.num_pages or prompt_pages + max_batch * (math.ceil(args.max_new_tokens / PAGE_SIZE) + 2)
    backend = AttentionBackend(
        spec, num_layers=layers, num_pages=num_pages, page_size=PAGE_SIZE, device=device, provider=args.provider
    )
    model = (
        llama.load(folder, device, dtype) if folder else llama.with_random_weights(args.random_weights, device, dtype)
    )
    graphs = device.type == "cuda" and not args.no_graphs
    if device.type == "cuda":
        torch.cuda.set_device(device)
        backend.warm_up()
    engine = Engine(model, backend, max_batch=max_batch, chunk=args.chunk, graphs=graphs)

    printer, start = Printer(headings(args.prompt, args.answers), requests, text), time.perf_counter()
    for advanced in engine.generate(requests, args.temperature, text.stop):
        if advanced:
            printer.update()
    seconds, tokens = time.perf_counter() - start, sum(len(request.answer) for request in requests)
    if spec.summary or len(set(args.prompt)) < len(requests):
        saver = "summary decode" if spec.summary else "sharing"  # which summary decode turns off
        saved = 1 - engine.keys_read / engine.keys_needed
        print(f"{saver} saved {saved:.0%} of the reads: {engine.keys_read:,} keys in place of {engine.keys_needed:,}")
    operations = "prefill:", "decode:", "summary decode:"
    served = ", ".join(line for line in backend.explain().splitlines() if line.startswith(operations))
    print(f"{device}, {served}{', CUDA graphs' if graphs else ''}")
    print(f"{tokens} new tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens per second")


def main(argv: list[str] | None = None) -> None:
    try:
        run(parse_arguments(argv))
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error.name} is missing: in the kvattn folder, run pip install '.[example]'")
    except (ValueError, OSError, OutOfPagesError, torch.OutOfMemoryError) as error:
        if sys.stdout.isatty():
            print()
        sys.exit(f"error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
