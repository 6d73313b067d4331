"""Joins attention over disjoint keys. A state is an output `v` and its base-2 LSE `s`."""

from collections.abc import Sequence
from typing import Any

import torch

from kvattn import states
from kvattn.common import checks
from kvattn.compat.flashinfer import indptrs
from kvattn.compat.flashinfer.page import PagedCache
from kvattn.compat.flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper
from kvattn.compat.flashinfer.wrapper import DType, ScoreOptions, wide_output
from kvattn.ops import arguments, route
from kvattn.ops.attention import LOG2_E

Tensor = torch.Tensor


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Join two states, each `[tokens, heads, dim]` and `[tokens, heads]`."""
    return _merge_two({"v_a": v_a, "s_a": s_a, "v_b": v_b, "s_b": s_b})


def merge_state_in_place(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None) -> None:
    """Join the other state into `v` and `s`, for the tokens where `mask` is true if it is given."""
    out, lse = _merge_two({"v": v, "s": s, "v_other": v_other, "s_other": s_other})
    checks.writable("v", v)
    checks.writable("s", s)
    if mask is not None:
        checks.tensor("mask", mask, (len(v),), (torch.bool, torch.uint8), v.device)
        out, lse = out.where(mask.bool()[:, None, None], v), lse.where(mask.bool()[:, None], s)
    v.copy_(out)
    s.copy_(lse)


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Join `[tokens, states, heads, dim]` and `[tokens, states, heads]` along their second axis."""
    arguments.rows("v", v, ("tokens", "states", "heads", "dim"), checks.FLOATS)
    checks.tensor("s", s, v.shape[:3], checks.FLOATS, v.device)
    return _merge(v.transpose(0, 1), s.transpose(0, 1))


class MultiLevelCascadeAttentionWrapper:
    """Attention to keys that lie in levels, such as a prefix that all requests share and then each one's own tail.

    Each level is a paged prefill of the same rows of q, grouped into requests in its own way. The results are merged.
    """

    def __init__(
        self, num_levels: int, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Sequence[Tensor] | None = None, paged_kv_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indices_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: Sequence[Tensor] | None = None,
    ) -> None:  # fmt: skip
        count = checks.integer("num_levels", num_levels)
        buffers = [()] * count if not use_cuda_graph else _by_level(
            count, qo_indptr_buf_arr=qo_indptr_buf_arr, paged_kv_indptr_buf_arr=paged_kv_indptr_buf_arr,
            paged_kv_indices_buf_arr=paged_kv_indices_buf_arr,
            paged_kv_last_page_len_buf_arr=paged_kv_last_page_len_buf_arr,
        )  # fmt: skip
        self._levels = [
            BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer, kv_layout, use_cuda_graph, *own)
            for own in buffers
        ]

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._levels[0].is_cuda_graph_enabled

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffers: Sequence[Tensor]) -> None:
        """kvattn keeps nothing in any of them, so there is nothing to move."""

    def prewarm_paged_kv_stride_variant(self, variant: str = "independent") -> None:
        for level in self._levels:
            level.prewarm_paged_kv_stride_variant(variant)

    def plan(
        self, qo_indptr_arr: Sequence[Tensor], paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor], paged_kv_last_page_len: Sequence[Tensor], num_qo_heads: int,
        num_kv_heads: int, head_dim: int, page_size: int, causal: bool = False, pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False, sm_scale: float | None = None, window_left: int = -1,
        logits_soft_cap: float | None = None, rope_scale: float | None = None, rope_theta: float | None = None,
        q_data_type: DType = "float16", kv_data_type: DType | None = None,
    ) -> None:  # fmt: skip
        """The four lists have a tensor for each level, the most shared first. This replaces the last plan.

        `causal` holds in the last level alone. A window, ALiBi and rotary count positions within each level.
        """
        lists = {
            "paged_kv_indptr_arr": paged_kv_indptr_arr,
            "paged_kv_indices_arr": paged_kv_indices_arr,
            "paged_kv_last_page_len": paged_kv_last_page_len,
        }
        given, last = _by_level(len(self._levels), qo_indptr_arr=qo_indptr_arr, **lists), self._levels[-1]
        own = ScoreOptions.read(
            causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        shared = own._replace(rules=own.rules._replace(causal=False))
        dtypes = (q_data_type, kv_data_type, wide_output(q_data_type))
        form = last._form((num_qo_heads, num_kv_heads, head_dim, None), page_size, dtypes, None, False)
        adopters, rows = [], []
        for number, (level, (qo_indptr, *pages)) in enumerate(zip(self._levels, given, strict=True)):
            named = {f"{name}[{number}]": tensor for name, tensor in zip(lists, pages, strict=True)}
            keys = indptrs.read_paged(named, page_size, level.device)
            lengths = indptrs.read_lengths(qo_indptr, keys, f"qo_indptr_arr[{number}]")
            adopters.append(level._prepare(form, own if level is last else shared, lengths, keys))
            rows.append(int(lengths.query_start[-1]))
        if len(set(rows)) > 1:
            raise ValueError(f"every level of qo_indptr_arr must end at the number of rows of q, got {rows}")
        for adopt in adopters:
            adopt()

    @route.eager
    def run(self, q: Tensor, paged_kv_cache: PagedCache) -> Tensor:
        """Attend with `q`, `[tokens, heads, dim]`, to the keys of every level."""
        form, device = self._levels[0]._current().form, self._levels[0].device
        shape = (len(self._levels), self._levels[0]._tokens, form.q_heads)
        outs = torch.empty(*shape, form.value_dim, dtype=form.dtypes.out, device=device)
        lses = torch.empty(shape, dtype=torch.float32, device=device)
        for level, out, lse in zip(self._levels, outs, lses, strict=True):
            level.run(q, paged_kv_cache, out=out, lse=lse, lse_base="ln")
        return states.merge_states(outs, lses)[0]

    begin_forward, forward = plan, run


def _by_level(count: int, **lists: Sequence[Tensor] | None) -> list[tuple[Any, ...]]:
    for name, tensors in lists.items():
        if not isinstance(tensors, (Sequence, Tensor)):
            raise TypeError(f"{name} must be a list with a tensor for each level, got {type(tensors).__name__}")
        if len(tensors) != count:
            raise ValueError(f"{name} must have a tensor for each of {count} levels, got {len(tensors)}")
    return list(zip(*lists.values(), strict=True))


def _merge_two(named: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    names, (v, s, v_other, s_other) = list(named), named.values()
    checks.tensor(names[0], v, ("tokens", "heads", "dim"), checks.FLOATS, None)
    checks.tensor(names[2], v_other, v.shape, (v.dtype,), v.device)
    for name, lse in ((names[1], s), (names[3], s_other)):
        checks.tensor(name, lse, v.shape[:2], checks.FLOATS, v.device)
    return _merge(torch.stack([v, v_other]), torch.stack([s, s_other]))


def _merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = states.merge_states(outs, lses.float() / LOG2_E)
    return out.contiguous(), (lse * LOG2_E).contiguous()
