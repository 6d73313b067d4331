"""What summary decode needs beside SGLang's pool: memory for the summaries, and a look at what they miss."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from kvattn import AttentionBackend, PagedKVCache, Plan

# By pool and layer, since SGLang may make several backends over one pool.
_MEMORY: WeakKeyDictionary[Any, dict[int, torch.Tensor]] = WeakKeyDictionary()


def memory(pool: Any, layer_id: int, backend: AttentionBackend) -> torch.Tensor | None:
    if backend.spec.summary is None:
        return None
    layers = _MEMORY.setdefault(pool, {})
    if layer_id not in layers:
        pages = len(pool.layer_router.layer(layer_id).key()) // backend.page_size
        shape = pages, backend.spec.summary_bytes(backend.page_size)
        try:
            layers[layer_id] = torch.zeros(shape, dtype=torch.uint8, device=backend.device)
        except torch.OutOfMemoryError as error:
            raise ValueError(
                "kvattn's summaries do not fit beside the KV cache: lower --mem-fraction-static"
            ) from error
    return layers[layer_id]


class Probe:
    """Keeps one layer's latest queries, so that it can be asked afterwards what their step missed.

    No Python runs inside a graph's replay, and asking there would cost every step.
    """

    def __init__(self, backend: AttentionBackend, cache: Callable[[], PagedKVCache], max_tokens: int) -> None:
        spec, self._backend, self._cache, self.max_tokens = backend.spec, backend, cache, max_tokens
        self._queries = torch.zeros(
            max_tokens, spec.num_q_heads, spec.head_dim, dtype=spec.dtype, device=backend.device
        )
        self._step: tuple[Plan, int] | None = None

    def planned(self, plan: Plan, tokens: int) -> None:
        """`tokens` is 0 for a step that is not to be asked about."""
        self._step = (plan, tokens) if 0 < tokens <= self.max_tokens else None

    def keep(self, q: torch.Tensor) -> None:
        self._queries[: len(q)] = q[: self.max_tokens]

    def missed(self) -> torch.Tensor | None:
        """Of the step that has just run, if it held no prompt. Call it before the next is planned."""
        if self._step is None:
            return None
        (plan, tokens), self._step = self._step, None
        q = self._queries[:tokens]
        return self._backend.summary_decode(0, q, plan, return_selection=True, cache=self._cache())[-1]
