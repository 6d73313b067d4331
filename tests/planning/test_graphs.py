"""Static plans, CUDA graphs, and never waiting for the device."""

import contextlib
import dataclasses
import random

import pytest
import torch

from kvattn import AttentionMetadata, Rotary
from tests.support.harness import DEVICE, Batch, make_backend, make_batch, make_spec, per_head, resident

SPEC = make_spec(rotary=Rotary(1e4, 1 << 24))


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Graph:
    """`forward` on fixed buffers, captured on whatever the static plan held at the time."""

    def __init__(self, backend, plan, tokens, before=lambda: None):
        self.inputs = [torch.zeros(tokens, heads, 64, dtype=SPEC.dtype, device=DEVICE) for heads in (4, 2, 2)]
        backend.forward(0, *self.inputs, plan, return_lse=True)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            before()
            self.result = backend.forward(0, *self.inputs, plan, return_lse=True)
        self.graph = graph

    def batch(self, backend, requests, seed=0):
        batch = Batch(backend, requests, seed=seed, padding=len(self.inputs[0]) - sum(q_len for q_len, _ in requests))
        for buffer, rows in zip(self.inputs, (batch.q, batch.k, batch.v), strict=True):
            buffer.copy_(rows)
        return batch

    def replay(self):
        self.graph.replay()
        return self.result


@pytest.mark.parametrize("on_device", [False, True])
def test_static_plan_is_refilled_with_batches_of_any_size(provider, as_if_on_device, on_device):
    backend = make_backend(provider, SPEC, num_pages=64)
    static = backend.static_plan(4, 48, 400)
    for requests in ([(1, 400)], [(1, 9), (35, 50), (0, 3), (3, 200)], [], [(2, 2), (1, 70)]):
        Batch(backend, requests, padding=2).forward_and_check(on_device=on_device, out_plan=static)


def test_static_plan_copies_everything(provider, as_if_on_device):
    batch = make_batch(provider, [(1, 100), (5, 20)], SPEC)
    mask, positions = batch.random_mask(), torch.tensor([7, 0, 3, 3, 900, 2])
    slots = torch.cat([page * 16 + row for page, row in (batch.index(0, 99, 100), batch.index(1, 15, 20))])
    arrays = {
        "mask": resident(mask, torch.bool),
        "positions": resident(positions),
        "slot_mapping": resident(slots, torch.int64),
    }
    metadata = batch.metadata(on_device=True, **arrays)
    static = batch.backend.static_plan(3, 8, 128)
    assert batch.backend.plan(metadata, out=static) is static
    for tensor in (metadata.query_start, metadata.kv_lens, metadata.block_table, *arrays.values()):
        tensor.zero_()
    batch.check(batch.backend.forward(0, batch.q, batch.k, batch.v, static), mask=mask, positions=positions)
    batch.check_stored(positions)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (AttentionMetadata([0, 1, 2, 3], [1, 1, 1], [[0], [1], [2]]), "requests"),
        (AttentionMetadata([0, 4, 8], [4, 4], [[0], [1]]), "tokens"),
        (AttentionMetadata([0, 5], [5], [[0]]), "max_query_len"),
        (AttentionMetadata([0, 1], [21], [[0, 1]]), "max_kv_len"),
    ],
)
def test_step_beyond_a_static_plan_is_refused_and_the_plan_survives(provider, metadata, message):
    batch = make_batch(provider, [(2, 20)]).fill_new_tokens()
    static = batch.backend.plan(batch.metadata(), out=batch.backend.static_plan(2, 6, 20, max_query_len=4))
    with pytest.raises(ValueError, match=message):
        batch.backend.plan(metadata, out=static)
    batch.check(batch.backend.attend(0, batch.q, static))


@pytest.mark.gpu
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("static", [False, True])
def test_plan_and_forward_never_wait_for_the_device(provider, on_device, static):
    batch = make_batch(provider, [(1, 300), (70, 90), (3, 20)], SPEC)
    backend, (sinks, _) = batch.backend, per_head(SPEC)
    metadata, out = batch.metadata(on_device), backend.static_plan(4, 128, 512) if static else None
    with no_sync():
        result = backend.forward(0, batch.q, batch.k, batch.v, backend.plan(metadata, out=out), sinks=sinks)
        backend.write(0, batch.k, batch.v, slot_mapping=[-1, -1], positions=[0, 1])
    batch.check(result, sinks=sinks)


@pytest.mark.gpu
def test_graph_for_24_requests_replays_with_one_then_all_then_none(provider):
    backend = make_backend(provider, SPEC, num_pages=1600)
    static = backend.static_plan(24, 24, 1024, max_query_len=1)
    graph = Graph(backend, static, 24)
    for live in (1, 24, 0):
        batch = graph.batch(backend, [(1, 1000 - 41 * index) for index in range(live)])
        backend.plan(batch.metadata(), out=static)
        batch.check(graph.replay())
        batch.check_stored()


