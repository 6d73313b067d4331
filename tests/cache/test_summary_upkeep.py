"""Summaries are never stale, and what makes no sense with them is refused."""

import pytest
import torch

from kvattn import AttentionBackend, AttentionMetadata, PageAllocator, PagedKVCache, Rotary, SummaryDecode
from tests.support.harness import BF16, DEVICE, E4M3, assert_same_bits, make_backend, make_spec, needs_triton

SUMMARY = SummaryDecode(12, block_size=4, local_window=1, dense_below=0)
SPEC = make_spec((2, 1), 16, summary=SUMMARY, rotary=Rotary(1e4, 128))


class Engine:
    """Keeps each request's tokens beside the cache, so that a fresh cache can be filled with the same."""

    def __init__(self, provider):
        self.backend = make_backend(provider, SPEC, num_pages=12, page_size=8)
        self.pages, self.tokens, self.random = PageAllocator(self.backend.cache), {}, torch.Generator().manual_seed(0)

    def randn(self, *shape):
        return torch.randn(*shape, 16, generator=self.random).to(DEVICE, BF16)

    def append(self, request, count):
        kv = self.randn(2, count, 1)
        kept = self.tokens[request][:, : self.pages.length(request)] if request in self.pages else kv[:, :0]
        self.tokens[request] = torch.cat([kept, kv], 1)
        self.backend.write(0, *kv, self.backend.plan(self.pages.grow({request: count})))

    def assert_fresh(self, request):
        """The estimate of the missed mass reads every summary, so equal bits leave none that could be stale."""
        length, q = self.pages.length(request), self.randn(1, 2)
        fresh = make_backend("torch", SPEC, num_pages=12, page_size=8)
        fresh.write(0, *self.tokens[request][:, :length], slot_mapping=range(length), positions=range(length))
        fresh.cache.key(0)[: -(-length // 8)] = self.backend.cache.key(0)[self.pages.pages(request)]
        fresh.refresh_summaries(0, range(12))
        results = []
        for cache, pages in ((self.backend.cache, self.pages.pages(request)), (fresh.cache, range(12))):
            plan = self.backend.plan(AttentionMetadata([0, 1], [length], [pages]))
            results.append(self.backend.summary_decode(0, q, plan, return_selection=True, cache=cache))
        assert (results[0][2] > 0).all()
        for got, want in zip(*results, strict=True):
            assert_same_bits(got, want)


def test_chunks_that_end_inside_a_block(provider):
    engine = Engine(provider)
    for count in (3, 7, 1, 1, 9, 2, 2):
        engine.append("a", count)
    engine.assert_fresh("a")


def test_pages_that_another_request_used(provider):
    engine = Engine(provider)
    engine.append("old", 30)
    engine.pages.release("old")
    engine.append("new", 22)
    engine.assert_fresh("new")


def test_a_fork_copies_the_finished_blocks_of_a_shared_page(provider):
    engine = Engine(provider)
    engine.append("a", 21)
    engine.pages.fork("a", "b")
    engine.tokens["b"] = engine.tokens["a"]
    engine.append("b", 5)
    engine.append("a", 4)
    engine.assert_fresh("a")
    engine.assert_fresh("b")


def test_a_draft_rolled_back_across_blocks(provider):
    engine = Engine(provider)
    engine.append("a", 27)
    engine.pages.roll_back("a", 9)
    engine.assert_fresh("a")
    engine.append("a", 7)
    engine.assert_fresh("a")


@pytest.mark.parametrize("planned", [False, True])
def test_a_slot_rewritten_inside_a_finished_block(provider, planned):
    engine = Engine(provider)
    engine.append("a", 22)
    kv, given = 5 * engine.randn(2, 3, 1), {"slot_mapping": [9, -1, 2], "positions": [9, 0, 2]}
    if planned:
        given = {"plan": engine.backend.plan(AttentionMetadata([0, 3], [22], [range(3)], **given))}
    engine.backend.write(0, *kv, **given)
    engine.tokens["a"][:, [9, 2]] = kv[:, [0, 2]]
    engine.assert_fresh("a")


@needs_triton
@pytest.mark.parametrize(
    ("dim", "block_size", "kv_dtype"), [(128, 16, BF16), (24, 5, BF16), (160, 32, E4M3), (16, 1, BF16)]
)
def test_the_providers_write_the_same_summaries(dim, block_size, kv_dtype):
    spec = make_spec((2, 2), dim, kv_dtype=kv_dtype, summary=SummaryDecode(256, block_size=block_size))
    backends = [make_backend(provider, spec, 2, 2 * block_size) for provider in ("torch", "triton")]
    keys = torch.randn(backends[0].cache.key(0).shape, generator=torch.Generator().manual_seed(0))
    # Keys that all round to zero would leave the sign of their centre open.
    keys *= torch.logspace(*((-1.5, 1.9) if kv_dtype == E4M3 else (-6, 6)), dim)
    for backend in backends:
        backend.cache.key(0).copy_(keys)
        backend.refresh_summaries(0, [1])
    ours, theirs = (
        backend.cache._layer(0).summaries.view(2, -1, -(-dim // 16) * 16)[..., :dim] for backend in backends
    )
    assert_same_bits(ours, theirs)
    assert ours[1].any()
    assert not ours[0].any()


@pytest.mark.parametrize("offset", [0, 3])
def test_summaries_may_live_in_the_padding_of_an_engines_pages(provider, offset):
    owner, unbound = (
        make_backend(provider, SPEC, 4, 8),
        AttentionBackend.unbound(SPEC, page_size=8, device=DEVICE, provider=provider),
    )
    memory = torch.full((4, 512 + SPEC.summary_bytes(8) + 16), 0xFF, dtype=torch.uint8, device=DEVICE)
    keys, values = memory[:, :512].view(BF16).view(4, 8, 1, 32).chunk(2, -1)
    cache = PagedKVCache.wrap([keys], [values], summaries=[memory[:, 512 + offset : offset - 16]])
    q, k, v = (torch.randn(26, heads, 16).to(DEVICE, BF16) for heads in (2, 1, 1))
    outs = []
    for backend, where in ((owner, {}), (unbound, {"cache": cache})):
        backend.write(0, k, v, slot_mapping=range(26), positions=range(26), **where)
        outs.append(backend.attend(0, q[:1], backend.plan(AttentionMetadata([0, 1], [26], [range(4)])), **where))
    torch.testing.assert_close(*outs)
    assert (memory[:, offset - 16 :] == 0xFF).all()


def test_summaries_take_under_a_tenth_of_a_bfloat16_cache():
    for dim in (64, 128, 256):
        assert make_spec((32, 8), dim, summary=SummaryDecode(4096)).summary_bytes(16) <= 0.1 * 16 * 8 * dim * 4
    assert make_spec().summary_bytes(16) == 0


def _call(method, *args, wrapped=False, spec=SPEC, **options):
    backend = make_backend("auto", spec, 4, 8)
    if wrapped:
        options["cache"] = PagedKVCache.wrap([backend.cache.key(0)], [backend.cache.value(0)])
    q, plan = torch.zeros(1, 2, 16, dtype=BF16, device=DEVICE), backend.plan(AttentionMetadata([0, 1], [9], [[0, 1]]))
    return getattr(backend, method)(0, *(args or (q, plan)), **options)


def _wrap(summaries):
    pages = torch.zeros(4, 8, 1, 16, dtype=BF16, device=DEVICE)
    AttentionBackend.from_cache(SPEC, PagedKVCache.wrap([pages], [pages], summaries=[summaries.to(DEVICE)]))


REFUSED = {
    "budget must hold.*6 blocks": lambda: SummaryDecode(80),
    "local_window must be from 1": lambda: SummaryDecode(256, local_window=0),
    "block_size must be from 1 to 128": lambda: SummaryDecode(4096, block_size=256),
    "budget must be an integer": lambda: SummaryDecode(0.125),
    "summary must be of type SummaryDecode": lambda: make_spec(summary=4096),
    "summary cannot be combined with window": lambda: make_spec(summary=SUMMARY, window=100),
    "page_size must be a multiple of summary.block_size": lambda: make_backend("auto", SPEC, 4, 6),
    "alibi_slopes cannot be combined": lambda: _call("attend", alibi_slopes=torch.ones(2, device=DEVICE)),
    "summary_decode needs a spec with summary": lambda: _call("summary_decode", spec=make_spec((2, 1), 16)),
    "the cache needs summaries": lambda: _call("attend", wrapped=True),
    r"selected must have shape \[1, 1 or 1, count\]": lambda: _call("summary_decode", selected=[[[0], [1]]]),
    "selected must hold integers": lambda: _call("summary_decode", selected=[[[0.5]]]),
    r"selected\[0\] must hold -1 or blocks.*below 3, got 3": lambda: _call("summary_decode", selected=[[[0, 3]]]),
    "pass only one": lambda: _call("summary_decode", selected=[[[0]]], return_selection=True),
    "a page id must be from 0 to 3": lambda: _call("refresh_summaries", [1, 4]),
    "force_dense must hold booleans": lambda: make_backend("auto").plan(
        AttentionMetadata([0, 1], [1], [[0]], force_dense=[0])
    ),
    r"summaries\[0\] must have shape \[pages, 96\]": lambda: _wrap(torch.zeros(4, 64, dtype=torch.uint8)),
    r"summaries\[0\].dtype must be torch.uint8": lambda: _wrap(torch.zeros(4, 96)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_makes_no_sense_is_refused_with_its_reason(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]()
