"""Attention in FlashInfer's conventions, on the backend's providers."""

import math
from typing import Any, NamedTuple

import torch

from kvattn.cache.paged import Layer
from kvattn.common import checks
from kvattn.ops import arguments, dtypes, route, unrotated
from kvattn.ops.dtypes import Dtypes, HeadScales
from kvattn.planning.step import DERIVED, UNBOUNDED, Lengths, Limits, Step
from kvattn.providers.base import Call
from kvattn.rotary import Rotary, Turns
from kvattn.spec import AttentionSpec

Tensor = torch.Tensor

LOG2_E = math.log2(math.e)


class Conventions(NamedTuple):
    """Which keys a row sees, and what is done to their scores."""

    causal: bool
    window_left: int  # -1 for none
    soft_cap: float | None
    alibi: bool
    rotary: Rotary | None  # for q and keys that come unrotated

    @classmethod
    def read(
        cls, causal: bool, pos_encoding_mode: str, window_left: int, logits_soft_cap: float | None,
        rope_scale: float | None, rope_theta: float | None,
    ) -> "Conventions":  # fmt: skip
        arguments.one_of("pos_encoding_mode", pos_encoding_mode, ("NONE", "ROPE_LLAMA", "ALIBI"))
        if causal not in (True, False):
            raise TypeError(f"causal must be a bool, got {causal!r}")
        return cls(
            bool(causal),
            read_window(window_left),
            checks.positive("logits_soft_cap", logits_soft_cap) if logits_soft_cap else None,
            pos_encoding_mode == "ALIBI",
            _llama_rotary(rope_scale, rope_theta) if pos_encoding_mode == "ROPE_LLAMA" else None,
        )


class Form(NamedTuple):
    """The shapes and dtypes of a call, but for its lengths."""

    q_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtypes: Dtypes
    page_size: int  # may be `checks.UNPAGED`
    batch_invariant: bool = False
    latent: bool = False

    def spec(self, rules: Conventions) -> AttentionSpec:
        """The window's size and the scale are given at run time, so one provider serves them all."""
        working, stored = self.dtypes.working, self.dtypes.kv
        checks.dtype("kv_dtype", stored, (working, *checks.FP8))
        return AttentionSpec(
            *self[:3],
            working,
            value_dim=self.value_dim,
            kv_dtype=working if rules.rotary else stored,
            latent=self.latent,
            scale=1.0 if self.latent else None,
            window=None if rules.window_left < 0 else checks.MAX_CONTEXT,
            soft_cap=rules.soft_cap,
            batch_invariant=self.batch_invariant,
        )


class Requests(NamedTuple):
    """Requests whose lengths the host has checked. The tensors are on the device."""

    lengths: Lengths
    query_start: Tensor  # int32 [requests + 1]
    kv_lens: Tensor  # int32 [requests]
    pages: Tensor  # int32: every request's pages, end to end. Unpaged keys have one each, their first token.
    page_start: Tensor | None  # int32 [requests]: where each request's pages begin. None for unpaged keys.
    bits: tuple[Tensor, Tensor] | None  # a custom mask, as `Step.bits`


