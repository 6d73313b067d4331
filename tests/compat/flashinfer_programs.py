"""Programs written for FlashInfer. Each takes the module to run on, and returns its results beside the oracle's.

They keep to bfloat16 and heads of 128, since the real FlashInfer compiles for minutes for each other variant.
"""

import math
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from tests.support import oracle
from tests.support.harness import BF16, DEVICE, E4M3, FP32, GPU, int32, randn

HEADS, KV_HEADS, DIM = (8, 2, 128) if GPU else (4, 1, 128)
PREFILLS = [(20, 45), (1, 70), (3, 3)] + ([(300, 2111), (700, 700), (1, 5000), (129, 257)] if GPU else [])
DECODES = [(1, 70), (1, 1), (1, 16)] + ([(1, 9000), (1, 333)] if GPU else [])
PROGRAMS = {}


class Outcome(NamedTuple):
    """`kind` says how closely two results must agree: "rows", "lse" or "exact"."""

    kind: str
    got: torch.Tensor
    want: torch.Tensor


def program(**cases):
    """Register a function once for each named set of options."""

    def register(function):
        for case, options in (cases or {"": {}}).items():
            PROGRAMS[f"{function.__name__} {case}".strip()] = partial(function, **options)
        return function

    return register


def workspace(size=128 << 20 if GPU else 16):
    return torch.zeros(size, dtype=torch.uint8, device=DEVICE)


def slopes(heads):
    whole = 2 ** math.floor(math.log2(heads))
    ours = [2 ** (-8 * (head + 1) / whole) for head in range(whole)]
    return torch.tensor(ours + [2 ** (-4 * (2 * head + 1) / whole) for head in range(heads - whole)], device=DEVICE)


def attend(q, k, v, mask=None, causal=False, window_left=-1, logits_soft_cap=None, sm_scale=None, **options):
    """One request in float64, straight from FlashInfer's conventions. Returns the output and the base-2 LSE."""
    q, k, v = q.double(), k.double(), v.double()
    row, key = torch.arange(len(q), device=DEVICE)[:, None], torch.arange(len(k), device=DEVICE)
    position = row + len(k) - len(q)
    if options.get("pos_encoding_mode") == "ROPE_LLAMA":  # both libraries round what they have rotated
        scale, theta = options.get("rope_scale", 1), options.get("rope_theta", 1e4)
        q, k = (
            oracle.rotate(x, at.double() / scale, theta).to(BF16).double() for x, at in ((q, position[:, 0]), (k, key))
        )
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (sm_scale or q.shape[2] ** -0.5)
    if logits_soft_cap:
        scores = logits_soft_cap * torch.tanh(scores / logits_soft_cap)
    if options.get("pos_encoding_mode") == "ALIBI":
        scores = scores + slopes(q.shape[1])[:, None, None] * (key - row)
    visible = (key <= position) | (not causal) if mask is None else mask
    if window_left >= 0:
        visible = visible & (key >= position - window_left)
    scores = scores.masked_fill(~visible, -math.inf)
    return torch.einsum("hij,jhd->ihd", scores.softmax(2).nan_to_num(), v), scores.logsumexp(2).T / math.log(2)


def outcomes(result, wanted):
    return [Outcome("rows", result[0], wanted[0]), Outcome("lse", result[1], wanted[1])]


def random_mask(q_len, kv_len):
    mask = torch.rand(q_len, kv_len) < 0.5
    mask[:, -1:] = True
    return mask.to(DEVICE)


