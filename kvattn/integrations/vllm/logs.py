"""What an operator reads in vLLM's log."""

import functools
import logging

from kvattn import AttentionBackend
from kvattn.integrations.savings import Savings

_log = logging.getLogger("vllm.kvattn")


def announce(backend: AttentionBackend, layers: int) -> None:
    _log.info("kvattn serves %d layers of %s\n%s", layers, backend.spec, backend.explain())
    for provider, reason in backend._passed_over.items():
        if not reason.endswith("asked for by name"):
            _fall_back(provider, reason)


@functools.cache
def _fall_back(provider: str, reason: str) -> None:
    _log.warning("kvattn is using a slower kernel than its %s one: %s", provider, reason)


@functools.cache
def savings(sparse: bool) -> Savings:
    """A worker has one periodic line for its layers with summaries, and one for the rest."""
    return Savings(_log)
