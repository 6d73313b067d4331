"""The indexer of DeepSeek's sparse attention (arXiv 2512.02556), which picks the keys that each token attends."""

from typing import TYPE_CHECKING

import torch

from kvattn.common import checks
from kvattn.common.handles import resolve
from kvattn.ops import arguments, indexer_in_torch, route
from kvattn.ops.indexer_in_torch import Question
from kvattn.planning import arrays
from kvattn.planning.plan import Plan
from kvattn.providers.flashinfer import FlashInferWork
from kvattn.providers.torch.tokens import TorchWork

if TYPE_CHECKING:
    from kvattn.kernels.runtime.gpu import Gpu

Tensor = torch.Tensor

MAX_COUNT = 8192  # each round of selection then at least halves the candidates
MAX_KEYS = 1 << 24  # one token's scores then fit in the scratch


def pick_keys(
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    plan: Plan,
    count: int,
    *,
    key_scales: Tensor | None = None,
    limits: Tensor | None = None,
) -> Tensor:
    """Each token's best `count` keys, as int32 `[tokens, count]`: ascending positions, and then -1 in any spare places.

    `q` is `[tokens, heads, dim]`, `weights` `[tokens, heads]`, `keys` `[pages, page_size, dim]` and `key_scales`
    float32 `[pages, page_size]`. Key `j` scores `key_scales[j] * sum_h weights[t, h] * relu(q[t, h] . keys[j])`.
    Ties go to the earlier key. `q` has the keys' dtype, or any dtype if they are fp8.

    `plan` gives the lengths and the block table, and may be any backend's. A token picks among the keys up to its own
    position, or with `limits`, integers `[tokens]`, among those of its request before `limits[t]`.
    """
    checks.instance("plan", plan, Plan)
    count = checks.integer("count", count, 1, MAX_COUNT)
    if not torch.compiler.is_compiling():
        return _pick(q, weights, keys, plan, count, key_scales, limits)
    scales = None if key_scales is None else key_scales.detach()
    limits = None if limits is None else torch.as_tensor(limits)
    return _operator(q.detach(), weights.detach(), keys.detach(), plan._handle, count, scales, limits)


@torch.library.custom_op("kvattn::pick_keys", mutates_args=())
def _operator(
    q: Tensor, weights: Tensor, keys: Tensor, plan: Tensor, count: int, key_scales: Tensor | None, limits: Tensor | None
) -> Tensor:
    return _pick(q, weights, keys, resolve(plan), count, key_scales, limits)


@_operator.register_fake
def _picks_shape(q: Tensor, weights: Tensor, keys: Tensor, plan: Tensor, count: int, *_: Tensor | None) -> Tensor:
    return q.new_empty(q.shape[0], count, dtype=torch.int32)


def _pick(
    q: Tensor, weights: Tensor, keys: Tensor, plan: Plan, count: int, key_scales: Tensor | None, limits: Tensor | None
) -> Tensor:
    _check_tensors(q, weights, keys, key_scales, plan)
    if limits is not None:
        limits = arrays.read("limits", limits, q.shape[:1], q.device).on(q.device, torch.int32)
    _check_step(plan, len(q), len(keys), limits is not None)
    step, plan._used = plan._step, True
    # A graph may replay a static plan with any step in its bounds, so nothing else about this one may be relied on.
    bounds = plan._buffers.limits if plan._buffers and arrays.capturing(q.device) else None
    lengths = None if bounds else step.lengths
    max_kv_len = bounds.kv_len if bounds else int(lengths.kv_lens.max(initial=0)) if lengths else step.max_kv_len
    checks.integer("the plan's max_kv_len", max_kv_len, 0, MAX_KEYS)

    out = torch.empty(len(q), count, dtype=torch.int32, device=q.device)
    question = Question(q, weights, keys, key_scales, limits, step, max_kv_len, out)
    work = plan._work.writing if isinstance(plan._work, FlashInferWork) else plan._work
    longest = int(lengths.q_lens.max(initial=0)) if lengths else step.max_query_len
    gpu = route.gpu_for(q.device)
    if len(q) and not (gpu and _pick_on_gpu(gpu, question, work, several=longest > 1)):
        if bounds and not isinstance(work, TorchWork):  # only the kernels read such a plan's later steps
            raise ValueError(
                f"pick_keys has no kernel for q of {q.dtype} and shape {tuple(q.shape)}, so a graph can capture it "
                f"only with a plan of the torch provider"
            )
        indexer_in_torch.pick(question, work if isinstance(work, TorchWork) else None, lengths)
    return out


def _pick_on_gpu(gpu: "Gpu", question: Question, work: object, several: bool) -> bool:
    """False if the kernels do not take these shapes and dtypes."""
    from kvattn.kernels.indexer import survey, turns
    from kvattn.providers.gpu.planner import GpuWork

    q, weights, keys, key_scales, limits, step, max_kv_len, out = question
    how = turns.settings(gpu, *q.shape[1:], keys.shape[1], (q.dtype, keys.dtype), several)
    if how is None:
        return False
    x = turns.operands(q, weights, keys, key_scales, step.block_table)
    if isinstance(work, GpuWork):
        turns.pick(gpu, how, x, work.space.schedule, limits, max_kv_len, out)
    else:
        assert isinstance(work, TorchWork)
        request, *rest = indexer_in_torch.find_requests(question, work)
        row = request if step.table_rows is None else step.table_rows[request]
        turns.pick(gpu, how, x, survey.Owners(*(each.int() for each in (row, *rest))), limits, max_kv_len, out)
    return True


def _check_tensors(q: Tensor, weights: Tensor, keys: Tensor, key_scales: Tensor | None, plan: Plan) -> None:
    if plan._maker.page_size == checks.UNPAGED:
        raise ValueError("pick_keys reads paged keys, so its plan needs a block_table, got None")
    device, dtypes = plan._maker.device, checks.FLOATS + checks.FP8
    arguments.rows("keys", keys, ("pages", plan._maker.page_size, "dim"), dtypes, device)
    checks.integer("the number of pages in keys", len(keys))
    dim = checks.integer("the keys' dim", keys.shape[2], 1, checks.MAX_HEAD_DIM)
    arguments.rows("q", q, ("tokens", "heads", dim), dtypes if keys.dtype in checks.FP8 else (keys.dtype,), device)
    checks.integer("the number of tokens in q", len(q), 0, checks.MAX_TOKENS)
    checks.integer("the number of heads in q", q.shape[1], 1, checks.MAX_HEADS)
    arguments.rows("weights", weights, q.shape[:2], checks.FLOATS, device)
    if key_scales is not None:
        checks.tensor("key_scales", key_scales, keys.shape[:2], (torch.float32,), device)


def _check_step(plan: Plan, rows: int, pages: int, limited: bool) -> None:
    step = plan._step
    if step.pages_needed > pages:
        raise ValueError(f"keys must have the {step.pages_needed} pages that the plan names, got {pages}")
    if step.lengths and rows < (tokens := step.lengths.query_start.item(-1)):
        raise ValueError(f"q must have the plan's {tokens} rows or more, got {rows}")
    if limited and (summary := plan._maker.spec.summary) and summary.max_drafts:
        raise ValueError("limits cannot be combined with max_drafts, whose plan ends a request at each draft")
    if not limited and (step.mask is not None or step.tree is not None):
        raise ValueError("a plan with mask or parents does not say which keys come before a token: pass limits")
