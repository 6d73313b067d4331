"""Attention for one new token of each request, or a few."""

from functools import partialmethod
from typing import Any

import numpy as np
import torch

from kvattn.common import checks
from kvattn.compat.flashinfer import indptrs
from kvattn.compat.flashinfer.page import PagedCache
from kvattn.compat.flashinfer.wrapper import DType, Extras, PagedWrapper, Result, ScoreOptions, read_dtype
from kvattn.ops import attention, single_prefill_with_kv_cache
from kvattn.ops.arguments import refuse

Tensor = torch.Tensor


def single_decode_with_kv_cache(
    q: Tensor, k: Tensor, v: Tensor, kv_layout: str = "NHD", pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False, q_scale: float | None = None, k_scale: float | None = None,
    v_scale: float | None = None, window_left: int = -1, logits_soft_cap: float | None = None,
    sm_scale: float | None = None, rope_scale: float | None = None, rope_theta: float | None = None,
    return_lse: bool = False,
) -> Result:  # fmt: skip
    """`single_prefill_with_kv_cache` for one token: `q` is `[heads, dim]`, and so is the output."""
    checks.tensor("q", q, ("heads", "head_dim"), checks.FLOATS + checks.FP8, None)
    result = single_prefill_with_kv_cache(
        q[None],
        k,
        v,
        kv_layout=kv_layout,
        pos_encoding_mode=pos_encoding_mode,
        sm_scale=attention.read_scale(q.shape[1], sm_scale, q_scale=q_scale),
        window_left=window_left,
        logits_soft_cap=logits_soft_cap,
        rope_scale=rope_scale,
        rope_theta=rope_theta,
        return_lse=return_lse,
        k_scale=k_scale,
        v_scale=v_scale,
    )
    return (result[0][0], result[1][0]) if return_lse else result[0]


