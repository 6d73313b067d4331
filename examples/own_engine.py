"""kvattn in an engine that has its own memory and block tables. Runs on a CPU or a GPU, and checks its own results."""

from itertools import accumulate

import torch

from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, PagedKVCache, Plan

LAYERS, PAGES, PAGE_SIZE, MAX_BATCH, MAX_LEN = 2, 32, 16, 4, 128
Q_HEADS, KV_HEADS, DIM = 8, 2, 64
DEVICE, DTYPE = "cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16


class Engine:
    """Stands for yours. Its "model" is attention alone, with each layer's q, k and v side by side in one input."""

    def __init__(self) -> None:
        # 1. Describe the layers, and compile. No cache exists yet.
        spec = AttentionSpec(Q_HEADS, KV_HEADS, DIM, DTYPE)
        self.backend = AttentionBackend.unbound(spec, page_size=PAGE_SIZE, device=DEVICE)
        self.backend.warm_up()

        # 2. Show kvattn your memory, in your layout. Nothing is copied, and nothing needs clearing.
        memory = torch.empty(LAYERS, 2, PAGES, KV_HEADS, PAGE_SIZE, DIM, dtype=DTYPE, device=DEVICE)
        keys, values = memory.transpose(3, 4).unbind(1)
        self.cache = PagedKVCache.wrap(list(keys), list(values))
        self.free_pages = torch.randperm(PAGES).tolist()
        self.pages: dict[str, list[int]] = {}
        self.lengths: dict[str, int] = {}

        # 3. For decode steps, capture a graph over a static plan. Rows that a step does not use are padding.
        self.static = self.backend.static_plan(MAX_BATCH, MAX_BATCH, MAX_LEN, max_query_len=1)
        self.inputs = torch.zeros(MAX_BATCH, LAYERS, Q_HEADS + 2 * KV_HEADS, DIM, dtype=DTYPE, device=DEVICE)
        self.graph = torch.cuda.CUDAGraph() if DEVICE == "cuda" else None
        if self.graph:
            with torch.cuda.graph(self.graph):
                self.outputs = self.model(self.inputs, self.static)

    def model(self, inputs: torch.Tensor, plan: Plan) -> torch.Tensor:
        # 4. One call for each layer stores the new keys and values, and attends.
        outputs = []
        for layer in range(LAYERS):
            q, k, v = inputs[:, layer].split([Q_HEADS, KV_HEADS, KV_HEADS], dim=1)
            outputs.append(self.backend.forward(layer, q, k, v, plan, cache=self.cache))
        return torch.stack(outputs, 1)

    def step(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Takes each request's new tokens. Prompts, chunks and decodes can come in any order."""
        counts, inputs = [len(tokens) for tokens in batch.values()], torch.cat(list(batch.values()))
        for name, count in zip(batch, counts, strict=True):
            self.lengths[name] = self.lengths.get(name, 0) + count
            while len(self.pages.setdefault(name, [])) * PAGE_SIZE < self.lengths[name]:
                self.pages[name].append(self.free_pages.pop())

        # 5. One plan for each step.
        metadata = AttentionMetadata(
            query_start=[0, *accumulate(counts)],
            kv_lens=[self.lengths[name] for name in batch],
            block_table=[self.pages[name] for name in batch],
        )
        if self.graph and max(counts) == 1:
            self.backend.plan(metadata, out=self.static)
            self.inputs[: len(inputs)] = inputs
            self.graph.replay()
            outputs = self.outputs[: len(inputs)].clone()
        else:
            outputs = self.model(inputs, self.backend.plan(metadata))
        return dict(zip(batch, outputs.split(counts), strict=True))


def main() -> None:
    torch.manual_seed(0)
    engine, shape = Engine(), (LAYERS, Q_HEADS + 2 * KV_HEADS, DIM)
    steps = [{"a": 40, "b": 7}, {"a": 25, "b": 1, "c": 16}, {"a": 1, "b": 1, "c": 1}, {"c": 1, "a": 1}]
    batches = [{name: torch.randn(count, *shape).to(DEVICE, DTYPE) for name, count in step.items()} for step in steps]
    results = [engine.step(batch) for batch in batches]

    for name in "abc":
        inputs, outputs = (torch.cat([each[name] for each in side if name in each]) for side in (batches, results))
        q, k, v = inputs.float().permute(1, 2, 0, 3).split([Q_HEADS, KV_HEADS, KV_HEADS], dim=1)
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        error = (outputs.permute(1, 2, 0, 3) - expected).norm() / expected.norm()
        print(f"request {name}: {len(inputs)} tokens, relative error {error:.1e}")
        assert error < 5e-3


if __name__ == "__main__":
    main()
