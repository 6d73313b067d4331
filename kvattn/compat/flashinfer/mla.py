"""Latent attention on FlashInfer's two paged caches: the latents (`ckv`) and their rotary parts (`kpe`)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from kvattn.cache.layer import Layer
from kvattn.common import checks, slabs
from kvattn.common.slabs import Slabs
from kvattn.compat.flashinfer import indptrs
from kvattn.compat.flashinfer.indptrs import KeyLists
from kvattn.compat.flashinfer.wrapper import Extras, Result, ScoreOptions, Wrapper, wide_output
from kvattn.ops import arguments, attention, route
from kvattn.ops.arguments import refuse
from kvattn.ops.attention import Form
from kvattn.planning.step import Lengths

Tensor = torch.Tensor


@dataclass(frozen=True)
class MLAPlanMetadata:
    """A step's requests: as lists of pages (`csr`), as a block table (`dense`), or both ways (`dual`)."""

    qo_indptr: Tensor | None = None
    kv_indptr: Tensor | None = None
    kv_indices: Tensor | None = None
    kv_len_arr: Tensor | None = None
    cum_seq_lens_q: Tensor | None = None
    block_tables: Tensor | None = None
    seq_lens: Tensor | None = None
    max_q_len: int | None = None

    @classmethod
    def csr(cls, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor) -> "MLAPlanMetadata":
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr)

    @classmethod
    def dense(
        cls, cum_seq_lens_q: Tensor, block_tables: Tensor, seq_lens: Tensor, max_q_len: int | None = None
    ) -> "MLAPlanMetadata":
        return cls(None, None, None, None, cum_seq_lens_q, block_tables, seq_lens, max_q_len)

    @classmethod
    def dual(
        cls, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor, *, cum_seq_lens_q: Tensor,
        block_tables: Tensor, seq_lens: Tensor, max_q_len: int | None = None,
    ) -> "MLAPlanMetadata":  # fmt: skip
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr, cum_seq_lens_q, block_tables, seq_lens, max_q_len)


class _Promise(NamedTuple):
    """What a plan says of its runs."""

    lse_mode: str | None  # None leaves it to each run
    sinks: bool


