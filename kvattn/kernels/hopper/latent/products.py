"""Matrix products whose rows are query heads.

Hopper's have 64 rows. With fewer heads they are transposed, so that keys or channels fill those.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from kvattn.kernels.hopper.latent.channels import WARPS


@gluon.constexpr_function
def layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [WARPS.value, 1], [16, columns, 16])


@gluon.jit
def zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """ptxas allows no instruction more registers than a thread starts with, so one has at most 128 columns."""
    if ROWS == 64:
        sums = gl.full([ROWS, COLUMNS], 0, gl.float32, layout(min(COLUMNS, 128)))
    else:
        sums = gl.full([COLUMNS, ROWS], 0, gl.float32, layout(ROWS)).permute((1, 0))
    return sums


@gluon.jit
def transposed(sums: gl.tensor) -> gl.tensor:
    """Sums of fewer than 64 rows, as the tensor cores hold them."""
    return gl.convert_layout(sums.permute((1, 0)), layout(sums.shape[0]), assert_trivial=True)


@gluon.jit
def start(lefts: gl.tuple, rights: gl.tuple, sums: gl.tensor, ADDS: gl.constexpr) -> gl.tensor:
    """Start on the sum of the pairs' products, and of `sums` if it `ADDS`. Those came from `zeros`."""
    ROWS: gl.constexpr = sums.shape[0]
    pending = sums if ROWS == 64 else transposed(sums)
    for i in gl.static_range(len(lefts)):
        if ROWS == 64:
            pending = warpgroup_mma(lefts[i], rights[i], pending, use_acc=ADDS or i > 0, is_async=True)
        else:
            left, right = rights[i].permute((1, 0)), lefts[i].permute((1, 0))
            pending = warpgroup_mma(left, right, pending, use_acc=ADDS or i > 0, is_async=True)
    return pending


@gluon.jit
def finish(pending: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    sums = warpgroup_mma_wait(0, deps=(pending,))
    return sums if ROWS == 64 else sums.permute((1, 0))
