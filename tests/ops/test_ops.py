"""`kvattn.ops`, down both of its paths, against loops written from each function's definition."""

import math
import re
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch.nn.functional import normalize

from kvattn import ops
from tests.support import oracle
from tests.support.harness import (
    BF16,
    DEVICE,
    E4M3,
    E5M2,
    FP16,
    FP32,
    GPU,
    assert_close,
    assert_same_bits,
    int32,
    launch_kinds,
    randn,
)


def make_table(positions, dim, dtype=FP32):
    angles = torch.arange(positions).double()[:, None] * 1e4 ** -(torch.arange(0, dim, 2).double() / dim)
    return torch.cat([angles.cos(), angles.sin()], 1).to(DEVICE, dtype)


def random_bits(*shape, dtype=BF16):
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).to(DEVICE).view(dtype)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("dtype", "heads", "dim"), [(BF16, (40, 8), 128), (FP16, (3, 5), 20), (FP32, (2, 1), 512)])
def test_rotary_of_slices_of_one_projection(route, dtype, heads, dim, in_place):
    tokens = 2000 if GPU else 3
    projection, positions = randn(tokens, (sum(heads) + 1) * dim, dtype=dtype), torch.randint(500, (tokens,))
    before = projection.clone()
    inputs = projection.split([heads[0] * dim, heads[1] * dim, dim], 1)[:2]
    wanted = [oracle.rotate(x.unflatten(1, (-1, dim)), positions, 1e4).flatten(1) for x in inputs]
    outs = inputs if in_place else [torch.full_like(x, math.nan) for x in inputs]
    ops.rotary_embedding_neox(*outs, positions.to(DEVICE), *inputs, make_table(500, dim))
    for got, want in zip(outs, wanted, strict=True):
        torch.testing.assert_close(got.double(), want, rtol=0.51 * torch.finfo(dtype).eps, atol=1e-6)
    untouched = slice(-dim if in_place else None, None)
    assert_same_bits(projection[:, untouched], before[:, untouched])


def test_rotary_with_a_16_bit_table_computes_in_float32(route):
    x, table, out = randn(2, 64), make_table(9, 64, BF16), torch.empty(2, 2, 64, dtype=BF16, device=DEVICE)
    ops.rotary_embedding_neox(*out, int32([8, 3]), x, x, table)
    (cos, sin), (first, second) = table[[8, 3]].float().chunk(2, 1), x.float().chunk(2, 1)
    assert_same_bits(out[1], torch.cat([first * cos - second * sin, second * cos + first * sin], 1).to(BF16))