class BatchMLAPagedAttentionWrapper(Wrapper):
    """Absorbed latent attention, for decodes, drafts and chunks: `plan` once per step, then `run` once per layer."""

    def __init__(
        self, float_workspace_buffer: Tensor, use_cuda_graph: bool = False, qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None, kv_indices: Tensor | None = None, kv_len_arr: Tensor | None = None,
        backend: str = "auto", fp8q_backend: str = "auto",
    ) -> None:  # fmt: skip
        arguments.one_of("fp8q_backend", fp8q_backend, ("auto", "specialized", "dequant"))
        refuse(**{"fp8q_backend='specialized'": fp8q_backend == "specialized"})
        buffers = {
            "qo_indptr": ("qo_indptr", qo_indptr),
            "kv_indptr": ("kv_indptr", kv_indptr),
            "pages": ("kv_indices", kv_indices),
            "kv_lens": ("kv_len_arr", kv_len_arr),
        }
        super().__init__(float_workspace_buffer, "NHD", backend, False, buffers if use_cuda_graph else None)

    def plan(
        self, qo_indptr: Tensor | None = None, kv_indptr: Tensor | None = None, kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None, num_heads: int | None = None, head_dim_ckv: int | None = None,
        head_dim_kpe: int | None = None, page_size: int | None = None, causal: bool | None = None,
        sm_scale: float | None = None, q_data_type: torch.dtype | None = None, kv_data_type: torch.dtype | None = None,
        use_profiler: bool = False, *, metadata: MLAPlanMetadata | None = None, cum_seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None, seq_lens: Tensor | None = None, max_q_len: int | None = None,
        query_layout: str | None = None, kv_cache_layout: str | None = None, lse_mode: str = "none",
        output_dtype: torch.dtype | None = None, output_scale: str = "none", scale_mode: str = "default",
        skip_softmax: bool = False, enable_pdl: bool | None = None, use_sinks: bool = False,
    ) -> None:  # fmt: skip
        """The requests are `metadata`, or else its fields as arguments. This replaces the last plan.

        The arguments from `num_heads` to `kv_data_type` must all be given.
        """
        refuse(use_profiler=use_profiler, skip_softmax=skip_softmax, output_scale=output_scale != "none")
        fields = qo_indptr, kv_indptr, kv_indices, kv_len_arr, cum_seq_lens_q, block_tables, seq_lens, max_q_len
        if metadata is not None and any(field is not None for field in fields):
            raise ValueError("metadata holds the requests, so its fields cannot be arguments too")
        if causal is None or q_data_type is None or kv_data_type is None:
            raise TypeError(f"plan needs causal, q_data_type and kv_data_type, got {causal, q_data_type, kv_data_type}")
        for name, layout in (("query_layout", query_layout), ("kv_cache_layout", kv_cache_layout)):
            arguments.one_of(name, "split" if layout is None else layout, ("packed", "split"))
        arguments.one_of("lse_mode", lse_mode, ("none", "base2", "basee"))
        scoring = ScoreOptions.read(causal, "NONE", -1, None, checks.positive("sm_scale", sm_scale), None, None)
        latent = checks.integer("head_dim_ckv", head_dim_ckv, 1, checks.MAX_HEAD_DIM)
        width = latent + checks.integer("head_dim_kpe", head_dim_kpe, 0, checks.MAX_TAIL)
        sizes = checks.integer("num_heads", num_heads), 1, width, latent
        dtypes = q_data_type, kv_data_type, output_dtype or wide_output(q_data_type)
        size = checks.integer("page_size", page_size, 1, checks.MAX_CONTEXT)
        form = self._form(sizes, size, dtypes, None, False)._replace(latent=True)
        _check_scale_mode(scale_mode, form.dtypes.kv)
        requests = _read_requests(MLAPlanMetadata(*fields) if metadata is None else metadata, size, self.device)
        self._prepare(form, scoring, *requests)()
        self._promise = _Promise(None if metadata is None and lse_mode == "none" else lse_mode, bool(use_sinks))

    @route.eager
    def run(
        self, q_nope: Tensor | None = None, q_pe: Tensor | None = None, ckv_cache: Tensor | None = None,
        kpe_cache: Tensor | None = None, out: Tensor | None = None, lse: Tensor | None = None, return_lse: bool = False,
        profiler_buffer: Tensor | None = None, kv_len: Tensor | None = None, page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False, o_scale: float | None = None, *, query: object = None,
        kv_cache: object = None, ckv_scale: float | None = None, ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None, q_scale: float | Tensor | None = None, sinks: Tensor | None = None,
        skip_softmax_threshold_scale_factor: float | None = None, bmm1_scale: float | Tensor | None = None,
        bmm2_scale: float | Tensor | None = None,
    ) -> Result:  # fmt: skip
        """Attend, and return `[tokens, heads, head_dim_ckv]`.

        `query`, `[tokens, heads, dim]`, and `kv_cache`, `[pages, page_size, dim]`, are each one tensor or a pair of the
        latent and the rotary part. The first four arguments are those pairs spelt out. Nothing is joined by a copy.
        """
        refuse(profiler_buffer=profiler_buffer, kv_len=kv_len, page_table=page_table, o_scale=o_scale)
        refuse(ckv_scale_arr=ckv_scale_arr, bmm1_scale=bmm1_scale, bmm2_scale=bmm2_scale)
        refuse(skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor)
        settings = self._current()
        form = settings.form
        self._check_promise(return_lse or lse is not None, return_lse_base_on_e, sinks is not None)
        q = _read_slabs("query", query, {"q_nope": q_nope, "q_pe": q_pe}, form)
        for name, slab, dim in zip(("q_nope", "q_pe"), q, _widths(form), strict=True):
            arguments.rows(name, slab, (self._tokens, form.q_heads, dim), (form.dtypes.q,), self.device)
        layer = self._layer(
            form, _read_slabs("kv_cache", kv_cache, {"ckv_cache": ckv_cache, "kpe_cache": kpe_cache}, form)
        )

        if form.dtypes.q != form.dtypes.working:
            q = Slabs(*(slab.to(form.dtypes.working) for slab in q))
        if form.dtypes.kv in checks.FP8:
            # The kernels give a key one scale, so q's rotary part carries the ratio of the two.
            ckv_scale, kpe_scale = _read_scale("ckv_scale", ckv_scale), _read_scale("kpe_scale", kpe_scale)
            if kpe_scale != ckv_scale:
                q = Slabs(q.main, q.tail * (kpe_scale / ckv_scale))
        elif ckv_scale is not None or kpe_scale is not None:
            raise ValueError(f"ckv_scale and kpe_scale are for an fp8 cache, and kv_data_type is {form.dtypes.kv}")
        base = "ln" if return_lse_base_on_e else "log2"
        extras = Extras(q_scale, ckv_scale, ckv_scale, out, lse, return_lse, sinks, lse_base=base)
        return self._run(settings, q, layer, None, extras)

    def _check_promise(self, lse: bool, base_e: bool, sinks: bool) -> None:
        mode = "basee" if base_e else "base2" if lse else "none"
        if self._promise.lse_mode not in (None, mode):
            raise ValueError(f"this run needs lse_mode={mode!r}, and the plan has {self._promise.lse_mode!r}")
        if sinks != self._promise.sinks:
            raise ValueError(f"this run needs use_sinks={sinks}, and the plan has {self._promise.sinks}")

    def _layer(self, form: Form, cache: Slabs) -> Layer:
        pages = max(self._needed, 1)
        for name, slab, dim in zip(("ckv_cache", "kpe_cache"), cache, _widths(form), strict=True):
            arguments.rows(name, slab, ("pages", form.page_size, dim), (form.dtypes.kv,), self.device, written=True)
            if len(slab) < pages or len(slab) != len(cache.main):
                raise ValueError(f"{name} must have ckv_cache's pages, and the plan's {pages}, got {len(slab)}")
        latents = cache.main[:, :, None]
        return Layer.of(cache.tail[:, :, None] if cache.tail.numel() else latents, latents, latent=True)


