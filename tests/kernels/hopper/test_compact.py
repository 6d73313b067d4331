"""The Gluon kernels on compact caches, in the variants and at the sizes that `tests/formats` does not reach."""

import pytest
import torch

from kvattn import AttentionBackend, PagedKVCache, SummaryDecode
from tests.support import summary_oracle
from tests.support.harness import DEVICE, FP16, HOPPER, MIXED, Batch, assert_close, make_batch, make_spec, per_head

pytestmark = pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
FORMATS = pytest.mark.parametrize("kv_format", ["int8", "k6v4"])


@FORMATS
def test_each_program_takes_many_pieces(kv_format):
    requests = [(300 + 7 * index, 900 + 31 * index) for index in range(24)] + [
        (1 + n % 4, 9 * n + 4) for n in range(400)
    ]
    batch = make_batch("hopper", requests, make_spec((32, 8), 128, kv_format=kv_format))
    assert "decode: hopper" in batch.backend.explain()
    batch.attend_and_check()


@pytest.mark.parametrize(
    ("spec", "sight"),
    [
        (make_spec((7, 1), 128, FP16, kv_format="k6v4", window=300, soft_cap=5.0), "parents"),
        (make_spec((40, 2), 64, FP16, kv_format="int8", chunk=200), "mask"),
        (make_spec((4, 2), 96, value_dim=48, kv_format="int8"), "spans"),
        (make_spec((4, 2), 64, value_dim=256, kv_format="k6v4"), "mask"),
    ],
    ids=["tree", "two columns", "padded heads", "wide values"],
)
def test_options_combine(spec, sight):
    batch, (sinks, slopes) = make_batch("hopper", MIXED, spec, page_size=48), per_head(spec)
    batch.attend_and_check(sinks=sinks, alibi_slopes=slopes, **{sight: getattr(batch, f"random_{sight}")()})


@FORMATS
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_a_prompts_keys_and_values_far_outside_float16(kv_format, size):
    batch = make_batch("hopper", [(200, 200)], make_spec(kv_format=kv_format))
    batch.q, batch.k, batch.v = batch.q / size, batch.k * size, batch.v * size
    batch.v[-1] *= 1e9  # which the other rows do not see, and so must lose no precision to
    out, _ = batch.forward_and_check()
    assert_close(out[:-1], batch.expected()[0][:-1], batch.spec.dtype)


@FORMATS
def test_rows_that_go_token_by_token(kv_format):
    spec = make_spec(kv_format=kv_format)
    rows = torch.zeros(1100, 16, 2, spec.row_bytes, dtype=torch.uint8, device=DEVICE)
    Batch(AttentionBackend.from_cache(spec, PagedKVCache.wrap_rows(spec, [rows]), "hopper"), MIXED).attend_and_check()


@pytest.mark.parametrize("page_size", [16, 64])
def test_summary_decode_attends_the_picked_blocks(page_size):
    spec = make_spec((8, 2), 128, kv_format="k6v4", summary=SummaryDecode(512, block_size=16, dense_below=0))
    batch = make_batch("hopper", [(1, 3001)], spec, page_size).fill_new_tokens()
    backend = batch.backend
    backend.refresh_summaries(0, batch.table[0, :-1])
    out, blocks, _ = backend.summary_decode(0, batch.q, backend.plan(batch.metadata()), return_selection=True)
    assert "decode: hopper" in backend.explain()
    assert_close(out[0], summary_oracle.attend(spec, batch.q[0], *batch.stored(0), blocks[0].tolist())[0], spec.dtype)