class Requests:
    """Random requests, with their keys both end to end and in shuffled pages whose unowned slots are NaN."""

    def __init__(self, lengths, page_size=16, kv_dtype=BF16, heads=(HEADS, KV_HEADS), dim=DIM, spare_pages=2):
        self.lengths, self.sizes = lengths, (*heads, dim)
        q_lens, kv_lens = [q_len for q_len, _ in lengths], [kv_len for _, kv_len in lengths]
        counts = [-(-kv_len // page_size) for kv_len in kv_lens]
        self.qo_indptr, self.kv_indptr, page_indptr = (int32([0, *accumulate(x)]) for x in (q_lens, kv_lens, counts))
        self.q = randn(sum(q_lens), heads[0], dim)
        self.k, self.v = randn(2, sum(kv_lens), heads[1], dim).to(kv_dtype)
        pages = torch.randperm(sum(counts) + spare_pages)[: sum(counts)]
        self.lists = page_indptr, int32(pages.tolist()), int32([n and (n - 1) % page_size + 1 for n in kv_lens])
        cache = torch.full((sum(counts) + spare_pages, 2, page_size, heads[1], dim), math.nan, device=DEVICE)
        for own, keys in zip(pages.split(counts), torch.arange(sum(kv_lens)).split(kv_lens), strict=True):
            at = torch.arange(len(keys))
            cache[own[at // page_size], :, at % page_size] = torch.stack([self.k.float(), self.v.float()], 1)[keys]
        self.cache = cache.to(kv_dtype)

    def masks(self):
        return [random_mask(*lengths) for lengths in self.lengths]

    def expected(self, masks=None, **options):
        spans = zip(pairwise(self.qo_indptr.tolist()), pairwise(self.kv_indptr.tolist()), strict=True)
        results = [
            attend(self.q[slice(*rows)], self.k[slice(*keys)], self.v[slice(*keys)], masks and masks[index], **options)
            for index, (rows, keys) in enumerate(spans)
        ]
        return [torch.cat(parts) for parts in zip(*results, strict=True)]


def flat(masks):
    return masks and torch.cat([mask.flatten() for mask in masks])


def in_layout(cache, layout, as_pair=False):
    cache = cache.transpose(2, 3).contiguous() if layout == "HND" else cache
    return tuple(half.contiguous() for half in cache.unbind(1)) if as_pair else cache


WINDOW_AND_CAP = {"window_left": 9, "logits_soft_cap": 2.0}
ROPE = {"pos_encoding_mode": "ROPE_LLAMA", "rope_scale": 2.0, "rope_theta": 500.0}


@program(
    default={},
    causal={"causal": True, "sm_scale": 0.05},
    hnd={"kv_layout": "HND", "backend": "fa2"},  # FlashInfer's fa3 misreads this layout
    mask={"mask": "custom_mask", "causal": True},
    packed={"mask": "packed_custom_mask"},
    rope={"causal": True, **ROPE},
    alibi={"causal": True, "pos_encoding_mode": "ALIBI", "heads": 6},
)
def single_prefill(flashinfer, mask=None, kv_layout="NHD", heads=HEADS, **options):
    q_len, kv_len = (301, 777) if GPU else (19, 37)
    q, (k, v) = randn(q_len, heads, DIM), randn(2, kv_len, KV_HEADS, DIM)
    flags = random_mask(q_len, kv_len) if mask else None
    given = {mask: flashinfer.packbits(flags.flatten(), "little") if "packed" in mask else flags} if mask else {}
    kv = (x.transpose(0, 1).contiguous() if kv_layout == "HND" else x for x in (k, v))
    result = flashinfer.single_prefill_with_kv_cache(q, *kv, kv_layout=kv_layout, return_lse=True, **given, **options)
    return outcomes(result, attend(q, k, v, flags, **options))


@program(default={}, scaled={"q_scale": 0.5, "k_scale": 3.0, "v_scale": 4.0})
def single_decode(flashinfer, **scales):
    q, (k, v) = randn(HEADS, DIM), randn(2, 3001 if GPU else 100, KV_HEADS, DIM)
    result = flashinfer.decode.single_decode_with_kv_cache(q, k, v, return_lse=True, **scales)
    out, lse = attend(q[None] * scales.get("q_scale", 1), k.double() * scales.get("k_scale", 1), v)
    return outcomes(result, (out[0] * scales.get("v_scale", 1), lse[0]))


@program(
    default={},
    causal={"causal": True},
    fa3={"causal": True, "backend": "fa3"},
    hnd_pair={"causal": True, "layout": "HND", "as_pair": True, "page_size": 5},
    mask={"masked": True, "page_size": 1},
    window={"causal": True, **WINDOW_AND_CAP},
    # When FlashInfer splits the keys under a window, it assumes the causal rule.
    left_window={"disable_split_kv": True, **WINDOW_AND_CAP},
    mask_and_window={"masked": True, "disable_split_kv": True, **WINDOW_AND_CAP},
    alibi={"causal": True, "pos_encoding_mode": "ALIBI"},
    rope={"causal": True, **ROPE},
)
def paged_prefill(flashinfer, backend="fa2", layout="NHD", as_pair=False, page_size=16, masked=False, **options):
    batch = Requests(PREFILLS, page_size)
    masks, cache = batch.masks() if masked else None, in_layout(batch.cache.nan_to_num(), layout, as_pair)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), layout, backend=backend)
    wrapper.plan(
        batch.qo_indptr, *batch.lists, *batch.sizes, page_size, custom_mask=flat(masks), q_data_type=BF16, **options
    )
    return outcomes(wrapper.run(batch.q, cache, return_lse=True), batch.expected(masks, **options))


@program()
def paged_prefill_into_buffers_with_natural_logs(flashinfer):
    batch = Requests(PREFILLS)
    wrapper = flashinfer.prefill.BatchPrefillWithPagedKVCacheWrapper(workspace(), backend="fa2")
    wrapper.plan(batch.qo_indptr.cpu(), *batch.lists, *batch.sizes, 16, causal=True, q_data_type="bfloat16")
    out, lse = torch.empty_like(batch.q), torch.empty(HEADS, len(batch.q), device=DEVICE)
    wrapper.run_return_lse(batch.q, batch.cache, out=out, lse=lse, lse_base="ln", lse_layout="HN")
    want, want_lse = batch.expected(causal=True)
    return outcomes((out, lse), (want, want_lse.T * math.log(2)))


@program(
    default={},
    causal={"causal": True, "layout": "HND"},
    fa3={"causal": True, "backend": "fa3"},
    mask={"masked": True},
    rope={"causal": True, **ROPE},
)
def ragged_prefill(flashinfer, backend="fa2", layout="NHD", masked=False, **options):
    batch = Requests(PREFILLS)
    masks = batch.masks() if masked else None
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(), layout, backend=backend)
    wrapper.plan(batch.qo_indptr, batch.kv_indptr, *batch.sizes, custom_mask=flat(masks), q_data_type=BF16, **options)
    k, v = (x.transpose(0, 1).contiguous() if layout == "HND" else x for x in (batch.k, batch.v))
    return outcomes(wrapper.run(batch.q, k, v, return_lse=True), batch.expected(masks, **options))


@program(
    default={},
    hnd={"layout": "HND", "page_size": 1},
    window={"tensor_cores": True, **WINDOW_AND_CAP},
    alibi={"tensor_cores": True, "pos_encoding_mode": "ALIBI"},
    drafts={"tensor_cores": True, "q_len": 3},
    fp8={"kv_dtype": E4M3},
    rope={"tensor_cores": True, "pos_encoding_mode": "ROPE_LLAMA"},
)
def decode(flashinfer, layout="NHD", page_size=16, tensor_cores=False, q_len=1, kv_dtype=BF16, **options):
    batch = Requests([(q_len, kv_len + q_len - 1) for _, kv_len in DECODES], page_size, kv_dtype)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(), layout, False, tensor_cores, backend="fa2")
    wrapper.plan(
        *batch.lists, *batch.sizes, page_size, q_data_type=BF16, kv_data_type=kv_dtype, q_len_per_req=q_len, **options
    )
    k_scale, v_scale = (0.7, 2.0) if kv_dtype == E4M3 else (1.0, 1.0)
    result = wrapper.run(batch.q, in_layout(batch.cache, layout), k_scale=k_scale, v_scale=v_scale, return_lse=True)
    out, lse = batch.expected(causal=True, sm_scale=k_scale * DIM**-0.5, **options)
    return outcomes(result, (out * v_scale, lse))


