"""The function that transformers calls for each attention layer. It has already rotated the queries and keys."""

import functools
import math
from typing import Any

import torch

from kvattn import AttentionBackend, AttentionSpec
from kvattn.integrations.transformers import hooks, prompt
from kvattn.integrations.transformers.cache import Enabled, PagedLayer, Shared, Update
from kvattn.integrations.transformers.mask import Mask
from kvattn.integrations.transformers.stand_in import StandIn, resolve

# Tensors that a model passes down to every layer, and that eager attention does not read either.
_BYSTANDERS = {"position_ids", "cache_position", "token_type_ids", "mm_token_type_ids", "labels", "logits_to_keep"}
_MEANINGS = {
    "indices": "keys that an indexer picks",
    "block_indices": "keys that an indexer picks",
    "position_bias": "a bias on its scores",
}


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
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """`query`, `key` and `value` are `[batch, heads, columns, dim]`, and the result is `[batch, new, heads, dim]`."""
    unserved = [name for name, given in others.items() if isinstance(given, torch.Tensor) and name not in _BYSTANDERS]
    unserved += ["dropout"] * bool(dropout) + ["output_attentions"] * bool(others.get("output_attentions"))
    if unserved:
        raise ValueError(f"kvattn cannot serve attention with {_MEANINGS.get(unserved[0], ', '.join(unserved))}")
    mask, options = _mask_of(attention_mask, module, key, others.get("is_causal")), hooks.options_of(module)
    window = sliding_window if sliding_window in mask.windows else mask.windows[0]

    if update := _update_in_pages(key, value, mask, window):
        layer, real, (key, value) = update.layer, mask.real, update.new
        stores = layer.pending is update  # or an earlier layer did, whose cache this one shares
    else:
        key, value = resolve((key, value))
        real = mask.last(key.shape[2])
        options = options if mask.causal and real.shape == mask.real.shape else options._replace(summary=None)
        layer, stores = PagedLayer(_scratch(mask, real.shape[1], options)), True

    batch, heads, new, _ = query.shape
    spec = AttentionSpec(
        heads,
        key.shape[1],
        key.shape[3],
        value.dtype,  # under autocast, rotary leaves queries and keys in float32
        value_dim=value.shape[3],
        kv_format=layer.shared.kv_format,
        scale=scaling,
        causal=mask.causal,
        window=window,
        soft_cap=softcap,
        summary=layer.shared.summary if window is None else None,
    )
    table = layer.shared.table
    backend = _backend(spec, table.page_size, query.device)
    # In a step of several columns, a row has one new token only because the rest are padding.
    plan, tokens = table.step(backend, real, new, dense=new > 1 or prompt.READING.get())
    cache = layer.pages(spec, query.device)

    def rows(padded: torch.Tensor, which: torch.Tensor | slice = tokens) -> torch.Tensor:
        return padded.detach().transpose(1, 2).flatten(0, 1)[which].to(spec.dtype)

    if stores and mask.causal and key.shape[2] == new:
        out = backend.forward(0, rows(query), rows(key), rows(value), plan, sinks=s_aux, cache=cache)
    else:
        if stores:
            slots = table.slots()[:, -key.shape[2] :].flatten()
            backend.write(0, rows(key, slice(None)), rows(value, slice(None)), slot_mapping=slots, cache=cache)
        out = backend.attend(0, rows(query), plan, sinks=s_aux, cache=cache)
    layer.pending = None
    if isinstance(tokens, torch.Tensor):
        out = out.new_zeros(batch * new, *out.shape[1:]).index_copy_(0, tokens, out)
    out = out.unflatten(0, (batch, new))
    return _NoGradient.apply(out, query, key, value) if torch.is_grad_enabled() else out, None


def _mask_of(given: object, module: torch.nn.Module, key: torch.Tensor, causal: bool | None) -> Mask:
    """An image encoder often has no mask, and says in one of two places that it is not causal."""
    if isinstance(given, Mask):
        return given
    if given is None and not (getattr(module, "is_causal", True) if causal is None else causal):
        return Mask(torch.ones(key.shape[0], key.shape[2], dtype=torch.bool), causal=False)
    raise ValueError(
        f"kvattn needs a 2D attention_mask or none, and {type(module).__name__} got {type(given).__name__}: "
        "a mask that the caller or the model made itself"
    )


def _update_in_pages(key: torch.Tensor, value: torch.Tensor, mask: Mask, window: int | None) -> Update | None:
    """The update that these stand in for, if attention over its layer's pages is attention over them."""
    if not (isinstance(key, StandIn) and isinstance(value, StandIn) and (key.part, value.part) == (0, 1)):
        return None
    if (update := key.source) is not value.source or update.made is not None or not update.is_paged:
        return None
    kept = update.layer.sliding_window  # Moshi's window is in its cache alone, which only transformers' layer imitates
    fits = mask.causal and mask.real.shape[1] == update.end and (kept is None or (window or math.inf) <= kept)
    return update if fits else None


def _scratch(mask: Mask, columns: int, options: Enabled) -> Shared:
    """Keys from anywhere else are copied to pages for one call. A step's layers still share a table and a plan."""
    if (columns, options) not in mask.scratch:
        mask.scratch[columns, options] = Shared(*options)
    return mask.scratch[columns, options]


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
