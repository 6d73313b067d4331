"""Attention on the real FlashInfer, with kvattn's conventions on the outside. It shares no attention code with ours.

FlashInfer plans on the host, so planning waits for the device, and nothing here can be captured in a CUDA graph.
"""

import importlib
import importlib.util
import math
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import torch

from kvattn.cache.layer import Layer
from kvattn.common import checks
from kvattn.common.slabs import Heads
from kvattn.metadata import AttentionMetadata
from kvattn.planning.arrays import capturing
from kvattn.planning.step import UNBOUNDED, Lengths, Limits, Step, make_step
from kvattn.providers.base import Call, NewKeys, Provider
from kvattn.providers.torch import paging, visibility
from kvattn.providers.torch.visibility import Reach, Rule, Viewers
from kvattn.spec import AttentionSpec

Tensor = torch.Tensor

_HEAD_SIZES = (64, 128, 256)
_TILE_ROWS = 128  # the most that FlashInfer's fa2 kernel takes


def obstacle(spec: AttentionSpec, device: torch.device) -> str | None:
    """Why FlashInfer cannot serve these layers, if it cannot."""
    if importlib.util.find_spec("flashinfer") is None:
        return "FlashInfer is not installed (pip install 'kvattn[flashinfer]')"
    if reason := _lacks(spec):
        return reason
    return None if device.type == "cuda" and not torch.version.hip else f"it needs an NVIDIA GPU, and this is {device}"


def _lacks(spec: AttentionSpec) -> str | None:
    if spec.dtype == torch.float32:
        return "it takes bfloat16 or float16, and this is float32"
    if spec.head_dim not in _HEAD_SIZES or spec.value_dim != spec.head_dim:
        return f"it takes keys and values both of size 64, 128 or 256, got {spec.head_dim} and {spec.value_dim}"
    if spec.kv_format:
        return f"it does not read kv_format {spec.kv_format!r}"
    for name, used in (("summary decode", spec.summary), ("latent keys", spec.latent), ("chunks", spec.chunk)):
        if used:
            return f"it has no {name}"
    return "its bits depend on the batch" if spec.batch_invariant else None


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"provider 'flashinfer' cannot serve this call, though 'auto' can: {reason}")


@dataclass
class _Share:
    """What FlashInfer is given of a step: the rows that see a key, and the keys that a row may see."""

    requests: list[tuple[int, range, range]]  # each one's index, its rows among its new tokens, and its keys
    rows: Tensor  # of q
    mask: Tensor | None  # for what FlashInfer's causal rule and window cannot say, flat
    blind: Tensor | None  # the rows that the mask leaves with no key
    wrappers: dict[tuple[int, int], Any] = field(default_factory=dict)  # by `_spacing`


@dataclass
class FlashInferWork:
    writing: Any  # the writer's
    checked: Step = field(init=False)  # the step again, on the host
    share: _Share = field(init=False)


