"""A step with much prefill and much decode divides the processors between the two kernels."""

import pytest

from tests.support.harness import E4M3, GPU, HOPPER, make_batch, make_spec, needs_triton

pytestmark = needs_triton
PROMPT, DECODES = ((1000, 3000), [(1, 3000)] * 30) if GPU else ((130, 400), [(1, 2100), (1, 1500)])
SPEC = make_spec((32, 8), 128) if GPU else make_spec((4, 1))


@pytest.fixture
def persistent(monkeypatch):
    """The provider that divides processors. Away from Hopper, its schedule feeds the portable kernels."""
    from kvattn.providers.gpu import hopper, triton

    if not HOPPER:
        monkeypatch.setattr(triton.TritonProvider, "_crew_beside_prefill", hopper.HopperProvider._crew_beside_prefill)
    return "auto" if HOPPER else "triton"


def run(provider, requests, spec=SPEC, on_device=False):
    """Check a step. Return whether prefill left processors to decode."""
    from kvattn.kernels.schedule import records

    batch = make_batch(provider, requests, spec, padding=1).fill_new_tokens()
    plan = batch.backend.plan(batch.metadata(on_device, max_query_len=PROMPT[0]))
    batch.check(batch.backend.attend(0, batch.q, plan, return_lse=True))
    return plan._work.schedule.data[records.PROGRAMS.value] < batch.backend._provider.gpu.processors


@pytest.mark.parametrize("on_device", [False, True])
def test_much_of_each_runs_side_by_side(persistent, as_if_on_device, on_device):
    assert run(persistent, [(3, 70), PROMPT, (0, 5), (9, 40), *DECODES], on_device=on_device)


def test_fp8_runs_side_by_side(persistent):
    spec = make_spec((SPEC.num_q_heads, SPEC.num_kv_heads), SPEC.head_dim, kv_dtype=E4M3)
    assert run(persistent, [PROMPT, *DECODES, *DECODES], spec)


@pytest.mark.parametrize("requests", [[PROMPT], [PROMPT, (1, 9)], [(20, 20), *DECODES], DECODES])
def test_little_of_either_takes_turns(persistent, as_if_on_device, requests):
    assert not run(persistent, requests, on_device=True)


def test_batch_invariant_step_takes_turns(persistent):
    spec = make_spec((SPEC.num_q_heads, SPEC.num_kv_heads), batch_invariant=True)
    assert not run(persistent, [PROMPT, *DECODES], spec)