@program()
def old_names_take_their_options_at_forward(flashinfer):
    batch, decodes = Requests(PREFILLS), Requests(DECODES)
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), backend="fa2")
    paged.begin_forward(batch.qo_indptr, *batch.lists, *batch.sizes, 16, q_data_type=BF16)
    ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(), backend="fa2")
    ragged.begin_forward(batch.qo_indptr, batch.kv_indptr, *batch.sizes, q_data_type=BF16)
    decoder = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(), backend="fa2")
    decoder.begin_forward(*decodes.lists, *decodes.sizes, 16, "NONE", -1, None, BF16)
    wanted = batch.expected(causal=True, sm_scale=0.05)
    return [
        *outcomes(paged.forward_return_lse(batch.q, batch.cache, causal=True, sm_scale=0.05), wanted),
        *outcomes(ragged.forward_return_lse(batch.q, batch.k, batch.v, True, sm_scale=0.05), wanted),
        Outcome("rows", decoder.forward(decodes.q, decodes.cache, sm_scale=0.05), decodes.expected(sm_scale=0.05)[0]),
    ]


@program(eager={}, one_token_pages={"page_size": 1}, cuda_graph={"use_cuda_graph": True})
def fast_plan(flashinfer, page_size=16, use_cuda_graph=False):
    """As engines do: one ordinary plan, and then the fast one in its place. For a graph, they fill the buffers."""
    buffers, results = [int32([0] * size) for size in (3, 16, 2)] if use_cuda_graph else [], []
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace(), "NHD", use_cuda_graph, True, *buffers, backend="fa2"
    )
    for lengths in ([(1, 100), (1, 40)], [(1, 7), (1, 130)], [(1, 33), (1, 1)]):
        batch = Requests(lengths, page_size)
        for buffer, new in zip(buffers, batch.lists, strict=False):
            buffer[: len(new)] = new
        fast = {"global_override_indptr_cpu": batch.lists[0].cpu()} if results else {}
        wrapper.plan(*batch.lists, *batch.sizes, page_size, q_data_type=BF16, sm_scale=0.05, **fast)
        wrapper.plan = partial(flashinfer.fast_decode_plan, wrapper)
        results += outcomes(wrapper.run(batch.q, batch.cache, return_lse=True), batch.expected(sm_scale=0.05))
    return results


