"""Greedy decoding that checks a tree of drafts in each step, and gives the tokens that plain decoding gives.

Runs on a CPU or a GPU, with a small model of random weights, and checks its own results.
"""

from dataclasses import dataclass, replace

import torch
from llama import Llama, with_random_weights

from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, PageAllocator

# In float32, since in 16 bits a step's shape changes the rounding enough to settle a near tie the other way.
DEVICE, DTYPE = torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.float32
BRANCHES = (4, 2, 2)  # how many children a draft has, at each depth
NEW_TOKENS = 48


@dataclass
class Tree:
    """The root is the latest token, which is certain but not cached yet. The others are guesses."""

    tokens: list[int]
    parents: list[int]

    @classmethod
    def draft(cls, root: int, likely_next: list[list[int]]) -> "Tree":
        tree, level = cls([root], [-1]), range(1)
        for count in BRANCHES:
            for parent in level:
                tree.tokens += likely_next[tree.tokens[parent]][:count]
                tree.parents += [parent] * count
            level = range(level.stop, len(tree.tokens))
        return tree

    def verify(self, picks: list[int]) -> list[int]:
        """The path from the root on which each token is the model's pick after its parent."""
        path = [0]
        for node, (token, parent) in enumerate(zip(self.tokens, self.parents, strict=True)):
            if parent == path[-1] and token == picks[parent]:
                path.append(node)
        return path


class Decoder:
    def __init__(self, model: Llama) -> None:
        spec, layers = AttentionSpec.from_hf_config(model.config, dtype=DTYPE), len(model.layers)
        self.model, self.backend = model, AttentionBackend(spec, num_layers=layers, num_pages=32, device=DEVICE)
        self.pages = PageAllocator(self.backend.cache)

    def logits(self, tokens: list[list[int]], metadata: AttentionMetadata) -> tuple[torch.Tensor, ...]:
        """One step. Takes each request's new tokens, and returns each request's logits."""
        joined = torch.tensor([token for own in tokens for token in own], device=DEVICE)
        hidden = self.model(joined, self.backend, self.backend.plan(metadata))
        return self.model.lm_head(hidden).split([len(own) for own in tokens])

    def step(self, tokens: dict[int, list[int]]) -> tuple[torch.Tensor, ...]:
        return self.logits(list(tokens.values()), self.pages.grow({name: len(own) for name, own in tokens.items()}))


def likely_next_tokens(model: Llama) -> list[list[int]]:
    """Stands for your drafter: the model's best guesses after each token, with its attention left out."""
    x = model.embed_tokens.weight
    for layer in model.layers:
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return model.lm_head(model.norm(x)).topk(max(BRANCHES)).indices.tolist()


def decode_plainly(model: Llama, prompts: list[list[int]]) -> list[list[int]]:
    decoder, new = Decoder(model), dict(enumerate(prompts))
    answers: list[list[int]] = [[] for _ in prompts]
    for _ in range(NEW_TOKENS):
        for answer, logits in zip(answers, decoder.step(new), strict=True):
            answer.append(int(logits[-1].argmax()))
        new = {name: answer[-1:] for name, answer in enumerate(answers)}
    return answers


def decode_with_trees(model: Llama, prompts: list[list[int]]) -> tuple[list[list[int]], int]:
    """Also returns the number of steps."""
    decoder, likely_next, steps = Decoder(model), likely_next_tokens(model), 1
    answers = [[int(logits[-1].argmax())] for logits in decoder.step(dict(enumerate(prompts)))]
    while trees := {
        name: Tree.draft(own[-1], likely_next) for name, own in enumerate(answers) if len(own) < NEW_TOKENS
    }:
        # 1. Make room for every draft, and say whose child each is.
        metadata = decoder.pages.grow({name: len(tree.tokens) for name, tree in trees.items()})
        metadata = replace(metadata, parents=[parent for tree in trees.values() for parent in tree.parents])

        # 2. One step gives each draft the logits that plain decoding of its path would.
        logits, steps = decoder.logits([tree.tokens for tree in trees.values()], metadata), steps + 1

        # 3. Keep the path that the model agrees with. Its keys and values move into place, and the rest go.
        for (name, tree), own in zip(trees.items(), logits, strict=True):
            picks = own.argmax(-1).tolist()
            path = tree.verify(picks)
            decoder.pages.accept(name, len(tree.tokens), path)
            answers[name] += [picks[node] for node in path]
    return [answer[:NEW_TOKENS] for answer in answers], steps


def make_job() -> tuple[Llama, list[list[int]]]:
    torch.manual_seed(0)
    model = with_random_weights("tiny", torch.device("cpu"), DTYPE).to(DEVICE)  # the same weights on every device
    return model, [torch.randint(model.config["vocab_size"], [length]).tolist() for length in (5, 20, 33)]


def main() -> None:
    model, prompts = make_job()
    answers, steps = decode_with_trees(model, prompts)
    assert answers == decode_plainly(model, prompts)
    print(f"{NEW_TOKENS} tokens for each of {len(prompts)} requests, the same as plain decoding's, in {steps} steps")


if __name__ == "__main__":
    main()
