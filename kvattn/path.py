"""Decoding with PaTH (arXiv 2505.16381) as the position encoding, over a paged cache.

Each token brings `w` and `beta`, and turns every earlier key: `k <- k - beta (k . w) w`. Rewriting the cache so at
every step would pile up rounding errors, and no page could be shared. So keys are frozen in segments: first the
prompt, then each page of new tokens as it fills. A segment keeps a float32 frame, the identity turned by every token
since, and the query is taken into that frame. The backend attends to each segment as a request of its own, and
the results are merged. Only the page being filled is rewritten, from float32 copies of its keys.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from kvattn.backend import AttentionBackend
from kvattn.cache.allocator import PageAllocator
from kvattn.common import checks
from kvattn.metadata import AttentionMetadata, Matrix
from kvattn.ops import prepare_k_cache_fn
from kvattn.spec import AttentionSpec
from kvattn.states import merge_states

__all__ = ["PathDecoder"]

Tensor = torch.Tensor

_CHUNK = 64
_DEEPEST_FADE = -6e4  # within float16, and far below where a key has any weight


@dataclass(frozen=True)
class _Decoding:
    """Its tensors are float32 and are never changed in place, so a fork can share them."""

    prompt_len: int
    decoded: int
    frames: Tensor  # [segments, kv_heads, dim, dim]: row c is where the unit key c has been turned to
    frame_fades: Tensor  # [segments, q_heads]: the sum of the log-gates since each segment was frozen
    open_keys: Tensor  # [page_size, kv_heads, dim]: those of the page being filled
    open_fades: Tensor  # [page_size, q_heads]: the sum of the log-gates since each of them


class PathDecoder:
    """One PaTH attention layer's cache: `add` each request's prompt, then `decode` a token at a time.

    `spec` gives the heads, sizes, dtype and scale. With `gated`, every token also brings `g`, the log of a forget
    gate for each query head, and a key's logit gains the sum of the later tokens' before it is scaled.
    A request is named by any hashable value. A call that raises `ValueError`, `TypeError` or `OutOfPagesError`
    changes nothing.
    """

    def __init__(
        self,
        spec: AttentionSpec,
        *,
        num_pages: int,
        page_size: int = 128,
        device: torch.device | str,
        gated: bool = False,
        provider: str = "auto",
    ) -> None:
        _check_spec(spec)
        checks.instance("gated", gated, bool)
        self.spec, self.gated = spec, gated
        # A key's fade rides in extra channels, two for each query head, which that head's query picks out.
        width = spec.head_dim + (-(-2 * spec.num_q_heads // spec.num_kv_heads // 16) * 16 if gated else 0)
        checks.integer("head_dim, with its channels for the gates,", width, 1, checks.MAX_HEAD_DIM)
        stored = replace(spec, head_dim=width, scale=float(spec.scale))
        self._backend = AttentionBackend(
            stored, num_layers=1, num_pages=num_pages, page_size=page_size, device=device, provider=provider
        )
        self._cache, self.device = self._backend.cache, self._backend.device
        self._pages = PageAllocator(self._cache)
        self._requests: dict[Hashable, _Decoding] = {}

    @torch.no_grad()
    def add(self, request: Hashable, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor | None = None) -> None:
        """Admit a request, and store its prompt in pages that never change.

        `k`, `v` and `w` are `[tokens, kv_heads, dim]`, `beta` is `[tokens, kv_heads]` and `g` is `[tokens, q_heads]`.
        """
        self._check_new("request", request)
        gates, spec, size = self._check_tokens("tokens", k, v, w, beta, g), self.spec, self._cache.page_size
        keys = _turned_to_the_end(k.double(), w.double(), beta.double())
        fades = pad(gates[1:].flip(0).cumsum(0).flip(0), (0, 0, 0, 1))[: len(k)]
        self._pages.grow({request: -(-len(k) // size) * size})  # whole pages, so that no later token shares one
        slots = torch.tensor(self._pages.pages(request), dtype=torch.int64)[:, None] * size + torch.arange(size)
        self._backend.write(0, self._stored_keys(keys, fades), v, slot_mapping=slots.flatten()[: len(k)])
        open_keys, open_fades = keys.new_zeros(size, *k.shape[1:]), keys.new_zeros(size, spec.num_q_heads)
        self._requests[request] = _Decoding(len(k), 0, *self._new_frame(), open_keys, open_fades)

    @torch.no_grad()
    def decode(
        self,
        requests: Sequence[Hashable],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        w: Tensor,
        beta: Tensor,
        g: Tensor | None = None,
    ) -> Tensor:
        """Store one new token for each request, and return its attention, `[requests, q_heads, value_dim]`.

        `q` is `[requests, q_heads, head_dim]`. The others are as for `add`, with one row for each request.
        """
        spec, size = self.spec, self._cache.page_size
        if isinstance(requests, (str, bytes)) or len(set(requests)) != len(requests):
            raise ValueError(f"requests must be a list of different requests, got {requests!r}")
        states = [self._find(request) for request in requests]
        checks.tensor("q", q, (len(states), spec.num_q_heads, spec.head_dim), (spec.dtype,), self.device)
        gates = self._check_tokens(len(states), k, v, w, beta, g)[:, None]
        if not states:
            return q.new_empty(0, spec.num_q_heads, spec.value_dim)
        segments = len(states) * (max(len(state.frames) for state in states) + 1)
        checks.integer("requests times segments (use larger pages)", segments, 1, checks.MAX_REQUESTS)
        tables: Any = self._pages.grow(dict.fromkeys(requests, 1)).block_table

        w, beta = w.float()[:, None], beta.float()[:, None]
        frames = _turn(pad_sequence([state.frames for state in states], True), w[..., None, :], beta[..., None])
        frame_fades = pad_sequence([state.frame_fades for state in states], True) + gates
        open_keys = _turn(torch.stack([state.open_keys for state in states]), w, beta)
        open_fades = torch.stack([state.open_fades for state in states]) + gates
        places = [(index, table[-1], states[index].decoded % size) for index, table in enumerate(tables)]
        index, page, row = torch.tensor(places).to(self.device, non_blocking=True).unbind(1)
        open_keys[index, row], open_fades[index, row] = k.float(), gates.new_zeros(())
        self._cache.key(0)[page], self._cache.value(0)[page, row] = self._stored_keys(open_keys, open_fades), v

        out = self._attend(q, frames, frame_fades, self._segments(states, tables, frames.shape[1]))
        for request, state, *tensors in zip(requests, states, frames, frame_fades, open_keys, open_fades, strict=True):
            frozen = [x[: len(state.frames)] for x in tensors[:2]]
            if (state.decoded + 1) % size == 0:
                frozen = [torch.cat(pair) for pair in zip(frozen, self._new_frame(), strict=True)]
            self._requests[request] = _Decoding(state.prompt_len, state.decoded + 1, *frozen, *tensors[2:])
        return out

    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Admit `child` with all of `parent`'s tokens. They go on sharing every frozen page."""
        state = self._find(parent)
        self._check_new("child", child)
        self._pages.fork(parent, child)
        self._requests[child] = state

    def release(self, request: Hashable) -> None:
        """Forget the request. Pages that no other request shares become free."""
        self._pages.release(request)
        del self._requests[request]

    def _attend(self, q: Tensor, frames: Tensor, fades: Tensor, segments: AttentionMetadata) -> Tensor:
        """`frames` and `fades` are for each request's frozen segments. The open one follows them, and needs neither."""
        spec, grouped = self.spec, q.float().unflatten(1, (self.spec.num_kv_heads, -1))[:, None]
        with torch.autocast(self.device.type, enabled=False):
            queries = torch.cat([grouped @ frames.mT, grouped], 1)  # [requests, segments, kv_heads, group, dim]
        if self.gated:
            picks = torch.eye(grouped.shape[3], device=self.device).repeat(1, 2)
            queries = torch.cat([queries, picks.expand(*queries.shape[:3], -1, -1)], -1)
        queries = self._widened(queries).flatten(2, 3).flatten(0, 1)
        result = self._backend.attend(0, queries, self._backend.plan(segments), return_lse=True)
        outs, lses = (x.unflatten(0, (len(q), -1)).transpose(0, 1) for x in result)
        return merge_states(outs, lses + spec.scale * pad(fades, (0, 0, 0, 1)).transpose(0, 1))[0]

    def _segments(self, states: list[_Decoding], tables: Matrix, most: int) -> AttentionMetadata:
        """For each request: its prompt, its full pages, empty segments up to `most` in all, and its open page."""
        size, lens, rows = self._cache.page_size, [], []
        for state, table in zip(states, tables, strict=True):
            first, empty = -(-state.prompt_len // size), most - len(state.frames)
            lens += [state.prompt_len, *[size] * (len(state.frames) - 1), *[0] * empty, state.decoded % size + 1]
            rows += [table[:first], *([page] for page in table[first:-1]), *[[]] * empty, table[-1:]]
        return AttentionMetadata(range(len(lens) + 1), lens, rows)

    def _stored_keys(self, keys: Tensor, fades: Tensor) -> Tensor:
        """A fade is split in two, since a logit needs more bits than the cache's dtype has."""
        if self.gated:
            fades = fades.clamp(min=_DEEPEST_FADE).unflatten(-1, (self.spec.num_kv_heads, -1))
            rounded = fades.to(self.spec.dtype).float()
            keys = torch.cat([keys, rounded, fades - rounded], -1)
        return self._widened(keys)

    def _widened(self, rows: Tensor) -> Tensor:
        return pad(rows.to(self.spec.dtype), (0, self._backend.spec.head_dim - rows.shape[-1]))

    def _new_frame(self) -> tuple[Tensor, Tensor]:
        identity = torch.eye(self.spec.head_dim, dtype=torch.float32, device=self.device)
        return identity.expand(1, self.spec.num_kv_heads, -1, -1), identity.new_zeros(1, self.spec.num_q_heads)

    def _check_tokens(
        self, tokens: int | str, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor | None
    ) -> Tensor:
        """Returns the log-gates in float32: zeros if there are none."""
        spec = self.spec
        checks.tensor("k", k, (tokens, spec.num_kv_heads, spec.head_dim), (spec.dtype,), self.device)
        checks.tensor("v", v, (*k.shape[:2], spec.value_dim), (spec.dtype,), self.device)
        checks.dense("v", v)
        checks.tensor("w", w, k.shape, checks.FLOATS, self.device)
        checks.tensor("beta", beta, k.shape[:2], checks.FLOATS, self.device)
        if (g is not None) != self.gated:
            raise ValueError(f"g must be {'a tensor' if self.gated else 'None'}, since gated is {self.gated}")
        if g is None:
            return k.new_zeros(len(k), spec.num_q_heads, dtype=torch.float32)
        checks.tensor("g", g, (len(k), spec.num_q_heads), checks.FLOATS, self.device)
        return g.float()

    def _check_new(self, name: str, request: Hashable) -> None:
        if request in self._requests:
            raise ValueError(f"{name} must be a new request, got {request!r}, which exists")

    def _find(self, request: Hashable) -> _Decoding:
        if request not in self._requests:
            raise ValueError(f"request must be one that was added, got {request!r}")
        return self._requests[request]


def _check_spec(spec: AttentionSpec) -> None:
    checks.instance("spec", spec, AttentionSpec)
    sizes = (spec.num_q_heads, spec.num_kv_heads, spec.head_dim)
    plain = AttentionSpec(*sizes, spec.dtype, value_dim=spec.value_dim, scale=spec.scale)
    for name, value in vars(spec).items():
        if value != getattr(plain, name):
            raise ValueError(f"PaTH decoding needs spec.{name} to be {getattr(plain, name)}, got {value}")


def _turn(rows: Tensor, w: Tensor, beta: Tensor) -> Tensor:
    """With no matrix product, which torch's settings could round to TF32 at every step."""
    return rows.addcmul((rows * w).sum(-1, keepdim=True) * beta[..., None], w, value=-1)


def _turned_to_the_end(k: Tensor, w: Tensor, beta: Tensor) -> Tensor:
    """Each key of a prompt in float32, turned by every token after it: those in its own chunk, then the later chunks.

    The inputs are float64, which neither autocast nor TF32 rounds. An error in a chunk would reach every earlier key.
    """
    tokens = len(k)
    k, w, scaled = (
        pad(x, (0, 0, 0, 0, 0, -tokens % _CHUNK)).unflatten(0, (-(-tokens // _CHUNK), _CHUNK)).transpose(1, 2)
        for x in (k, w, beta[..., None] * w)
    )
    # A chunk's transforms multiply out to `I - w2.T @ w`. Solving for each key alone drops the tokens up to its own.
    sides = torch.cat([scaled, (scaled @ k.mT).tril(-1)], -1)
    solved = torch.linalg.solve_triangular((scaled @ w.mT).tril(-1), sides, upper=False, unitriangular=True)
    w2, shares = solved.split([w.shape[-1], _CHUNK], -1)
    k, w, w2 = (x.transpose(1, 2).flatten(0, 1)[None].float().contiguous() for x in (k - shares.mT @ w, w, w2))
    carried = prepare_k_cache_fn(k, w, w2, None, _CHUNK, use_cache=True)
    assert carried is not None
    return carried[0, :tokens]
