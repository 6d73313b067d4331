import math

import pytest
import torch

from kvattn import merge_states
from tests.support import oracle
from tests.support.harness import BF16, DEVICE, FP32, TRITON, assert_close


def by_kernel(outs, lses):
    """What `merge_states` does on a GPU, in the interpreter if there is none."""
    from kvattn.kernels.runtime import gpu
    from kvattn.kernels.standalone import states

    return states.merge_states(gpu.find(outs.device), outs, lses)


@pytest.mark.parametrize("merge", [merge_states, by_kernel] if TRITON else [merge_states])
@pytest.mark.parametrize(("dtype", "dim"), [(FP32, 64), (BF16, 200)])
def test_parts_over_disjoint_keys_merge_into_the_whole(merge, dtype, dim):
    torch.manual_seed(0)
    q, k, v = (torch.randn(tokens, 3, dim, device=DEVICE) for tokens in (5, 40, 40))
    splits = zip(k.split([1, 0, 30, 9]), v.split([1, 0, 30, 9]), strict=True)
    outs, lses = zip(*(oracle.attend(q, *part, scale=0.2, causal=False) for part in splits), strict=True)
    outs, lses = torch.stack(outs, 2).to(dtype).movedim(2, 0), torch.stack(lses, 2).float().movedim(2, 0)
    outs[1] = math.nan
    lses[:, 4] = -math.inf
    out, lse = merge(outs, lses)
    want, want_lse = oracle.attend(q, k, v, scale=0.2, causal=False)
    want[4], want_lse[4] = 0, -math.inf
    assert out.dtype == dtype
    assert_close(out, want, dtype)
    torch.testing.assert_close(lse, want_lse.float())


@pytest.mark.parametrize("merge", [merge_states, by_kernel] if TRITON else [merge_states])
def test_lse_of_plus_infinity_marks_an_empty_part_as_in_flash_attention_2(merge):
    outs = torch.tensor([[math.nan, 0, 2], [3, 0, 0], [5, 0, 6]], device=DEVICE)[..., None, None].repeat(1, 1, 1, 8)
    lses = torch.tensor([[math.inf, math.inf, 0], [0, -math.inf, math.inf], [0, math.inf, 0]], device=DEVICE)[..., None]
    out, lse = merge(outs, lses)
    assert out[..., 0].flatten().tolist() == [4, 0, 4]
    assert lse.flatten().tolist() == pytest.approx([math.log(2), -math.inf, math.log(2)])


def test_no_parts_give_empty_rows():
    out, lse = merge_states(torch.ones(0, 2, 3, 8, device=DEVICE), torch.ones(0, 2, 3, device=DEVICE))
    assert torch.equal(out, torch.zeros(2, 3, 8, device=DEVICE))
    assert (lse == -math.inf).all()


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        (torch.ones(2, 3, 8), torch.ones(2, 3), ValueError, "outs must have shape"),
        (torch.ones(2, 3, 4, 8), torch.ones(2, 4, 3), ValueError, "lses must have shape"),
        (torch.ones(2, 3, 4, 8), torch.ones(2, 3, 4).half(), TypeError, "lses.dtype"),
        ([torch.ones(3, 4, 8), torch.ones(2, 4, 8)], torch.ones(2, 3, 4), ValueError, r"outs\[1\]"),
        ([], [], ValueError, "at least one part"),
    ],
)
def test_bad_states_are_refused(outs, lses, error, message):
    with pytest.raises(error, match=message):
        merge_states(outs, lses)
