"""Random batches and options against the oracle, and random use of the allocator."""

import random

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from kvattn import OutOfPagesError, PageAllocator, Rotary
from tests.support import oracle
from tests.support.harness import (
    BF16,
    DEVICE,
    E4M3,
    E5M2,
    FP16,
    FP32,
    GPU,
    PROVIDERS,
    assert_close,
    make_backend,
    make_batch,
    make_spec,
    per_head,
)

SEEDED = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}


def random_layer(seed):
    """All that kernels are compiled for. Even seeds stay within what the Gluon kernel takes."""
    draw, plain = random.Random(seed), seed % 2 == 0
    dim = draw.choice([64, 128, 256] if plain else [32, 40, 64, 96, 128, 192])
    kv_heads, rotary = (
        draw.choice([1, 2, 3]),
        Rotary(1e4, 1 << 16, dim=draw.choice([None, 16]), interleaved=draw.random() < 0.5),
    )
    options = {
        "heads": (kv_heads * draw.choice([1, 2, 3, 4, 7, 8] if GPU else [1, 2, 3]), kv_heads),
        "dim": dim,
        "dtype": draw.choice([BF16, FP16] if plain else [BF16, FP16, FP32]),
        "value_dim": dim if plain else draw.choice([dim, 48]),
        "kv_dtype": None if plain else draw.choice([None, E4M3, E5M2]),
        "soft_cap": draw.choice([None, 2.0]),
        "rotary": draw.choice([None, rotary]),
        "batch_invariant": draw.random() < 0.2,
    }
    switches = {
        name for name in ("window", "sinks", "lse", *(() if plain else ("alibi", "mask"))) if draw.random() < 0.5
    }
    page_size = draw.choice([16, 32, 48, 256] if plain else [1, 3, 16, 64])
    switches |= {
        name for name in ("chunk", "picked", *(() if "mask" in switches else ("spans",))) if draw.random() < 0.3
    }
    if seed % 4 == 3:
        options |= {"latent": True, "scale": dim**-0.5, "value_dim": dim - draw.choice([0, 8, 24])}
    if seed % 8 == 7 and GPU:  # as the Gluon kernel takes them
        width, heads = draw.choice([256, 512]), (draw.choice([1, 12, 16, 32, 40, 128]), 1)
        options |= {"dim": width + draw.choice([0, 64]), "value_dim": width, "heads": heads, "scale": width**-0.5}
        options |= {"dtype": draw.choice([BF16, FP16]), "rotary": options["rotary"] and Rotary(1e4, 1 << 16, dim=64)}
    if seed % 8 == 6 and GPU:
        options["kv_format"] = draw.choice(["int8", "k6v4"])
    return options, switches, page_size


@st.composite
def requests(draw):
    longest_query, longest_prefix = (400, 3000) if GPU else (40, 200)
    q_len = draw(st.one_of(st.just(1), st.integers(0, 20), st.integers(0, longest_query)))
    return q_len, q_len + draw(st.one_of(st.integers(0, 140), st.integers(0, longest_prefix)))


def test_random_batches_match_the_oracle(provider, spec_seed, as_if_on_device):
    options, switches, page_size = random_layer(spec_seed)

    @settings(
        max_examples=40 if GPU and provider == PROVIDERS[-1] else 12 if provider == "torch" and not GPU else 3, **SEEDED
    )
    @given(
        st.lists(requests(), min_size=1, max_size=6 if GPU else 3),
        st.integers(1, 300),
        st.booleans(),
        st.integers(0, 2),
        st.integers(0, 2**31),
    )
    def check(lengths, window, causal, padding, seed):
        sizes = {"window": window, "chunk": seed % 150 + 1}
        spec = make_spec(**options, **{name: size for name, size in sizes.items() if name in switches})
        scales = options["kv_dtype"] and (torch.linspace(0.02, 0.4, spec.num_kv_heads), 0.1)
        scales = scales and (scales[0], scales[0 if spec.latent else 1])
        batch = make_batch(provider, lengths, spec, page_size, seed=seed, padding=padding, scales=scales)
        sinks, slopes = per_head(spec, seed)
        roomy = (len(lengths) + seed % 200, len(batch.q) + 1, max(kv_len for _, kv_len in lengths) + 1)
        batch.forward_and_check(
            on_device=seed % 2 == 1,
            out_plan=batch.backend.static_plan(*roomy, max_spans=3 * ("spans" in switches)) if seed % 3 == 1 else None,
            return_lse="lse" in switches,
            causal=causal,
            mask=batch.random_mask() if "mask" in switches else None,
            spans=batch.random_spans() if "spans" in switches else None,
            picked=batch.random_picks(seed % 90) if "picked" in switches else None,
            sinks=sinks if "sinks" in switches else None,
            alibi_slopes=slopes if "alibi" in switches else None,
        )

    check()


