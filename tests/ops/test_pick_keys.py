"""`ops.pick_keys`, down both of its paths, against its definition.

Most inputs are small integers. Every score is then exact, so the picks must be too, and ties are everywhere.
"""

import math
from itertools import accumulate

import numpy as np
import pytest
import torch

from kvattn import AttentionBackend, AttentionMetadata, SummaryDecode, ops
from tests.support.harness import (
    BF16,
    DEVICE,
    E4M3,
    E5M2,
    FP16,
    FP32,
    GARBAGE,
    GPU,
    PROVIDERS,
    int32,
    make_spec,
    needs_triton,
    resident,
)

# (new tokens, keys): decodes, drafts, a prompt, a chunk, and requests with nothing to pick from.
MIXED = [(1, 333), (0, 20), (6, 150), (19, 19), (1, 1), (3, 2), (2, 0), (9, 70)]
if GPU:
    MIXED += [(1, 40000), (1100, 20000)]
DRAFTS = SummaryDecode(128, dense_below=0, max_drafts=3)

only_triton = pytest.mark.parametrize("route", [pytest.param("triton", marks=needs_triton)], indirect=True)


@pytest.fixture(params=["torch", pytest.param("triton", marks=needs_triton)])
def route(request, monkeypatch, seeded):
    """Unlike the fixture that it hides, this leaves a backend free to take either provider."""
    gpu = pytest.importorskip("kvattn.kernels.runtime.gpu") if request.param == "triton" else None
    monkeypatch.setattr("kvattn.ops.route.gpu_for", lambda device: gpu and gpu.find(device))
    return request.param


def best(scores, count):
    """Of one token's scores."""
    picks = sorted(np.argsort(-np.asarray(scores), kind="stable")[:count].tolist())
    return picks + [-1] * (count - len(picks))


def backend_for(provider="torch", page_size=16, **options):
    return AttentionBackend.unbound(make_spec(**options), page_size=page_size, device=DEVICE, provider=provider)


