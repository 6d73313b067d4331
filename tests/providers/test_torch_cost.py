"""The torch provider's work, counted and not timed."""

import pytest
import torch

from kvattn import AttentionBackend, AttentionMetadata
from kvattn.providers.torch import arithmetic
from tests.support.harness import make_spec


@pytest.mark.parametrize("chain", [False, True], ids=["causal", "parents"])
@pytest.mark.parametrize(("heads", "short", "long"), [(2, 512, 4096), (32, 1 << 14, 1 << 16)])
def test_window_costs_in_proportion_to_the_tokens(monkeypatch, heads, short, long, chain):
    def blocks_and_scores(tokens):
        scores = []
        monkeypatch.setattr(arithmetic, "attend_plain", lambda _, q, keys: scores.append(keys.visible.numel()) or q)
        spec = make_spec((heads, 1), 1, window=16)
        backend = AttentionBackend(spec, num_layers=1, num_pages=1, page_size=tokens, device="cpu")
        metadata = AttentionMetadata([0, tokens], [tokens], [[0]], parents=range(-1, tokens - 1) if chain else None)
        backend.attend(0, torch.zeros(tokens, heads, 1, dtype=spec.dtype), backend.plan(metadata))
        return len(scores), sum(scores)

    for little, much in zip(blocks_and_scores(short), blocks_and_scores(long), strict=True):
        assert much / little == pytest.approx(long / short, rel=0.05)