@program(
    decode={"kind": "decode"},
    paged={"kind": "paged"},
    masked={"kind": "masked"},
    ragged={"kind": "ragged"},
    paged_rope={"kind": "paged", **ROPE},
    ragged_rope={"kind": "ragged", **ROPE},
)
def cuda_graph(flashinfer, kind, **options):
    """Capture the first batch, and replay on the others. Without a GPU, run each eagerly in the same mode."""
    steps = [[(30, 100), (2, 40)], [(1, 7), (31, 60)], [(16, 16), (16, 99)]]
    if kind == "decode":
        steps = [[(1, 100), (1, 40)], [(1, 7), (1, 130)]]
    batches, results = [Requests(lengths) for lengths in steps], []
    qo_indptr, indptr, indices, last = (int32([0] * size) for size in (3, 3, 16, 2))
    q, cache, (k, v) = batches[0].q.clone(), randn(16, 2, 16, KV_HEADS, DIM), randn(2, 140, KV_HEADS, DIM)
    if kind == "decode":
        wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace(), indptr, indices, last)
    elif kind == "ragged":
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(
            workspace(), "NHD", True, qo_indptr, indptr, backend="fa2"
        )
    else:
        for_masks = (workspace(1024), int32([0] * 3)) if kind == "masked" else ()
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            workspace(), "NHD", True, qo_indptr, indptr, indices, last, *for_masks, backend="fa2"
        )
    run, graph = partial(wrapper.run, q, *((k, v) if kind == "ragged" else (cache,)), return_lse=True), None

    for batch in batches:
        masks = batch.masks() if kind == "masked" else None
        for buffer, new in ((q, batch.q), (cache, batch.cache), (k, batch.k), (v, batch.v)):
            buffer[: len(new)] = new
        if kind == "decode":
            wrapper.plan(*batch.lists, *batch.sizes, 16, q_data_type=BF16)
        else:
            keys = (batch.kv_indptr, *batch.sizes) if kind == "ragged" else (*batch.lists, *batch.sizes, 16)
            wrapper.plan(batch.qo_indptr, *keys, custom_mask=flat(masks), causal=True, q_data_type=BF16, **options)
        if graph is None:
            result = run()
            if GPU:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    result = run()
        if graph:
            graph.replay()
        results += outcomes([x.clone() for x in result], batch.expected(masks, causal=True, **options))
    return results