def _widths(form: Form) -> tuple[int, int]:
    return form.value_dim, form.head_dim - form.value_dim


def _read_slabs(name: str, given: Any, spelt_out: dict[str, Tensor | None], form: Form) -> Slabs:
    """Of a tensor beside a pair, which FlashInfer takes for two views of one thing, the pair is read."""
    if (given is None) != any(each is not None for each in spelt_out.values()):
        raise TypeError(f"run takes either {name}, or {' and '.join(spelt_out)}")
    if isinstance(given, Tensor):
        checks.tensor(name, given, ("rows", "columns", form.head_dim), (given.dtype,), None)
        return slabs.split(given, form.value_dim)
    pair: Any = tuple(spelt_out.values()) if given is None else given
    if isinstance(pair, tuple):
        pair = next((each for each in pair if isinstance(each, tuple)), pair)
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise TypeError(f"{name} must be a tensor or a tuple of two, got {type(given).__name__}")
    return Slabs(*pair)


def _read_scale(name: str, scale: float | None) -> float:
    if scale is None:
        raise ValueError(f"an fp8 cache needs {name}, got None")
    return attention.read_factor(name, scale)


def _check_scale_mode(mode: str, kv_dtype: torch.dtype) -> None:
    refuse(**{f"scale_mode={mode!r}": mode in ("bmm-scalar", "bmm-tensor")})
    arguments.one_of("scale_mode", mode, ("default", "kv-per-tensor") if kv_dtype in checks.FP8 else ("default",))


def _read_requests(given: MLAPlanMetadata, page_size: int, device: torch.device) -> tuple[Lengths, KeyLists]:
    checks.instance("metadata", given, MLAPlanMetadata)
    lists: Any = given.qo_indptr, given.kv_indptr, given.kv_indices, given.kv_len_arr
    table: Any = given.cum_seq_lens_q, given.block_tables, given.seq_lens
    forms = []
    if any(each is not None for each in lists):
        keys = indptrs.read_counted(lists[1], lists[2], lists[3], page_size, device)
        forms.append((indptrs.read_lengths(lists[0], keys), keys))
    if any(each is not None for each in table):
        keys = indptrs.read_table(table[1], table[2], page_size, device)
        forms.append((indptrs.read_lengths(table[0], keys, "cum_seq_lens_q"), keys))
    if not forms:
        raise TypeError("plan needs metadata, or qo_indptr, kv_indptr, kv_indices and kv_len_arr")
    if len(forms) == 2 and not all(map(np.array_equal, *(_described(*form) for form in forms))):
        raise ValueError("kv_indices and block_tables, with their lengths, must describe the same requests")
    if given.max_q_len is not None:
        checks.integer("max_q_len", given.max_q_len, int(forms[0][0].q_lens.max(initial=0)))
    return forms[0]


def _described(lengths: Lengths, keys: KeyLists) -> tuple[Any, ...]:
    assert keys.pages is not None
    return lengths.query_start, keys.lens, keys.starts, keys.pages[: keys.starts[-1]].cpu().numpy()
