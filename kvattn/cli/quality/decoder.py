"""Runs a transformers model: a prompt densely, and then one real decode step on kvattn for each token.

A cache on kvattn is tied to its budget. So the model's own attention fills one, and each budget takes over a copy.
"""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvattn.cli.quality.settings import EXACT, LayerShape, Setting, as_stored
from kvattn.integrations.transformers import enable

_CHUNK = 1024  # of a prompt: eager attention's memory is this times the context


class Prompt(NamedTuple):
    cache: Any
    length: int


class Decoder:
    """Raises `ValueError` at once for a model that `enable` refuses, or that cannot take these settings."""

    def __init__(self, model: Any, settings: list[Setting]) -> None:
        self._model, self._shapes = model, dict[int, LayerShape]()
        config = model.config.get_text_config()
        parts = [key for key in model.config.sub_configs if getattr(model.config, key) is config]
        # SDPA would leave out a soft cap.
        own = "eager" if getattr(config, "attn_logit_softcapping", None) else config._attn_implementation
        self._own_attention = dict.fromkeys(parts or [""], own)
        takes = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in takes else "past_key_values"  # by the release of transformers
        self._options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in takes else {})
        self._takes_positions, self._chunks = "position_ids" in takes, False

        enable(model)
        cache, _ = prompt = self.prefill([0, 0], EXACT.format)
        if not self._shapes or not isinstance(cache, DynamicCache):
            raise ValueError(
                f"{type(model).__name__} does not keep its keys and values in a DynamicCache that it returns"
            )
        # Some recurrent layers start again from nothing in any step of several tokens.
        self._chunks = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
        self.layers = [
            shape._replace(window=getattr(cache.layers[index], "sliding_window", None))
            for index, shape in self._shapes.items()
        ]
        for layer, setting in product(self.layers, settings):
            try:
                layer.spec(setting.format)
            except ValueError as error:
                raise ValueError(f"leave {setting.format} out of --formats for this model: {error}") from None
        if settings[-1].budget and all(layer.window for layer in self.layers):
            raise ValueError(
                "every layer has a sliding window, so none can use summary decode: give --budgets with no value"
            )
        self.decode(prompt, [0], settings[-1])

    def prefill(self, ids: list[int], format: str) -> Prompt:
        self._model.set_attn_implementation(self._own_attention)
        cache, chunk = None, _CHUNK if self._chunks else len(ids)
        with self._storing(format):
            for begin in range(0, len(ids), chunk):
                cache = getattr(self._step(ids[begin : begin + chunk], begin, cache), self._cache_name, None)
        return Prompt(cache, len(ids))

    def decode(self, prompt: Prompt, ids: list[int], setting: Setting) -> torch.Tensor:
        """Log-probabilities after each token, `[tokens, vocabulary]`. The prompt's cache is left as it is."""
        enable(self._model, setting.summary)
        cache = copy.deepcopy(prompt.cache)
        with self._storing(setting.format):
            logits = [self._step([token], at, cache).logits[0, -1] for at, token in enumerate(ids, prompt.length)]
        return torch.stack(logits).float().log_softmax(-1)

    @torch.no_grad()
    def _step(self, ids: list[int], cached: int, cache: Any) -> Any:
        tokens, positions = torch.tensor([[ids], [range(cached, cached + len(ids))]], device=self._model.device)
        given = {self._cache_name: cache} | ({"position_ids": positions} if self._takes_positions else {})
        return self._model(input_ids=tokens, **given, **self._options)

    @contextmanager
    def _storing(self, format: str) -> Iterator[None]:
        """Round all that goes into a cache as the format would. A model makes its own, of a class that it chooses."""
        update = Cache.update

        def rounding(cache: Any, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **named: Any) -> Any:
            k, v = key_states, value_states
            self._shapes[layer_idx] = LayerShape(k.shape[1], k.shape[3], v.shape[3], v.dtype)
            return update(cache, *as_stored(format, k, v), layer_idx, *args, **named)

        with mock.patch.object(Cache, "update", rounding):
            yield
