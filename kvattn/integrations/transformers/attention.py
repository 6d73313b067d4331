"""The function that transformers calls for each attention layer. It has already rotated the queries and keys."""

import functools
from typing import Any

import torch

from kvattn import AttentionBackend, AttentionSpec
from kvattn.integrations.transformers import prompt
from kvattn.integrations.transformers.cache import PagedLayer, Shared
from kvattn.integrations.transformers.mask import Mask

# Tensors that a model passes down to every layer, and that eager attention does not read either.
_BYSTANDERS = {"position_ids", "cache_position", "token_type_ids", "mm_token_type_ids", "labels", "logits_to_keep"}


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
    """`query`, `key` and `value` are `[batch, heads, new, dim]`, and the result is `[batch, new, heads, dim]`."""
    if not isinstance(attention_mask, Mask):
        raise ValueError(
            f"kvattn needs a 2D attention_mask or none, and this layer got {type(attention_mask).__name__}"
        )
    unserved = [name for name, given in others.items() if isinstance(given, torch.Tensor) and name not in _BYSTANDERS]
    unserved += ["dropout"] * bool(dropout) + ["output_attentions"] * bool(others.get("output_attentions"))
    if unserved:
        raise ValueError(f"kvattn cannot serve attention with {', '.join(unserved)}")

    batch, heads, new, _ = query.shape
    window = sliding_window if sliding_window in attention_mask.windows else attention_mask.windows[0]
    layer = _layer_of(key, value, attention_mask)
    table = layer.shared.table
    spec = AttentionSpec(
        heads,
        key.shape[1],
        key.shape[3],
        value.dtype,  # under autocast, rotary leaves queries and keys in float32
        value_dim=value.shape[3],
        scale=scaling,
        window=window,
        soft_cap=softcap,
        summary=layer.shared.summary if window is None else None,
    )
    backend = _backend(spec, table.page_size, query.device)
    # In a step of several columns, a row has one new token only because the rest are padding.
    plan, tokens = table.step(backend, attention_mask.real, new, dense=new > 1 or prompt.READING.get())
    cache = layer.pages(spec, query.device)

    def rows(padded: torch.Tensor) -> torch.Tensor:
        return padded.detach().transpose(1, 2).flatten(0, 1)[tokens].to(spec.dtype)

    if layer.stored:  # by an earlier layer, whose cache this one shares
        out = backend.attend(0, rows(query), plan, sinks=s_aux, cache=cache)
    else:
        cache.copy_pages(*table.copies)
        out = backend.forward(0, rows(query), rows(key), rows(value), plan, sinks=s_aux, cache=cache)
        layer.stored = True
    if isinstance(tokens, torch.Tensor):
        out = out.new_zeros(batch * new, *out.shape[1:]).index_copy_(0, tokens, out)
    out = out.unflatten(0, (batch, new))
    return _NoGradient.apply(out, query, key, value) if torch.is_grad_enabled() else out, None


@functools.cache
def _backend(spec: AttentionSpec, page_size: int, device: torch.device) -> AttentionBackend:
    return AttentionBackend.unbound(spec, page_size=page_size, device=device)


def _layer_of(key: torch.Tensor, value: torch.Tensor, mask: Mask) -> PagedLayer:
    """The cache layer that these came from. Without a cache, one that lasts as long as they do."""
    if "_kvattn" in vars(key) and vars(key)["_kvattn"] is vars(value).get("_kvattn"):
        return vars(key)["_kvattn"]
    if key.shape[2] != mask.real.shape[1]:
        raise ValueError("kvattn cannot serve this model, whose keys and values do not come straight from its cache")
    layer = PagedLayer(Shared(None))
    layer.stored = False
    vars(key)["_kvattn"] = vars(value)["_kvattn"] = layer  # for later layers that share these keys
    return layer


class _NoGradient(torch.autograd.Function):
    """Lets a model run outside `torch.no_grad`, without letting it train on gradients that skip attention."""

    @staticmethod
    def forward(context: Any, out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return out.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError('kvattn computes no gradients: call model.set_attn_implementation("sdpa") to train')