class Indexed:
    """Requests in shuffled pages laid out as vLLM's are, keys and then scales. All else in them is NaN."""

    def __init__(self, requests, *, heads=3, dim=32, page_size=16, dtypes=(E4M3, E4M3), padding=0, draw=None):
        draw = draw or (lambda *shape: torch.randint(-2, 3, shape).float())
        self.requests, self.page_size, self.starts = requests, page_size, [0, *accumulate(n for n, _ in requests)]
        self.q = draw(self.starts[-1] + padding, heads + 1, dim).to(DEVICE, dtypes[0])[:, 1:]
        self.weights = draw(len(self.q), heads + 2).to(DEVICE)[:, 2:]
        counts, key_bytes = [-(-kv_len // page_size) for _, kv_len in requests], page_size * dim * dtypes[1].itemsize
        pages = torch.full((sum(counts) + 2, key_bytes + 4 * page_size), 255, dtype=torch.uint8, device=DEVICE)
        self.keys = pages[:, :key_bytes].view(dtypes[1]).unflatten(1, (page_size, dim))
        self.scales = pages[:, key_bytes:].view(FP32)
        self.table, free = torch.full((len(requests), max(counts) + 1), GARBAGE), torch.randperm(len(pages))
        for row, own, (_, kv_len) in zip(self.table, free[2:].split(counts), requests, strict=True):
            row[: len(own)], key = own, torch.arange(kv_len)
            at, keys = (own[key // page_size], key % page_size), draw(kv_len, dim).to(DEVICE, dtypes[1])
            self.keys.view(torch.uint8)[at] = keys.view(torch.uint8)
            self.scales[at] = 2.0 ** torch.randint(-1, 2, (kv_len,), device=DEVICE)

    def metadata(self, wrap=lambda x: x, **changes):
        given = {"query_start": self.starts, "kv_lens": [n for _, n in self.requests], "block_table": self.table}
        return AttentionMetadata(**{name: wrap(values) for name, values in (given | changes).items()})

    def pick(self, plan, count, scaled=True, **options):
        picks = ops.pick_keys(
            self.q, self.weights, self.keys, plan, count, key_scales=self.scales if scaled else None, **options
        )
        assert picks.dtype == torch.int32
        return picks.tolist()

    def scores(self, scaled=True, limits=None):
        """For each row of q, in float64, those of the keys that it may pick."""
        rows = [[] for _ in self.q]
        for start, row, (q_len, kv_len) in zip(self.starts, self.table, self.requests, strict=False):
            own = row[: -(-kv_len // self.page_size)]
            keys, scales = (x.float()[own].flatten(0, 1)[:kv_len].double() for x in (self.keys, self.scales))
            for token in range(start, start + q_len):
                scores = self.weights[token].double() @ (self.q[token].double() @ keys.T).relu()
                end = kv_len - q_len + token - start + 1 if limits is None else limits[token]
                rows[token] = (scores * scales if scaled else scores)[: max(end, 0)].cpu().numpy()
        return rows

    def want(self, count, **options):
        return [best(scores, count) for scores in self.scores(**options)]


def pick_from(scores, count):
    """One token's picks among keys with these scores, which arrive as scales. The rest of its page is zeros."""
    pages = -(-len(scores) // 64)
    scales = torch.zeros(pages * 64, device=DEVICE)
    scales[: len(scores)] = torch.as_tensor(scores)
    plan = backend_for(page_size=64).plan(AttentionMetadata([0, 1], [len(scores)], [range(pages)]))
    q, keys = (torch.ones(*shape, 1, dtype=BF16, device=DEVICE) for shape in ((1, 1), (pages, 64)))
    return ops.pick_keys(q, q[0], keys, plan, count, key_scales=scales.view(pages, 64))[0].tolist()


@pytest.fixture
def small_rounds(route, monkeypatch):
    """A few hundred keys then take several rounds of selection, and a few tokens several turns."""
    if route == "triton" and not GPU:
        from kvattn.kernels.indexer import turns

        monkeypatch.setattr(turns, "SMALL_SEGMENT", 32)
        monkeypatch.setattr(turns, "_segment_size", lambda *_: 64)
        monkeypatch.setattr(turns, "SCRATCH_BYTES", 20_000)
    monkeypatch.setattr("kvattn.ops.indexer_in_torch._BLOCK_ELEMENTS", 1 << 20 if GPU else 700)


def test_relu_comes_before_the_sum_over_heads(route):
    q = torch.eye(2, dtype=BF16, device=DEVICE)[None]
    keys = torch.zeros(1, 16, 2, dtype=BF16, device=DEVICE)
    keys[0, :2] = torch.tensor([[5, -9], [1, 1]])
    plan = backend_for().plan(AttentionMetadata([0, 1], [2], [[0]]))
    assert ops.pick_keys(q, torch.ones(1, 2, device=DEVICE), keys, plan, 1).tolist() == [[0]]


def test_padding_does_not_beat_negative_scores(route):
    assert pick_from([-3, -1, -2], 4) == [0, 1, 2, -1]
    assert pick_from([-3, -1, -2], 2) == [1, 2]


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.randn(300),
        lambda: torch.zeros(300),
        lambda: torch.randn(300).sign() * 0,
        lambda: torch.arange(300.0),
        lambda: -torch.arange(300.0),
        lambda: 1 + torch.randint(3, (300,)) * 2.0**-23,
        lambda: torch.randn(300) * 2.0 ** torch.randint(-100, 100, (300,)),
        lambda: torch.tensor([-3e38, 3e38, 0, 1e-30])[torch.multinomial(torch.tensor([9, 0.2, 0.3, 1]), 300, True)],
    ],
    ids=["normal", "equal", "both-zeros", "rising", "falling", "an-ulp-apart", "any-size", "extremes"],
)
def test_selection_is_exact_however_the_scores_lie(small_rounds, draw):
    scores = draw().tolist()
    assert pick_from(scores, 23) == best(scores, 23)


def test_nan_is_the_lowest_score_and_infinity_the_highest(route):
    scores = [math.nan, -1e30, math.inf, 1e30, math.nan]
    assert [pick_from(scores, count) for count in (1, 3, 4)] == [[2], [1, 2, 3], [0, 1, 2, 3]]


def test_a_models_own_count_is_picked_from_a_long_request(route):
    scores = torch.randn(150_000 if GPU else 9000).tolist()
    assert pick_from(scores, 2048) == best(scores, 2048)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_one_step_mixes_every_kind_of_request_on_any_providers_plan(small_rounds, provider):
    batch = Indexed(MIXED, padding=2)
    assert batch.pick(backend_for(provider).plan(batch.metadata()), 17) == batch.want(17)


@pytest.mark.parametrize(
    ("dtypes", "heads", "dim", "page_size", "scaled"),
    [
        ((E4M3, E4M3), 64, 128, 64, True),
        ((BF16, E4M3), 20, 40, 5, True),
        ((E5M2, E5M2), 1, 16, 128, False),
        ((BF16, BF16), 32, 128, 1, False),
        ((FP16, FP16), 4, 6, 7, True),
        ((FP32, FP32), 4, 16, 16, False),
        ((BF16, BF16), 130, 16, 16, False),
    ],
)
def test_any_dtype_shape_and_page_size(route, dtypes, heads, dim, page_size, scaled):
    batch = Indexed([(1, 140), (5, 70)], heads=heads, dim=dim, page_size=page_size, dtypes=dtypes)
    plan = backend_for(page_size=page_size).plan(batch.metadata())
    assert batch.pick(plan, 9, scaled) == batch.want(9, scaled=scaled)


def test_rounding_swaps_only_near_ties_and_is_the_same_on_every_run(route):
    batch = Indexed([(2, 900), *MIXED[8:9]], heads=64, dim=128, page_size=64, draw=torch.randn)
    plan = backend_for(page_size=64).plan(batch.metadata())
    picks = batch.pick(plan, 100)
    for row, scores in zip(picks, map(torch.tensor, batch.scores()), strict=True):
        assert row == sorted(set(row))
        # Hopper adds fp8 products in about 14 bits.
        assert scores[row].min() >= scores.topk(100).values[-1] - 2**-9 * scores.abs().max()
    assert batch.pick(plan, 100) == picks


@pytest.mark.parametrize("provider", PROVIDERS)
def test_limits_replace_the_causal_rule_but_stay_in_the_request(route, provider):
    batch, limits = Indexed([(6, 100), (2, 30)], padding=1), [3, 100, -5, 0, 2**40, 70, 31, 12, 50]
    plan = backend_for(provider).plan(batch.metadata(parents=[-1, 0, 0, 1, 1, 2, -1, -1]))
    assert batch.pick(plan, 8, limits=torch.tensor(limits, device=DEVICE)) == batch.want(8, limits=limits)
    with pytest.raises(ValueError, match="mask or parents"):
        batch.pick(plan, 8)


@only_triton
@pytest.mark.parametrize("options", [{"window": 9}, {"chunk": 16}, {"summary": DRAFTS}])
def test_only_the_plans_lengths_and_pages_count(route, options):
    batch = Indexed([(3, 200), (1, 150)])
    backend = backend_for("triton", **options)
    assert batch.pick(backend.plan(batch.metadata()), 150) == batch.want(150)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_uneven_lists_as_the_block_table(route, provider, monkeypatch):
    monkeypatch.setattr("kvattn.planning.tables._CHEAP_ENTRIES", 0)
    batch = Indexed([*[(1, 9)] * 6, (2, 400)])
    lists = [row[: -(-kv_len // 16)].tolist() for row, (_, kv_len) in zip(batch.table, batch.requests, strict=True)]
    plan = backend_for(provider).plan(batch.metadata(block_table=lists))
    assert plan._step.table_rows is not None
    assert batch.pick(plan, 4) == batch.want(4)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_hostile_metadata_on_the_device_spoils_only_its_own_rows(route, provider, as_if_on_device):
    batch, backend, nothing = Indexed([(2, 40), (1, 50), (3, 60)]), backend_for(provider), [-1] * 5
    want = batch.want(5)

    def pick(**changes):
        return batch.pick(backend.plan(batch.metadata(resident, **changes)), 5)

    assert pick() == want
    for kv_len in (-7, 2**31 - 1, 5 * 16 + 1):
        assert pick(kv_lens=[40, kv_len, 60]) == [*want[:2], nothing, *want[3:]]
    for starts in ([0, 3, 2, 6], [1, 2, 3, 6], [0, 2, 3, 7], [-9, 2, 3, 2**31 - 1]):
        assert pick(query_start=starts) == [nothing] * 6

    table = batch.table.clone()
    table[1, :4] = torch.tensor([-1, len(batch.keys), 2**31 - 1, -(2**31)])
    assert pick(block_table=table) == [*want[:2], [0, 1, 2, 3, 4], *want[3:]]  # such pages read as zeros


@pytest.mark.parametrize("provider", PROVIDERS)
def test_steps_with_nothing_in_them(route, provider):
    batch, backend = Indexed([(0, 9)], padding=2), backend_for(provider)
    for plan in (
        backend.plan(batch.metadata()),
        backend.plan(AttentionMetadata([0], [], [])),
        backend.static_plan(1, 1, 1),
    ):
        assert batch.pick(plan, 3) == [[-1] * 3] * 2
        assert ops.pick_keys(batch.q[:0], batch.weights[:0], batch.keys, plan, 3).shape == (0, 3)


def steps_of(batch):
    """The first is the smallest in every way. Each has the same tokens' picks, or some of them."""
    yield batch.metadata(query_start=[0, 1], kv_lens=[20], block_table=batch.table[:1]), 1
    yield batch.metadata(), batch.starts[-1]
    yield batch.metadata(query_start=[0, 1, 6], kv_lens=[20, 200], block_table=batch.table[:2]), 6


@pytest.mark.parametrize("provider", PROVIDERS)
def test_static_plan_serves_step_after_step(route, provider):
    batch, backend = Indexed([(1, 20), (5, 200), (1, 90)]), backend_for(provider)
    static, want = backend.static_plan(4, 8, 256), batch.want(6)
    for metadata, live in steps_of(batch):
        assert batch.pick(backend.plan(metadata, out=static), 6) == want[:live] + [[-1] * 6] * (7 - live)


@only_triton
def test_launches_made_during_a_capture_serve_any_later_step(route, monkeypatch):
    """What a graph does, without one: the same kernels again, with the same arguments."""
    from kvattn.kernels.indexer import turns

    batch, backend, launch, launches = Indexed([(1, 20), (5, 200), (1, 90)]), backend_for("triton"), turns.launch, []
    static, want = backend.static_plan(4, 8, 256), batch.want(6)
    backend.plan(next(steps_of(batch))[0], out=static)
    with monkeypatch.context() as capture:
        capture.setattr("kvattn.planning.arrays.capturing", lambda _: True)
        capture.setattr(turns, "launch", lambda *arguments: launches.append(arguments))
        picks = ops.pick_keys(batch.q, batch.weights, batch.keys, static, 6, key_scales=batch.scales)
    for metadata, live in steps_of(batch):
        backend.plan(metadata, out=static)
        for arguments in launches:
            launch(*arguments)
        assert picks.tolist() == want[:live] + [[-1] * 6] * (7 - live)


@pytest.mark.gpu
@pytest.mark.parametrize("provider", PROVIDERS)
def test_one_graph_serves_any_later_step(route, provider):
    if route == "torch" and provider != "torch":
        pytest.skip("refused, as the next test shows")
    batch, backend = Indexed([(1, 20), (5, 200), (1, 90)]), backend_for(provider)
    static, want = backend.static_plan(4, 8, 40000), batch.want(6)
    batch.pick(backend.plan(next(steps_of(batch))[0], out=static), 6)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        picks = ops.pick_keys(batch.q, batch.weights, batch.keys, static, 6, key_scales=batch.scales)
    for metadata, live in steps_of(batch):
        backend.plan(metadata, out=static)
        graph.replay()
        assert picks.tolist() == want[:live] + [[-1] * 6] * (7 - live)


@needs_triton
def test_a_capture_that_would_replay_a_stale_step_is_refused(monkeypatch):
    batch, backend = Indexed([(1, 20), (5, 200), (1, 90)]), backend_for("triton")
    static = backend.plan(next(steps_of(batch))[0], out=backend.static_plan(4, 8, 256))
    monkeypatch.setattr("kvattn.planning.arrays.capturing", lambda _: True)
    with pytest.raises(ValueError, match="only with a plan of the torch provider"):
        ops.pick_keys(batch.q.float(), batch.weights, batch.keys.float(), static, 6, key_scales=batch.scales)


@only_triton
@pytest.mark.parametrize(
    ("tokens", "kv_len", "count"), [(4096, 1 << 15, 2048), (256, 1 << 20, 2048), (3, 1 << 24, 8192)]
)
def test_scores_never_take_over_256_mib(route, monkeypatch, tokens, kv_len, count):
    from kvattn.kernels.indexer import turns

    launches = []
    monkeypatch.setattr(turns, "launch", lambda kernel, *arguments: launches.append((kernel, arguments)))
    table = torch.zeros(1, kv_len // 4096, dtype=torch.int32)
    plan = backend_for(page_size=4096).plan(AttentionMetadata([0, tokens], [kv_len], table))
    q, keys = (torch.zeros(*shape, 16, dtype=BF16, device=DEVICE) for shape in ((tokens, 1), (1, 4096)))
    ops.pick_keys(q, q[..., 0], keys, plan, count)
    scored = [arguments[5:7] for kernel, arguments in launches if kernel is turns._score_keys]
    assert sum(turn.tokens for turn, _ in scored) == tokens
    (scratch,) = {(scores.data.data_ptr(), scores.data.untyped_storage().nbytes()) for _, scores in scored}
    assert scratch[1] <= 256 << 20


def test_it_compiles_into_one_graph_that_serves_every_plan(seeded):
    torch.compiler.reset()
    compiled = torch.compile(ops.pick_keys, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, requests in enumerate(([(8, 40), (1, 70)], [(2, 50)] * 3)):
        batch = Indexed(requests)
        plan = backend_for("auto").plan(batch.metadata())
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            picks = compiled(batch.q, batch.weights, batch.keys, plan, 7, key_scales=batch.scales)
        assert picks.tolist() == batch.want(7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: {"count": 0}, "count must be from 1 to 8192"),
        (lambda b: {"count": 8193}, "count must be from 1 to 8192"),
        (lambda b: {"q": b.q[:1], "weights": b.weights[:1]}, "q must have the plan's 2 rows"),
        (lambda b: {"q": b.q[..., :16]}, "q must have shape"),
        (lambda b: {"q": b.q.half()}, "q.dtype must be torch.bfloat16"),
        (lambda b: {"weights": b.weights[:, :1]}, "weights must have shape"),
        (lambda b: {"keys": b.keys[:, :8]}, r"keys must have shape \[pages, 16, dim\]"),
        (lambda b: {"keys": b.keys.view(torch.int16)}, "keys.dtype must be"),
        (lambda b: {"keys": b.keys[:1]}, "pages that the plan names"),
        (lambda b: {"key_scales": b.scales.half()}, "key_scales.dtype must be torch.float32"),
        (lambda b: {"limits": int32([1])}, "limits must have shape"),
        (lambda b: {"limits": b.weights[:, 0]}, "limits.dtype must be"),
        (lambda b: {"limits": [1, 1], "plan": backend_for(summary=DRAFTS).plan(b.metadata())}, "with max_drafts"),
        (lambda b: {"plan": b.metadata()}, "plan must be of type Plan"),
        (lambda b: {"plan": backend_for().plan(AttentionMetadata([0, 2], [40], None))}, "needs a block_table"),
        (
            lambda b: {
                "plan": backend_for().plan(AttentionMetadata([0, 2], [2**24 + 1], torch.zeros(1, 2**20 + 1).int()))
            },
            "max_kv_len must be",
        ),
    ],
)
def test_bad_input_is_refused_by_name(seeded, change, message):
    batch = Indexed([(2, 40)], dtypes=(BF16, BF16))
    sound = {"q": batch.q, "weights": batch.weights, "keys": batch.keys, "plan": backend_for().plan(batch.metadata())}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.pick_keys(**sound | {"count": 4} | change(batch))
