"""Which request owns which pages."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from kvattn.cache.paged import PagedKVCache
from kvattn.common import checks
from kvattn.metadata import AttentionMetadata


class OutOfPagesError(RuntimeError):
    """The cache has too few free pages. Nothing was changed."""


@dataclass
class _Request:
    pages: list[int] = field(default_factory=list)
    length: int = 0


class PageAllocator:
    """A free list with reference counts. A request is named by any hashable value.

    Pass several caches if a model has several kinds of layer: they then share one block table.
    A call that raises changes nothing.
    """

    def __init__(self, cache: PagedKVCache, *more_caches: PagedKVCache) -> None:
        self._caches = (cache, *more_caches)
        for each in self._caches:
            checks.instance("cache", each, PagedKVCache)
        if len(sizes := {(each.num_pages, each.page_size) for each in self._caches}) > 1:
            raise ValueError(f"the caches must agree on (num_pages, page_size), got {sorted(sizes)}")
        self._page_size = cache.page_size
        self._free = list(reversed(range(cache.num_pages)))
        self._owners = [0] * cache.num_pages
        self._requests: dict[Hashable, _Request] = {}

    def __contains__(self, request: Hashable) -> bool:
        return request in self._requests

    @property
    def num_free_pages(self) -> int:
        return len(self._free)

    def length(self, request: Hashable) -> int:
        """How many tokens the request holds."""
        return self._find(request).length

    def pages(self, request: Hashable) -> list[int]:
        """The request's row of the block table."""
        return list(self._find(request).pages)

    def grow(self, new_tokens: Mapping[Any, int]) -> AttentionMetadata:
        """Make room for each request's new tokens, and return that step's metadata, in the same order.

        An unknown request is admitted. A shared page is copied before anything is appended to it.

        Raises:
            OutOfPagesError: If the whole step does not fit.
        """
        checks.instance("new_tokens", new_tokens, Mapping)
        counts = [checks.integer(f"new_tokens[{name!r}]", count, 0) for name, count in new_tokens.items()]
        states = [self._requests.get(name) or _Request() for name in new_tokens]
        growth = list(zip(states, counts, strict=True))
        copying = self._must_copy([state for state, count in growth if count])
        needed = len(copying) + sum(self._pages_for(state.length + count) - len(state.pages) for state, count in growth)
        if needed > len(self._free):
            raise OutOfPagesError(f"the step needs {needed} more pages, and {len(self._free)} are free")

        if copying:
            for cache in self._caches:
                cache.copy_pages([state.pages[-1] for state in copying], self._free[: -len(copying) - 1 : -1])
        for state in copying:
            self._owners[state.pages[-1]] -= 1
            state.pages[-1] = self._take()
        for state, count in growth:
            state.length += count
            state.pages += [self._take() for _ in range(self._pages_for(state.length) - len(state.pages))]
        self._requests.update(zip(new_tokens, states, strict=True))
        return AttentionMetadata(
            [0, *accumulate(counts)],
            [state.length for state in states],
            [list(state.pages) for state in states],
            max_query_len=max(counts, default=0),
        )

    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Admit `child` with all of `parent`'s tokens. They share pages until one of them grows."""
        state = self._find(parent)
        if child in self._requests:
            raise ValueError(f"child must be a new request, got {child!r}, which exists")
        for page in state.pages:
            self._owners[page] += 1
        self._requests[child] = _Request(list(state.pages), state.length)

    def roll_back(self, request: Hashable, tokens: int) -> None:
        """Forget the request's last `tokens` tokens, such as a rejected draft."""
        state = self._find(request)
        state.length -= checks.integer("tokens", tokens, 0, state.length)
        while len(state.pages) > self._pages_for(state.length):
            page = state.pages.pop()
            self._owners[page] -= 1
            if not self._owners[page]:
                self._free.append(page)

    def release(self, request: Hashable) -> None:
        """Forget the request. Pages that no other request shares become free."""
        self.roll_back(request, self.length(request))
        del self._requests[request]

    def _find(self, request: Hashable) -> _Request:
        if request not in self._requests:
            raise ValueError(f"request must be one that the allocator holds, got {request!r}")
        return self._requests[request]

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def _take(self) -> int:
        page = self._free.pop()
        self._owners[page] = 1
        return page

    def _must_copy(self, growing: list[_Request]) -> list[_Request]:
        """Those about to append to a shared page. Its last remaining owner keeps the original."""
        copying, owners = [], dict[int, int]()
        for state in growing:
            if state.length % self._page_size:
                page = state.pages[-1]
                owners[page] = owners.get(page, self._owners[page]) - 1
                if owners[page]:
                    copying.append(state)
        return copying