class BatchDecodeWithPagedKVCacheWrapper(PagedWrapper):
    """A batch of decodes on a paged cache: `plan` once per step, then `run` once per layer."""

    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        use_tensor_cores: bool = False, paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None, paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto", jit_args: Any = None, jit_kwargs: Any = None, *, batch_invariant: bool = False,
    ) -> None:  # fmt: skip
        refuse(jit_args=jit_args, jit_kwargs=jit_kwargs)
        buffers = {
            "kv_indptr": ("paged_kv_indptr_buffer", paged_kv_indptr_buffer),
            "pages": ("paged_kv_indices_buffer", paged_kv_indices_buffer),
            "last_page_len": ("paged_kv_last_page_len_buffer", paged_kv_last_page_len_buffer),
        }
        graph = buffers if use_cuda_graph else None
        super().__init__(float_workspace_buffer, kv_layout, backend, batch_invariant, graph)
        self.use_tensor_cores = use_tensor_cores  # kept for callers that read it: one kernel serves either way
        self._q_len: int | None = None

    def plan(
        self, indptr: Tensor, indices: Tensor, last_page_len: Tensor, num_qo_heads: int, num_kv_heads: int,
        head_dim: int, page_size: int, pos_encoding_mode: str = "NONE", window_left: int = -1,
        logits_soft_cap: float | None = None, q_data_type: DType | None = "float16", kv_data_type: DType | None = None,
        o_data_type: DType | None = None, data_type: DType | None = None, sm_scale: float | None = None,
        rope_scale: float | None = None, rope_theta: float | None = None, non_blocking: bool = True,
        block_tables: Tensor | None = None, seq_lens: Tensor | None = None, fixed_split_size: int | None = None,
        disable_split_kv: bool = False, q_len_per_req: int = 1, *, window_right: int = 0, is_causal: bool | None = None,
        use_token_head_sf: bool = False, v_sf_swizzled: bool = False, has_sinks: bool | None = None,
    ) -> None:  # fmt: skip
        """Request `r` has the pages `indices[indptr[r]:indptr[r + 1]]`. This replaces the last plan.

        `data_type` stands in for whichever of `q_data_type` and `kv_data_type` is None.
        """
        refuse(block_tables=block_tables, window_right=window_right or None, has_sinks=has_sinks)
        refuse(use_token_head_sf=use_token_head_sf, v_sf_swizzled=v_sf_swizzled)
        causal = True if is_causal is None else is_causal
        scoring = ScoreOptions.read(
            causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        sizes = (num_qo_heads, num_kv_heads, head_dim, None)
        dtypes = (q_data_type or data_type or "float16", kv_data_type or data_type, o_data_type)
        form = self._form(sizes, page_size, dtypes, fixed_split_size, disable_split_kv)
        lists = {"indptr": indptr, "indices": indices, "last_page_len": last_page_len}
        keys = indptrs.read_paged(lists, page_size, self.device)
        q_len = checks.integer("q_len_per_req", q_len_per_req, 1, checks.MAX_TOKENS)
        lengths = indptrs.read_lengths(np.arange(len(keys.lens) + 1) * q_len, keys)
        indptrs.check_hints(lengths, seq_lens)
        if self._graph and self._q_len not in (None, q_len):
            raise ValueError(f"under use_cuda_graph q_len_per_req must stay {self._q_len}, got {q_len}")
        self._prepare(form, scoring, lengths, keys, uniform_q_len=q_len)()
        self._q_len = q_len

    def run(
        self, q: Tensor, paged_kv_cache: PagedCache, *args: Any, q_scale: float | None = None,
        k_scale: float | None = None, v_scale: float | None = None, out: Tensor | None = None,
        lse: Tensor | None = None, return_lse: bool = False, enable_pdl: bool | None = None,
        window_left: int | None = None, sinks: Tensor | None = None, q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None, kv_cache_sf: Any = None,
    ) -> Result:  # fmt: skip
        """Attend with `q`, `[tokens, heads, dim]`. A `window_left` here replaces the plan's for this run."""
        if kv_cache_sf is not None or skip_softmax_threshold_scale_factor is not None:
            refuse(kv_cache_sf=kv_cache_sf)
            refuse(skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor)
        if q_len_per_req not in (None, self._q_len):
            raise ValueError(f"q_len_per_req must be the plan's, {self._q_len}, got {q_len_per_req}")
        extras = Extras(q_scale, k_scale, v_scale, out, lse, return_lse, sinks, window_left, args=args)
        return self._run_paged(q, paged_kv_cache, None, extras)

    def _forward(
        self, return_lse: bool, q: Tensor, paged_kv_cache: PagedCache, pos_encoding_mode: str = "NONE",
        q_scale: float | None = None, k_scale: float | None = None, v_scale: float | None = None, window_left: int = -1,
        logits_soft_cap: float | None = None, sm_scale: float | None = None, rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Result:  # fmt: skip
        """The old `run`. Its options replace the plan's, even those that are left at their defaults."""
        causal = self._current().scoring.rules.causal
        scoring = ScoreOptions.read(
            causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        return self._run_paged(q, paged_kv_cache, scoring, Extras(q_scale, k_scale, v_scale, return_lse=return_lse))

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)
    forward, forward_return_lse = partialmethod(_forward, False), partialmethod(_forward, True)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The decode wrapper with `use_cuda_graph=True`."""

    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper, indptr: Tensor, indices: Tensor, last_page_len: Tensor,
    num_qo_heads: int, num_kv_heads: int, head_dim: int, page_size: int, pos_encoding_mode: str = "NONE",
    window_left: int = -1, logits_soft_cap: float | None = None, q_data_type: DType | None = None,
    kv_data_type: DType | None = None, data_type: DType | None = None, sm_scale: float | None = None,
    rope_scale: float | None = None, rope_theta: float | None = None, non_blocking: bool = True,
    fixed_split_size: int | None = None, disable_split_kv: bool = False, q_len_per_req: int = 1,
    global_override_indptr_cpu: Tensor | None = None,
) -> None:  # fmt: skip
    """Plan the wrapper `self` again. A dtype that is not given stays as the last plan had it.

    Under `use_cuda_graph`, the page ids are those that the caller has put in the wrapper's buffer.
    `global_override_indptr_cpu` is read in place of `indptr`, and pages of one token are taken to be full.
    Each spares a wait for the device.
    """
    checks.instance("self", self, BatchDecodeWithPagedKVCacheWrapper)
    q_dtype, kv_dtype, out_dtype = q_data_type or data_type, kv_data_type or data_type, None
    if self._settings and (last := self._settings.form.dtypes).q == read_dtype(q_dtype or last.q):
        q_dtype, kv_dtype, out_dtype = last.q, kv_dtype or last.kv, last.out
    if page_size == 1:
        checks.tensor("last_page_len", last_page_len, ("requests",), checks.INTEGERS, None)
        last_page_len = torch.ones(len(last_page_len), dtype=torch.int32, device="cpu")
    starts = indptr if global_override_indptr_cpu is None else global_override_indptr_cpu
    BatchDecodeWithPagedKVCacheWrapper.plan(  # not `self.plan`, which engines replace with this function
        self, starts, self._graph.pages if self._graph else indices, last_page_len, num_qo_heads, num_kv_heads,
        head_dim, page_size, pos_encoding_mode, window_left, logits_soft_cap, q_dtype, kv_dtype, out_dtype,
        sm_scale=sm_scale, rope_scale=rope_scale, rope_theta=rope_theta, fixed_split_size=fixed_split_size,
        disable_split_kv=disable_split_kv, q_len_per_req=q_len_per_req,
    )  # fmt: skip
