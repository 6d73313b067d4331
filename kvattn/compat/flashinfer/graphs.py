"""A wrapper's CUDA-graph mode: every plan goes to the same addresses, and must suit what was captured."""

from collections.abc import Hashable

import torch

from kvattn.common import checks
from kvattn.ops import arguments
from kvattn.planning.step import Lengths, Limits

Tensor = torch.Tensor
Buffers = dict[str, tuple[str, Tensor | None]]  # for each role: the argument's name, and the caller's tensor


class GraphBuffers:
    """The caller's buffers, filled at each plan as FlashInfer fills them, and some of our own."""

    def __init__(self, given: Buffers, device: torch.device, max_rows: int | None) -> None:
        self._names = {role: name for role, (name, _) in given.items()}
        self._buffers: dict[str, Tensor] = {}
        for role, (name, buffer) in given.items():
            if buffer is not None:
                arguments.rows(name, buffer, ("entries",), (torch.uint8 if role == "mask" else torch.int32,), device)
                self._buffers[role] = buffer
            elif role not in ("mask", "mask_indptr"):
                raise ValueError(f"use_cuda_graph needs {name}, got None")
        self._requests = checks.integer("the number of requests", len(self._buffers["kv_indptr"]) - 1)
        self._buffers["lengths"] = torch.empty(3 * self._requests + 1, dtype=torch.int32, device=device)
        self._max_rows = None if max_rows is None else checks.integer("max_total_num_rows", max_rows, 0)
        self.limits: Limits | None = None  # fixed by the first plan
        self._captured: Hashable | None = None
        self._capacity = checks.MAX_PAGES

    @property
    def pages(self) -> Tensor:
        return self._buffers["pages"]

    def keeps(self, role: str) -> bool:
        return role in self._buffers

    def admit(self, lengths: Lengths, uniform_q_len: int | None, settings: Hashable, needed: int) -> Limits:
        """Raise unless a graph that was captured earlier can replay this plan."""
        tokens, longest = int(lengths.query_start[-1]), int(lengths.q_lens.max(initial=0))
        if len(lengths.q_lens) != self._requests:
            raise ValueError(f"under use_cuda_graph a plan has {self._requests} requests, got {len(lengths.q_lens)}")
        rows = max(tokens if self._max_rows is None else self._max_rows, 1)
        limits = self.limits or Limits(self._requests, rows, checks.MAX_CONTEXT, uniform_q_len or rows)
        if tokens > limits.tokens or longest > limits.query_len:
            raise ValueError(
                f"under use_cuda_graph this wrapper takes {limits.tokens} rows, and {limits.query_len} in a request, "
                f"got {tokens} and {longest}: make the first plan the largest"
            )
        if self._captured not in (None, settings):
            raise ValueError(f"a CUDA graph was captured with {self._captured}, and cannot serve {settings}")
        if needed > self._capacity:
            raise ValueError(f"a CUDA graph was captured with {self._capacity} keys or pages, got a plan for {needed}")
        return limits

    def check_room(self, tensors: dict[str, Tensor]) -> None:
        if "mask" in tensors and "mask" not in self._buffers:
            raise ValueError("a custom mask under use_cuda_graph needs custom_mask_buf, got None")
        for role, name in self._names.items():
            if role in tensors and role in self._buffers and len(tensors[role]) > len(self._buffers[role]):
                raise ValueError(f"{name} must have {len(tensors[role])} entries, got {len(self._buffers[role])}")

    def hold(self, limits: Limits, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Copy each tensor into the buffer for its role, and return the buffers."""
        self.limits = limits
        if "mask_rows" in tensors and "mask_rows" not in self._buffers:
            self._buffers["mask_rows"] = tensors["mask_rows"].new_zeros(limits.tokens)
        for role in tensors.keys() & self._buffers.keys():
            self._buffers[role][: len(tensors[role])] = tensors[role]
        return {role: self._buffers[role] for role in tensors.keys() & self._buffers.keys()}

    def note_capture(self, settings: Hashable, capacity: int) -> None:
        self._captured, self._capacity = settings, min(self._capacity, capacity)
