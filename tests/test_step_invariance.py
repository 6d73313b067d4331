"""A token's bits are the same however its request was cut into steps."""

from itertools import pairwise

import pytest
import torch

from kvattn import AttentionMetadata, Rotary, SummaryDecode
from tests.support.harness import E4M3, GPU, assert_same_bits, make_backend, make_batch, make_spec, randn

TOKENS = 3000 if GPU else 140


@pytest.mark.parametrize("options", [{}, {"window": 70, "kv_dtype": E4M3, "soft_cap": 5.0}], ids=str)
def test_a_prompt_its_chunks_and_its_decodes_give_the_same_bits(provider, seeded, options):
    backend = make_backend(provider, make_spec((2, 1), step_invariant=True, **options), num_pages=TOKENS // 15)
    for pages in (backend.cache.key(0), backend.cache.value(0)):
        pages.copy_(randn(*pages.shape))
    q, table = randn(TOKENS, 2, 64), [range(backend.cache.num_pages)]

    def attend(begin, end):
        return backend.attend(0, q[begin:end], backend.plan(AttentionMetadata([0, end - begin], [end], table)))

    whole, parts = (
        attend(0, TOKENS),
        [attend(*ends) for ends in pairwise([0, 1, 67, 70, TOKENS - 2, TOKENS - 1, TOKENS])],
    )
    assert_same_bits(torch.cat(parts), whole)


def test_every_kind_of_request_still_matches_the_oracle(provider, as_if_on_device):
    spec = make_spec(step_invariant=True, rotary=Rotary(1e4, 512))
    batch = make_batch(provider, [(1, 130), (0, 4), (1, 0), (5, 20)], spec, padding=1)
    assert spec.batch_invariant
    batch.forward_and_check(on_device=True, out_plan=batch.backend.static_plan(4, 8, 130))
    batch.attend_and_check(picked=batch.random_picks(20))


def test_summary_decode_is_refused():
    with pytest.raises(ValueError, match="summary cannot be combined with step_invariant"):
        make_spec(step_invariant=True, summary=SummaryDecode(256))
