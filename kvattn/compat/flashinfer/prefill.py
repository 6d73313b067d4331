"""Attention for queries of any length, to paged or to ragged keys."""

from functools import partial, partialmethod
from typing import Any

import torch

from kvattn.common import checks
from kvattn.compat.flashinfer import indptrs
from kvattn.compat.flashinfer.page import PagedCache
from kvattn.compat.flashinfer.wrapper import DType, Extras, PagedWrapper, Result, ScoreOptions, Wrapper, wide_output
from kvattn.ops import single_prefill_with_kv_cache
from kvattn.ops.arguments import refuse
from kvattn.ops.attention import read_factor

Tensor = torch.Tensor

single_prefill_with_kv_cache_return_lse = partial(single_prefill_with_kv_cache, return_lse=True)


class BatchPrefillWithPagedKVCacheWrapper(PagedWrapper):
    """A batch of queries on a paged cache: `plan` once per step, then `run` once per layer."""

    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None, paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None, paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None, mask_indptr_buf: Tensor | None = None, backend: str = "auto",
        jit_args: Any = None, jit_kwargs: Any = None, variant_owns_mask: bool = False,
        max_total_num_rows: int | None = None, *, batch_invariant: bool = False,
    ) -> None:  # fmt: skip
        refuse(jit_args=jit_args, jit_kwargs=jit_kwargs, variant_owns_mask=variant_owns_mask)
        if max_total_num_rows is not None and not use_cuda_graph:
            raise ValueError("max_total_num_rows is for use_cuda_graph=True, got False")
        buffers = {
            "qo_indptr": ("qo_indptr_buf", qo_indptr_buf),
            "kv_indptr": ("paged_kv_indptr_buf", paged_kv_indptr_buf),
            "pages": ("paged_kv_indices_buf", paged_kv_indices_buf),
            "last_page_len": ("paged_kv_last_page_len_buf", paged_kv_last_page_len_buf),
            "mask": ("custom_mask_buf", custom_mask_buf),
            "mask_indptr": ("mask_indptr_buf", mask_indptr_buf),
        }
        graph = buffers if use_cuda_graph else None
        super().__init__(float_workspace_buffer, kv_layout, backend, batch_invariant, graph, max_total_num_rows)

    def plan(
        self, qo_indptr: Tensor, paged_kv_indptr: Tensor, paged_kv_indices: Tensor, paged_kv_last_page_len: Tensor,
        num_qo_heads: int, num_kv_heads: int, head_dim_qk: int, page_size: int, head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None, packed_custom_mask: Tensor | None = None, causal: bool = False,
        pos_encoding_mode: str = "NONE", use_fp16_qk_reduction: bool = False, sm_scale: float | None = None,
        window_left: int = -1, logits_soft_cap: float | None = None, rope_scale: float | None = None,
        rope_theta: float | None = None, q_data_type: DType = "float16", kv_data_type: DType | None = None,
        o_data_type: DType | None = None, non_blocking: bool = True, prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None, token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None, seq_lens: Tensor | None = None, seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None, max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None, fixed_split_size: int | None = None, disable_split_kv: bool = False,
        uniform_q_len: int | None = None, use_token_head_sf: bool = False, *, v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:  # fmt: skip
        """Request `r` has rows `qo_indptr[r]:qo_indptr[r + 1]`, and likewise its pages. This replaces the last plan.

        `custom_mask` is each request's `[qo_len, kv_len]` mask, flattened and laid end to end.
        """
        _refuse_multi_item_scoring(prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len, max_item_len_ptr)
        refuse(block_tables=block_tables, use_token_head_sf=use_token_head_sf, v_sf_swizzled=v_sf_swizzled)
        refuse(has_sinks=has_sinks)
        scoring = ScoreOptions.read(
            causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        sizes, dtypes = (num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo), (q_data_type, kv_data_type, o_data_type)
        form = self._form(sizes, page_size, dtypes, fixed_split_size, disable_split_kv)
        lists = {
            "paged_kv_indptr": paged_kv_indptr,
            "paged_kv_indices": paged_kv_indices,
            "paged_kv_last_page_len": paged_kv_last_page_len,
        }
        keys = indptrs.read_paged(lists, page_size, self.device)
        lengths = indptrs.read_lengths(qo_indptr, keys)
        indptrs.check_hints(lengths, seq_lens, seq_lens_q, max_token_per_sequence, max_sequence_kv, uniform_q_len)
        self._prepare(form, scoring, lengths, keys, (custom_mask, packed_custom_mask), uniform_q_len)()

    def run(
        self, q: Tensor, paged_kv_cache: PagedCache, *args: Any, q_scale: float | None = None,
        k_scale: float | None = None, v_scale: float | None = None, out: Tensor | None = None,
        lse: Tensor | None = None, return_lse: bool = False, lse_base: str = "log2", lse_layout: str = "NH",
        enable_pdl: bool | None = None, window_left: int | None = None, sinks: Tensor | None = None,
        kv_cache_sf: Any = None, skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None, uses_spcompress: bool | None = None,
    ) -> Result:  # fmt: skip
        """Attend with `q`, `[tokens, heads, dim]`. A `window_left` here replaces the plan's for this run."""
        if not (kv_cache_sf is uses_spcompress is skip_softmax_threshold_scale_factor is None):
            refuse(kv_cache_sf=kv_cache_sf, uses_spcompress=uses_spcompress)
            refuse(skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor)
        extras = Extras(q_scale, k_scale, v_scale, out, lse, return_lse, sinks, window_left, lse_base, lse_layout, args)
        return self._run_paged(q, paged_kv_cache, None, extras)

    def _forward(
        self, return_lse: bool, q: Tensor, paged_kv_cache: PagedCache, causal: bool = False,
        pos_encoding_mode: str = "NONE", use_fp16_qk_reduction: bool = False, k_scale: float | None = None,
        v_scale: float | None = None, window_left: int = -1, logits_soft_cap: float | None = None,
        sm_scale: float | None = None, rope_scale: float | None = None, rope_theta: float | None = None,
    ) -> Result:  # fmt: skip
        """The old `run`. Its options replace the plan's, even those that are left at their defaults."""
        scoring = ScoreOptions.read(
            causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        return self._run_paged(q, paged_kv_cache, scoring, Extras(None, k_scale, v_scale, return_lse=return_lse))

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)
    forward, forward_return_lse = partialmethod(_forward, False), partialmethod(_forward, True)


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    """A batch of queries on keys that lie end to end: `plan` once per step, then `run` once per layer."""

    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None, kv_indptr_buf: Tensor | None = None, custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None, backend: str = "auto", jit_args: Any = None, jit_kwargs: Any = None,
        variant_owns_mask: bool = False, *, batch_invariant: bool = False,
    ) -> None:  # fmt: skip
        refuse(jit_args=jit_args, jit_kwargs=jit_kwargs, variant_owns_mask=variant_owns_mask)
        buffers = {
            "qo_indptr": ("qo_indptr_buf", qo_indptr_buf),
            "kv_indptr": ("kv_indptr_buf", kv_indptr_buf),
            "mask": ("custom_mask_buf", custom_mask_buf),
            "mask_indptr": ("mask_indptr_buf", mask_indptr_buf),
        }
        graph = buffers if use_cuda_graph else None
        super().__init__(float_workspace_buffer, kv_layout, backend, batch_invariant, graph)

    def plan(
        self, qo_indptr: Tensor, kv_indptr: Tensor, num_qo_heads: int, num_kv_heads: int, head_dim_qk: int,
        head_dim_vo: int | None = None, custom_mask: Tensor | None = None, packed_custom_mask: Tensor | None = None,
        causal: bool = False, pos_encoding_mode: str = "NONE", use_fp16_qk_reduction: bool = False,
        window_left: int = -1, logits_soft_cap: float | None = None, sm_scale: float | None = None,
        rope_scale: float | None = None, rope_theta: float | None = None, q_data_type: DType = "float16",
        kv_data_type: DType | None = None, o_data_type: DType | None = None, non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None, token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0, max_item_len_ptr: Tensor | None = None, fixed_split_size: int | None = None,
        disable_split_kv: bool = False, seq_lens: Tensor | None = None, seq_lens_q: Tensor | None = None,
        max_token_per_sequence: int | None = None, max_sequence_kv: int | None = None, v_indptr: Tensor | None = None,
        o_indptr: Tensor | None = None, qo_indptr_cpu: Tensor | None = None, kv_indptr_cpu: Tensor | None = None,
        uniform_q_len: int | None = None, use_token_head_sf: bool = False, *, has_sinks: bool | None = None,
    ) -> None:  # fmt: skip
        """Request `r` has rows `qo_indptr[r]:qo_indptr[r + 1]`, and likewise its keys. This replaces the last plan.

        `custom_mask` is each request's `[qo_len, kv_len]` mask, flattened and laid end to end. The two `_cpu`
        copies are read in place of their originals, which spares a wait for the device.
        """
        _refuse_multi_item_scoring(prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len, max_item_len_ptr)
        refuse(v_indptr=v_indptr, o_indptr=o_indptr, use_token_head_sf=use_token_head_sf, has_sinks=has_sinks)
        scoring = ScoreOptions.read(
            causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        sizes = (num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo)
        dtypes = (q_data_type, kv_data_type, o_data_type or wide_output(q_data_type))
        form = self._form(sizes, checks.UNPAGED, dtypes, fixed_split_size, disable_split_kv)
        keys = indptrs.read_ragged(kv_indptr if kv_indptr_cpu is None else kv_indptr_cpu)
        lengths = indptrs.read_lengths(qo_indptr if qo_indptr_cpu is None else qo_indptr_cpu, keys)
        indptrs.check_hints(lengths, seq_lens, seq_lens_q, max_token_per_sequence, max_sequence_kv, uniform_q_len)
        self._prepare(form, scoring, lengths, keys, (custom_mask, packed_custom_mask), uniform_q_len)()

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, *args: Any, q_scale: float | None = None, k_scale: float | None = None,
        v_scale: float | None = None, o_scale: float | None = None, out: Tensor | None = None,
        lse: Tensor | None = None, return_lse: bool = False, lse_base: str = "log2", lse_layout: str = "NH",
        enable_pdl: bool | None = None, kv_cache_sf: Any = None,
    ) -> Result:  # fmt: skip
        """Attend with `q`, `[tokens, heads, dim]`. `k` and `v` are read in place. `o_scale` divides the output."""
        if kv_cache_sf is not None:
            refuse(kv_cache_sf=kv_cache_sf)
        if o_scale is not None:
            v_scale = read_factor("v_scale", v_scale) / read_factor("o_scale", o_scale)
        extras = Extras(q_scale, k_scale, v_scale, out, lse, return_lse, None, None, lse_base, lse_layout, args)
        return self._run_ragged(q, k, v, None, extras)

    def _forward(
        self, return_lse: bool, q: Tensor, k: Tensor, v: Tensor, causal: bool = False, pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False, window_left: int = -1, logits_soft_cap: float | None = None,
        sm_scale: float | None = None, rope_scale: float | None = None, rope_theta: float | None = None,
    ) -> Result:  # fmt: skip
        """The old `run`. Its options replace the plan's, even those that are left at their defaults."""
        scoring = ScoreOptions.read(
            causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        return self._run_ragged(q, k, v, scoring, Extras(return_lse=return_lse))

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)
    forward, forward_return_lse = partialmethod(_forward, False), partialmethod(_forward, True)


def _refuse_multi_item_scoring(
    prefix: Tensor | None, places: Tensor | None, count: int, longest: Tensor | None
) -> None:
    refuse(prefix_len_ptr=prefix, token_pos_in_items_ptr=places)
    refuse(token_pos_in_items_len=count or None, max_item_len_ptr=longest)
