"""FlashInfer's latent wrapper and its append, against the oracle, and against FlashInfer where that is installed."""

import importlib
import math
from itertools import accumulate, pairwise

import pytest
import torch

import kvattn.compat.flashinfer as ours
from kvattn.compat.flashinfer.mla import MLAPlanMetadata
from tests.compat.flashinfer_programs import workspace
from tests.support import oracle
from tests.support.harness import (
    BF16,
    DEVICE,
    E4M3,
    GPU,
    assert_close,
    assert_same_bits,
    int32,
    needs_flashinfer,
    needs_triton,
    randn,
)

pytestmark = pytest.mark.usefixtures("seeded")
STEP = [(1, 70), (3, 20), (0, 5), (1, 1)] + [(1, 9000), (300, 2111)] * GPU
SCALE = 192**-0.5


class Latents:
    """Random requests in shuffled pages of 16, whose unowned slots are NaN."""

    def __init__(self, lengths=STEP, dims=(64, 16), heads=4, q_dtype=BF16, kv_dtype=BF16, pages=None):
        self.dims, (q_lens, kv_lens) = dims, zip(*lengths, strict=True)
        counts = [-(-kv_len // 16) for kv_len in kv_lens]
        self.starts, self.key_starts, page_starts = ([0, *accumulate(x)] for x in (q_lens, kv_lens, counts))
        self.q, self.k = (
            randn(sum(q_lens), heads, sum(dims), dtype=q_dtype),
            randn(sum(kv_lens), sum(dims), dtype=kv_dtype),
        )
        order = torch.randperm(pages or sum(counts) + 2)
        self.lists = int32(self.starts), int32(page_starts), int32(order[: sum(counts)].tolist()), int32(kv_lens)
        self.table = torch.nn.utils.rnn.pad_sequence(self.lists[2].split(counts), True, -1)
        cache = torch.full((len(order), 16, sum(dims)), math.nan, device=DEVICE)
        for row, keys in zip(self.table, self.k.float().split(kv_lens), strict=True):
            at = torch.arange(len(keys), device=DEVICE)
            cache[row[at // 16], at % 16] = keys
        self.cache = cache.to(kv_dtype)
        self.options = {
            **{"num_heads": heads, "head_dim_ckv": dims[0], "head_dim_kpe": dims[1], "page_size": 16},
            **{"causal": True, "sm_scale": SCALE, "q_data_type": q_dtype, "kv_data_type": kv_dtype},
        }

    def apart(self, x):
        return tuple(part.contiguous() for part in x.split(self.dims, -1))

    def planned(self, library=ours, **options):
        wrapper = library.BatchMLAPagedAttentionWrapper(workspace())
        wrapper.plan(*(() if "metadata" in options else self.lists), **self.options | options)
        return wrapper

    def expected(self, scales=(1, 1), scale=SCALE, **options):
        """With the LSE in natural logs."""
        k = torch.cat([part.double() * each for part, each in zip(self.apart(self.k), scales, strict=True)], 1)[:, None]
        results = [
            oracle.attend(
                self.q[slice(*rows)], k[slice(*keys)], k[slice(*keys), :, : self.dims[0]], scale=scale, **options
            )
            for rows, keys in zip(pairwise(self.starts), pairwise(self.key_starts), strict=True)
        ]
        return [torch.cat(parts) for parts in zip(*results, strict=True)]


def check(got, want, base=2, slack=3e-4):
    assert_close(got[0], want[0], BF16)
    torch.testing.assert_close(got[1].double(), want[1] / math.log(base), atol=slack, rtol=1e-5)


@pytest.mark.parametrize(("causal", "dims"), [(True, (512, 64)), (False, (64, 16)), (True, (64, 0))])
def test_two_caches_and_two_queries_by_position(route, causal, dims):
    batch = Latents(dims=dims)
    wrapper = ours.BatchMLAPagedAttentionWrapper(workspace())
    wrapper.plan(*batch.lists, 4, *dims, 16, causal, SCALE, BF16, BF16)
    check(wrapper.run(*batch.apart(batch.q), *batch.apart(batch.cache), return_lse=True), batch.expected(causal=causal))


@pytest.mark.parametrize("form", ["csr", "dense", "dual"])
def test_each_form_of_metadata_with_packed_or_split_tensors(form):
    batch, sinks = Latents(), randn(4).float()
    table = {
        "cum_seq_lens_q": batch.lists[0],
        "block_tables": batch.table,
        "seq_lens": batch.lists[3],
        "max_q_len": 300,
    }
    metadata = getattr(MLAPlanMetadata, form)(*batch.lists * (form != "dense"), **({} if form == "csr" else table))
    wrapper = batch.planned(metadata=metadata, lse_mode="basee", use_sinks=True)
    for view in (lambda x: x, batch.apart, lambda x: (x, x.split(batch.dims, -1))):
        out, lse = torch.empty_like(batch.q[..., :64]), torch.empty(len(batch.q), 4, device=DEVICE)
        options = {"out": out, "lse": lse, "return_lse_base_on_e": True, "sinks": sinks}
        assert wrapper.run(query=view(batch.q), kv_cache=view(batch.cache), **options) is out
        check((out, lse), batch.expected(sinks=sinks), base=math.e)


@pytest.mark.parametrize(("q_dtype", "q_scale", "scales"), [(BF16, None, (0.5, 2.0)), (E4M3, 0.7, (0.3, 0.3))])
def test_fp8_latents_and_rotary_parts_each_have_a_scale(route, q_dtype, q_scale, scales):
    batch = Latents(q_dtype=q_dtype, kv_dtype=E4M3)
    options = {"ckv_scale": scales[0], "kpe_scale": scales[1], "q_scale": q_scale, "return_lse": True}
    got = batch.planned(scale_mode="kv-per-tensor").run(query=batch.q, kv_cache=batch.apart(batch.cache), **options)
    assert got[0].dtype == BF16
    check(got, batch.expected(scales, SCALE * (q_scale or 1)))


@pytest.mark.parametrize("packed", [False, True])
def test_append_stores_both_parts_and_touches_nothing_else(route, packed):
    batch = Latents(dims=(512, 64))
    blank = torch.full_like(batch.cache, math.nan)
    caches = blank.split(batch.dims, -1) if packed else batch.apart(blank)
    _, indptr, indices, kv_lens = batch.lists
    places = ours.get_batch_indices_positions(int32(batch.key_starts), kv_lens, len(batch.k))
    new = slice(None) if GPU else slice(None, None, 9)
    parts, places = batch.k[new].split(batch.dims, -1), [x[new] for x in places]
    ours.append_paged_mla_kv_cache(*parts, *places, *caches, indices, indptr, (kv_lens - 1) % 16 + 1)
    at = batch.table[places[0], places[1] // 16], places[1] % 16
    want = torch.full_like(blank, math.nan).index_put_(at, batch.k[new])
    assert_same_bits(torch.cat(caches, -1), want)


@needs_triton
@pytest.mark.parametrize("route", ["triton"], indirect=True)
def test_graph_mode_fills_the_callers_buffers_and_a_graph_follows_each_plan(route):
    first, second = Latents([(2, 40), (1, 9)], pages=9), Latents([(1, 17), (2, 70)], pages=9)
    buffers = [int32([0] * size) for size in (3, 3, 9, 2)]
    wrapper, q, cache = ours.BatchMLAPagedAttentionWrapper(workspace(), True, *buffers), first.q, first.cache
    wrapper.plan(*first.lists, **first.options)
    out = wrapper.run(query=q, kv_cache=cache)
    assert_close(out, first.expected()[0], BF16)
    if GPU:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            wrapper.run(query=q, kv_cache=cache, out=out)
    wrapper.plan(*second.lists, **second.options)
    for buffer, given in zip(buffers, second.lists, strict=True):
        assert torch.equal(buffer[: len(given)], given)
    q.copy_(second.q), cache.copy_(second.cache)
    graph.replay() if GPU else wrapper.run(query=q, kv_cache=cache, out=out)
    assert_close(out, second.expected()[0], BF16)


@pytest.mark.gpu
@needs_flashinfer
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_real_flashinfer_has_the_same_conventions():
    batch = Latents([each for each in STEP if each[0]], dims=(512, 64), heads=16)
    wrapper = batch.planned(importlib.import_module("flashinfer"))
    check(wrapper.run(*batch.apart(batch.q), *batch.apart(batch.cache), return_lse=True), batch.expected(), slack=1e-2)


def test_bad_plan_is_refused_and_the_last_one_survives():
    batch = Latents([(2, 40), (1, 9)])
    wrapper, names = batch.planned(), ("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr")
    table = {"cum_seq_lens_q": batch.lists[0], "seq_lens": batch.lists[3]}
    for change, error, message in [
        ({"kv_len_arr": int32([49, 9])}, ValueError, r"kv_len_arr\[0\] must be from 0 to what its pages hold, 48"),
        ({"kv_indices": None}, TypeError, "kv_indices must be"),
        (dict.fromkeys(names), TypeError, "plan needs metadata"),
        ({"metadata": MLAPlanMetadata.csr(*batch.lists)}, ValueError, "cannot be arguments too"),
        (table | {"block_tables": batch.table + 1}, ValueError, "the same requests"),
        (table | {"block_tables": batch.table[:, :2]}, ValueError, "seq_lens must be at most 32"),
        ({"max_q_len": 1}, ValueError, "max_q_len must be from 2"),
        ({"sm_scale": None}, TypeError, "sm_scale must be a number"),
        ({"causal": None}, TypeError, "plan needs causal"),
        ({"head_dim_kpe": 128}, ValueError, "head_dim_kpe must be from 0 to 64"),
        ({"query_layout": "joined"}, ValueError, "query_layout must be"),
        ({"scale_mode": "kv-per-tensor"}, ValueError, "scale_mode must be"),
        ({"scale_mode": "bmm-scalar"}, NotImplementedError, "bmm-scalar"),
        ({"output_scale": "per-tensor"}, NotImplementedError, "output_scale"),
        ({"use_profiler": True}, NotImplementedError, "use_profiler"),
        ({"skip_softmax": True}, NotImplementedError, "skip_softmax"),
    ]:
        with pytest.raises(error, match=message):
            wrapper.plan(**dict(zip(names, batch.lists, strict=True)) | batch.options | change)
    assert_close(wrapper.run(query=batch.q, kv_cache=batch.cache), batch.expected()[0], BF16)


def test_bad_run_is_refused_before_anything_is_written():
    batch = Latents([(2, 40), (1, 9)], pages=4)
    wrapper = batch.planned(metadata=MLAPlanMetadata.csr(*(x.cpu() for x in batch.lists)))
    out, (ckv, kpe) = torch.zeros_like(batch.q[..., :64]), batch.apart(batch.cache)
    unsupported = "profiler_buffer kv_len page_table o_scale ckv_scale_arr bmm1_scale bmm2_scale"
    for change, error, message in [
        ({"query": batch.q[:2]}, ValueError, "q_nope must have shape"),
        ({"query": batch.q[..., :64]}, ValueError, "query must have shape"),
        ({"query": batch.q.half()}, TypeError, "q_nope.dtype"),
        ({"query": None}, TypeError, "either query, or q_nope and q_pe"),
        ({"query": None, "q_nope": batch.q[..., :64]}, TypeError, "q_pe must be of type Tensor"),
        ({"ckv_cache": ckv}, TypeError, "either kv_cache, or"),
        ({"kv_cache": [ckv, kpe]}, TypeError, "a tensor or a tuple of two"),
        ({"kv_cache": batch.cache[:3]}, ValueError, "the plan's 4"),
        ({"kv_cache": (ckv, kpe.repeat(2, 1, 1))}, ValueError, "kpe_cache must have ckv_cache's pages"),
        ({"ckv_scale": 2.0}, ValueError, "are for an fp8 cache"),
        ({"return_lse": True}, ValueError, "lse_mode='base2'"),
        ({"sinks": randn(4)}, ValueError, "use_sinks=True"),
        *(({name: 1.0}, NotImplementedError, name) for name in unsupported.split()),
    ]:
        with pytest.raises(error, match=message):
            wrapper.run(**{"query": batch.q, "kv_cache": batch.cache, "out": out} | change)
    assert not out.any()