class Serving(RuleBasedStateMachine):
    """An engine's use of a small cache, beside a plain copy of what each request should hold."""

    PAGES, PAGE_SIZE = 7, 4
    names, counts = st.integers(0, 4), st.integers(0, 9)

    def __init__(self, provider):
        super().__init__()
        self.backend = make_backend(provider, make_spec((1, 1), 16, FP32), self.PAGES, self.PAGE_SIZE)
        self.allocator, self.held, self.random = PageAllocator(self.backend.cache), {}, torch.Generator().manual_seed(0)

    def pick(self, index):
        return sorted(self.held)[index % len(self.held)]

    @rule(growth=st.dictionaries(names, counts, min_size=1, max_size=3))
    def admit_or_grow(self, growth):
        before = {name: self.allocator.pages(name) for name in self.held}
        try:
            metadata = self.allocator.grow(growth)
        except OutOfPagesError:
            assert {name: self.allocator.pages(name) for name in self.held} == before
            # At worst each request copies its last page, and adds what its new tokens need.
            assert sum(count // self.PAGE_SIZE + 2 for count in growth.values()) > self.allocator.num_free_pages
            return
        q, k, v = torch.randn(3, sum(growth.values()), 1, 16, generator=self.random).to(DEVICE)
        out = self.backend.forward(0, q, k, v, self.backend.plan(metadata))
        for name, *rows in zip(growth, *(x.split(list(growth.values())) for x in (q, k, v, out)), strict=True):
            self.held[name] = torch.cat([*([self.held[name]] if name in self.held else []), torch.stack(rows[1:3])], 1)
            assert_close(rows[3], oracle.attend(rows[0], *self.held[name], scale=0.25)[0], FP32)

    @precondition(lambda self: self.held)
    @rule(index=names, child=names)
    def fork(self, index, child):
        if child in self.held:
            with pytest.raises(ValueError, match="new request"):
                self.allocator.fork(self.pick(index), child)
        else:
            self.allocator.fork(self.pick(index), child)
            self.held[child] = self.held[self.pick(index)]

    @precondition(lambda self: self.held)
    @rule(index=names, tokens=counts)
    def roll_back(self, index, tokens):
        name = self.pick(index)
        kept = max(self.held[name].shape[1] - tokens, 0)
        self.allocator.roll_back(name, self.held[name].shape[1] - kept)
        self.held[name] = self.held[name][:, :kept]

    @precondition(lambda self: self.held)
    @rule(index=names)
    def release(self, index):
        self.allocator.release(name := self.pick(index))
        del self.held[name]

    @invariant()
    def no_page_leaks(self):
        in_use = {page for name in self.held for page in self.allocator.pages(name)}
        assert len(in_use) + self.allocator.num_free_pages == self.PAGES
        assert [name for name in range(5) if name in self.allocator] == sorted(self.held)

    @invariant()
    def each_request_holds_its_own_tokens(self):
        for name, tokens in self.held.items():
            pages, length = self.allocator.pages(name), self.allocator.length(name)
            assert len(pages) == -(-length // self.PAGE_SIZE)
            stored = [x[pages].flatten(0, 1)[:length] for x in (self.backend.cache.key(0), self.backend.cache.value(0))]
            assert torch.equal(torch.stack(stored), tokens)


def test_allocator_and_cache_under_random_serving(provider):
    examples = 10 if GPU else 60 if provider == "torch" else 2
    run_state_machine_as_test(
        lambda: Serving(provider), settings=settings(max_examples=examples, stateful_step_count=30, **SEEDED)
    )
