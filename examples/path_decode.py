"""Decode with PaTH as the position encoding: one layer with random weights, and two continuations of one prompt."""

import torch
from torch.nn.functional import logsigmoid, normalize

from kvattn import AttentionSpec
from kvattn.path import PathDecoder

Q_HEADS, KV_HEADS, DIM, WIDTH = 4, 2, 64, 256
PROMPT, STEPS = 300, 150


class Projections(torch.nn.Module):
    """Turns hidden states `[tokens, WIDTH]` into what PaTH attention takes."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes = [Q_HEADS * DIM, KV_HEADS * DIM, KV_HEADS * DIM, KV_HEADS * DIM, KV_HEADS, Q_HEADS]
        self.linear = torch.nn.Linear(WIDTH, sum(self.sizes))

    def forward(self, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
        *rows, beta, g = self.linear(hidden).split(self.sizes, 1)
        q, k, v, w = (x.unflatten(1, (-1, DIM)) for x in rows)
        return q.bfloat16(), k.bfloat16(), v.bfloat16(), normalize(w, dim=2), 2 * beta.sigmoid(), logsigmoid(g + 4)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    project = Projections().to(device)
    layer = PathDecoder(AttentionSpec(Q_HEADS, KV_HEADS, DIM, torch.bfloat16), num_pages=8, device=device, gated=True)

    _, *prompt = project(torch.randn(PROMPT, WIDTH, device=device))
    layer.add("first", *prompt)
    layer.fork("first", "second")  # the prompt's three pages are shared, and are never written again

    hidden = torch.randn(2, WIDTH, device=device)
    for _ in range(STEPS):
        out = layer.decode(["first", "second"], *project(hidden))
        hidden = torch.nn.functional.layer_norm(hidden + out.flatten(1), (WIDTH,))
    print(f"Decoded {STEPS} tokens for each of 2 requests, after a shared prompt of {PROMPT}, on {device}.")
    print("The last outputs begin with", out[:, 0, :3].tolist())


if __name__ == "__main__":
    main()
