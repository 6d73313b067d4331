"""The function that transformers calls for each attention layer. It has already rotated the queries and keys."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from kvattn import AttentionBackend, AttentionSpec, PagedKVCache
from kvattn.integrations.transformers import hooks, indexed, prompt, sources
from kvattn.integrations.transformers.cache import Enabled, PagedLayer
from kvattn.integrations.transformers.latent import Expansion
from kvattn.integrations.transformers.mask import BOTH_WAYS, Mask
from kvattn.integrations.transformers.sources import Source
from kvattn.integrations.transformers.stand_in import source_of
from kvattn.integrations.transformers.table import PlannedRows, places, plan_rows

# Tensors that a model passes down to every layer, and that eager attention does not read either.
_BYSTANDERS = {"position_ids", "cache_position", "token_type_ids", "mm_token_type_ids", "labels", "logits_to_keep"}
_MEANINGS = {"block_indices": "blocks that an indexer picks", "position_bias": "a bias on its scores"}

_MakeSpec = Callable[..., AttentionSpec]  # takes what follows the number of query heads
_Places = torch.Tensor | slice


@torch.compiler.disable
def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sliding_window: int | None = None,
    indices: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """`query`, `key` and `value` are `[batch, heads, columns, dim]`, and the result is `[batch, new, heads, dim]`."""
    _refuse_unserved(dropout, others)
    expansion = source_of(key, value)
    if isinstance(expansion, Expansion) and expansion.made is None:
        key, value = expansion.parts
    else:
        expansion = None
    if indices is not None and not isinstance(attention_mask, Mask):
        attention_mask = indexed.mask_of(indices, key, value)
    mask = _mask_of(attention_mask, module, key, others.get("is_causal"))
    pattern, options = mask.pattern(sliding_window), hooks.options_of(module)
    if not pattern.causal and getattr(getattr(module, "config", None), "is_encoder_decoder", False):
        options = Enabled()  # they are for the decoder's own cache
    if indices is not None and (indices.ndim != 3 or options.summary):
        raise ValueError("kvattn cannot serve keys that an indexer picks with summary decode, or for each head apart")

    batch, heads, new, dim = query.shape
    call = _Call(query, mask, s_aux, indices, expansion)
    spec = functools.partial(AttentionSpec, heads, scale=scaling or dim**-0.5, soft_cap=softcap, **pattern._asdict())
    # Expanded heads take a third of the arithmetic, so they serve a prompt, where they cost no pass over a cache.
    absorbs = expansion is not None and (key.shape[2] > new or indices is not None or options.kv_format is not None)
    source = sources.find(key, value, mask, pattern, options, needs_pages=absorbs or indices is not None)
    if source.layer is not None and (absorbs or expansion is None):
        out, tokens = call.over_pages(source.layer, source, spec)
    else:
        out, tokens = call.over_tensors(source, spec)
    if isinstance(tokens, torch.Tensor):
        out = out.new_zeros(batch * new, *out.shape[1:]).index_copy_(0, tokens, out)
    out = out.unflatten(0, (batch, new))
    return _NoGradient.apply(out, query, source.key, source.value) if torch.is_grad_enabled() else out, None


@dataclass
class _Call:
    """Each way to attend returns `[tokens, heads, dim]`, and where those tokens are among the queries."""

    query: torch.Tensor
    mask: Mask
    sinks: torch.Tensor | None
    picks: torch.Tensor | None
    expansion: Expansion | None  # if the source holds latents

    def over_pages(self, layer: PagedLayer, source: Source, spec: _MakeSpec) -> tuple[torch.Tensor, _Places]:
        backend, (plan, tokens), cache = self._step(layer, source, spec)
        q: Any = _rows(self.query, backend, tokens)
        q = self.expansion.absorb(q) if self.expansion else q
        picked = None if self.picks is None else indexed.positions(self.picks, source.real).flatten(0, 1)[tokens]
        if source.stores and backend.spec.causal and source.key.shape[2] == self.query.shape[2]:
            kv = _kv(source, backend, tokens)
            out = backend.forward(0, q, *kv, plan, sinks=self.sinks, picked=picked, cache=cache)
        else:
            _store(layer, source, backend, cache)
            out = backend.attend(0, q, plan, sinks=self.sinks, picked=picked, cache=cache)
        layer.pending = None
        return self.expansion.values(out) if self.expansion else out, tokens

    def over_tensors(self, source: Source, spec: _MakeSpec) -> tuple[torch.Tensor, _Places]:
        key, value, real, layer, _ = source
        if layer is not None:  # a prompt's latents, which later steps will read there
            backend, _, cache = self._step(layer, source, spec)
            _store(layer, source, backend, cache)
            layer.pending = None
        if self.expansion:
            key, value = self.expansion.expand(key, value)
        new, device = self.query.shape[2], self.query.device
        backend = _backend(spec(key.shape[1], key.shape[3], value.dtype, value_dim=value.shape[3]), 16, device)
        if (name := (backend, new, real.shape[1])) not in self.mask.scratch:
            self.mask.scratch[name] = *plan_rows(backend, real, new, self.mask.spans), places(real, device)
        plan, tokens, keys = self.mask.scratch[name]
        q, k, v = _rows(self.query, backend, tokens), _rows(key, backend, keys), _rows(value, backend, keys)
        return backend.attend_ragged(q, k, v, plan, sinks=self.sinks), tokens

    def _step(
        self, layer: PagedLayer, source: Source, make: _MakeSpec
    ) -> tuple[AttentionBackend, PlannedRows, PagedKVCache]:
        (_, heads, _, dim), value, shared = source.key.shape, source.value, layer.shared
        make = functools.partial(make, kv_format=shared.kv_format)
        if self.expansion:
            spec = make(1, dim + value.shape[3], source.key.dtype, value_dim=dim, latent=True)
        else:  # under autocast, rotary leaves queries and keys in float32
            spec = make(heads, dim, value.dtype, value_dim=value.shape[3])
            if shared.summary and not (spec.window or spec.chunk):
                spec = replace(spec, summary=shared.summary)
        new, device = self.query.shape[2], self.query.device
        backend = _backend(spec, shared.table.page_size, device)
        # In a step of several columns, a row has one new token only because the rest are padding.
        rows = shared.table.step(backend, source.real, new, self.mask.spans, dense=new > 1 or prompt.READING.get())
        return backend, rows, layer.pages(spec, device)


def _rows(padded: torch.Tensor, backend: AttentionBackend, which: _Places) -> torch.Tensor:
    return padded.detach().transpose(1, 2).flatten(0, 1)[which].to(backend.spec.dtype)


def _kv(source: Source, backend: AttentionBackend, which: _Places) -> tuple[Any, Any]:
    pair = _rows(source.key, backend, which), _rows(source.value, backend, which)
    return (pair, None) if backend.spec.latent else pair


def _store(layer: PagedLayer, source: Source, backend: AttentionBackend, cache: PagedKVCache) -> None:
    if source.stores:
        slots = layer.shared.table.slots()[:, -source.key.shape[2] :].flatten()
        backend.write(0, *_kv(source, backend, slice(None)), slot_mapping=slots, cache=cache)


def _refuse_unserved(dropout: float, others: dict[str, Any]) -> None:
    unserved = [name for name, given in others.items() if isinstance(given, torch.Tensor) and name not in _BYSTANDERS]
    unserved += ["dropout"] * bool(dropout) + ["output_attentions"] * bool(others.get("output_attentions"))
    if unserved:
        raise ValueError(f"kvattn cannot serve attention with {_MEANINGS.get(unserved[0], ', '.join(unserved))}")


def _mask_of(given: object, module: torch.nn.Module, key: torch.Tensor, causal: bool | None) -> Mask:
    """An encoder often has no mask, and says in one of two places that it is not causal."""
    if isinstance(given, Mask):
        return given
    if given is None and not (getattr(module, "is_causal", True) if causal is None else causal):
        return Mask(torch.ones(key.shape[0], key.shape[2], dtype=torch.bool), (BOTH_WAYS,))
    raise ValueError(
        f"kvattn needs a 2D attention_mask or none, and {type(module).__name__} got {type(given).__name__}: "
        "a mask that the caller or the model made itself"
    )


@functools.cache
def _backend(spec: AttentionSpec, page_size: int, device: torch.device) -> AttentionBackend:
    return AttentionBackend.unbound(spec, page_size=page_size, device=device)


class _NoGradient(torch.autograd.Function):
    """Lets a model run outside `torch.no_grad`, without letting it train on gradients that skip attention."""

    @staticmethod
    def forward(context: Any, out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return out.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError('kvattn computes no gradients: call model.set_attn_implementation("sdpa") to train')
