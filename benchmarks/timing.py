"""Times contestants in turn, because a card slows as it heats."""

import functools
import random
import statistics
from collections.abc import Callable, Mapping

import torch


def microseconds_per_layer(
    runs: Mapping[str, Callable[[int], object]], layers: int, rounds: int = 25
) -> dict[str, float]:
    """The typical replay of a CUDA graph that calls each function on every layer."""
    if torch.cuda.memory_reserved() > torch.cuda.memory_allocated() + (16 << 30):  # the pools of earlier graphs
        torch.cuda.empty_cache()
    graphs = {name: _capture(run, layers) for name, run in runs.items()}
    names = list(graphs)
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in names}
    order = random.Random(0)  # a fixed order would let a contestant always inherit the same one's heat
    for _ in range(rounds):
        for name in order.sample(names, len(names)):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graphs[name].replay()  # keeps the card busy while the timed replay is queued
            start.record()
            graphs[name].replay()
            end.record()
            end.synchronize()
            events[name].append((start, end))
    return {name: _typical([a.elapsed_time(b) for a, b in pairs]) * 1e3 / layers for name, pairs in events.items()}


def _typical(times: list[float]) -> float:
    """The mean without the highest and lowest tenths.

    Under a heavy load a card alternates between two speeds about 10% apart, and a median would jump between them.
    """
    cut = len(times) // 10
    return statistics.fmean(sorted(times)[cut : len(times) - cut])


_side_stream = functools.cache(torch.cuda.Stream)


def _capture(run: Callable[[int], object], layers: int) -> torch.cuda.CUDAGraph:
    """Without `torch.cuda.graph`, which first collects garbage and empties the allocator: that outlasts most cases."""
    run(0)
    graph, stream = torch.cuda.CUDAGraph(), _side_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for layer in range(layers):
            run(layer)
        graph.capture_end()
    return graph
