"""`attend_ragged`: a step with no cache."""

import math
from itertools import accumulate

import pytest
import torch

from kvattn import AttentionBackend, AttentionMetadata, Rotary, SummaryDecode, merge_states
from tests.support import oracle
from tests.support.harness import (
    DEVICE,
    E4M3,
    FP32,
    GPU,
    MIXED,
    assert_close,
    make_backend,
    make_spec,
    per_head,
    randn,
    resident,
)

FEW = MIXED if GPU else [(1, 150), (40, 70), (0, 9), (3, 0), (7, 4)]

pytestmark = pytest.mark.usefixtures("seeded")


class Ragged:
    """Random requests, then a padding row of q, and NaN in spare rows of k and v."""

    def __init__(self, backend, requests):
        self.backend, self.spec, self.kv_lens = backend, backend.spec, [kv_len for _, kv_len in requests]
        spec, self.starts = self.spec, [0, *accumulate(q_len for q_len, _ in requests)]
        self.q = randn(self.starts[-1] + 1, spec.num_q_heads, spec.head_dim, dtype=spec.dtype)
        fused = randn(sum(self.kv_lens) + 2, spec.num_kv_heads, spec.head_dim + spec.value_dim, dtype=spec.dtype)
        fused[-2:] = math.nan
        self.k, self.v = fused.split([spec.head_dim, spec.value_dim], -1)

    def plan(self, on_device=False, out=None, **options):
        lengths = map(resident, (self.starts, self.kv_lens)) if on_device else (self.starts, self.kv_lens)
        return self.backend.plan(AttentionMetadata(*lengths, None, **options), out=out)

    def check(self, out, lse=None, spans=None, **options):
        spec, want = self.spec, torch.zeros(out.shape, dtype=torch.float64, device=DEVICE)
        want_lse = torch.full_like(want[..., 0], -math.inf)
        options |= {name: getattr(spec, name) for name in ("scale", "causal", "window", "soft_cap", "chunk")}
        keys, values = (x[:-2].split(self.kv_lens) for x in (self.k, self.v))
        for request, (k, v) in enumerate(zip(keys, values, strict=True)):
            q = self.q[rows := slice(*self.starts[request : request + 2])]
            if spec.rotary:
                q, k = (oracle.rotate(x, range(len(k) - len(x), len(k)), 1e4).to(spec.dtype) for x in (q, k))
            want[rows], want_lse[rows] = oracle.attend(q, k, v, spans=spans[request] if spans else (), **options)
        assert_close(out, want, spec.dtype)
        if lse is not None:
            torch.testing.assert_close(lse.double(), want_lse, atol=2e-4, rtol=1e-5)


def unbound(provider, **options):
    return AttentionBackend.unbound(make_spec(**options), page_size=16, device=DEVICE, provider=provider)


@pytest.mark.parametrize(
    ("options", "on_device"),
    [
        ({"dim": 192, "value_dim": 128}, False),
        ({"causal": False, "kv_dtype": E4M3}, True),
        ({"causal": False, "window": 20, "soft_cap": 2.0}, False),
        ({"chunk": 24, "kv_format": "int8"}, True),
        ({"rotary": Rotary(1e4, 1 << 16), "dtype": FP32}, True),
        ({"rotary": Rotary(1e4, 1 << 16), "dtype": FP32}, False),
        ({"summary": SummaryDecode(48, local_window=16, dense_below=0)}, False),
    ],
    ids=str,
)
def test_keys_end_to_end_match_the_oracle(provider, as_if_on_device, options, on_device):
    step = Ragged(unbound(provider, **options), FEW)
    (sinks, slopes), k = per_head(step.spec), step.k.clone()
    plan = step.plan(on_device)
    result = step.backend.attend_ragged(step.q, step.k, step.v, plan, sinks=sinks, alibi_slopes=slopes, return_lse=True)
    step.check(*result, sinks=sinks, slopes=slopes)
    assert torch.equal(step.k[:-2], k[:-2])