class Attention:
    """One form of call under one set of rules: `plan` a batch, then `attend` for each layer.

    With `limits`, every plan is kept at the same addresses, as a CUDA graph needs.
    """

    def __init__(self, form: Form, rules: Conventions, device: torch.device, limits: Limits | None = None) -> None:
        self._form, self._rules, self._limits = form, rules, limits
        self._provider = route.provider_for(form.spec(rules), form.page_size, device)
        self._in_torch = self._provider.name == "torch"
        if self._in_torch and device.type == "cuda":
            needs = {"use_cuda_graph without Triton": limits, "batch_invariant without Triton": form.batch_invariant}
            arguments.refuse(**needs)
        self._reserved = limits and self._provider.reserve(limits)
        self._slopes = _alibi_slopes(form.q_heads, device) if rules.alibi else None
        self._turns = rules.rotary and route.turns_for(rules.rotary, form.head_dim, device)
        self._copied_pages: Tensor | None = None  # 0, 1, 2...: the page list of a rotated copy of the cache

    def plan(self, batch: Requests) -> None:
        rules, lengths, pages, rows = self._rules, batch.lengths, batch.pages, batch.page_start
        if self._turns and rows is not None:
            if self._copied_pages is None or len(self._copied_pages) != len(pages):
                self._copied_pages = torch.arange(len(pages), dtype=torch.int32, device=pages.device)
            pages = self._copied_pages
        table, longest = pages[:, None], int(lengths.kv_lens.max(initial=0))
        if self._in_torch and rows is not None:  # the kernels read on past a row's end, but torch needs a real table
            width = max(-(-longest // self._form.page_size), 1)
            table, rows = torch.nn.functional.pad(pages, (0, width)).unfold(0, width, 1)[rows], None
        self._batch = batch
        self._step = Step(
            query_start=batch.query_start,
            kv_lens=batch.kv_lens,
            block_table=table,
            slots=None,
            positions=None,
            mask=None,
            slot_count=DERIVED,
            position_count=DERIVED,
            mask_shape=(0, 0),
            left=UNBOUNDED if rules.window_left < 0 else rules.window_left,
            right=0 if rules.causal and batch.bits is None else UNBOUNDED,
            max_query_len=self._limits.query_len if self._limits else int(lengths.q_lens.max(initial=0)),
            max_kv_len=longest,
            lengths=lengths,
            pages_needed=0,
            table_rows=rows,
            bits=batch.bits,
            q_lens=lengths.q_lens,
        )
        self._work: Any = self._provider.plan(self._step, self._reserved)

    def attend(
        self, q: Any, layer: Layer, out: Tensor, scale: float, gain: float, *, lse: bool = False,
        sinks: Tensor | None = None, head_scales: HeadScales | None = None,
    ) -> Tensor | None:  # fmt: skip
        """Fill `out` with `gain` times the result, and return the LSE in natural logs if it is wanted.

        A latent q may be `Slabs`, in the working dtype.
        """
        working = self._form.dtypes.working
        if head_scales:
            layer = layer._replace(k_scale=head_scales.k, v_scale=head_scales.v)
        if not self._form.latent and q.dtype != working:
            q = dtypes.widened(q, head_scales.q if head_scales else None, working)
        if self._turns:
            q, layer = self._rotated(q, layer, self._turns)
        result = out if out.dtype == working else out.new_empty(out.shape, dtype=working)
        logs = out.new_empty(out.shape[:2], dtype=torch.float32) if lse else None
        self._provider.attend(Call(self._step, self._work, layer, scale, q, result, logs, sinks, self._slopes))
        if result is not out:
            dtypes.store(out, result, gain)
        elif gain != 1:
            out *= gain
        if logs is not None and self._slopes is not None and len(q):
            # FlashInfer's ALiBi measures distance from a row's number, and ours from its position.
            starts, kv_lens = self._batch.query_start, self._batch.kv_lens
            request = torch.searchsorted(starts[1:-1], torch.arange(len(q), device=q.device), right=True)
            logs += (kv_lens - starts.diff())[request, None] * self._slopes
        return logs

    def _rotated(self, q: Tensor, layer: Layer, turns: Turns) -> tuple[Tensor, Layer]:
        batch = self._batch
        if not len(q):
            return q, layer
        if batch.page_start is None:
            layer = Layer.unpaged(*unrotated.unpaged(layer, batch.pages, turns, q.dtype))
        else:
            layer = unrotated.paged(layer, batch.pages, batch.page_start, turns, q.dtype)
        return unrotated.queries(q, batch.query_start, batch.kv_lens, turns), layer


def read_unpaged(k: Tensor, v: Tensor, kv_layout: str) -> tuple[Tensor, Tensor]:
    """Keys and values as `[tokens, heads, dim]`."""
    arguments.one_of("kv_layout", kv_layout, ("NHD", "HND"))
    axes = ("tokens", "heads") if kv_layout == "NHD" else ("heads", "tokens")
    arguments.rows("k", k, (*axes, "head_dim"), checks.FLOATS + checks.FP8)
    arguments.rows("v", v, (*k.shape[:2], "value_dim"), (k.dtype,), k.device)
    return (k, v) if kv_layout == "NHD" else (k.transpose(0, 1), v.transpose(0, 1))


def read_window(window_left: int) -> int:
    return min(checks.integer("window_left", window_left, -1, 2**63), checks.MAX_CONTEXT)


def read_scale(head_dim: int, sm_scale: float | None, **factors: float | Tensor | None) -> float:
    """What multiplies `q . k`. A factor that is a tensor on the device costs a wait."""
    scale = checks.integer("head_dim", head_dim) ** -0.5 if sm_scale is None else checks.positive("sm_scale", sm_scale)
    for name, factor in factors.items():
        if factor is not None:
            scale *= read_factor(name, factor)
    return scale


def read_factor(name: str, factor: float | Tensor | None) -> float:
    if isinstance(factor, Tensor):
        if factor.numel() != 1:
            raise NotImplementedError(f"kvattn does not support a {name} of several values, got {list(factor.shape)}")
        factor = factor.item()
    return 1.0 if factor is None else checks.positive(name, factor)


def check_backend(backend: str) -> None:
    """FlashInfer's fa2 and fa3 compute the same thing, so the plan's own choice of kernel honours either."""
    if backend not in ("auto", "fa2", "fa3"):
        raise NotImplementedError(f"kvattn does not support backend={backend!r}")


def _llama_rotary(scale: float | None, theta: float | None) -> Rotary:
    scaling = {"rope_type": "linear", "factor": 1.0 if scale is None else checks.positive("rope_scale", scale)}
    return Rotary(1e4 if theta is None else checks.positive("rope_theta", theta), checks.MAX_CONTEXT, scaling=scaling)


def _alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """As in arXiv 2108.12409: a geometric series for a power of two, and the other heads fall between its terms."""
    whole = 1 << (heads.bit_length() - 1)
    head = torch.arange(heads, dtype=torch.float32, device=device)
    return torch.exp2((head + 1).where(head < whole, head - whole + 0.5) * (-8 / whole))
