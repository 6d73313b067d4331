"""Simulates an engine that batches continuously, to draw the steps that it would run."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product

from benchmarks.cases import Case, Shape

STEP_TOKENS = 8192  # vLLM's default for a server on an H100
LAYER_BYTES = 2 << 30  # of the cache: about what an 80 GB card has for each of 32 layers
_LONGEST = 120_000
_ACCEPTED = 0.7  # each draft's chance, if the one before it was


@dataclass(frozen=True)
class Traffic:
    """Medians, in tokens, of log-normal lengths."""

    cached: int
    prompt: int
    answer: int


TRAFFIC = {"chat": Traffic(0, 600, 250), "agents": Traffic(16_000, 400, 150)}
CONCURRENCIES = (4, 16, 64, 256)


@dataclass
class _Request:
    computed: int
    prompt_end: int
    end: int


def simulate(
    traffic: Traffic, clients: int, drafts: int, capacity: int, draw: random.Random
) -> Iterator[list[tuple[int, int]]]:
    """Each step's (new tokens, keys). A client sends its next request at once, which waits for room in the cache."""

    def arrive() -> _Request:
        cached, prompt, answer = (
            min(int(median * draw.lognormvariate(0, 0.9)), _LONGEST // 2)
            for median in (traffic.cached, traffic.prompt, traffic.answer)
        )
        return _Request(cached, cached + prompt + 1, cached + prompt + answer + 2)

    running, waiting = list[_Request](), arrive()
    while True:
        while len(running) < clients and (not running or sum(each.end for each in running) + waiting.end <= capacity):
            running.append(waiting)
            waiting = arrive()
        step, budget = [], STEP_TOKENS
        for request in sorted(running, key=lambda each: each.computed < each.prompt_end):  # decodes go first
            decoding = request.computed >= request.prompt_end
            if new := min(1 + drafts if decoding else request.prompt_end - request.computed, budget):
                step.append((new, request.computed + new))
                budget -= new
                kept = next((count for count in range(1, new) if draw.random() > _ACCEPTED), new) if decoding else new
                request.computed += kept
        running = [request for request in running if request.computed < request.end]
        yield step


def sample(shape: Shape, seed: str) -> Iterator[Case]:
    """For each kind of traffic, with and without drafts: a step of decodes, and one with a prompt in it."""
    draw = random.Random(seed)
    for (name, traffic), clients, speculates in product(TRAFFIC.items(), CONCURRENCIES, (False, True)):
        drafts = draw.randint(1, 7) * speculates
        steps = list(islice(simulate(traffic, clients, drafts, LAYER_BYTES // shape.token_bytes, draw), 200, 600))
        for kind, mixed in (("decode", False), ("mixed", True)):
            if alike := [step for step in steps if any(new != 1 + drafts for new, _ in step) == mixed]:
                yield Case(f"{name}, {clients} clients, {drafts} drafts, {kind}", draw.choice(alike), shape)
