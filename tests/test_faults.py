"""Small inputs of the kinds that broke other attention backends, with answers worked out by hand."""

import dataclasses
import math

import pytest
import torch

from kvattn import AttentionBackend, AttentionMetadata, PageAllocator, PagedKVCache, Rotary, SummaryDecode, merge_states
from tests.support import oracle
from tests.support.harness import (
    BF16,
    DEVICE,
    E4M3,
    E5M2,
    FP16,
    FP32,
    GPU,
    Batch,
    assert_close,
    assert_same_bits,
    fill_nan,
    make_backend,
    make_batch,
    make_spec,
    pages_for,
    per_head,
    resident,
)

ONE_HEAD = make_spec((1, 1))
BOTH_KERNELS = [(1, 40), (70, 85)]  # a decode, and a query long enough for prefill at any group size


def rows(values, heads=1, dim=64, dtype=BF16):
    """`[len(values), heads, dim]`, each token filled with its value."""
    return torch.as_tensor(values, device=DEVICE).to(dtype)[:, None, None].expand(-1, heads, dim).contiguous()


def attend_to(provider, values, q_len=1, spec=ONE_HEAD, page_size=16, **options):
    """With q zero, so that the output is the mean of the visible values. Unowned bytes are NaN and Inf."""
    pages = -(-len(values) // page_size)
    backend = make_backend(provider, spec, max(pages, 1), page_size)
    for cache, stored in ((backend.cache.key(0), [0] * len(values)), (backend.cache.value(0), values)):
        fill_nan(cache)
        if cache.itemsize > 1:
            cache[:, 1::2] = math.inf
        cache.flatten(0, 1)[: len(values)] = rows(stored, spec.num_kv_heads, dtype=spec.kv_dtype)
    plan = backend.plan(AttentionMetadata([0, q_len], [len(values)], [list(range(pages))]))
    return backend.attend(0, rows([0] * q_len, spec.num_q_heads, dtype=spec.dtype), plan, return_lse=True, **options)


def sparse_tensor(shape, strides):
    """Only the pages that are touched ever get memory, on a CPU."""
    span = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    return torch.empty(span, dtype=BF16, device=DEVICE).as_strided(shape, strides)


@pytest.mark.parametrize("tokens", [1, 80])
def test_last_pages_of_a_cache_beyond_32_bit_offsets(provider, tokens):
    pages = 2**21 + 8
    keys = sparse_tensor((pages, 16, 1, 64), (2048, 128, 64, 1))  # more than 2^32 elements
    values = sparse_tensor(keys.shape, (1024, 64, 64, 1))
    backend = AttentionBackend.from_cache(make_spec((1, 1), window=1), PagedKVCache.wrap([keys], [values]), provider)
    table = torch.arange(pages - 1, pages - 6, -1, dtype=torch.int32)[None]
    v = rows(range(1, tokens + 1))
    out = backend.forward(0, v * 0, v, v, backend.plan(AttentionMetadata([0, tokens], [tokens], table)))
    assert torch.equal(out, v)
    assert torch.equal(values[-1, 0], v[0])


@pytest.mark.parametrize("requests", [[(1, 20), (1, 5), (1, 33)], [(70, 70)]], ids=["decode", "prefill"])
def test_rows_that_lie_beyond_32_bit_offsets(provider, requests):
    batch = make_batch(provider, requests, make_spec((1, 1), rotary=Rotary(1e4, 128)))
    plan = batch.backend.plan(batch.metadata())
    want = batch.backend.forward(0, batch.q, batch.k, batch.v, plan)
    spacing = 2**30 if len(batch.q) == 3 else 2**25
    q, k, v, out = sparse_tensor((4, *batch.q.shape), (64, spacing, 64, 1))
    for spread, compact in ((q, batch.q), (k, batch.k), (v, batch.v)):
        spread.copy_(compact)
    assert_same_bits(batch.backend.forward(0, q, k, v, plan, out=out), want)
    unrotated = AttentionBackend.from_cache(ONE_HEAD, batch.cache, provider)
    plan = unrotated.plan(batch.metadata())
    assert_same_bits(unrotated.attend(0, q, plan), unrotated.attend(0, batch.q, plan))


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_one_key_in_a_page_of_nan_gives_its_value_exactly(provider, dtype):
    batch = make_batch(provider, [(1, 1)], make_spec((1, 1), dtype=dtype))
    batch.pages[1][:, 1::2] = math.inf
    assert_same_bits(batch.forward_and_check(return_lse=False), batch.v)


def test_nan_tail_in_small_pages(provider):
    assert (attend_to(provider, range(13), page_size=4)[0] == 6).all()


def test_nan_batch_leaves_nothing_behind_in_scratch_or_output(provider):
    requests = [(1, 700), (70, 90), (2, 300)]
    used, fresh = (make_batch(provider, requests, padding=2).fill_new_tokens() for _ in range(2))
    plan = used.backend.plan(used.metadata(), out=used.backend.static_plan(4, 128, 1024))
    out = used.backend.attend(0, torch.full_like(used.q, math.nan), plan).fill_(math.nan)
    used.backend.attend(0, used.q, used.backend.plan(used.metadata(), out=plan), out=out)
    plan = fresh.backend.plan(fresh.metadata(), out=fresh.backend.static_plan(4, 128, 1024))
    assert_same_bits(out, fresh.backend.attend(0, fresh.q, plan))
    used.check(out)


@pytest.mark.parametrize("kv_dtype", [None, E4M3])
def test_nan_in_one_request_stays_there(provider, kv_dtype):
    batch = make_batch(provider, [(70, 70), (1, 30), (45, 50), (2, 9)], make_spec(kv_dtype=kv_dtype)).fill_new_tokens()
    plan = batch.backend.plan(batch.metadata())
    clean = batch.backend.attend(0, batch.q, plan)
    batch.q[70:116] = math.nan
    out = batch.backend.attend(0, batch.q, plan)
    assert out[70:116].isnan().all()
    assert_same_bits(out[:70], clean[:70])
    assert_same_bits(out[116:], clean[116:])


def test_rows_before_the_first_key_are_empty(provider):
    out, lse = attend_to(provider, [5], q_len=3)
    assert torch.equal(out, rows([0, 0, 5]))
    assert lse.flatten().tolist() == [-math.inf, -math.inf, 0]


def test_merging_empty_states():
    outs = torch.stack([rows([math.nan, math.nan]), rows([math.inf, 3])])
    lses = torch.tensor([[[-math.inf], [-math.inf]], [[-math.inf], [1.5]]], device=DEVICE)
    out, lse = merge_states(outs, lses)
    assert torch.equal(out, rows([0, 3]))
    assert lse.flatten().tolist() == [-math.inf, pytest.approx(1.5)]


@pytest.mark.parametrize("step", [-9, -5, -2, 2, 5, 9])
def test_scores_that_climb_from_tile_to_tile(provider, step):
    """In logits for each 128 keys, and so on either side of the growth that the Hopper kernel lets pass unscaled."""
    batch = make_batch(provider, [(1, 640), (70, 640)], make_spec((1, 1), dtype=FP16)).fill_new_tokens()
    batch.q[..., 0] = 8
    for request in range(2):
        batch.pages[0][(*batch.index(request, 0, 640), 0, 0)] = (torch.arange(640) // 128 * step).to(DEVICE, FP16)
    batch.check(batch.backend.attend(0, batch.q, batch.backend.plan(batch.metadata()), return_lse=True))


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [[(3000, 3000), (1, 5)], [(20, 20), (1, 60_000), (7, 9)]])
def test_next_kernel_sees_all_rows_though_prefill_and_decode_run_together(provider, requests):
    batch = make_batch(provider, requests, make_spec((8, 2), 128, rotary=Rotary(1e4, 65536)))
    plan = batch.backend.plan(batch.metadata(on_device=True))
    want = batch.backend.forward(0, batch.q, batch.k, batch.v, plan)
    batch.check(want)
    copies = []
    torch.cuda._sleep(50_000_000)  # so that the launches queue up
    for _ in range(20):
        out = torch.full_like(want, math.nan)
        copies.append(batch.backend.forward(0, batch.q, batch.k, batch.v, plan, out=out).clone())
    for copy in copies:
        assert_same_bits(copy, want)


def test_window_of_one_gives_each_row_its_own_value(provider):
    batch = make_batch(provider, [(300, 300)], make_spec((1, 1), window=1))
    assert_same_bits(batch.attend_and_check()[0].double(), batch.stored(0)[1])


def test_request_with_no_keys_beside_one_that_is_split(provider):
    out, lse = make_batch(provider, [(1, 5), (1, 0), (1, 1500)], ONE_HEAD).forward_and_check()
    assert (out[1] == 0).all()
    assert lse[1] == -math.inf


@pytest.mark.parametrize("soft_cap", [None, 30.0])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("dtype", "size"), [(FP16, 300.0), (FP16, 30000.0), (BF16, 2.0**40)])
def test_scores_far_outside_the_range_of_fp16(provider, dtype, size, sign, soft_cap):
    batch = make_batch(provider, [(1, 600), (70, 200)], make_spec((1, 1), dtype=dtype, soft_cap=soft_cap))
    batch.fill_new_tokens().q.fill_(sign * size)
    keys = batch.pages[0]  # three levels of score, each shared by many keys, with which float32 has no trouble
    keys.copy_(keys[..., :1].round().clamp(-1, 1).expand_as(keys) * 64 + 256)
    result = batch.backend.attend(0, batch.q, batch.backend.plan(batch.metadata()), return_lse=True)
    assert result[0].isfinite().all()
    batch.check(result)
    batch.check(batch.backend.attend(0, batch.q, batch.backend.plan(batch.metadata())))


