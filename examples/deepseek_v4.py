"""DeepSeek V4's attention: one softmax over a window of tokens, compressed entries that an indexer picks, and a sink.

The window and the entries have a cache each. Two calls attend to them, and their LSEs join the results exactly.
The projections, the compressor and rotary stay in the model: every tensor here is already rotated.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, PageAllocator, merge_states, ops


class Index(NamedTuple):
    """What a layer's indexer computes in one step."""

    q: Tensor  # [tokens, index heads, index_dim]
    weights: Tensor  # [tokens, index heads]
    keys: Tensor  # [new entries, 1, index_dim]


class CompressedAttention:
    """One layer. Every `ratio` tokens make an entry. Without `top_k`, a token attends to all that are complete."""

    def __init__(
        self,
        sinks: Tensor,
        dim: int,
        dtype: torch.dtype,
        *,
        window: int,
        ratio: int,
        top_k: int | None = None,
        index_dim: int = 128,
        num_pages: int = 64,
    ) -> None:
        def backend(heads: int, dim: int, **options: int) -> AttentionBackend:
            # A key is its own value, in every channel.
            spec = AttentionSpec(heads, 1, dim, dtype, latent=True, scale=dim**-0.5, **options)
            return AttentionBackend(spec, num_layers=1, num_pages=num_pages, device=sinks.device)

        self.sinks, self.window, self.ratio, self.top_k = sinks, window, ratio, top_k
        self.recent = backend(len(sinks), dim, window=window)
        self.compressed = backend(len(sinks), dim, causal=False)  # an entry's number is no position: picks decide
        self.index = backend(1, index_dim)  # only stores the indexer's keys, in the same pages as their entries
        self.token_pages = PageAllocator(self.recent.cache)
        self.entry_pages = PageAllocator(self.compressed.cache, self.index.cache)

    def step(self, new: dict[str, int], q: Tensor, kv: Tensor, entries: Tensor, index: Index | None = None) -> Tensor:
        """`new` counts each request's tokens in `q` and `kv`. `entries` are those that these tokens complete."""
        tokens = self.token_pages.grow(new)
        near = self.recent.forward(0, q, kv, None, self.recent.plan(tokens), sinks=self.sinks, return_lse=True)

        spans = {name: range((end := self.token_pages.length(name)) - count, end) for name, count in new.items()}
        grown = self.entry_pages.grow({name: s.stop // self.ratio - s.start // self.ratio for name, s in spans.items()})
        self.compressed.write(0, entries, None, self.compressed.plan(grown))
        # The queries are tokens, and the keys are entries.
        plan = self.compressed.plan(AttentionMetadata(tokens.query_start, grown.kv_lens, grown.block_table))

        complete = torch.tensor([(p + 1) // self.ratio for span in spans.values() for p in span], device=q.device)
        if self.top_k:
            self.index.write(0, index.keys, None, self.index.plan(grown))
            keys = self.index.cache.key(0)[:, :, 0]
            picked = ops.pick_keys(index.q, index.weights, keys, plan, self.top_k, limits=complete)
        else:
            every = torch.arange(max(span.stop for span in spans.values()) // self.ratio + 1, device=q.device)
            picked = torch.where(every < complete[:, None], every, -1)
        far = self.compressed.attend(0, q, plan, picked=picked, return_lse=True)  # the sink counts only once

        for name, span in spans.items():
            self.token_pages.release_before(name, max(span.stop - self.window + 1, 0))
        return merge_states(*zip(near, far, strict=True))[0]


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    heads, dim, ratio = 16, 512, 4
    layer = CompressedAttention(
        torch.zeros(heads, device=device), dim, torch.bfloat16, window=128, ratio=ratio, top_k=32
    )

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    lengths = {"first": 0, "second": 0}
    for new in [{"first": 300, "second": 41}] + [{"first": 1, "second": 1}] * 4:
        tokens = sum(new.values())
        entries = sum((lengths[name] % ratio + count) // ratio for name, count in new.items())
        lengths = {name: length + new[name] for name, length in lengths.items()}
        index = Index(random(tokens, 8, 128), random(tokens, 8), random(entries, 1, 128))
        out = layer.step(new, random(tokens, heads, dim), random(tokens, 1, dim), random(entries, 1, dim), index)
    print(f"Attended over {lengths} tokens on {device}. The last outputs begin with {out[:, 0, :3].tolist()}")


if __name__ == "__main__":
    main()
