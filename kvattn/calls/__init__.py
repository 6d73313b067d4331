"""One call to a backend: its checks, its `torch.compile` operators, and the warm-up that rehearses it."""