class FlashInferProvider(Provider[FlashInferWork]):
    """Rotary and the write to the cache are left to `writer`."""

    name = "flashinfer"
    needs_aligned_cache = True

    def __init__(self, writer: Provider[Any]) -> None:
        super().__init__(writer.spec, writer.page_size, writer.device)
        self._writer = writer
        self._unrotated = replace(self.spec, rotary=None)
        self._flashinfer = importlib.import_module("flashinfer")

    def reserve(self, limits: Limits) -> FlashInferWork:
        return FlashInferWork(self._writer.reserve(limits))

    def plan(self, step: Step, reserved: FlashInferWork | None) -> FlashInferWork:
        """FlashInfer trusts its metadata, so all of it is checked on the host, wherever it came from."""
        self._refuse_capture()
        if step.spans is not None or self.page_size == checks.UNPAGED:
            _refuse("it takes no spans" if step.spans is not None else "it needs a block_table")
        given = step.query_start, step.kv_lens, step.block_table[: len(step.kv_lens)]
        query_start, kv_lens, table = (x.to("cpu", copy=True) for x in given)
        rows: Any = table if step.table_rows is None else _as_lists(step.block_table, step.table_rows)
        metadata = AttentionMetadata(
            query_start, kv_lens, rows, max_query_len=step.max_query_len, max_kv_len=step.max_kv_len
        )
        checked = make_step(metadata, self._unrotated, self.page_size, torch.device("cpu"), None)
        assert checked.lengths is not None
        if (tokens := checked.lengths.query_start[-1]) > step.max_tokens:
            raise ValueError(f"each array with an entry per token must cover {tokens} tokens, got {step.max_tokens}")
        if step.tree is not None:
            lost = visibility.is_lost(step, torch.arange(tokens, device=self.device), Rule.of(step)).nonzero()
            if len(lost):
                raise ValueError(f"parents[{int(lost[0])}] must be -1 or an earlier new token of the same request")
        writing = self._writer.plan(step, reserved and reserved.writing)
        work = reserved or FlashInferWork(writing)
        work.checked, work.share = checked, self._share(step, checked.lengths)
        return work

    def check(self, call: Call[FlashInferWork]) -> None:
        layer = call.layer
        self._refuse_capture()
        if call.picked is not None or call.out_scale is not None:
            _refuse("it takes no picked keys, and no out_scale")
        if call.slopes is not None:
            _refuse("FlashInfer's ALiBi takes no slopes but its own")
        if not layer.aligned or layer.keys.stride() != layer.values.stride() or max(layer.keys.stride()) >= 2**31:
            _refuse("FlashInfer needs keys and values with the same strides, on 16-byte boundaries and under 2^31")
        if layer.k_scale is not None and len(layer.k_scale.unique()) > 1:
            _refuse("FlashInfer takes one k_scale for all heads")

    def explain(self, layer: Layer | None) -> dict[str, str]:
        return super().explain(layer) | {"write": self._writer.name}

    def prepare(self, step: Step, work: FlashInferWork, layer: Layer, q: Any, kv: Any) -> Heads | None:
        _check_fits(work.checked, layer, kv[0] if kv else q)
        return self._writer.prepare(step, work.writing, layer, q, kv)

    def store(self, layer: Layer, kv: NewKeys, slots: Tensor, positions: Tensor | None) -> None:
        self._writer.store(layer, kv, slots, positions)

    @torch.inference_mode()
    def attend(self, call: Call[FlashInferWork]) -> None:
        step, work, layer = call.step, call.work, call.layer
        tokens, share = _check_fits(work.checked, layer, call.q), work.share
        out = call.out.new_zeros(call.out.shape, dtype=torch.float32)
        lse = out.new_full(out.shape[:2], -math.inf)
        if share.requests:
            spacing, cache = _spacing(layer, self.spec)
            if spacing not in share.wrappers:
                share.wrappers[spacing] = self._planned_wrapper(step, work, spacing)
            k_scale = None if layer.k_scale is None else float(layer.k_scale.flatten()[0])
            seen, logs = share.wrappers[spacing].run(call.q[share.rows], cache, k_scale=k_scale, return_lse=True)
            out[share.rows], lse[share.rows] = seen.float(), logs * math.log(2)
            if share.blind is not None:
                out[share.blind], lse[share.blind] = 0, -math.inf
        if layer.v_scale is not None:
            out.unflatten(1, (self.spec.num_kv_heads, -1)).mul_(layer.v_scale.reshape(-1, 1, 1))
        if call.sinks is not None:
            out[:tokens] *= (lse[:tokens] - call.sinks).sigmoid().where(lse[:tokens] != -math.inf, 0)[..., None]
            lse[:tokens] = lse[:tokens].logaddexp(call.sinks.float())
        call.out.copy_(out)
        if call.lse is not None:
            call.lse.copy_(lse)

    def counts(self, step: Step, work: FlashInferWork) -> Tensor:
        keys = sum(len(keys) for _, _, keys in work.share.requests)
        return torch.full((2,), keys, device=self.device)

    def explain_step(self, step: Step, work: FlashInferWork) -> list[str]:
        requests = len(work.share.requests)
        return [
            f"attention: {requests} requests, on FlashInfer",
            "shared prefixes: off, since FlashInfer is not told of them",
        ]

    def _share(self, step: Step, lengths: Lengths) -> _Share:
        requests, rows = [], []
        for index, (q_len, kv_len) in enumerate(zip(lengths.q_lens.tolist(), lengths.kv_lens.tolist(), strict=True)):
            if q_len and kv_len:
                new = range(max(q_len - kv_len - step.right, 0), q_len)
                requests.append((index, new, Reach(step.left, step.right).keys(range(kv_len - q_len, kv_len), kv_len)))
                rows.append(torch.arange(new.start, new.stop) + int(lengths.query_start[index]))
        if not requests:
            return _Share([], torch.empty(0), None, None)
        live = torch.cat(rows).to(self.device)
        if step.mask is None and step.tree is None and step.right in (0, UNBOUNDED):
            return _Share(requests, live, None, None)
        masks = [self._visible(step, int(lengths.query_start[index]), new, keys) for index, new, keys in requests]
        blind = live[~torch.cat([mask.any(1) for mask in masks])]
        return _Share(requests, live, torch.cat([mask.flatten() for mask in masks]), blind)

    def _visible(self, step: Step, first_token: int, new: range, keys: range) -> Tensor:
        token = first_token + torch.arange(new.start, new.stop, device=self.device)[:, None]
        rows = Viewers(token, first_token, keys.stop - new.stop, keys.stop, Rule.of(step))
        return visibility.sees(step, rows, torch.arange(keys.start, keys.stop, device=self.device))[0]

    def _planned_wrapper(self, step: Step, work: FlashInferWork, spacing: tuple[int, int]) -> Any:
        spec, share, size = self.spec, work.share, 1 if self.spec.window else self.page_size
        pages = []
        for index, _, keys in share.requests:
            slots = paging.slots_of(work.checked, index, torch.arange(keys.start, keys.stop, size), self.page_size)
            pages.append((slots // self.page_size * spacing[0] + slots % self.page_size * spacing[1]).numpy())
        if max(own.max() for own in pages) >= 2**31:
            _refuse("a windowed cache is read by token, and this one has too many for FlashInfer's indices")
        lists = (
            np.cumsum([0, *(len(new) for _, new, _ in share.requests)]),
            np.cumsum([0, *map(len, pages)]),
            np.concatenate(pages),
            [(len(keys) - 1) % size + 1 for _, _, keys in share.requests],
        )
        wrapper = self._flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace(), backend="fa2")
        wrapper.plan(
            *(torch.tensor(values, dtype=torch.int32, device=self.device) for values in lists),
            *(spec.num_q_heads, spec.num_kv_heads, spec.head_dim, size),
            custom_mask=share.mask,
            causal=step.right == 0 and share.mask is None,
            sm_scale=float(spec.scale),
            window_left=step.left if spec.window and share.mask is None else -1,
            logits_soft_cap=spec.soft_cap,
            q_data_type=spec.dtype,
            kv_data_type=spec.kv_dtype,
        )
        return wrapper

    def _workspace(self) -> Tensor:
        """FlashInfer splits keys until each processor has two tiles, and keeps float32 for every head of each."""
        spec, cuda = self.spec, self.device.type == "cuda"
        processors = torch.cuda.get_device_properties(self.device).multi_processor_count if cuda else 0
        rows = 2 * processors * _TILE_ROWS * (spec.num_q_heads // spec.num_kv_heads)
        return torch.empty(4 * rows * (spec.value_dim + 1) + 4096, dtype=torch.uint8, device=self.device)

    def _refuse_capture(self) -> None:
        if capturing(self.device):
            _refuse("it plans on the host, so a CUDA graph cannot capture it")


def _as_lists(ids: Tensor, starts: Tensor) -> list[Any]:
    return np.split(ids[:, 0].cpu().numpy(), starts[1:].tolist())


def _check_fits(checked: Step, layer: Layer, rows: Tensor | None) -> int:
    """The checks that the backend leaves out for device metadata. Returns the step's number of tokens."""
    assert checked.lengths is not None and rows is not None
    if checked.pages_needed > len(layer.keys):
        raise ValueError(f"block_table must stay within {len(layer.keys)} pages, got page {checked.pages_needed - 1}")
    if len(rows) < (tokens := int(checked.lengths.query_start[-1])):
        raise ValueError(f"q and k must have the plan's {tokens} rows or more, got {len(rows)}")
    return tokens


def _spacing(layer: Layer, spec: AttentionSpec) -> tuple[tuple[int, int], tuple[Tensor, ...]]:
    """The cache as FlashInfer reads it, and how many of its pages lie between two of our pages, and two of our rows.

    FlashInfer loads the values left of a window and multiplies them by 0, which lets a NaN through. So a windowed
    cache is shown to it as pages of one token, and it is given only those that some row sees.
    """
    cache = tuple(x.view(spec.kv_dtype) for x in (layer.keys, layer.values))
    if not spec.window:
        return (1, 0), cache
    (pages, size, heads, dim), (page_stride, row_stride, head_stride, _) = cache[0].shape, cache[0].stride()
    unit = math.gcd(page_stride, row_stride)
    shape = (((pages - 1) * page_stride + (size - 1) * row_stride) // unit + 1, 1, heads, dim)
    by_token = tuple(x.as_strided(shape, (unit, unit, head_stride, 1)) for x in cache)
    return (page_stride // unit, row_stride // unit), by_token
