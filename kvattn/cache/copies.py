"""The copies that an allocator asks of its caches, kept in order until they are made."""

from collections.abc import Sequence

from kvattn.cache.moves import move_tokens
from kvattn.cache.paged import PagedKVCache


class CopyQueue:
    """Copies of whole pages, and moves of tokens. Each is given as a dict from its targets to their sources."""

    def __init__(self, caches: Sequence[PagedKVCache]) -> None:
        self._caches = caches
        self._batches: list[tuple[bool, dict[int, int]]] = []  # each with whether it is of whole pages

    def add_pages(self, sources: dict[int, int]) -> None:
        self._batches.append((True, sources))

    def add_tokens(self, sources: dict[int, int]) -> None:
        """Moves that follow one another become one, so that a whole batch of requests costs the launches of one."""
        if not self._batches or self._batches[-1][0]:
            self._batches.append((False, {}))
        earlier = self._batches[-1][1]
        earlier |= {target: earlier.get(source, source) for target, source in sources.items()}

    def run(self) -> None:
        """Make each copy, once."""
        while self._batches:
            whole_pages, sources = self._batches.pop(0)
            if not whole_pages:
                move_tokens(self._caches, sources)
                continue
            for cache in self._caches:
                cache.copy_pages(list(sources.values()), list(sources))
