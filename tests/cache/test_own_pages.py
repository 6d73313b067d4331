"""`accept`, `release_before` and deferred copies, against lists of what each request should hold."""

import pickle
import random

import pytest
import torch

from kvattn import AttentionBackend, OutOfPagesError, PageAllocator, PagedKVCache, SummaryDecode
from tests.support.harness import BF16, DEVICE, E4M3, FP32, Batch, make_backend, make_spec, randn

PAGE_SIZE = 4


class Engine:
    """Two caches, of which one has summaries. A token's keys and values follow from its id."""

    def __init__(self, num_pages=64, kv_dtype=None, **options):
        summary = SummaryDecode(8, block_size=2, local_window=2)
        specs = make_spec((2, 2), 16, kv_dtype=kv_dtype, summary=summary), make_spec((2, 2), 16, FP32)
        sizes = {"num_layers": 2, "num_pages": num_pages, "page_size": PAGE_SIZE}
        self.backends = [AttentionBackend(spec, **sizes, device=DEVICE, provider="torch") for spec in specs]
        if kv_dtype:
            self.backends[0].cache.set_scales(1, [0.5, 0.25], 2.0)
        self.pages = PageAllocator(*(backend.cache for backend in self.backends), **options)
        self.vectors, self.ids, self.held, self.waiting = randn(2, 2, 2000, 2, 16), iter(range(2000)), {}, []
        self.defers = bool(options)

    def grow(self, counts):
        metadata, new = self.pages.grow(counts), []
        for name, count in counts.items():
            new += (own := [next(self.ids) for _ in range(count)])
            self.held[name] = self.held.get(name, []) + own
        self.waiting.append((self.pages.take_copies() if self.defers else lambda: None, metadata, new))
        if not self.defers:
            self.catch_up()

    def catch_up(self):
        while self.waiting:
            copy, metadata, new = self.waiting.pop(0)
            copy()
            copy()
            rows = zip(
                metadata.query_start, metadata.query_start[1:], metadata.kv_lens, metadata.block_table, strict=False
            )
            slots = [slot for begin, end, length, row in rows for slot in slots_of(row, length - end + begin, length)]
            for backend in self.backends:
                for layer in range(2):
                    backend.write(layer, *self.vectors[layer][:, new].to(backend.spec.dtype), slot_mapping=slots)

    def accept(self, name, drafts, path):
        self.pages.accept(name, drafts, path)
        base = len(self.held[name]) - drafts
        self.held[name] = self.held[name][:base] + [self.held[name][base + index] for index in path]

    def check(self):
        """Against fresh caches, into which each request's tokens are written where they should now be."""
        self.grow({})
        self.catch_up()
        for backend in self.backends:
            fresh = AttentionBackend.from_cache(backend.spec, pickle.loads(pickle.dumps(backend.cache)), "torch")
            for name, ids in self.held.items():
                row = self.pages.pages(name)
                assert (self.pages.length(name), len(row)) == (len(ids), -(-len(ids) // PAGE_SIZE))
                first = row.count(-1) * PAGE_SIZE
                slots = slots_of(row, first, len(ids))
                for layer, (got, want) in enumerate(zip(backend.cache._layers, fresh.cache._layers, strict=True)):
                    fresh.write(layer, *self.vectors[layer][:, ids[first:]].to(fresh.spec.dtype), slot_mapping=slots)
                    assert torch.equal(got.keys.float(), want.keys.float())
                    assert torch.equal(got.values.float(), want.values.float())
                    if got.summaries is not None:
                        whole = [slot // 2 for slot in slots if slot % 2]
                        assert torch.equal(*(x.summaries.view(len(x.keys) * 2, -1)[whole] for x in (got, want)))
        used = {page for name in self.held for page in self.pages.pages(name)} - {-1}
        assert self.pages.num_free_pages + len(used) == self.backends[0].cache.num_pages


def slots_of(row, begin, end):
    return [row[place // PAGE_SIZE] * PAGE_SIZE + place % PAGE_SIZE for place in range(begin, end)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("options", [{}, {"kv_dtype": E4M3, "defer_copies": True}], ids=["at once", "deferred"])
def test_any_history_leaves_each_request_with_its_own_tokens(seeded, options, seed):
    options = dict(options)
    engine, draw = Engine(24, options.pop("kv_dtype", None), **options), random.Random(seed)
    pages, held = engine.pages, engine.held
    for turn in range(300):
        name, action = draw.choice("abcd"), draw.choice(["grow", "accept"] * 2 + ["fork", "fork", "trim", "release"])
        try:
            if action == "grow" or name not in held:
                engine.grow({each: draw.randint(0, 9) for each in {name: 0, draw.choice("abcd"): 0}})
            elif action == "accept":
                drafts = draw.randint(0, min(len(held[name]) - pages.pages(name).count(-1) * PAGE_SIZE, 12))
                engine.accept(name, drafts, [index for index in range(drafts) if draw.random() < 0.7])
            elif action == "fork" and (child := draw.choice("abcd")) != name:
                if held.pop(child, None) is not None:
                    pages.release(child)
                pages.fork(name, child)
                held[child] = held[name]
            elif action == "trim":
                pages.release_before(name, draw.randint(0, len(held[name])))
            elif action == "release":
                pages.release(name)
                del held[name]
        except OutOfPagesError:
            pass
        if turn % 15 == 14:
            engine.check()


def test_accept_that_has_no_room_to_copy_a_shared_page_changes_nothing(seeded):
    engine = Engine(num_pages=2)
    engine.grow({"a": 7})
    engine.pages.fork("a", "b")
    engine.held["b"] = engine.held["a"]
    with pytest.raises(OutOfPagesError, match="needs 1 more pages"):
        engine.accept("a", 3, [0, 2])
    engine.accept("a", 3, [0, 1])  # a chain needs no copy
    engine.check()


def test_accept_moves_once_in_layers_that_share_memory():
    keys, values = torch.arange(8, device=DEVICE).to(BF16).view(2, 1, 4, 1, 1)
    cache = PagedKVCache.wrap([keys] * 2, [values] * 2)
    pages = PageAllocator(cache, cache)
    pages.grow({"a": 4})
    pages.accept("a", 4, torch.tensor([1, 2, 3], device=DEVICE))
    assert (keys.flatten()[:3].tolist(), values.flatten()[:3].tolist()) == ([1, 2, 3], [5, 6, 7])


def test_accept_needs_to_know_what_wrapped_summaries_are(seeded):
    spec = make_spec(summary=SummaryDecode(96))
    summaries = [torch.zeros(1, spec.summary_bytes(16), dtype=torch.uint8, device=DEVICE)]
    cache = PagedKVCache.wrap(*randn(2, 1, 1, 16, 2, 64), summaries=summaries)
    pages = PageAllocator(cache)
    metadata = pages.grow({"a": 3})
    with pytest.raises(ValueError, match="from_cache"):
        pages.accept("a", 3, [0, 2])
    backend = AttentionBackend.unbound(spec, page_size=16, device=DEVICE, provider="torch")
    backend.write(0, k := randn(3, 2, 64), k, backend.plan(metadata), cache=cache)
    pages.accept("a", 3, [0, 2])
    assert torch.equal(cache.key(0)[0, :2], k[[0, 2]])


def test_windowed_request_runs_for_ever_in_three_pages(provider, seeded):
    spec = make_spec(window=6)
    backend = make_backend(provider, spec, num_pages=3, page_size=PAGE_SIZE)
    pages, whole = PageAllocator(backend.cache), Batch(make_backend("torch", spec), [(24, 24)])
    outs = []
    for qkv in zip(*(x.split(3) for x in (whole.q, whole.k, whole.v)), strict=True):
        outs.append(backend.forward(0, *qkv, backend.plan(pages.grow({"a": 3}))))
        pages.release_before("a", max(pages.length("a") - spec.window + 1, 0))
    whole.forward_and_check()
    whole.check(torch.cat(outs))
    assert pages.pages("a")[:4] == [-1] * 4

    wider = AttentionBackend.from_cache(make_spec(window=12), backend.cache, provider)
    with pytest.raises(ValueError, match=r"block_table\[0\]\[3\] must be a page id"):
        wider.plan(pages.grow({"a": 1}))
    pages.release("a")
    assert pages.num_free_pages == 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda pages: pages.roll_back("a", 4), ValueError, "at most 3, since release_before freed"),
        (lambda pages: pages.accept("a", 4, [0, 1, 2, 3]), ValueError, "drafts must be at most 3"),
        (lambda pages: pages.accept("a", 8, []), ValueError, "drafts must be from 0 to 7"),
        (lambda pages: pages.accept("a", 3, [0, 3]), ValueError, r"path\[1\] must be from 0 to 2"),
        (lambda pages: pages.accept("a", 3, [2, 1]), ValueError, "must ascend"),
        (lambda pages: pages.accept("a", 3, [1, 1]), ValueError, "must ascend"),
        (lambda pages: pages.accept("a", 3, [True, False]), TypeError, r"path\[0\] must be an integer"),
        (lambda pages: pages.accept("a", 3, 2), TypeError, "path must be a list"),
        (lambda pages: pages.accept("b", 0, []), ValueError, "'b'"),
        (lambda pages: pages.release_before("a", 8), ValueError, "position must be from 0 to 7"),
        (lambda pages: pages.take_copies(), ValueError, "defer_copies=True"),
    ],
)
def test_misuse_is_refused(call, error, message):
    pages = PageAllocator(make_backend("torch", num_pages=2, page_size=PAGE_SIZE).cache)
    pages.grow({"a": 7})
    pages.release_before("a", 7)
    with pytest.raises(error, match=message):
        call(pages)
    assert (pages.length("a"), pages.pages("a"), pages.num_free_pages) == (7, [-1, 1], 1)


def test_deferred_copies_cannot_be_forgotten():
    pages = PageAllocator(make_backend("torch").cache, defer_copies=True)
    pages.grow({"a": 1})
    with pytest.raises(ValueError, match="take_copies must follow each grow"):
        pages.grow({"a": 1})
    assert pages.length("a") == 1
