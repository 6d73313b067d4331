"""Which request owns which pages."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch

from kvattn.cache.copies import CopyQueue
from kvattn.cache.moves import check_movable
from kvattn.cache.paged import PagedKVCache
from kvattn.common import checks
from kvattn.metadata import AttentionMetadata


class OutOfPagesError(RuntimeError):
    """The cache has too few free pages. Nothing was changed."""


@dataclass
class _Request:
    pages: list[int] = field(default_factory=list)
    length: int = 0
    released: int = 0  # how many of its first pages `release_before` has turned into -1


class PageAllocator:
    """A free list with reference counts. A request is named by any hashable value.

    Pass several caches if a model has several kinds of layer: they then share one block table.
    A call that raises changes nothing.

    `grow` and `accept` copy within the caches at once, so every earlier step must have been launched by
    then. An engine that schedules ahead of its model passes `defer_copies=True`: see `take_copies`.
    """

    _deferred: CopyQueue | None = None
    _must_take = False

    def __init__(self, cache: PagedKVCache, *more_caches: PagedKVCache, defer_copies: bool = False) -> None:
        checks.instance("defer_copies", defer_copies, bool)
        self._caches = (cache, *more_caches)
        for each in self._caches:
            checks.instance("cache", each, PagedKVCache)
        if len(sizes := {(each.num_pages, each.page_size) for each in self._caches}) > 1:
            raise ValueError(f"the caches must agree on (num_pages, page_size), got {sorted(sizes)}")
        self._page_size = cache.page_size
        self._free = list(reversed(range(cache.num_pages)))
        self._owners = [0] * cache.num_pages
        self._requests: dict[Hashable, _Request] = {}
        self._deferred = CopyQueue(self._caches) if defer_copies else None

    def __contains__(self, request: Hashable) -> bool:
        return request in self._requests

    @property
    def num_free_pages(self) -> int:
        return len(self._free)

    def length(self, request: Hashable) -> int:
        """How many tokens the request holds."""
        return self._find(request).length

    def pages(self, request: Hashable) -> list[int]:
        """The request's row of the block table, with -1 for each page that `release_before` freed."""
        return list(self._find(request).pages)

    def grow(self, new_tokens: Mapping[Any, int]) -> AttentionMetadata:
        """Make room for each request's new tokens, and return that step's metadata, in the same order.

        An unknown request is admitted. A shared page is copied before anything is appended to it.

        Raises:
            OutOfPagesError: If the whole step does not fit.
        """
        checks.instance("new_tokens", new_tokens, Mapping)
        if self._must_take:
            raise ValueError("with defer_copies, take_copies must follow each grow, and none followed the last")
        counts = [checks.integer(f"new_tokens[{name!r}]", count, 0) for name, count in new_tokens.items()]
        states = [self._requests.get(name) or _Request() for name in new_tokens]
        growth = list(zip(states, counts, strict=True))
        copying = self._must_copy([state for state, count in growth if count])
        needed = len(copying) + sum(self._pages_for(state.length + count) - len(state.pages) for state, count in growth)
        if needed > len(self._free):
            raise OutOfPagesError(f"the step needs {needed} more pages, and {len(self._free)} are free")

        if copying:
            with self._copies() as copies:
                copies.add_pages(dict(zip(reversed(self._free), (state.pages[-1] for state in copying), strict=False)))
        for state in copying:
            self._owners[state.pages[-1]] -= 1
            state.pages[-1] = self._take()
        for state, count in growth:
            state.length += count
            state.pages += [self._take() for _ in range(self._pages_for(state.length) - len(state.pages))]
        self._requests.update(zip(new_tokens, states, strict=True))
        self._must_take = self._deferred is not None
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
        for page in state.pages[state.released :]:
            self._owners[page] += 1
        self._requests[child] = _Request(list(state.pages), state.length, state.released)

    def roll_back(self, request: Hashable, tokens: int) -> None:
        """Forget the request's last `tokens` tokens, such as a rejected draft."""
        state = self._find(request)
        self._shorten(state, state.length - self._last_tokens("tokens", tokens, state))

    def accept(self, request: Hashable, drafts: int, path: Sequence[int] | torch.Tensor) -> None:
        """Of the request's last `drafts` tokens, keep those at the ascending indices `path`, and drop the rest.

        The kept ones move into place in every layer, and summaries stay true. A shared page is copied first.

        Raises:
            OutOfPagesError: If there is no room for those copies.
        """
        state, size = self._find(request), self._page_size
        base = state.length - self._last_tokens("drafts", drafts, state)
        kept = checks.integers("path", path, 0, drafts - 1)
        if any(earlier >= later for earlier, later in pairwise(kept)):
            raise ValueError(f"path must ascend, got {kept}")
        end = base + len(kept)
        first = next((base + place for place, index in enumerate(kept) if index != place), end)
        if first == end:  # all are in place, as a chain's are
            return self._shorten(state, end)

        for cache in self._caches:
            check_movable(cache)
        shared = [at for at in range(first // size, self._pages_for(end)) if self._owners[state.pages[at]] > 1]
        free = len(self._free) + sum(self._owners[page] == 1 for page in state.pages[self._pages_for(end) :])
        if len(shared) > free:
            raise OutOfPagesError(f"accepting needs {len(shared)} more pages, to copy shared ones, and {free} are free")
        moved = range(first - first % size if first // size in shared else first, end)
        sources = [self._slot(state, place if place < base else base + kept[place - base]) for place in moved]
        self._shorten(state, end)
        for column in shared:
            self._drop(state.pages[column])
            state.pages[column] = self._take()
        with self._copies() as copies:
            copies.add_tokens({self._slot(state, place): source for place, source in zip(moved, sources, strict=True)})
        return None

    def take_copies(self) -> Callable[[], None]:
        """With `defer_copies`: a function that makes the copies which `grow` and `accept` have put off.

        Take one after each `grow`, and call it just before that step is launched. Steps run in the order of `grow`.
        """
        if (copies := self._deferred) is None:
            raise ValueError("take_copies needs an allocator with defer_copies=True: this one copies at once")
        self._deferred, self._must_take = CopyQueue(self._caches), False
        return copies.run

    def release_before(self, request: Hashable, position: int) -> None:
        """Free the pages that lie wholly before `position`, such as those that a window has left behind.

        Only the caller knows that no layer needs them. Planning a step that does is refused, as is rolling back
        into them. A page that a fork shares stays that fork's.
        """
        state = self._find(request)
        count = checks.integer("position", position, 0, state.length) // self._page_size
        for column in range(state.released, count):
            self._drop(state.pages[column])
            state.pages[column] = -1
        state.released = max(state.released, count)

    def release(self, request: Hashable) -> None:
        """Forget the request. Pages that no other request shares become free."""
        state = self._find(request)
        self._shorten(state, state.released * self._page_size)
        del self._requests[request]

    @contextmanager
    def _copies(self) -> Iterator[CopyQueue]:
        """Where to ask for copies. Unless they are deferred, they are made on leaving."""
        yield (copies := self._deferred or CopyQueue(self._caches))
        if copies is not self._deferred:
            copies.run()

    def _last_tokens(self, name: str, count: int, state: _Request) -> int:
        count, gone = checks.integer(name, count, 0, state.length), state.released * self._page_size
        if count > state.length - gone:
            raise ValueError(
                f"{name} must be at most {state.length - gone}, since release_before freed the request's first "
                f"{gone} tokens, got {count}"
            )
        return count

    def _shorten(self, state: _Request, length: int) -> None:
        state.length = length
        while len(state.pages) > self._pages_for(length):
            self._drop(state.pages.pop())

    def _slot(self, state: _Request, position: int) -> int:
        return state.pages[position // self._page_size] * self._page_size + position % self._page_size

    def _drop(self, page: int) -> None:
        self._owners[page] -= 1
        if not self._owners[page]:
            self._free.append(page)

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
