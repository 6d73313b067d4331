"""The engines' periodic log line: the share of keys that sharing and summaries saved. It never waits for the device."""

import logging
import time
from typing import Any

import torch

from kvattn.planning.arrays import capturing
from kvattn.planning.plan import Plan

# The words of the totals. Needed and read keys come in pairs, as `Plan._counts` has them.
_SHARED, _SPARSE, _MISSED, _ROWS, _WORDS = slice(0, 2), slice(2, 4), 4, 5, 6


class Savings:
    """Adds up on the device. After each period the totals start for the host, and a later step logs them."""

    def __init__(self, log: logging.Logger, period: float = 10.0) -> None:
        self._log, self._period, self._due = log, period, time.monotonic() + period
        self._totals: torch.Tensor | None = None
        self._arriving: tuple[torch.Tensor, Any] | None = None  # and the event that says when they have
        self._sparse = self._sampled = False  # so far in this period

    @property
    def wants_missed(self) -> bool:
        return self._sparse and not self._sampled

    @torch.inference_mode()
    def add(self, plan: Plan) -> None:
        """Count a step that has just been planned."""
        device, sparse = plan._maker.device, plan._maker.spec.summary is not None
        if not self._log.isEnabledFor(logging.INFO) or capturing(device):
            return
        if self._totals is None:
            self._totals = torch.zeros(_WORDS, dtype=torch.float64, device=device)
        self._sparse |= sparse
        self._totals[_SPARSE if sparse else _SHARED].add_(plan._counts())
        if self._arriving is None and time.monotonic() >= self._due:
            self._send(self._totals)
        if self._arriving and (self._arriving[1] is None or self._arriving[1].query()):
            totals, self._arriving = self._arriving[0].tolist(), None
            if totals[_SHARED][0] or totals[_SPARSE][0]:
                self._log.info("kvattn: %s", _describe(totals))

    @torch.inference_mode()
    def add_missed(self, missed: torch.Tensor) -> None:
        """Sample `summary_decode`'s estimate. A dense row has 0 there, and is not counted."""
        if self._totals is not None and not capturing(missed.device):
            self._totals[_MISSED:].add_(torch.stack([missed.nansum(), (missed > 0).sum()]))
            self._sampled = True

    def _send(self, totals: torch.Tensor) -> None:
        self._sparse = self._sampled = False
        copy, event = totals.to("cpu", non_blocking=True), None
        if totals.is_cuda:
            event = torch.cuda.current_stream(totals.device).record_event()
        self._totals, self._arriving, self._due = None, (copy, event), time.monotonic() + self._period


def _describe(totals: list[float]) -> str:
    sources = ("shared prefixes", totals[_SHARED]), ("summaries", totals[_SPARSE])
    parts = [f"{name} saved {1 - read / needed:.1%} of the keys" for name, (needed, read) in sources if needed]
    if totals[_ROWS]:
        parts.append(f"about {totals[_MISSED] / totals[_ROWS]:.1%} of the sampled attention mass was missed")
    return "; ".join(parts)
