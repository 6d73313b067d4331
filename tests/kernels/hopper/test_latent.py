"""The Gluon kernel for latent attention, through each of its tiles, ways of copying and sources of pieces."""

import pytest
import torch

from kvattn import AttentionBackend, AttentionMetadata, PagedKVCache
from tests.support import forests
from tests.support.harness import (
    DEVICE,
    E4M3,
    E5M2,
    FP16,
    HOPPER,
    MIXED,
    Batch,
    assert_rounded_to_fp8,
    assert_same_bits,
    make_batch,
    make_spec,
    per_head,
    resident,
)

pytestmark = pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
DS_MLA = {"kv_format": "fp8_ds_mla"}
MANY = [(1 + index % 5, 70 + 13 * index) for index in range(200)] + [(2, 5000), (400, 900)]  # several for each program


def latent(heads, dim=576, value_dim=512, kv_heads=1, **options):
    return make_spec((heads, kv_heads), dim, value_dim=value_dim, latent=True, scale=dim**-0.5, **options)


def batch_of(spec, requests=MIXED, page_size=64):
    scales = (0.4, 0.4) if spec.kv_dtype in (E4M3, E5M2) else None
    return make_batch("hopper", requests, spec, page_size, padding=1, scales=scales)


@pytest.mark.parametrize("options", [{}, {"kv_dtype": E4M3}, DS_MLA], ids=["bf16", "fp8", "fp8_ds_mla"])
@pytest.mark.parametrize("heads", [16, 128])
def test_each_program_takes_many_pieces_of_every_key_and_of_picked_ones(heads, options):
    batch = batch_of(latent(heads, **options), MANY)
    batch.attend_and_check()
    batch.attend_and_check(picked=batch.random_picks(150))


@pytest.mark.parametrize(
    ("spec", "page_size", "sight"),
    [
        (latent(24, 320, 256, window=300, soft_cap=3.0), 48, "parents"),
        (latent(6, 256, 256, kv_heads=2, dtype=FP16, kv_dtype=E5M2, chunk=200), 5, "mask"),
        (latent(80, 512, 512, causal=False), 16, "spans"),
        (latent(20, 320, 256, kv_dtype=E4M3), 128, "spans"),
    ],
    ids=["tree", "mask", "two columns", "32 rows"],
)
def test_options_combine(spec, page_size, sight):
    batch, (sinks, slopes) = batch_of(spec, page_size=page_size), per_head(spec)
    options = {sight: getattr(batch, f"random_{sight}")(), "sinks": sinks, "alibi_slopes": slopes}
    batch.attend_and_check(**options)
    batch.attend_and_check(picked=batch.random_picks(90), **options)


@pytest.mark.parametrize("options", [{}, {"kv_dtype": E4M3}, DS_MLA], ids=["bf16", "fp8", "fp8_ds_mla"])
@pytest.mark.parametrize("size", [30.0, 2.0**40])
def test_a_lists_parts_are_merged_however_large_the_scores(options, size):
    batch = batch_of(latent(16, **options), [(1, 3000), (2, 2500)]).fill_new_tokens()
    batch.q *= size
    plan = batch.backend.plan(batch.metadata())
    for picked in (None, batch.random_picks(2048)):
        batch.check(batch.backend.attend(0, batch.q, plan, picked=picked), picked=picked)


@pytest.mark.parametrize("options", [{}, {"kv_dtype": E4M3}], ids=["bf16", "fp8"])
def test_a_shared_prefix_is_read_once(options):
    batch = forests.shared_batch("hopper", *forests.tree((1, 256), (23, 0), own=9), latent(16, **options))
    batch.attend_and_check()
    stats = batch.backend.plan(batch.metadata()).stats()
    assert stats.keys_read < stats.keys_needed / 4


@pytest.mark.parametrize("options", [{}, {"kv_dtype": E4M3}], ids=["bf16", "fp8"])
def test_batch_invariant_bits_depend_on_no_neighbour(options):
    batch = batch_of(latent(16, batch_invariant=True, **options), [(1, 3000), (3, 500), (1, 90)])
    out, _ = batch.attend_and_check()
    plan = batch.backend.plan(AttentionMetadata([0, 1], [3000], batch.table[:1]))
    assert_same_bits(batch.backend.attend(0, batch.q[:1], plan, return_lse=True)[0], out[:1])


def test_an_fp8_output_is_scaled():
    batch = batch_of(latent(16)).fill_new_tokens()
    scale = torch.full((1,), 0.01, device=DEVICE)
    out = batch.backend.attend(0, batch.q, batch.backend.plan(batch.metadata()), out_scale=scale)
    assert_rounded_to_fp8(out, batch.expected()[0] / 0.01)


def test_metadata_that_makes_no_sense_gives_nan():
    batch = batch_of(latent(16), [(1, 200), (1, 200)]).fill_new_tokens()
    backend, table = batch.backend, resident(batch.table)
    for picked in (None, batch.random_picks(4), batch.random_picks(700)):
        for starts, lengths, lost in [([0, 1, 2], [200, -3], [False, True]), ([0, 2, 1], [200, 200], [True, True])]:
            plan = backend.plan(AttentionMetadata(resident(starts), resident(lengths), table))
            assert backend.attend(0, batch.q, plan, picked=picked)[:2].isnan().flatten(1).all(1).tolist() == lost


def test_the_portable_kernels_take_the_same_plan_for_an_unaligned_cache():
    spec = latent(16)
    keys = torch.zeros(40, 16, 1, 584, dtype=spec.dtype, device=DEVICE)[..., 1:577]
    backend = AttentionBackend.from_cache(spec, PagedKVCache.wrap([keys], [keys[..., :512]]))
    assert "decode: triton (" in backend.explain()
    batch = Batch(backend, [(1, 300), (3, 100), (20, 20)])
    batch.attend_and_check()
    batch.attend_and_check(picked=batch.random_picks(50))