def test_a_static_plan_takes_unpaged_steps_if_its_first_was_one(provider, as_if_on_device):
    backend = unbound(provider, rotary=Rotary(1e4, 512))
    static = backend.static_plan(3, 64, 200, max_spans=1)
    empty = Ragged(backend, [])
    empty.check(backend.attend_ragged(empty.q, empty.k, empty.v, static))
    for requests, spans in [([(2, 9), (5, 5), (1, 30)], None), ([(40, 45)], [[(9, 30)]]), ([], None)]:
        step = Ragged(backend, requests)
        assert step.plan(bool(spans), static, spans=spans) is static
        step.check(backend.attend_ragged(step.q, step.k, step.v, static), spans=spans)
    with pytest.raises(ValueError, match="out was planned with no block_table"):
        backend.plan(AttentionMetadata([0, 1], [1], [[0]]), out=static)


def test_a_static_plan_that_a_graph_may_have_captured_stays_paged():
    backend = make_backend("torch")
    backend.attend(0, randn(1, 4, 64), static := backend.static_plan(1, 1, 1))
    with pytest.raises(ValueError, match="out was planned with a block_table"):
        backend.plan(AttentionMetadata([0, 1], [1], None), out=static)


def test_a_request_with_no_context_keeps_its_new_token(provider):
    backend, zeros = unbound(provider, heads=(1, 1), dim=16, dtype=FP32), torch.zeros(2, 1, 16, device=DEVICE)
    steps = [([1, 1], zeros + 7), ([0, 2], zeros + 1)]
    plans = [(backend.plan(AttentionMetadata([0, 1, 2], lengths, None)), v) for lengths, v in steps]
    parts = [backend.attend_ragged(zeros, zeros, v, plan, return_lse=True) for plan, v in plans]
    out, lse = merge_states(*zip(*parts, strict=True))
    assert (out[:, 0, 0].tolist(), lse[:, 0].tolist()) == (pytest.approx([7, 3]), pytest.approx([0, math.log(3)]))


@pytest.mark.parametrize("q_len", [1, 40])
def test_keys_past_the_tensors_end_are_never_touched(provider, as_if_on_device, q_len):
    step = Ragged(unbound(provider, causal=False), [(q_len, 20)])
    plan = step.backend.plan(AttentionMetadata(resident([0, q_len]), resident([22]), None))
    assert step.backend.attend_ragged(step.q, step.k[:20], step.v[:20], plan).isfinite().all()


def test_it_passes_through_torch_compile(provider):
    step = Ragged(unbound(provider), [(3, 20)])
    layer = torch.compile(step.backend.attend_ragged, fullgraph=True, backend="aot_eager")
    step.check(*layer(step.q, step.k, step.v, step.plan(), return_lse=True))


@pytest.mark.gpu
def test_a_graph_replays_with_other_lengths(provider):
    backend = unbound(provider, causal=False, rotary=Rotary(1e4, 512))
    step, static = Ragged(backend, [(200, 200), (90, 90)]), backend.static_plan(3, 291, 300)
    backend.attend_ragged(step.q, step.k, step.v, step.plan(out=static))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = backend.attend_ragged(step.q, step.k, step.v, static)
    step.starts, step.kv_lens = [0, 1, 40, 290], [1, 39, 250]
    step.plan(out=static)
    graph.replay()
    step.check(out)


def test_a_bad_call_is_refused():
    backend = AttentionBackend(make_spec(rotary=Rotary(1e4, 64)), num_layers=1, num_pages=1, device=DEVICE)
    step, paged = Ragged(backend, [(2, 5)]), backend.plan(AttentionMetadata([0, 2], [5], [[0]]))
    q, k, v, plan = step.q, step.k, step.v, step.plan()
    faults = {
        "k must have the plan's 5 rows": lambda: backend.attend_ragged(q, k[:4], v[:4], plan),
        "q must have the plan's 2 rows": lambda: backend.attend_ragged(q[:1], k, v, plan),
        "v must have shape": lambda: backend.attend_ragged(q, k, v[:5], plan),
        "does not serve attend_ragged": lambda: backend.attend_ragged(q, k, v, paged),
        "serves only attend_ragged": lambda: backend.attend(0, q, plan),
        "slot_mapping needs a block_table": lambda: step.plan(slot_mapping=[0, 1]),
        "positions and parents need a block_table": lambda: step.plan(positions=[0, 1]),
    }
    for message, call in faults.items():
        with pytest.raises(ValueError, match=message):
            call()
