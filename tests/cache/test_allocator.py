import pytest
import torch

from kvattn import OutOfPagesError, PageAllocator
from tests.support.harness import make_backend


def make_cache(num_pages):
    return make_backend("torch", num_pages=num_pages, page_size=4).cache


def test_grow_returns_the_steps_metadata():
    allocator = PageAllocator(make_cache(8))
    allocator.grow({"a": 5})
    step = allocator.grow({"b": 3, "a": 1})
    assert (step.query_start, step.kv_lens, step.block_table, step.max_query_len) == (
        [0, 3, 4],
        [3, 6],
        [[2], [0, 1]],
        3,
    )


def test_step_that_does_not_fit_changes_nothing():
    allocator = PageAllocator(make_cache(3))
    allocator.grow({"a": 4})
    with pytest.raises(OutOfPagesError, match="needs 3 more pages, and 2 are free"):
        allocator.grow({"a": 1, "b": 5})
    assert (allocator.length("a"), "b" in allocator, allocator.num_free_pages) == (4, False, 2)


def test_forks_copy_only_a_partly_filled_page_and_its_last_owner_keeps_it():
    caches = make_cache(4), make_cache(4)
    allocator = PageAllocator(*caches)
    allocator.grow({0: 6})
    for cache in caches:
        cache.value(0)[1] = 7
    allocator.fork(0, 1)
    allocator.fork(0, 2)
    assert allocator.grow({0: 1, 1: 1, 2: 1}).block_table == [[0, 2], [0, 3], [0, 1]]
    for cache in caches:
        assert torch.all(cache.value(0)[1:] == 7)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda allocator: allocator.grow({"a": 1, "b": -1}), ValueError, r"new_tokens\['b'\]"),
        (lambda allocator: allocator.grow({"a": 1.5}), TypeError, "integer"),
        (lambda allocator: allocator.grow("a"), TypeError, "new_tokens"),
        (lambda allocator: allocator.roll_back("a", 4), ValueError, "from 0 to 3"),
        (lambda allocator: allocator.release("b"), ValueError, "'b'"),
        (lambda allocator: allocator.fork("b", "c"), ValueError, "'b'"),
        (lambda allocator: PageAllocator(make_cache(2), make_cache(3)), ValueError, "agree"),
    ],
)
def test_misuse_is_refused(call, error, message):
    allocator = PageAllocator(make_cache(2))
    allocator.grow({"a": 3})
    with pytest.raises(error, match=message):
        call(allocator)
    assert (allocator.length("a"), allocator.num_free_pages) == (3, 1)
