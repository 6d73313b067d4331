"""Matrix products whose rows are query heads.

Hopper's have 64 rows. With fewer heads they are transposed, so that keys or channels fill those.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from kvattn.kernels.hopper.latent.channels import WARPS


@gluon.jit
def zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """ptxas allows no instruction more registers than a thread starts with, so one has at most 128 columns."""
    if ROWS == 64:
        sums = gl.full([ROWS, COLUMNS], 0, gl.float32, _layout(min(COLUMNS, 128)))
    else:
        sums = gl.full([COLUMNS, ROWS], 0, gl.float32, _layout(ROWS)).permute((1, 0))
    return sums


@gluon.jit
def multiply(lefts: gl.tuple, rights: gl.tuple, start: gl.tensor, ADDS: gl.constexpr) -> gl.tensor:
    """The sum of the pairs' products, and of `start` if it `ADDS`. That came from `zeros`."""
    ROWS: gl.constexpr = start.shape[0]
    sums = start if ROWS == 64 else gl.convert_layout(start.permute((1, 0)), _layout(ROWS), assert_trivial=True)
    for i in gl.static_range(len(lefts)):
        if ROWS == 64:
            sums = warpgroup_mma(lefts[i], rights[i], sums, use_acc=ADDS or i > 0, is_async=True)
        else:
            left, right = rights[i].permute((1, 0)), lefts[i].permute((1, 0))
            sums = warpgroup_mma(left, right, sums, use_acc=ADDS or i > 0, is_async=True)
    sums = warpgroup_mma_wait(0, deps=(sums,))
    return sums if ROWS == 64 else sums.permute((1, 0))


@gluon.constexpr_function
def _layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [WARPS.value, 1], [16, columns, 16])
