"""What each layer of a transformers model really computes, seen from torch's side, so that any model's code will do.

Attention shows as a product that gives `[..., TOKENS, TOKENS]`, a softmax, and a product with the values. A second
run, with the model's rotary taken out and the first run's scores put back, gives q and k as they were before it.
"""

import contextlib
import re
import sys
from dataclasses import dataclass
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from kvattn import AttentionBackend, AttentionMetadata
from tests.support import families

TOKENS = 13  # no other size in a small model
_SQUARE = ((TOKENS, TOKENS), (TOKENS, TOKENS + 1))  # a sink may take a column


@dataclass
class Observed:
    """One call of a layer's attention. Tensors are `[heads, tokens, dim]`, with shared heads repeated."""

    layer: int
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    latents: torch.Tensor | None = None  # [1, tokens, rank], if k and v were expanded from these
    expansion: torch.Tensor | None = None  # the weight that did so

    def error(self, spec, q_scale=1.0, alibi_slopes=None):
        """How far kvattn's output under `spec` is from the model's, or what is wrong with the spec's shape."""
        if spec.latent != (self.latents is not None):
            return f"its attention is {'not ' * spec.latent}latent"
        q, k, v, to_values = self._absorbed() if spec.latent else (self.q, self.k, self.v, None)
        k, kept = k.unique_consecutive(dim=0, return_counts=True)
        v = v[:: int(kept[0])]
        shape = (len(q), len(k), k.shape[-1], v.shape[-1])
        if shape != (spec.num_q_heads, spec.num_kv_heads, spec.head_dim, spec.value_dim):
            return f"its heads, KV heads, head size and value size are {shape}"
        backend = AttentionBackend(spec, num_layers=1, num_pages=1, device="cpu", provider="torch")
        q, k, v = (x.transpose(0, 1).contiguous() for x in (q / q_scale, k, v))
        plan = backend.plan(AttentionMetadata([0, TOKENS], [TOKENS], [[0]]))
        got = backend.forward(0, q, k, None if spec.latent else v, plan, alibi_slopes=alibi_slopes).transpose(0, 1)
        got = got @ to_values.mT if spec.latent else got
        # A sink only takes a share of each row, and is no part of a spec.
        want = (self.weights / self.weights.sum(-1, keepdim=True)) @ self.v
        error = float((got - want).abs().max() / want.abs().max())
        return None if error < 1e-4 else f"its output is off by {error:.1e}"

    def _absorbed(self):
        """q, k and v over the latents, and what turns each head's output into the model's."""
        by_head = self.expansion.unflatten(0, (len(self.q), -1))
        unrotated = by_head.shape[1] - self.v.shape[-1]
        q = torch.cat([self.q[..., :unrotated] @ by_head[:, :unrotated], self.q[..., unrotated:]], -1)
        return q, torch.cat([self.latents, self.k[:1, :, unrotated:]], -1), self.latents, by_head[:, unrotated:]


class _Watcher(TorchFunctionMode):
    def __init__(self, replay=None):
        super().__init__()
        self.layer, self.calls, self.scores, self.replay = None, [], [], replay
        self.expanded = {}

    def expands(self, linear, inputs):
        self.expanded = {"latents": _by_head(inputs[0]), "expansion": linear.weight}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name, last = getattr(function, "__name__", ""), self.calls[-1] if self.calls else None
        if name in ("matmul", "__matmul__", "bmm", "baddbmm"):
            left, right = map(_by_head, [*args, *(kwargs[key] for key in ("batch1", "batch2") if key in kwargs)][-2:])
            if result.shape[-2:] == (TOKENS, TOKENS):
                self.calls.append(Observed(self.layer, left, right.mT, **self.expanded))
                self.scores.append(result.clone())
                return result if self.replay is None else self.replay[len(self.scores) - 1].clone()
            if last and last.weights is not None and last.v is None and left.shape[-2:] == (TOKENS, TOKENS):
                last.v = right
        elif name == "softmax" and last and last.weights is None and result.shape[-2:] in _SQUARE:
            last.weights = _by_head(result)[..., :TOKENS]
        return result


def _by_head(x):
    return x.reshape(-1, *x.shape[-2:]).float().clone() if x.ndim > 1 else x


def observe(model, unrotated=True):
    """Every call of softmax attention in one pass over `TOKENS` tokens."""
    first = _run(model, _Watcher())
    with _without_rotary(model) if unrotated else contextlib.nullcontext():
        second = _run(model, _Watcher(first.scores))
    return [
        Observed(call.layer, plain.q, plain.k, call.v, call.weights, call.latents, call.expansion)
        for call, plain in zip(first.calls, second.calls, strict=True)
        if call.v is not None
    ]


def _run(model, watcher):
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules(remove_duplicate=False):
            # A block of LongCat's holds two layers' attention.
            if place := re.fullmatch(r"(?:[^.\d][^.]*\.)+(\d+)(?:\.self_attn\.(\d))?", name):
                index = int(place[1]) if place[2] is None else module.layer_idx
                hooks.enter_context(module.register_forward_pre_hook(lambda *_, i=index: setattr(watcher, "layer", i)))
            if name.endswith(".kv_b_proj"):
                hooks.enter_context(module.register_forward_pre_hook(watcher.expands))
        with watcher:
            model(families.tokens(TOKENS), use_cache=False)
    return watcher


@contextlib.contextmanager
def _without_rotary(model):
    def skipping(rotate, skipped):
        def identity(*args, **kwargs):
            result = rotate(*args, **kwargs)
            return args[skipped : skipped + len(result)] if isinstance(result, tuple) else args[skipped]

        return identity

    kinds = {type(module) for module in model.modules()}
    with contextlib.ExitStack() as patches:
        for owner in kinds | {sys.modules[kind.__module__] for kind in kinds}:
            for name in [name for name in vars(owner) if name.startswith("apply_rotary")]:
                # RoFormer's is a static method that takes its table first.
                rotate, method = getattr(owner, name), isinstance(owner, type)
                patch = staticmethod(skipping(rotate, 1)) if method else skipping(rotate, 0)
                patches.enter_context(mock.patch.object(owner, name, patch))
        yield