@program(nhd={"layout": "NHD"}, hnd_pair={"layout": "HND", "as_pair": True}, fp8={"layout": "NHD", "kv_dtype": E4M3})
def append(flashinfer, layout, as_pair=False, kv_dtype=BF16):
    batch = Requests([(7, 18), (0, 3), (1, 5), (2, 2)], 5, kv_dtype)
    seq_lens = flashinfer.get_seq_lens(batch.lists[0], batch.lists[2], 5)
    requests, positions = flashinfer.get_batch_indices_positions(batch.qo_indptr, seq_lens, 10)
    new = (batch.kv_indptr[requests] + positions).long()
    pages = batch.lists[1][batch.lists[0][requests] + positions // 5]
    before = batch.cache.float().nan_to_num()
    want = in_layout(before.to(kv_dtype, copy=True), layout)
    before[pages, :, positions % 5] = 0
    cache = in_layout(before.to(kv_dtype), layout, as_pair)
    k, v = (x.float()[new].to(kv_dtype) for x in (batch.k, batch.v))
    flashinfer.append_paged_kv_cache(k, v, requests, positions, cache, batch.lists[1], *batch.lists[::2], layout)
    return [
        Outcome("exact", seq_lens, int32([18, 3, 5, 2])),
        Outcome("exact", requests, int32([0] * 7 + [2, 3, 3])),
        Outcome("exact", positions, int32([*range(11, 18), 4, 0, 1])),
        Outcome("exact", torch.stack(cache, 1) if as_pair else cache, want),
    ]


@program()
def merge(flashinfer):
    q, (k, v) = randn(5, HEADS, DIM), randn(2, 30, KV_HEADS, DIM)
    parts = [attend(q, k[keys], v[keys]) for keys in (slice(4), slice(4, 21), slice(21, 30))]
    outs, lses = [out.to(BF16).contiguous() for out, _ in parts], [lse.to(FP32).contiguous() for _, lse in parts]
    first_two, mask = attend(q, k[:21], v[:21]), torch.tensor([True, False, True, True, False], device=DEVICE)
    updated = outs[0].clone(), lses[0].clone()
    flashinfer.merge_state_in_place(*updated, outs[1], lses[1], mask)
    where_masked = first_two[0].where(mask[:, None, None], outs[0]), first_two[1].where(mask[:, None], lses[0])
    return [
        *outcomes(flashinfer.merge_state(outs[0], lses[0], outs[1], lses[1]), first_two),
        *outcomes(flashinfer.cascade.merge_states(torch.stack(outs, 1), torch.stack(lses, 1)), attend(q, k, v)),
        *outcomes(updated, where_masked),
    ]


class Levels:
    """Requests for each level, as (rows, keys), on one cache and one q."""

    def __init__(self, *lengths, **options):
        self.levels = [Requests(level, **options) for level in lengths]
        self.q, self.sizes = self.levels[0].q, self.levels[0].sizes
        self.cache = torch.cat([level.cache.float() for level in self.levels]).to(self.levels[0].cache.dtype)
        firsts = accumulate((len(level.cache) for level in self.levels), initial=0)
        rows = [
            (x.qo_indptr, x.lists[0], x.lists[1] + first, x.lists[2])
            for x, first in zip(self.levels, firsts, strict=False)
        ]
        self.lists = [list(column) for column in zip(*rows, strict=True)]

    def keys_of(self, level, row):
        request = int((level.qo_indptr[1:] <= row).sum())
        return [x[slice(*level.kv_indptr[request : request + 2].tolist())].double() for x in (level.k, level.v)]

    def expected(self, **options):
        """Each request of the last level, on the keys of all its levels laid end to end."""
        outs = []
        for begin, end in pairwise(self.levels[-1].qo_indptr.tolist()):
            k, v = map(torch.cat, zip(*(self.keys_of(level, begin) for level in self.levels), strict=True))
            outs.append(attend(self.q[begin:end], k, v, **options)[0])
        return torch.cat(outs)


SHARED_DECODES = [(3, 2000 if GPU else 70)], [(1, 5), (1, 33), (1, 1)]
SHARED_PREFILLS = [(30, 48)], [(21, 19), (9, 16)], [(20, 25), (1, 9), (9, 9)]


@program(
    decodes={"lengths": SHARED_DECODES},
    three_levels={"lengths": SHARED_PREFILLS, "causal": True, "layout": "HND", "sm_scale": 0.05},
    one_level={"lengths": SHARED_PREFILLS[-1:]},
)
def cascade(flashinfer, lengths, layout="NHD", **options):
    batch = Levels(*lengths)
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(len(lengths), workspace(), layout)
    wrapper.plan(*batch.lists, *batch.sizes, 16, q_data_type=BF16, **options)
    return [
        Outcome("rows", wrapper.run(batch.q, in_layout(batch.cache.nan_to_num(), layout)), batch.expected(**options))
    ]


@program()
def cascade_in_a_cuda_graph(flashinfer):
    steps = [([(3, 70)], [(1, 5), (1, 33), (1, 1)]), ([(3, 16)], [(1, 40), (1, 2), (1, 17)])]
    buffers = [[int32([0] * size) for size in sizes] for sizes in ((2, 4), (2, 4), (8, 8), (1, 3))]
    wrapper = flashinfer.cascade.MultiLevelCascadeAttentionWrapper(2, workspace(), "NHD", True, *buffers)
    q, cache, graph, results = randn(3, HEADS, DIM), randn(16, 2, 16, KV_HEADS, DIM), None, []
    for batch in (Levels(*lengths) for lengths in steps):
        q[:], cache[: len(batch.cache)] = batch.q, batch.cache.nan_to_num()
        wrapper.begin_forward(*batch.lists, *batch.sizes, 16, q_data_type=BF16)
        if graph is None:
            out = wrapper.forward(q, cache)
            if GPU:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    out = wrapper.forward(q, cache)
        if graph:
            graph.replay()
        results.append(Outcome("rows", out.clone(), batch.expected()))
    return results


def rotate_at_speeds(x, positions, speeds, interleave):
    """Pair `n` turns by `speeds[n]` radians for each position."""
    x, pairs = x.double().clone(), len(speeds)
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleave else (slice(pairs), slice(pairs, 2 * pairs))
    )
    angles = positions[:, None, None] * speeds.to(DEVICE)
    turned = torch.complex(x[..., first], x[..., second]) * torch.polar(torch.ones_like(angles), angles)
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


