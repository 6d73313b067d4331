"""What the batch wrappers share: a planned batch, and running it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from kvattn.cache.layer import Layer, as_pages
from kvattn.common import checks, slabs
from kvattn.common.slabs import Heads
from kvattn.compat.flashinfer import indptrs, page
from kvattn.compat.flashinfer.graphs import Buffers, GraphBuffers
from kvattn.ops import arguments, attention, masks, route
from kvattn.ops.attention import LOG2_E, Attention, Conventions, Form, Requests
from kvattn.ops.dtypes import Dtypes, HeadScales
from kvattn.planning.arrays import capturing
from kvattn.planning.step import Lengths

Tensor = torch.Tensor
Result = Tensor | tuple[Tensor, Tensor]
DType = str | torch.dtype


class ScoreOptions(NamedTuple):
    """The options that `plan` takes, and that the old `forward` takes again."""

    rules: Conventions
    sm_scale: float | None

    @classmethod
    def read(
        cls, causal: bool, pos_encoding_mode: str, window_left: int, soft_cap: float | None, sm_scale: float | None,
        rope_scale: float | None, rope_theta: float | None,
    ) -> "ScoreOptions":  # fmt: skip
        rules = Conventions.read(causal, pos_encoding_mode, window_left, soft_cap, rope_scale, rope_theta)
        return cls(rules, None if sm_scale is None else checks.positive("sm_scale", sm_scale))


class Extras(NamedTuple):
    """The options of one run."""

    q_scale: float | Tensor | None = None
    k_scale: float | Tensor | None = None
    v_scale: float | Tensor | None = None
    out: Tensor | None = None
    lse: Tensor | None = None
    return_lse: bool = False
    sinks: Tensor | None = None
    window_left: int | None = None
    lse_base: str = "log2"
    lse_layout: str = "NH"
    args: tuple[Any, ...] = ()  # what came by position after the keys and values


class _Planned(NamedTuple):
    """All of a plan that a CUDA graph fixes."""

    form: Form
    scoring: ScoreOptions
    masked: bool


class Wrapper:
    """Holds one plan at a time. The workspace only names the device: a plan allocates the scratch that it needs."""

    def __init__(
        self,
        workspace: Tensor,
        kv_layout: str,
        backend: str,
        batch_invariant: bool,
        graph_buffers: Buffers | None,
        max_rows: int | None = None,
    ) -> None:
        checks.instance("float_workspace_buffer", workspace, Tensor)
        arguments.one_of("kv_layout", kv_layout, ("NHD", "HND"))
        attention.check_backend(backend)
        self.device, self._kv_layout, self._batch_invariant = workspace.device, kv_layout, bool(batch_invariant)
        self._graph = None if graph_buffers is None else GraphBuffers(graph_buffers, self.device, max_rows)
        self._settings: _Planned | None = None
        # The layers of a model are alike, so the first one's cache answers for all that share its layout.
        self._checked_layout: object = None
        self._aligned = False
        self._planned: dict[Conventions, Attention] = {}  # the plan's rules, and any others that a run has asked for

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._graph is not None

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """kvattn keeps nothing in either, so there is nothing to move."""

    def end_forward(self) -> None:
        """Older programs call this after a step's last layer. As it did in FlashInfer, it leaves the plan in place."""

    def _form(
        self,
        sizes: tuple[int, int, int, int | None],
        page_size: int,
        dtypes: tuple[DType, DType | None, DType | None],
        fixed_split_size: int | None,
        disable_split_kv: bool,
    ) -> Form:
        """`sizes` are the heads of q and of k, and their sizes in k and v. `dtypes` are q's, the cache's and out's."""
        read = Dtypes.of(*(read_dtype(dtypes[0] if given is None else given) for given in dtypes))
        page_size = checks.integer("page_size", page_size)  # a kernel's constant cannot be a numpy integer
        # FlashInfer's two ways to control splitting are there to make a request's bits independent of its batch.
        invariant = self._batch_invariant or bool(disable_split_kv) or fixed_split_size not in (None, -1)
        return Form(*sizes[:3], sizes[2] if sizes[3] is None else sizes[3], read, page_size, invariant)

    def _prepare(
        self,
        form: Form,
        scoring: ScoreOptions,
        lengths: Lengths,
        keys: indptrs.KeyLists,
        custom_masks: tuple[Tensor | None, Tensor | None] = (None, None),
        uniform_q_len: int | None = None,
    ) -> Callable[[], None]:
        """Check a plan, and return what adopts it. So a refused plan leaves the last one whole."""
        mask = masks.read(*custom_masks, lengths.q_lens, lengths.kv_lens, self.device)
        settings = _Planned(form, scoring, mask is not None)
        limits = self._graph.admit(lengths, uniform_q_len, settings, keys.needed) if self._graph else None
        planned = dict(self._planned) if self._graph and self._settings and self._settings.form == form else {}
        if scoring.rules not in planned:
            planned[scoring.rules] = Attention(form, scoring.rules, self.device, limits)

        count = len(keys.lens)
        joined = np.concatenate([lengths.query_start, lengths.kv_lens, keys.starts[:-1]])
        tensors = {"lengths": indptrs.upload(joined, self.device, torch.int32)}
        repeated = {"qo_indptr": lengths.query_start, "kv_indptr": keys.starts, "last_page_len": keys.last_page_lens}
        repeated["kv_lens"] = lengths.kv_lens
        if keys.pages is not None:
            tensors["pages"] = keys.pages
        if mask is not None:
            repeated["mask_indptr"], rows = indptrs.mask_rows(lengths)
            tensors |= {"mask": mask, "mask_rows": indptrs.upload(rows, self.device, torch.int64)}
        if self._graph:
            kept = {role: x for role, x in repeated.items() if x is not None and self._graph.keeps(role)}
            tensors |= {role: indptrs.upload(x, self.device, torch.int32) for role, x in kept.items()}
            self._graph.check_room(tensors)

        def adopt() -> None:
            held = self._graph.hold(limits, tensors) if self._graph and limits else tensors
            query_start, kv_lens, starts = held["lengths"].split([count + 1, count, count])
            pages, page_start = (starts, None) if keys.pages is None else (held["pages"], starts)
            bits = None if mask is None else (held["mask"], held["mask_rows"])
            self._batch = Requests(lengths, query_start, kv_lens, pages, page_start, bits)
            self._settings, self._planned, self._needed = settings, planned, keys.needed
            self._tokens = lengths.query_start.item(-1)
            self._scale = attention.read_scale(form.head_dim, scoring.sm_scale)
            self._checked_layout = None
            for each in planned.values():
                each.plan(self._batch)

        return adopt

    @route.eager
    def _run_paged(self, q: Tensor, cache: page.PagedCache, scoring: ScoreOptions | None, extras: Extras) -> Result:
        settings, (keys, values) = self._current(), page.unpack(cache, self._kv_layout)
        if (layout := _layout(keys, values)) != self._checked_layout:
            self._check_pages(settings.form, keys, values)
            self._checked_layout, self._aligned = layout, Layer.of(keys, values).aligned
        return self._run(settings, q, Layer(keys, values, None, None, self._aligned), scoring, extras)

    @route.eager
    def _run_ragged(self, q: Tensor, k: Tensor, v: Tensor, scoring: ScoreOptions | None, extras: Extras) -> Result:
        settings = self._current()
        if (layout := _layout(k, v)) is None or layout != self._checked_layout:
            self._check_ragged(settings.form, k, v)
            self._checked_layout, self._aligned = layout, Layer.unpaged(*self._tokens_first(k, v)).aligned
        keys, values = map(as_pages, self._tokens_first(k, v))
        return self._run(settings, q, Layer(keys, values, None, None, self._aligned), scoring, extras)

    def _check_pages(self, form: Form, keys: Tensor, values: Tensor) -> None:
        shape, dtypes = (form.page_size, form.kv_heads), (form.dtypes.kv,)
        arguments.rows("the key cache", keys, ("pages", *shape, form.head_dim), dtypes, self.device, written=True)
        shape_of_values = (len(keys), *shape, form.value_dim)
        arguments.rows("the value cache", values, shape_of_values, dtypes, self.device, written=True)
        if keys.shape[0] < max(self._needed, 1):
            raise ValueError(f"paged_kv_cache must have the plan's {max(self._needed, 1)} pages, got {len(keys)}")

    def _check_ragged(self, form: Form, k: Tensor, v: Tensor) -> None:
        k, v = attention.read_unpaged(k, v, self._kv_layout)
        checks.tensor("k, as NHD,", k, ("tokens", form.kv_heads, form.head_dim), (form.dtypes.kv,), self.device)
        checks.tensor("v, as NHD,", v, ("tokens", form.kv_heads, form.value_dim), (form.dtypes.kv,), self.device)
        if k.shape[0] < self._needed:
            raise ValueError(f"k must have the plan's {self._needed} tokens, got {len(k)}")

    def _tokens_first(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return (k, v) if self._kv_layout == "NHD" else (k.transpose(0, 1), v.transpose(0, 1))

    def _run(self, settings: _Planned, q: Heads, layer: Layer, scoring: ScoreOptions | None, extras: Extras) -> Result:
        """`scoring`, if given, replaces the plan's for this run alone. An option that is not given costs no call."""
        q_scale, k_scale, v_scale, out, lse, return_lse, sinks, window_left, lse_base, lse_layout, args = extras
        form, tokens, (rules, sm_scale) = settings.form, self._tokens, scoring or settings.scoring
        if window_left is not None:
            rules = rules._replace(window_left=attention.read_window(window_left))
        like = slabs.first(q)
        if not form.latent:  # whose wrapper has checked both slabs
            checks.token_rows("q", like, tokens, form.q_heads, form.head_dim, form.dtypes.q, self.device)
        if out is None:
            out = like.new_empty(tokens, form.q_heads, form.value_dim, dtype=form.dtypes.out)
        else:
            checks.token_rows("out", out, tokens, form.q_heads, form.value_dim, form.dtypes.out, self.device)
            checks.writable("out", out)
        scale = self._scale
        if scoring or q_scale is not None or k_scale is not None:
            scale = attention.read_scale(form.head_dim, sm_scale, q_scale=q_scale, k_scale=k_scale)
        gain = 1 if v_scale is None else attention.read_factor("v_scale", v_scale)
        if return_lse or lse is not None or lse_base != "log2" or lse_layout != "NH":
            lse = _read_lse(extras, like)
        if sinks is not None:
            sinks = _read_sinks(sinks, rules, like)
        head_scales = HeadScales.read(args, form.dtypes, form[:2], self.device) if args else None

        planned = self._planned.get(rules) or self._plan_also(form, rules)
        if self._graph and capturing(self.device):
            self._graph.note_capture(settings, layer.keys.shape[0])
        logs = planned.attend(q, layer, out, scale, gain, lse=lse is not None, sinks=sinks, head_scales=head_scales)
        if lse is None or logs is None:
            return out
        torch.mul(logs.T if lse_layout == "HN" else logs, LOG2_E if lse_base == "log2" else 1, out=lse)
        return (out, lse) if return_lse else out

    def _current(self) -> _Planned:
        if self._settings is None:
            raise ValueError("this wrapper has no plan: call plan before run")
        return self._settings

    def _plan_also(self, form: Form, rules: Conventions) -> Attention:
        if capturing(self.device):
            raise ValueError(f"{rules} are not the plan's, so run with them once before capturing a CUDA graph")

        def make() -> Attention:
            planned = Attention(form, rules, self.device, self._graph.limits if self._graph else None)
            planned.plan(self._batch)
            return planned

        self._planned[rules] = route.lasting(make, self.device)
        return self._planned[rules]


class PagedWrapper(Wrapper):
    def prewarm_paged_kv_stride_variant(self, variant: str = "independent") -> None:
        """kvattn's kernels take the strides of keys and of values at run time, so there is nothing more to load."""
        arguments.one_of("variant", variant, ("independent",))


def _layout(k: Tensor, v: Tensor) -> object:
    """All that the checks of keys and values depend on, or None unless both are tensors."""
    if not (isinstance(k, Tensor) and isinstance(v, Tensor)):
        return None
    offsets = k.data_ptr() % 16, v.data_ptr() % 16
    return k.shape, v.shape, k.stride(), v.stride(), k.dtype, v.dtype, k.device, v.device, offsets


def read_dtype(given: DType) -> torch.dtype:
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"a data type must be a torch dtype or its name, got {given!r}")
    return dtype


def wide_output(q_data_type: DType) -> torch.dtype:
    """The output's dtype where the caller names none, and q's will not do because it is fp8."""
    dtype = read_dtype(q_data_type)
    return torch.bfloat16 if dtype in checks.FP8 else dtype


def _read_lse(extras: Extras, q: Tensor) -> Tensor | None:
    """Where the LSE goes, if it is wanted."""
    arguments.one_of("lse_base", extras.lse_base, ("log2", "ln"))
    arguments.one_of("lse_layout", extras.lse_layout, ("NH", "HN"))
    if extras.lse is None and not extras.return_lse:
        return None
    shape = q.shape[:2] if extras.lse_layout == "NH" else (q.shape[1], q.shape[0])
    if extras.lse is None:
        return q.new_empty(shape, dtype=torch.float32)
    checks.tensor("lse", extras.lse, shape, (torch.float32,), q.device)
    checks.writable("lse", extras.lse)
    return extras.lse


def _read_sinks(sinks: Tensor, rules: Conventions, q: Tensor) -> Tensor:
    arguments.refuse(**{"sinks under ALiBi": rules.alibi})
    checks.tensor("sinks", sinks, (q.shape[1],), checks.FLOATS, q.device)
    return sinks.detach().float().contiguous()
