"""Time `plan` on the device: how it grows with the requests, and what a step pays to look for sharing in vain."""

import torch

from benchmarks import contestants, report
from benchmarks.cases import CASES, DTYPE, HEAD_DIM, KV_HEADS, PAGE_SIZE, Q_HEADS, Case, Workload
from benchmarks.timing import microseconds_per_layer
from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec

LAYERS = 32  # that share one plan
_PAGES = 64  # of each request
_STEPS = {"decodes": (1, 1), "decodes that share a prefix in sixteens": (1, 16), "every eighth a prompt": (40, 1)}


def plan_time(requests: int, prompt: int, sharers: int) -> float:
    backend = AttentionBackend.unbound(
        AttentionSpec(Q_HEADS, KV_HEADS, HEAD_DIM, DTYPE), page_size=PAGE_SIZE, device="cuda"
    )
    number = torch.arange(requests, dtype=torch.int32, device="cuda")
    table = number[:, None] * _PAGES + torch.arange(_PAGES, dtype=torch.int32, device="cuda")
    table[:, : _PAGES // 2] = table[number // sharers * sharers, : _PAGES // 2]
    starts = torch.nn.functional.pad(torch.where(number % 8 == 0, prompt, 1).cumsum(0), (1, 0)).int()
    step = AttentionMetadata(starts, torch.full_like(number, _PAGES * PAGE_SIZE), table, max_query_len=prompt)
    static = backend.static_plan(requests, int(starts[-1]), _PAGES * PAGE_SIZE)
    return microseconds_per_layer({"plan": lambda _: backend.plan(step, out=static)}, 4, rounds=5)["plan"]


def growth(name: str) -> list[str]:
    times = [plan_time(requests, *_STEPS[name]) for requests in (256, 4096, 32768)]
    return [name, *(f"{time:.0f}" for time in times), f"{times[2] / times[1]:.1f}"]


def vain_search(case: Case) -> list[str]:
    """A layer's time, with its share of the plan's."""
    work = Workload(case)
    step, plans, layers = contestants.device_metadata(work), {}, {}
    for name, shares in (("on", True), ("off", False)):
        backend = contestants.kvattn_backend(work, share_prefixes=shares)
        static = backend.plan(step, out=contestants.static_plan(backend, work))
        plans[name] = lambda _, backend=backend, static=static: backend.plan(step, out=static)
        layers[name] = lambda layer, backend=backend, static=static: backend.attend(layer, work.q, static)
    plan, layer = microseconds_per_layer(plans, 4), microseconds_per_layer(layers, len(work.layers))
    on, off = (layer[name] + plan[name] / LAYERS for name in ("on", "off"))
    return [case.name, f"{plan['on']:.1f}", f"{plan['off']:.1f}", f"{on:.1f}", f"{off:.1f}", f"{on - off:+.1f}"]


if __name__ == "__main__":
    report.need_gpu()
    header = ["Plan, µs", "256 requests", "4,096", "32,768", "The last over the one before"]
    print(f"{report.setting()}\n\n{report.markdown(header, [growth(name) for name in _STEPS])}\n")
    header = ["Nothing shared, µs", "Plan, sharing on", "Off", "Layer, sharing on", "Off", "Difference"]
    print(report.markdown(header, [vain_search(case) for case in CASES if case.name.startswith(("decode", "verify"))]))