@program(
    default={},
    partial={"rotary_dim": 64, "interleave": True, "rope_scale": 3.0, "rope_theta": 500.0},
    llama31={"family": "llama31_rope"},
)
def rope(flashinfer, family="rope", **options):
    q, k = randn(5, HEADS, DIM), randn(5, KV_HEADS, DIM)
    indptr, offsets, positions = int32([0, 3, 3, 5]), int32([10, 77, 900]), int32([10, 11, 12, 900, 901])
    dim, llama = options.get("rotary_dim", DIM), family == "llama31_rope"
    speeds = options.get("rope_theta", 5e5 if llama else 1e4) ** -(torch.arange(0, dim, 2).double() / dim)
    kept = ((8192 * speeds / (2 * math.pi) - 1) / 3).clamp(0, 1) if llama else 0
    speeds = speeds * (kept + (1 - kept) / options.get("rope_scale", 8 if llama else 1))
    wanted, results = [rotate_at_speeds(x, positions, speeds, options.get("interleave")) for x in (q, k)], []
    for name, where in ((f"apply_{family}", (indptr, offsets)), (f"apply_{family}_pos_ids", (positions,))):
        changed = q.clone(), k.clone()
        getattr(flashinfer.rope, f"{name}_inplace")(*changed, *where, **options)
        results += [*getattr(flashinfer, name)(q, k, *where, **options), *changed]
    return [Outcome("rows", got, want) for got, want in zip(results, wanted * 4, strict=True)]


@program(neox={"is_neox": True, "dim": 128}, partial_gptj={"is_neox": False, "dim": 64})
def rope_from_a_table(flashinfer, is_neox, dim):
    q, k, positions = randn(4, HEADS, DIM), randn(4, KV_HEADS, DIM), torch.tensor([0, 49, 7, 7], device=DEVICE)
    speeds = torch.rand(dim // 2).double()
    angles = torch.arange(50)[:, None] * speeds
    table = torch.cat([angles.cos(), angles.sin()], 1).to(DEVICE, FP32)
    changed = q.flatten(1).clone(), k.flatten(1).clone()
    flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, *changed, DIM, table, is_neox)
    fresh = flashinfer.apply_rope_with_cos_sin_cache(positions, q.flatten(1), k.flatten(1), DIM, table, is_neox)
    wanted = [rotate_at_speeds(x, positions, speeds, not is_neox).flatten(1) for x in (q, k)]
    return [Outcome("rows", got, want) for got, want in zip((*changed, *fresh), wanted * 2, strict=True)]


@program(big={"order": "big"}, little={"order": "little"})
def packbits(flashinfer, order):
    flags, starts = (torch.rand(61) < 0.5).to(DEVICE), [0, 9, 9, 25, 61]
    packed, new_starts = flashinfer.quantization.segment_packbits(flags, int32(starts), order)

    def by_numpy(*spans):
        runs = [np.packbits(flags[begin:end].cpu().numpy(), bitorder=order) for begin, end in spans]
        return torch.from_numpy(np.concatenate(runs)).to(DEVICE)

    return [
        Outcome("exact", flashinfer.packbits(flags, order), by_numpy((0, 61))),
        Outcome("exact", packed, by_numpy(*pairwise(starts))),
        Outcome("exact", new_starts, int32([0, 2, 2, 4, 9])),
    ]
