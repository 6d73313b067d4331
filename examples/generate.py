"""Generate text with a Llama-family model whose rotary and attention are kvattn's."""

import argparse
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import llama
import torch
from engine import Engine, Request

from kvattn import AttentionBackend, AttentionSpec, OutOfPagesError, SummaryDecode

PAGE_SIZE = 16
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class ChatText:
    """A checkpoint's tokenizer, chat template and stop tokens."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        self.stop = {self.tokenizer.eos_token_id}
        for file in (folder / "config.json", folder / "generation_config.json"):
            ids = json.loads(file.read_text(encoding="utf-8-sig")).get("eos_token_id") if file.exists() else None
            self.stop.update(ids if isinstance(ids, list) else [ids])

    def encode(self, prompt: str) -> list[int]:
        if not self.tokenizer.chat_template:
            return self.tokenizer.encode(prompt, verbose=False)
        chat = [{"role": "user", "content": prompt}]
        text = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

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

    def __init__(self, prompts: list[str], requests: list[Request], text: ChatText | ByteText) -> None:
        self.queue, self.text = list(zip(prompts, requests, strict=True)), text
        self.shown: int | None = None  # characters of the current answer, once its prompt is printed

    def update(self) -> None:
        while self.queue:
            prompt, request = self.queue[0]
            if self.shown is None:
                print(f"> {prompt if len(prompt) <= 200 else prompt[:200] + '...'}")
            answer = self.text.decode(request.answer)
            if not request.done:
                answer = answer.rstrip("\ufffd")  # a character whose bytes have not all arrived
            print(answer[self.shown :], end="\n\n" if request.done else "", flush=True)
            self.shown = None if request.done else len(answer)
            if not request.done:
                return
            self.queue.pop(0)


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
    parser.add_argument("--max-new-tokens", type=count, default=128, help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    parser.add_argument("--seed", type=int, default=0, help="for sampling and random weights")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="default: bfloat16 on a GPU")
    parser.add_argument("--provider", default="auto", help="auto, hopper, triton or torch")
    parser.add_argument("--chunk", type=count, default=512, help="most new tokens in a step (default: %(default)s)")
    parser.add_argument("--max-batch", type=count, default=32, help="most requests in a step (default: %(default)s)")
    parser.add_argument("--num-pages", type=count, help=f"cache size, in pages of {PAGE_SIZE} (default: enough)")
    parser.add_argument("--summary-budget", type=count, help="decode long requests from about this many tokens")
    parser.add_argument("--no-graphs", action="store_true", help="decode without CUDA graphs")
    args = parser.parse_args(argv)
    if not 0 <= args.temperature < math.inf:
        parser.error(f"argument --temperature: must be 0 or more, got {args.temperature}")
    args.prompt = args.prompt or ["What is the capital of France?"]
    return args


def make_request(number: int, tokens: list[int], max_new_tokens: int, context: int) -> Request:
    if not tokens:
        raise ValueError(f"prompt {number} is empty")
    if len(tokens) + max_new_tokens > context:
        raise ValueError(
            f"prompt {number} is too long: its {len(tokens)} tokens and {max_new_tokens} new ones "
            f"exceed the model's context of {context}"
        )
    return Request(tokens, max_new_tokens)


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
    spec, *others = {AttentionSpec.from_hf_config(config, layer, **options) for layer in range(layers)}
    if others:
        raise llama.UnsupportedModelError("this example runs models whose layers all attend alike")

    text = ChatText(folder) if folder else ByteText()
    requests = [
        make_request(number, text.encode(prompt), args.max_new_tokens, spec.rotary.max_positions)
        for number, prompt in enumerate(args.prompt, 1)
    ]
    max_batch = min(args.max_batch, len(requests))
    needs = sorted(math.ceil((len(request.prompt) + request.max_new_tokens) / PAGE_SIZE) + 1 for request in requests)
    num_pages = args.num_pages or sum(needs[-max_batch:])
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

    printer, start = Printer(args.prompt, requests, text), time.perf_counter()
    for advanced in engine.generate(requests, args.temperature, text.stop):
        if advanced:
            printer.update()
    seconds, tokens = time.perf_counter() - start, sum(len(request.answer) for request in requests)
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