@pytest.mark.parametrize("heads", [(28, 4), (40, 8), (71, 1)])
def test_each_query_head_reads_its_own_kv_head(provider, heads):
    batch = make_batch(provider, [(1, 20), (11, 12)], make_spec(heads))
    batch.fill_new_tokens().pages[1].copy_(torch.arange(heads[1], device=DEVICE)[:, None])
    out = batch.backend.attend(0, batch.q, batch.backend.plan(batch.metadata()))
    assert (out == torch.arange(heads[0], device=DEVICE)[:, None] // (heads[0] // heads[1])).all()


def inside_nan(x, skip=8):
    """The same values, as a slice of a wider buffer of NaN."""
    wide = torch.full((*x.shape[:-1], x.shape[-1] + 2 * skip), math.nan, dtype=x.dtype, device=DEVICE)
    return wide[..., skip:-skip].copy_(x)


@pytest.mark.parametrize(
    ("dim", "page_size"),
    [(72, 1), (80, 5), (96, 48), (120, 256), (192, 1), (224, 5), (256, 48), (512, 256), (128, 256)],
)
def test_odd_head_and_page_sizes_inside_wider_buffers(provider, dim, page_size):
    spec, requests = make_spec((4, 1), dim), [(1, 300), (20, 70)]
    keys, values = (
        inside_nan(torch.zeros(pages_for(requests, page_size), page_size, 1, dim, dtype=BF16)) for _ in "kv"
    )
    batch = Batch(AttentionBackend.from_cache(spec, PagedKVCache.wrap([keys], [values]), provider), requests)
    batch.q, batch.k, batch.v = map(inside_nan, (batch.q, batch.k, batch.v))
    out = inside_nan(torch.zeros_like(batch.q))
    batch.check(batch.backend.forward(0, batch.q, batch.k, batch.v, batch.backend.plan(batch.metadata()), out=out))
    batch.check_stored()
    for written in (out, keys, values):
        assert written._base[..., :8].isnan().all()
        assert written._base[..., -8:].isnan().all()


LAYOUTS = {
    "halves": lambda empty, pages: empty(pages, 2, 16, 2, 64).unbind(1),
    "heads first": lambda empty, pages: empty(2, pages, 2, 16, 64).transpose(2, 3),
    "heads outermost": lambda empty, pages: empty(2, 2, pages, 16, 64).permute(0, 2, 3, 1, 4),
    "side by side": lambda empty, pages: empty(pages, 16, 2, 128).chunk(2, -1),
    "side by side, heads first": lambda empty, pages: empty(pages, 2, 16, 128).transpose(1, 2).chunk(2, -1),
    "padded pages": lambda empty, pages: empty(2, pages, 2048 + 40)[..., :2048].unflatten(2, (16, 2, 64)),
    "unaligned": lambda empty, pages: empty(2, pages, 16, 2, 67)[..., 1:65],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_the_cache_and_of_one_projection(provider, layout):
    spec, requests = make_spec(rotary=Rotary(1e4, 256)), [(1, 40), (33, 150)]
    keys, values = LAYOUTS[layout](lambda *shape: torch.zeros(shape, dtype=BF16, device=DEVICE), pages_for(requests))
    batch = Batch(AttentionBackend.from_cache(spec, PagedKVCache.wrap([keys], [values]), provider), requests)
    projection = inside_nan(
        torch.cat([batch.q, batch.k, batch.v], 1).flatten(1), skip=3 if layout == "unaligned" else 8
    )
    batch.q, batch.k, batch.v = projection.unflatten(1, (-1, 64)).split([4, 2, 2], 1)
    batch.forward_and_check()


def test_unaligned_and_transposed_rows(provider):
    batch = make_batch(provider, BOTH_KERNELS).fill_new_tokens()
    plan = batch.backend.plan(batch.metadata())
    want = batch.backend.attend(0, batch.q, plan)
    for change in (lambda x: inside_nan(x, skip=1), lambda x: x.transpose(0, 1).contiguous().transpose(0, 1)):
        out = change(torch.zeros_like(want))
        assert batch.backend.attend(0, change(batch.q), plan, out=out) is out
        assert_same_bits(out, want)


def test_rotating_the_last_channels_of_wider_heads(provider):
    batch = make_batch(provider, [(1, 40), (5, 9)], make_spec(rotary=Rotary(1e4, 64)))
    wide = torch.cat([batch.randn(6, 4, 128), batch.q], -1)
    before, batch.q = wide.clone(), wide[..., 128:]
    batch.forward_and_check()
    assert_same_bits(wide, before)


def test_lse_is_a_natural_log_that_merges(provider):
    (ones, four), (zeros, one) = attend_to(provider, [1] * 4), attend_to(provider, [0])
    out, lse = merge_states([ones, zeros], [four, one])
    assert torch.equal(out, rows([0.8]))
    assert float(lse) == pytest.approx(math.log(5))


def test_window_counts_the_row_itself(provider):
    assert (attend_to(provider, range(4), spec=make_spec((1, 1), window=2))[0] == 2.5).all()


@pytest.mark.parametrize("static", [False, True])
def test_mask_does_not_outlive_its_plan(provider, static):
    batch = make_batch(provider, BOTH_KERNELS).fill_new_tokens()
    backend = batch.backend
    fresh = backend.attend(0, batch.q, backend.plan(batch.metadata()))
    out = backend.static_plan(2, 71, 85) if static else None
    masked = backend.attend(0, batch.q, backend.plan(batch.metadata(mask=batch.random_mask()), out=out))
    assert not torch.equal(masked, fresh)
    batch.check(backend.attend(0, batch.q, backend.plan(batch.metadata(), out=out)))


@pytest.mark.parametrize("static", [False, True])
def test_plans_made_and_run_back_to_back_on_a_busy_stream(provider, static):
    batches = [
        make_batch(provider, requests, seed=1).fill_new_tokens()
        for requests in ([(1, 500), (40, 60)], [(2, 9), (1, 300)])
    ]
    backend = batches[0].backend
    out = backend.static_plan(2, 64, 512) if static else None
    for _ in range(2 if GPU else 1):  # the first pass compiles, during which the stream drains
        if GPU:
            torch.cuda._sleep(100_000_000)
        results = [
            backend.attend(0, each.q, backend.plan(each.metadata(), out=out), cache=each.cache) for each in batches
        ]
    for batch, result in zip(batches, results, strict=True):
        batch.check(result)


def test_two_plans_are_alive_at_once_and_keep_their_metadata(provider, as_if_on_device):
    first, second = (make_batch(provider, requests).fill_new_tokens() for requests in (BOTH_KERNELS, [(3, 100)]))
    steps = first.metadata(on_device=True), dataclasses.replace(second.metadata(), block_table=second.table.int())
    plans = [first.backend.plan(step) for step in steps]
    for copied in (steps[0].query_start, steps[0].kv_lens, steps[1].block_table):
        copied.zero_()
    for batch, plan in zip((first, second), plans, strict=True):
        batch.check(first.backend.attend(0, batch.q, plan, cache=batch.cache))


def test_call_that_contradicts_its_plan_is_refused(provider):
    batch = make_batch(provider, BOTH_KERNELS)
    windowed = AttentionBackend.from_cache(make_spec(window=4), batch.cache, provider)
    with pytest.raises(ValueError, match="plan must come from a backend like this one"):
        windowed.attend(0, batch.q, batch.backend.plan(batch.metadata()))
    with pytest.raises(ValueError, match="got both"):
        batch.backend.write(0, batch.k, batch.v, batch.backend.plan(batch.metadata()), slot_mapping=[0])


def test_wide_heads_and_many_tokens_need_no_workspace_from_the_caller(provider):
    tokens = 8192 if GPU else 24
    batch = make_batch(provider, [(tokens, tokens)], make_spec((64, 4), 256)).fill_new_tokens()
    out = batch.backend.attend(0, batch.q, batch.backend.plan(batch.metadata()))
    assert_close(out[-24:], oracle.attend(batch.q[-24:], *batch.stored(0), scale=1 / 16)[0], BF16)


@pytest.mark.parametrize("shape", [(10, 9), (9, 10), (10,), (1, 10, 10)])
def test_mask_that_does_not_cover_the_new_tokens_is_refused(provider, shape):
    with pytest.raises(ValueError, match="mask"):
        make_backend(provider).plan(
            AttentionMetadata([0, 10], [20], [[0, 1]], mask=torch.ones(shape, dtype=torch.bool))
        )


@pytest.mark.parametrize("columns", [15, 20])
def test_mask_with_a_column_for_cached_keys_is_refused(provider, columns):
    mask = torch.ones(10, columns, dtype=torch.bool)
    with pytest.raises(ValueError, match="mask"):
        make_backend(provider).plan(AttentionMetadata([0, 10], [20], [[0, 1]], mask=mask))


@pytest.mark.parametrize(("keys", "q_len"), [(1, 1), (1024, 1), (1024, 70)])
def test_sink_counts_once_however_the_keys_are_split(provider, keys, q_len):
    out, _ = attend_to(provider, [1] * keys, q_len, sinks=torch.tensor([math.log(keys)], device=DEVICE))
    assert (out[-1] == 0.5).all()


def test_head_shards_with_alibi_equal_the_whole(provider):
    whole = make_batch(provider, [(1, 200), (40, 60)], make_spec((8, 4))).fill_new_tokens()
    slopes, shards = 2.0 ** -torch.arange(1, 9, device=DEVICE), []
    for q, keys, values, some in zip(
        whole.q.chunk(2, 1), *(x.chunk(2, 2) for x in whole.pages), slopes.chunk(2), strict=True
    ):
        backend = AttentionBackend.from_cache(make_spec(), PagedKVCache.wrap([keys], [values]), provider)
        shards.append(backend.attend(0, q, backend.plan(whole.metadata()), alibi_slopes=some))
    whole.check(torch.cat(shards, 1), alibi_slopes=slopes)


@pytest.mark.parametrize(
    ("kv_dtype", "scale", "value", "stored", "read"),
    [(E4M3, 4.0, 8, 2, 8), (E4M3, 1.0, 10000, 448, 448), (E5M2, 1.0, -math.inf, -57344, -57344)],
)
def test_fp8_divides_by_its_scale_and_saturates(provider, kv_dtype, scale, value, stored, read):
    backend = make_backend(provider, make_spec((1, 1), kv_dtype=kv_dtype))
    backend.cache.set_scales(0, 1.0, scale)
    out = backend.forward(0, rows([0]), rows([0]), rows([value]), backend.plan(AttentionMetadata([0, 1], [1], [[0]])))
    assert (backend.cache.value(0)[0, 0].float() == stored).all()
    assert (out == read).all()


def test_fp8_weights_do_not_vanish_over_a_long_context(provider):
    keys = 131072 if GPU or provider == "torch" else 8192
    assert (attend_to(provider, [1] * keys, spec=make_spec((1, 1), kv_dtype=E4M3))[0] == 1).all()


def test_longrope_does_not_switch_factors_under_cached_keys(provider):
    factors = {"short_factor": [1.0] * 32, "long_factor": [4.0] * 32, "original_max_position_embeddings": 8}
    spec = make_spec((1, 1), dtype=FP32, rotary=Rotary(1e4, 32, scaling={"type": "longrope", "factor": 4, **factors}))
    whole, stepwise = make_batch(provider, [(32, 32)], spec), make_backend(provider, spec)
    want = whole.backend.forward(0, whole.q, whole.k, whole.v, whole.backend.plan(whole.metadata()))
    for begin, end in [(0, 6), *((position, position + 1) for position in range(6, 32))]:
        plan = stepwise.plan(AttentionMetadata([0, end - begin], [end], [[0, 1]]))
        out = stepwise.forward(0, whole.q[begin:end], whole.k[begin:end], whole.v[begin:end], plan)
        assert_close(out, want[begin:end].double(), FP32)
    with pytest.raises(ValueError, match="max_positions"):
        stepwise.plan(AttentionMetadata([0, 1], [33], [[0, 1, 2]]))


@pytest.mark.parametrize("target", [(1, 9000 if GPU else 1100), (4, 300), (70, 200)], ids=str)
def test_batch_invariant_request_has_the_same_bits_anywhere(provider, as_if_on_device, target):
    spec = make_spec(batch_invariant=True)
    alone = make_batch(provider, [target], spec).fill_new_tokens()
    sinks, _ = per_head(spec)
    others = [
        (1 + index % 9 // 8 * 20, 21 + index * (90 if GPU else 1))
        for index in range(63 if GPU or provider == "torch" else 9)
    ]
    crowd = make_batch(provider, [*others[:5], target, *others[5:]], spec, seed=1, padding=3).fill_new_tokens()
    crowd.q[crowd.rows(5)] = alone.q
    for source, pages in zip(alone.pages, crowd.pages, strict=True):
        pages[crowd.index(5, 0, target[1])] = source[alone.index(0, 0, target[1])]
    for on_device in (False, True):
        want, got = (
            each.backend.attend(0, each.q, each.backend.plan(each.metadata(on_device)), return_lse=True, sinks=sinks)
            for each in (alone, crowd)
        )
        alone.check(want, sinks=sinks)
        for among, by_itself in zip(got, want, strict=True):
            assert_same_bits(among[crowd.rows(5)], by_itself)


@pytest.mark.parametrize("page", [-1, 10**6, 2**31 - 1, -(2**31), 2**32 + 1])
def test_bad_page_id_on_the_device_reads_as_zeros_and_is_never_written(provider, as_if_on_device, page):
    batch = make_batch(provider, [(1, 40), (70, 96)]).fill_new_tokens()
    table = batch.table.clone()
    for request, column in ((0, 2), (1, 3)):
        for pages in batch.pages:
            pages[table[request, column]] = 0
        table[request, column] = page
    plan = batch.backend.plan(
        dataclasses.replace(batch.metadata(on_device=True), block_table=resident(table, torch.int64))
    )
    batch.check(batch.backend.forward(0, batch.q, batch.k, batch.v, plan))
    untouched = sorted(set(range(batch.cache.num_pages)) - set(batch.table.flatten().tolist()))
    assert batch.pages[1][untouched].isnan().all()


def test_bad_slots_on_the_device_are_skipped(provider, as_if_on_device):
    backend, v = make_backend(provider, ONE_HEAD, num_pages=2), rows(range(1, 7))
    backend.write(0, v, v, slot_mapping=resident([32, -1, 2**32 + 3, 17, -(2**40), 2**62], torch.int64))
    assert torch.equal(backend.cache.value(0).flatten(0, 1), rows([0] * 17 + [4] + [0] * 14))
    backend.write(0, v, v, slot_mapping=resident([-1, 99]))
    assert backend.cache.value(0).float().sum() == 4 * 64


@pytest.mark.parametrize(
    ("change", "spoiled"),
    [
        ({"kv_lens": [40, 10**6, 9]}, slice(1, 71)),
        ({"kv_lens": [-5, 85, 9]}, slice(0, 1)),
        ({"max_query_len": 2}, slice(1, 71)),
        ({"max_kv_len": 50}, slice(1, 71)),
        ({"query_start": [0, 71, 1, 73]}, slice(None)),
        ({"query_start": [-9, 1, 71, 73]}, slice(None)),
        ({"query_start": [0, 1, 71, 75]}, slice(None)),
        ({"query_start": [0, 1, 2**31 - 1, -(2**31)]}, slice(None)),
        ({"slot_mapping": [-1] * 70}, slice(None)),
    ],
    ids=str,
)
def test_device_metadata_that_makes_no_sense_gives_nan_and_not_a_guess(provider, as_if_on_device, change, spoiled):
    batch = make_batch(provider, [*BOTH_KERNELS, (2, 9)]).fill_new_tokens()
    change = {name: resident(value) if isinstance(value, list) else value for name, value in change.items()}
    plan = batch.backend.plan(dataclasses.replace(batch.metadata(on_device=True), **change))
    out, lse = batch.backend.forward(0, batch.q, batch.k, batch.v, plan, return_lse=True)
    assert out[spoiled].isnan().all()
    assert lse[spoiled].isnan().all()
    want, _ = batch.expected()
    out[spoiled], want[spoiled] = 0, 0
    assert_close(out, want, BF16)


def test_a_request_within_the_sparse_budget_is_dense(provider):
    make_batch(provider, [(1, 50)], make_spec(summary=SummaryDecode(64, local_window=16))).forward_and_check()


def test_a_selected_block_inside_the_window_counts_once(provider):
    backend = make_backend(provider, make_spec((1, 1), summary=SummaryDecode(12, block_size=4, local_window=4)))
    backend.write(0, rows([0] * 8), rows(range(8)), slot_mapping=range(8))
    plan = backend.plan(AttentionMetadata([0, 1], [8], [[0]]))
    assert (backend.summary_decode(0, rows([0]), plan, selected=[[[1, 0]]]) == 3.5).all()


def step(backend, metadata, values, **options):
    """One step with q and k zero. Returns each row's mean of the values that it sees."""
    v = rows(values)
    return backend.forward(0, v * 0, v * 0, v, backend.plan(dataclasses.replace(metadata, **options)))[:, 0, 0].tolist()


def test_accepting_the_second_child_of_a_root_forgets_the_first(provider):
    backend = make_backend(provider, ONE_HEAD)
    pages = PageAllocator(backend.cache)
    assert step(backend, pages.grow({"a": 3}), [2, 100, 4], parents=[-1, 0, 0]) == [2, 51, 3]
    pages.accept("a", 3, [0, 2])
    assert step(backend, pages.grow({"a": 1}), [6]) == [4]


def test_window_of_a_draft_starts_from_its_depth(provider):
    """Both children see positions 1 and 2, and themselves."""
    backend = make_backend(provider, make_spec((1, 1), window=3))
    pages = PageAllocator(backend.cache)
    step(backend, pages.grow({"a": 2}), [30, 3])
    assert step(backend, pages.grow({"a": 3}), [6, 9, 27], parents=[-1, 0, 0]) == [13, 6, 12]


def test_fork_that_is_scheduled_before_its_parents_step_has_run(provider):
    backend = make_backend(provider, ONE_HEAD)
    pages = PageAllocator(backend.cache, defer_copies=True)
    first = pages.grow({"a": 2}), pages.take_copies(), [3, 6]
    pages.fork("a", "b")
    second = pages.grow({"b": 1}), pages.take_copies(), [9]
    outs = []
    for metadata, copy, values in (first, second):
        copy()
        outs += step(backend, metadata, values)
    assert outs == [3, 4.5, 6]


def test_unlike_keys_and_values_are_not_written_to_one_memory(provider):
    memory = torch.zeros(2, 16, 1, 64, dtype=BF16, device=DEVICE)
    backend = AttentionBackend.from_cache(ONE_HEAD, PagedKVCache.wrap([memory], [memory]), provider)
    with pytest.raises(ValueError, match="keys and values share memory"):
        backend.write(0, rows([1]), rows([2]), slot_mapping=[0])
    assert not memory.any()