def test_rotary_position_on_the_device_that_the_table_lacks_gives_nan(route, as_if_on_device):
    x, positions = randn(3, 64), int32([-1, 0, 9])
    positions.resident, out = True, torch.zeros(2, 3, 64, dtype=BF16, device=DEVICE)
    ops.rotary_embedding_neox(*out, positions, x, x, make_table(9, 64))
    assert out[:, [0, 2]].isnan().all()
    assert_same_bits(out[0, 1], x[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": lambda x: x[:1]}, "positions must have shape"),
        ({"positions": lambda x: x.float()}, "positions.dtype"),
        ({"positions": lambda x: x.cpu() + 9}, "positions must be at most 8"),
        ({"query": lambda x: x[:, :100]}, "query must have whole heads of 64"),
        ({"key": lambda x: x.half()}, "key.dtype"),
        ({"out_key": lambda x: x[:1]}, "out_key must have shape"),
        ({"out_key": lambda x: x[:1].expand(2, -1)}, "out_key is written to"),
        ({"cos_sin_cache": lambda x: x[:, :1]}, "cos_sin_cache"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_rotary_is_refused_before_anything_is_written(change, message):
    outs = {"out_query": randn(2, 128) * 0, "out_key": randn(2, 64) * 0}
    given = outs | {"positions": int32([0, 1]), "query": randn(2, 128), "key": randn(2, 64)}
    given["cos_sin_cache"] = make_table(9, 64)
    with pytest.raises((ValueError, TypeError), match=message):
        ops.rotary_embedding_neox(**given | {name: spoil(given[name]) for name, spoil in change.items()})
    assert not any(out.any() for out in outs.values())


CACHES = {  # as [2, pages, page_size, heads, dim]
    "plain": lambda make: make(2, 3, 5, 2, 40),
    "halves, heads first": lambda make: make(3, 2, 2, 5, 40).permute(1, 0, 3, 2, 4),
    "unaligned": lambda make: make(2, 3, 5, 2, 43)[..., 1:41],
}


@pytest.mark.parametrize("layout", CACHES)
@pytest.mark.parametrize(("dtype", "slot_dtype"), [(BF16, torch.int64), (FP32, torch.int32)])
def test_cache_write_copies_bits_with_any_strides_and_touches_nothing_else(route, layout, dtype, slot_dtype):
    caches = CACHES[layout](lambda *shape: random_bits(*shape, dtype=dtype))
    new = random_bits(2, 6, 2, 80, dtype=dtype).permute(2, 1, 0, 3)[..., :40]
    want = caches.clone()
    for token, slot in ((0, 14), (2, 0), (3, 7)):  # the last two rows have no slot
        want[:, slot // 5, slot % 5] = new[:, token]
    ops.reshape_and_cache_flash(*new, *caches, int32([14, -1, 0, 7]).to(slot_dtype), "auto", 3.0, None)
    assert_same_bits(caches, want)


@pytest.mark.parametrize(
    ("name", "fp8", "storage"), [("fp8", E4M3, torch.uint8), ("fp8_e4m3", E4M3, E4M3), ("fp8_e5m2", E5M2, E5M2)]
)
@pytest.mark.parametrize("scale", [0.25, [0.25], [0.5, 1e-5]], ids=str)
def test_fp8_cache_write_divides_by_its_scale_and_saturates(route, name, fp8, storage, scale):
    new, caches = randn(2, 2, 2, 64), torch.zeros(2, 1, 2, 2, 64, dtype=storage, device=DEVICE)
    scales = torch.tensor(scale, device=DEVICE)
    ops.reshape_and_cache_flash(*new, *caches, int32([1, 0]), name, scale if scale == 0.25 else scales, 2 * scales)
    for rows, cache, factor in zip(new, caches, (scales, 2 * scales), strict=True):
        largest = torch.finfo(fp8).max
        want = (rows.float().cpu() / factor.reshape(-1, 1).cpu()).clamp(-largest, largest).flip(0).to(fp8)
        assert_same_bits(cache[0].view(fp8).cpu(), want)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": torch.zeros(2, 2, 32)}, "value.dtype"),
        ({"value_cache": torch.zeros(2, 4, 2, 16, dtype=BF16)}, "value_cache must have shape"),
        ({"slot_mapping": [0, 1, 2]}, "at most key's 2 rows"),
        ({"slot_mapping": [0, 8]}, "slot_mapping must be at most 7"),
        ({"kv_cache_dtype": "int8"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "fp8"}, "key_cache.dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_cache_write_is_refused_before_anything_is_written(change, message):
    caches = torch.zeros(2, 2, 4, 2, 32, dtype=BF16, device=DEVICE)
    given = {"key": randn(2, 2, 32), "value": randn(2, 2, 32), "key_cache": caches[0], "value_cache": caches[1]}
    given |= {"slot_mapping": [0, 1], "kv_cache_dtype": "auto", "k_scale": 1.0, "v_scale": 1.0}
    with pytest.raises((ValueError, TypeError), match=message):
        ops.reshape_and_cache_flash(**given | change)
    assert not caches.any()


@pytest.mark.parametrize("v_scale", [0.0, None, torch.ones(3), torch.tensor(-1.0)], ids=str)
def test_bad_fp8_scale_is_refused_before_anything_is_written(v_scale):
    caches = torch.zeros(2, 1, 4, 2, 32, dtype=torch.uint8, device=DEVICE)
    with pytest.raises((ValueError, TypeError), match="v_scale"):
        ops.reshape_and_cache_flash(*randn(2, 1, 2, 32), *caches, [0], "fp8", 1.0, v_scale)
    assert not caches.any()


def gather(key, value, selected, workspace, block=4, window=6, alignment=None):
    sizes = {"raw_block_size": block, "local_window_tokens": window, "local_alignment_tokens": alignment}
    return ops.fused_summary_decode_gather(key, value, selected, **sizes, workspace=workspace)


@pytest.mark.parametrize(
    ("length", "block", "window", "alignment", "dtype"),
    [(50, 4, 6, None, BF16), (50, 3, 7, 9, FP32), (1, 4, 6, 8, FP16), (301, 16, 64, 32, E4M3)],
)
def test_gather_copies_selected_blocks_then_the_window(route, length, block, window, alignment, dtype):
    key = random_bits(2, length + 3, 2, 24, dtype=dtype).transpose(1, 2)[:, :, :length]
    value = random_bits(2, 2, 24, length, dtype=dtype).mT
    chosen, workspace = [[12, -1, 0, 0], [2**62, 3, -7, 11]], {}
    selected = torch.tensor(chosen, device=DEVICE).T.contiguous().T[:, None]
    *gathered, mask = gather(key, value, selected, workspace, block, window, alignment)

    step = alignment or block
    start = max(length - window, 0) // step * step
    for request, blocks in enumerate(chosen):
        tokens = [at * block + row if at >= 0 else length for at in blocks for row in range(block)]
        tokens = [min(token, length) for token in (*tokens, *range(start, start + window + step - 1))]
        safe = [min(token, length - 1) for token in tokens]
        assert mask[request, 0, 0].tolist() == [token < length for token in tokens]
        assert (workspace["candidates"][request].tolist(), workspace["safe"][request].tolist()) == (tokens, safe)
        for got, source in zip(gathered, (key, value), strict=True):
            assert got.is_contiguous()
            assert_same_bits(got[request], torch.stack([source[request, :, token] for token in safe], 1))


def test_gather_reuses_its_workspace_until_a_shape_or_dtype_changes(route):
    cache, selected, workspace = randn(1, 2, 30, 16), int32([[[1]]]), {}
    first = gather(cache[:, :, :20], cache[:, :, :20], selected, workspace)
    grown = gather(cache, cache, selected, workspace)
    assert all(a is b is workspace[name] for a, b, name in zip(first, grown, ("key", "value", "mask"), strict=True))
    assert_same_bits(grown[0][:, :, 4:10], cache[:, :, 24:])
    assert gather(cache.half(), cache.half(), selected, workspace)[0].dtype == FP16
    assert gather(cache, cache, selected[..., :0], workspace)[2].shape == (1, 1, 1, 9)


def test_gather_compiles_once_as_the_cache_grows(route, monkeypatch):
    if route == "torch":
        pytest.skip("compiles nothing")
    from kvattn.kernels.standalone import gather as kernel

    signatures = set()
    monkeypatch.setattr(kernel, "launch", lambda *args: signatures.add(launch_kinds(args[4:])))
    for length in (1, 15, 16, 17, 256):
        gather(*randn(2, 1, 2, length, 64), int32([[[0]]]), {})
    assert len(signatures) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": torch.zeros(1, 2, 8, 8, dtype=BF16)}, "value must have shape"),
        ({"value": torch.zeros(1, 2, 9, 8)}, "value must have key's dtype"),
        ({"key": torch.zeros(2, 9, 8, dtype=BF16)}, "key must have shape"),
        ({"selected": torch.zeros(1, 2, 1, dtype=torch.int32)}, "selected must have shape"),
        ({"block": 0}, "raw_block_size"),
        ({"window": 0}, "local_window_tokens"),
        ({"alignment": 6}, "multiple of raw_block_size"),
        (dict.fromkeys(("key", "value"), torch.zeros(1, 2, 0, 8)), "tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_gather_is_refused_before_anything_is_written(change, message):
    given = {"key": randn(1, 2, 9, 8), "value": randn(1, 2, 9, 8), "selected": int32([[[0]]]), "workspace": {}}
    with pytest.raises(ValueError, match=message):
        gather(**given | change)
    assert not given["workspace"]


def householder_chunks(bounds, heads, dim, chunk):
    """`w1` and `w2` for near reflections, which keep every key's length and so every error."""
    w = normalize(randn(bounds[-1], heads, dim, dtype=FP32), dim=2).double()
    w2 = torch.empty_like(w)
    for begin, end in pairwise(bounds):
        for start in range(begin, end, chunk):
            rows = w[start : min(start + chunk, end)].transpose(0, 1)
            lower = torch.eye(rows.shape[1], device=DEVICE) + (1.99 * rows @ rows.mT).tril(-1)
            w2[start : start + rows.shape[1]] = (lower.inverse() @ (1.99 * rows)).transpose(0, 1)
    return w, w2


def carried_by_definition(k, w1, w2, bounds, chunk):
    k, w1, w2 = (x.flatten(0, 1).transpose(0, 1).double().clone() for x in (k, w1, w2))
    for begin, end in pairwise(bounds):
        for start in range(begin + chunk, end, chunk):
            later = slice(start, min(start + chunk, end))
            k[:, begin:start] -= (k[:, begin:start] @ w2[:, later].mT) @ w1[:, later]
    return k.transpose(0, 1)


@pytest.mark.parametrize(
    ("dtypes", "dim", "chunk", "bounds", "packed"),
    [
        ((BF16, BF16), 64, 64, [0, 8200 if GPU else 330], False),
        ((BF16, FP32), 128 if GPU else 32, 32, [0, 100, 200], False),
        ((FP16, FP16), 20, 5, [0, 23, 23, 24, 40], True),
        ((FP32, FP32), 32, 16, [0, 50, 66], True),
        ((FP32, FP32), 32, 1000, [0, 2100], False),  # too large a chunk for the kernel
    ],
)
def test_keys_are_carried_through_every_later_chunk_of_their_sequence(route, dtypes, dim, chunk, bounds, packed):
    batch = 1 if packed else len(bounds) - 1
    w1, w2 = (x.to(dtypes[1]).unflatten(0, (batch, -1)) for x in householder_chunks(bounds, 2, dim, chunk))
    k = randn(*w1.shape, dtype=dtypes[0])
    got = ops.prepare_k_cache_fn(k, w1, w2, int32(bounds) if packed else None, chunk, use_cache=True)
    assert (got.shape, got.dtype) == (k.shape, k.dtype)
    assert_close(got.flatten(0, 1), carried_by_definition(k, w1, w2, bounds, chunk), k.dtype)


def test_keys_are_not_prepared_without_use_cache_but_are_still_checked():
    k = randn(2, 8, 1, 16)
    assert ops.prepare_k_cache_fn(k, k, k, None, 4) is None
    for arguments, message in [
        ((k, k[:1], k, None, 4), "w1 must have shape"),
        ((k, k, k, None, 0), "BS"),
        ((k, k, k, [0, 16], 4), "batch of 1"),
        ((k[:1], k[:1], k[:1], [0, 7], 4), "must end with k's 8 tokens"),
        ((k[:1], k[:1], k[:1], [0, 5, 3, 8], 4), "must not decrease"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.prepare_k_cache_fn(*arguments)


@pytest.mark.parametrize("page", ["ops.md", "flashinfer.md", "path.md"])
def test_examples_in_the_docs_run(page):
    text, names = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    assert names["out"].isfinite().all()
    assert names["out"].any()
