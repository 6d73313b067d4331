"""A small serving engine: continuous batching, chunked prefill, shared prompts, preemption, and CUDA graphs."""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

import torch
from llama import Llama

from kvattn import AttentionBackend, AttentionMetadata, OutOfPagesError, PageAllocator, Plan


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    answer: list[int] = field(default_factory=list)
    done: bool = False


class DecodeGraphs:
    """One graph for each power-of-two batch size. They all read the same static plan."""

    def __init__(self, model: Llama, backend: AttentionBackend, max_batch: int, max_len: int) -> None:
        sizes = [1 << power for power in range((max_batch - 1).bit_length() + 1)]
        self.backend = backend
        self.plan = backend.static_plan(sizes[-1], sizes[-1], max_len, max_query_len=1)
        self.tokens = torch.zeros(sizes[-1], dtype=torch.int64, device=backend.device)
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(sizes):  # the plan is still empty, so every row is padding and nothing is stored
            model.lm_head(model(self.tokens[:size], backend, self.plan))
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
                self.graphs[size] = graph, model.lm_head(model(self.tokens[:size], backend, self.plan))

    def run(self, tokens: torch.Tensor, metadata: AttentionMetadata) -> torch.Tensor:
        self.backend.plan(metadata, out=self.plan)
        self.tokens[: len(tokens)] = tokens
        graph, logits = self.graphs[1 << (len(tokens) - 1).bit_length()]
        graph.replay()
        return logits[: len(tokens)]


class Engine:
    def __init__(self, model: Llama, backend: AttentionBackend, *, max_batch: int, chunk: int, graphs: bool) -> None:
        """A step takes at most `max_batch` requests and `chunk` new tokens."""
        self.model, self.backend, self.max_batch, self.chunk = model, backend, max_batch, chunk
        self.allocator = PageAllocator(backend.cache)
        self.capacity = backend.cache.num_pages * backend.page_size
        self.graphs = DecodeGraphs(model, backend, max_batch, self.capacity) if graphs else None
        self.keys_needed = self.keys_read = 0  # as in `PlanStats`, over all steps so far

    def generate(self, requests: list[Request], temperature: float, stop: Collection[int]) -> Iterator[list[Request]]:
        """Answer the requests. After each step, yield those that gained a token."""
        waiting, running = deque(requests), list[Request]()
        while waiting or running:
            new, metadata = self._schedule(waiting, running)
            logits, plan = self._forward(new, metadata)
            if temperature:  # the best logit is taken out first, so that a tiny temperature cannot overflow
                weights = ((logits - logits.amax(-1, keepdim=True)).float() / max(temperature, 1e-30)).softmax(-1)
                picks = torch.multinomial(weights, 1)[:, 0].tolist()
            else:
                picks = logits.argmax(-1).tolist()
            stats = plan.stats()  # this waits for the device, as taking the picks just did
            self.keys_needed, self.keys_read = self.keys_needed + stats.keys_needed, self.keys_read + stats.keys_read
            advanced = [(request, pick) for request, pick in zip(new, picks, strict=True) if not self._unseen(request)]
            for request, pick in advanced:
                request.answer.append(pick)
                request.done = pick in stop or len(request.answer) == request.max_new_tokens
                if request.done:
                    running.remove(request)
                    self.allocator.release(request)
            yield [request for request, _ in advanced]

    def _cached(self, request: Request) -> int:
        return self.allocator.length(request) if request in self.allocator else 0

    def _unseen(self, request: Request) -> list[int]:
        """The request's tokens that are not in the cache."""
        cached = self._cached(request)
        return request.prompt[cached:] + request.answer[max(cached - len(request.prompt), 0) :]

    def _admit(self, request: Request, running: list[Request]) -> bool:
        """Whether the request can start now. If a running one has the same prompt, it starts as a fork of that."""
        twin = next((other for other in running if other.prompt == request.prompt), None)
        shared = len(request.prompt) - 1 if twin else 0  # it needs logits of its own, so it runs the last token again
        if twin and self._cached(twin) < shared:
            return False
        needed = sum(len(self._unseen(each)) + self.backend.page_size for each in (*running, request)) - shared
        if running and needed > self.allocator.num_free_pages * self.backend.page_size:
            return False
        if shared:
            self.allocator.fork(twin, request)
            self.allocator.roll_back(request, self._cached(request) - shared)
        return True

    def _schedule(
        self, waiting: deque[Request], running: list[Request]
    ) -> tuple[dict[Request, list[int]], AttentionMetadata]:
        """Fill a step, oldest request first. If pages run out, the youngest gives up its own and waits."""
        while waiting and len(running) < self.max_batch and self._admit(waiting[0], running):
            running.append(waiting.popleft())
        while True:
            new, room = {}, self.chunk
            for request in running:
                if room:
                    new[request] = self._unseen(request)[:room]
                    room -= len(new[request])
            try:
                # A prompt's chunk can be one token long, and summary decode must not take it for a decode.
                prompting = [not request.answer or len(self._unseen(request)) > 1 for request in new]
                metadata = self.allocator.grow({request: len(tokens) for request, tokens in new.items()})
                return new, replace(metadata, force_dense=prompting)
            except OutOfPagesError:
                if len(running) == 1:
                    raise OutOfPagesError(
                        f"the cache is full: one request outgrew its {self.capacity} tokens"
                    ) from None
                waiting.appendleft(running.pop())
                if waiting[0] in self.allocator:
                    self.allocator.release(waiting[0])

    def _forward(self, new: dict[Request, list[int]], metadata: AttentionMetadata) -> tuple[torch.Tensor, Plan]:
        """The logits after each request's last new token, and the plan that gave them."""
        tokens = torch.tensor([token for tokens in new.values() for token in tokens], device=self.backend.device)
        if self.graphs and len(tokens) == len(new):
            return self.graphs.run(tokens, metadata), self.graphs.plan
        hidden = self.model(tokens, self.backend, plan := self.backend.plan(metadata))
        return self.model.lm_head(hidden[[end - 1 for end in metadata.query_start[1:]]]), plan
