"""A consumer's last step in a job. Plain stores, since TMA could not stop at the request's last row."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvattn.kernels.hopper.job import ROWS, Job
from kvattn.kernels.hopper.registers import by_row
from kvattn.kernels.runtime.views import Result, row_starts
from kvattn.kernels.tiles import softmax
from kvattn.kernels.tiles.attention import State
from kvattn.kernels.tiles.parts import Parts, part_starts


@gluon.jit
def store_result(
    result: Result, state: State, gain: gl.tensor, job: Job, HALF: gl.constexpr, V: gl.constexpr, T: gl.constexpr
) -> None:
    """`gain` is the scale of an fp8 cache's values."""
    per_row: gl.constexpr = state.offset.type.layout
    value_layout: gl.constexpr = state.weighted.type.layout
    new, head, live = _rows(job, per_row, HALF, T)
    factor, lse = softmax.finish(state.offset, state.total, result.sinks, head)
    if result.lse is not None:
        gl.store(result.lse + (job.token + new).to(gl.int64) * V.q_heads + head, lse, live)
    out = (state.weighted * by_row(factor * gain, value_layout)).to(result.out.data.dtype.element_ty)

    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    new, head, live = _rows(job, gl.SliceLayout(1, layout), HALF, T)
    _store_rows(row_starts(result.out, job.token + new, head), live, gl.convert_layout(out, layout))


@gluon.jit
def store_part(
    parts: Parts, state: State, gain: gl.tensor, job: Job, HALF: gl.constexpr, V: gl.constexpr, T: gl.constexpr
) -> None:
    per_row: gl.constexpr = state.offset.type.layout
    value_layout: gl.constexpr = state.weighted.type.layout
    new, head, live = _rows(job, per_row, HALF, T)
    _, offset = part_starts(parts, job.part, job.splits, new, head, V)
    gl.store(offset, state.offset, live)
    gl.store(offset + 1, state.total, live)

    new, head, live = _rows(job, gl.SliceLayout(1, value_layout), HALF, T)
    values, _ = part_starts(parts, job.part, job.splits, new, head, V)
    _store_rows(values, live, state.weighted * gain)


@gluon.jit
def _rows(
    job: Job, LAYOUT: gl.constexpr, HALF: gl.constexpr, T: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Each row's token within the job, its head, and whether it is the request's."""
    row = HALF * ROWS + gl.arange(0, ROWS, LAYOUT)
    return row // T.heads, job.head + row % T.heads, row // T.heads < job.tokens


@gluon.jit
def _store_rows(starts: gl.tensor, live: gl.tensor, rows: gl.tensor) -> None:
    layout: gl.constexpr = rows.type.layout
    channel = gl.arange(0, rows.shape[1], gl.SliceLayout(0, layout))
    gl.store(starts[:, None] + channel[None, :], rows, live[:, None])
