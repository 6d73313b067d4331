"""Tells a prompt's chunk of one token from a decode. They look alike to a layer, and only `generate` knows."""

import functools
from contextvars import ContextVar
from typing import Any

from transformers import PreTrainedModel

READING: ContextVar[bool] = ContextVar("kvattn is reading a prompt", default=False)


def watch(model: PreTrainedModel) -> None:
    """Set `READING` while this model's `generate` prefills. Unlike a closure, a partial follows a deep copy."""
    model._prefill = functools.partial(_prefill, model)


def _prefill(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    token = READING.set(True)
    try:
        return type(model)._prefill(model, *args, **kwargs)
    finally:
        READING.reset(token)