@pytest.mark.gpu
def test_one_static_plan_serves_decode_graphs_a_mixed_graph_and_eager_steps(provider):
    backend = make_backend(provider, SPEC, num_pages=400)
    static = backend.static_plan(8, 256, 1024)
    mixed = Graph(backend, static, 256)
    backend.plan(AttentionMetadata([0], [], [], max_query_len=1), out=static)
    small, large = Graph(backend, static, 2), Graph(backend, static, 8)
    for graph, requests in [
        (large, [(1, 900), (1, 3), (1, 77)]),
        (mixed, [(1, 500), (200, 1000), (4, 40)]),
        (small, [(1, 1024), (1, 1)]),
        (mixed, [(1, 30)]),
    ]:
        batch = graph.batch(backend, requests)
        backend.plan(batch.metadata(on_device=True), out=static)
        batch.check(graph.replay())
        Batch(backend, [(90, 100), (1, 600)]).forward_and_check(out_plan=static)


@pytest.mark.gpu
def test_options_that_change_after_capture_are_applied(provider):
    backend = make_backend(provider, SPEC, num_pages=64)
    static = backend.static_plan(2, 80, 256)
    backend.plan(
        AttentionMetadata([0, 1], [1], [[0]], mask=[[True] * 80], max_query_len=80, slot_mapping=[-1], positions=[5]),
        out=static,
    )
    graph = Graph(backend, static, 80)
    batch = graph.batch(backend, [(70, 200), (3, 9)])
    for options in ({}, {"causal": False}, {"mask": batch.random_mask()}, {"positions": torch.arange(80) * 7}):
        backend.plan(batch.metadata(**options), out=static)
        batch.check(graph.replay(), **options)
        batch.check_stored(options.get("positions"))


@pytest.mark.gpu
def test_graph_that_meets_a_step_it_has_no_kernel_for_gives_nan():
    backend = make_backend("auto", SPEC, num_pages=64)
    static = backend.static_plan(2, 80, 256)
    backend.plan(AttentionMetadata([0], [], [], max_query_len=1), out=static)
    graph = Graph(backend, static, 80)
    batch = graph.batch(backend, [(70, 200), (1, 9)])
    backend.plan(batch.metadata(), out=static)
    out, _ = graph.replay()
    assert out[:70].isnan().all()
    assert out[70:].isfinite().all()
    batch = graph.batch(backend, [(1, 200), (1, 9)])
    backend.plan(batch.metadata(mask=batch.random_mask()), out=static)
    assert graph.replay()[0].isnan().all()


@pytest.mark.gpu
def test_planning_itself_can_be_captured(provider):
    backend = make_backend(provider, SPEC, num_pages=200)
    static = backend.static_plan(3, 128, 1024)
    metadata = AttentionMetadata(resident([0] * 4), resident([0] * 3), resident([[0] * 65] * 3))
    graph = Graph(backend, static, 128, before=lambda: backend.plan(metadata, out=static))
    for requests in ([(1, 1000), (100, 300), (2, 2)], [(0, 0), (1, 5), (1, 700)]):
        batch = graph.batch(backend, requests)
        metadata.query_start.copy_(torch.tensor(batch.starts))
        metadata.kv_lens.copy_(torch.tensor([kv_len for _, kv_len in requests]))
        metadata.block_table[:, : batch.table.shape[1]] = batch.table
        batch.check(graph.replay())
    with pytest.raises(ValueError, match="must be on the device"):
        Graph(
            backend,
            static,
            128,
            before=lambda: backend.plan(dataclasses.replace(metadata, kv_lens=[0] * 3), out=static),
        )


@pytest.mark.gpu
def test_ten_thousand_replays_of_changing_batches_stay_right_and_use_no_more_memory():
    backend, sizes = make_backend("auto", SPEC, num_pages=2100), random.Random(0)
    static = backend.static_plan(16, 1024, 2048)
    graph, steps = Graph(backend, static, 1024), []
    batches = [
        [
            (q_len := sizes.choice([1, 1, 1, 4, 0, 20, 64]), sizes.randint(q_len, 2048))
            for _ in range(sizes.randint(0, 16))
        ]
        for _ in range(50)
    ]
    for requests in batches:
        batch = graph.batch(backend, requests)
        steps.append(batch.metadata(on_device=len(steps) % 2 == 0, slot_mapping=[-1] * 1024))
    for pages in batch.pages:
        pages.normal_()
    wanted = []
    for step in steps:
        backend.plan(step, out=static)
        wanted.append(graph.replay()[0].clone())
    batch.check(graph.result)

    wrong, memory = torch.zeros((), dtype=torch.bool, device=DEVICE), []
    for replay in range(10_000):
        index = sizes.randrange(len(steps))
        backend.plan(steps[index], out=static)
        wrong |= (graph.replay()[0] != wanted[index]).any()
        if replay % 1000 == 999:
            memory.append(torch.cuda.memory_reserved())
    assert not wrong
    assert len(set(memory)) == 1
