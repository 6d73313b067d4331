"""What a kernel may do before the one ahead of it has ended. Every kernel follows these rules.

From sm_90 on, each launch is a programmatic dependent launch: it starts as soon as every program of the kernel before
has either let it, or ended. Only a wait makes that kernel's writes visible, and it covers no kernel further back. So:

1. Some program of every kernel waits before it ends. The next kernel's wait then covers everything before it.
2. Before it waits, a program writes nothing, and reads only the plan: the schedule and the block table. That is safe
   because the kernel that ends planning lets nothing start early, and has published its writes before it ends.
3. A kernel lets the next one start only once it has waited. So the next need not wait at all, if it reads nothing that
   this one writes, and writes nothing that this one uses. That is how decode runs beside prefill.
4. A kernel may let the next start before it waits, if that one never relies on rule 3. No call's first does.

Elsewhere `OVERLAP` is false, launches take turns, and these do nothing.
"""

import triton
import triton.language as tl

_WAIT, _LET_START = "griddepcontrol.wait;", "griddepcontrol.launch_dependents;"
_WAIT_THEN_LET_START = tl.constexpr(_WAIT + _LET_START)
_WAIT_ONLY, _LET_START_ONLY = tl.constexpr(_WAIT), tl.constexpr(_LET_START)
_FENCE = tl.constexpr("fence.acq_rel.gpu;")


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Wait for the kernel before, then let the next start. After the first time, this costs nothing."""
    emit(_WAIT_THEN_LET_START, OVERLAP)


@triton.jit
def start_next(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel start, under rule 3 in a kernel that need not wait, or under rule 4."""
    emit(_LET_START_ONLY, OVERLAP)


@triton.jit
def read_early(OVERLAP: tl.constexpr) -> None:
    """Comes before any read that no wait precedes. It empties this processor's L1 cache, which may be out of date."""
    emit(_FENCE, OVERLAP)


@triton.jit
def begin_plan(OVERLAP: tl.constexpr) -> None:
    """With `publish_plan`, what the kernel that ends planning does in place of `await_inputs`."""
    emit(_WAIT_ONLY, OVERLAP)


@triton.jit
def publish_plan(OVERLAP: tl.constexpr) -> None:
    emit(_FENCE, OVERLAP)


@triton.jit
def emit(PTX: tl.constexpr, WANTED: tl.constexpr) -> None:
    """Instructions that have no operands."""
    if WANTED:
        tl.inline_asm_elementwise(PTX + " // $0", "=r", [], tl.int32, False, 1)
