"""Refills a static plan by replaying a CUDA graph, which takes far less of the host's time than `plan` does."""

from collections.abc import Hashable

import torch

from kvattn import AttentionBackend, AttentionMetadata, Plan
from kvattn.common import ranges
from kvattn.planning import arrays


class Refills:
    """For an engine that keeps its metadata at fixed addresses on the device, as its own graphs need.

    A graph refills only the plan's device side. So it is replayed only after a step of the same form, which left the
    host's side as it should be. Nothing else may refill that plan.
    """

    def __init__(self, backend: AttentionBackend, static: Plan) -> None:
        self._backend, self._static = backend, static
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._form: Hashable = None  # of the last step
        self._metadata: AttentionMetadata | None = None

    def plan(self, metadata: AttentionMetadata) -> Plan:
        form = _form(metadata)
        if form == self._form and form in self._graphs and not arrays.capturing(self._backend.device):
            with ranges.named("kvattn.plan"):
                self._graphs[form].replay()
        else:
            self._form = None  # in case this one is refused
            self._backend.plan(metadata, out=self._static)
            self._form, self._metadata = form, metadata
        return self._static

    def record(self) -> None:
        """Make a graph for steps like the last, if there can be one. It waits for the device, so is for start-up."""
        unseen = self._form is not None and self._form not in self._graphs
        if self._metadata and unseen and not arrays.capturing(self._backend.device):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                self._backend.plan(self._metadata, out=self._static)
            self._graphs[self._form] = graph


def _form(metadata: AttentionMetadata) -> Hashable:
    """All that the host sees of a step. None if it has values to read."""
    form: list[Hashable] = []
    for field in vars(metadata).values():
        if isinstance(field, torch.Tensor) and field.is_cuda:
            form.append((field.data_ptr(), field.shape, field.stride(), field.dtype))
        elif field is None or isinstance(field, int):
            form.append(field)
        else:
            return None
    return None if arrays.checking() else tuple(form)
