"""Builds random batches in a hostile cache, and compares what a backend makes of them with the oracle."""

import importlib.util
import math
from itertools import accumulate

import pytest
import torch

from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec
from tests.support import format_oracle, oracle

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
HOPPER = GPU and torch.cuda.get_device_capability() == (9, 0)
TRITON = importlib.util.find_spec("triton") is not None
FLASHINFER = importlib.util.find_spec("flashinfer") is not None
needs_triton = pytest.mark.skipif(not TRITON, reason="needs Triton")
needs_flashinfer = pytest.mark.skipif(not FLASHINFER, reason="needs flashinfer-python")
# On Hopper, `auto` is the Gluon kernel wherever that serves, and Triton elsewhere.
PROVIDERS = ["torch", *(["triton"] if TRITON else []), *(["auto"] if HOPPER else [])]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

# Bounds on the relative error of a whole result, from the rounding of q, the weights and the output.
TOLERANCE = {BF16: 5e-3, FP16: 7e-4, FP32: 1e-5}
# FlashInfer sums its softmax weights after rounding them to the dtype, so its LSE can be off by one such rounding.
ROUNDED_WEIGHTS = {dtype: torch.finfo(dtype).eps / 2 for dtype in (BF16, FP16)}
GARBAGE = 2**31 - 7  # in unused entries of a block table

# (new tokens, keys): a prompt, chunks on a prefix, drafts, decodes, and requests with nothing to do.
MIXED = [(1, 333), (70, 70), (0, 20), (1, 1), (4, 150), (37, 201), (0, 0), (1, 64)]
if GPU:
    MIXED += [(1, 9000), (700, 700), (300, 2111), (9, 3000), (256, 1024), (17, 17)]


def make_spec(heads=(4, 2), dim=64, dtype=BF16, **options):
    return AttentionSpec(*heads, dim, dtype, **options)


def make_backend(provider, spec=None, num_pages=8, page_size=16):
    spec = spec or make_spec()
    return AttentionBackend(
        spec, num_layers=1, num_pages=num_pages, page_size=page_size, device=DEVICE, provider=provider
    )


def resident(values, dtype=torch.int32):
    """Device metadata. See the `as_if_on_device` fixture."""
    tensor = torch.as_tensor(values, dtype=dtype, device=DEVICE).clone()
    tensor.resident = True
    return tensor


def randn(*shape, dtype=BF16):
    """From torch's global generator on the host, which `seeded` resets, so that every device gets the same values."""
    return torch.randn(shape).to(DEVICE, dtype)


def launch_kinds(args):
    """What a kernel is compiled for, given these arguments."""
    from kvattn.kernels.runtime import kinds

    return tuple(kinds.classify(arg)[0] for arg in kinds.flatten(args))


def int32(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def fill_nan(pages):
    """Bytes of 255 are NaN in fp8, and as a compact row's steps."""
    pages.copy_(torch.full(pages.shape, 255 if pages.dtype == torch.uint8 else math.nan, device=pages.device))


def pages_for(requests, page_size=16):
    return sum(-(-kv_len // page_size) for _, kv_len in requests) + 3


def assert_close(got, want, dtype):
    """Bound the error of the whole, and more loosely of each row, so that one wrong row cannot hide."""
    assert got.shape == want.shape
    error, tolerance = got.double() - want, TOLERANCE[dtype]
    assert error.norm() <= tolerance * want.norm(), f"relative error {error.norm() / want.norm():.2e}"
    if got.numel():
        floor = want.norm(dim=-1).mean()
        assert (error.norm(dim=-1) <= 4 * tolerance * (want.norm(dim=-1) + floor)).all()


def assert_rounded_to_fp8(got, want):
    """Within half a step of e4m3, and the error of 16-bit attention."""
    want = want.clamp(-448, 448)
    assert got.dtype == E4M3
    slack = 4 * TOLERANCE[BF16] * want.abs().amax(-1, keepdim=True) + 2**-10
    assert ((got.double() - want).abs() <= want.abs() / 16 + slack).all()


def assert_same_bits(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    assert torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


class Batch:
    """Random requests in shuffled pages. Every byte of the cache that they do not own is NaN."""

    def __init__(self, backend, requests, *, seed=0, padding=0, cache=None, scales=None):
        self.backend, self.requests, self.spec = backend, requests, backend.spec
        self.cache = cache or backend.cache
        spec, size = self.spec, backend.page_size
        self.random = torch.Generator().manual_seed(seed)
        self.starts = [0, *accumulate(q_len for q_len, _ in requests)]
        tokens = self.starts[-1] + padding
        self.q = self.randn(tokens, spec.num_q_heads, spec.head_dim)
        self.k = self.randn(tokens, spec.num_kv_heads, spec.head_dim)
        self.v = None if spec.latent else self.randn(tokens, spec.num_kv_heads, spec.value_dim)
        self.scales = [torch.as_tensor(scale, device=DEVICE).reshape(-1, 1) for scale in scales or (1.0, 1.0)]
        if scales:
            self.cache.set_scales(0, *scales)

        free = torch.randperm(self.cache.num_pages, generator=self.random).tolist()
        width = max((-(-kv_len // size) for _, kv_len in requests), default=0) + 1
        self.table = torch.full((len(requests), width), GARBAGE)
        self.first = [max(kv_len - q_len - (spec.window or 2**40) + 1, 0) for q_len, kv_len in requests]
        if spec.chunk:
            self.first = [
                max(first, (kv - new) // spec.chunk * spec.chunk)
                for first, (new, kv) in zip(self.first, requests, strict=True)
            ]
        for row, first, (q_len, kv_len) in zip(self.table, self.first, requests, strict=True):
            columns = range(first // size, -(-kv_len // size) if q_len else 0)
            row[columns.start : columns.stop] = torch.tensor([free.pop() for _ in columns])
        for pages in self.pages:
            fill_nan(pages)
        for request, (q_len, kv_len) in enumerate(requests):
            self.fill(request, self.first[request], kv_len - q_len if q_len else 0)

    @property
    def pages(self):
        return tuple(self.cache._layer(0).tensors.values())

    def randn(self, *shape):
        return torch.randn(shape, generator=self.random).to(DEVICE, self.spec.dtype)

    def index(self, request, begin, end):
        keys = torch.arange(begin, max(begin, end))
        return self.table[request, keys // self.backend.page_size], keys % self.backend.page_size

    def fill(self, request, begin, end):
        index, spec = self.index(request, begin, end), self.spec
        if spec.kv_format:
            k, v = (self.randn(len(index[0]), spec.num_kv_heads, dim) for dim in (spec.head_dim, spec.value_dim))
            sizes = 2 ** self.randn(*v.shape[:2], 1).clamp(-1, 1)  # so that a step taken from another token shows
            if spec.latent:
                k = k * 2 ** (2 * self.randn(*k.shape[:2], 5).clamp(-1, 1) - 1).repeat_interleave(128, -1)[..., :576]
            self.pages[0][index] = spec._format.encode(k, v * sizes, None, None)[0]
            return
        for pages in self.pages:
            rows = self.randn(len(index[0]), *pages.shape[2:]).to(pages.dtype)
            pages.view(torch.uint8 if pages.itemsize == 1 else pages.dtype)[index] = rows.view(
                torch.uint8 if pages.itemsize == 1 else pages.dtype
            )

    def fill_new_tokens(self):
        """For tests of `attend` alone."""
        for request, (q_len, kv_len) in enumerate(self.requests):
            self.fill(request, max(kv_len - q_len, 0), kv_len)
        return self

    def stored(self, request):
        """The request's keys and values as the cache holds them, with zeros left of its window."""
        first, kv_len = self.first[request], self.requests[request][1]
        index = self.index(request, first, kv_len)
        if self.spec.kv_format:
            rows = self.cache.read(0, index[0] * self.backend.page_size + index[1])
        else:
            rows = [x.view(torch.uint8)[index].view(x.dtype) if x.itemsize == 1 else x[index] for x in self.pages]
            rows = [rows[0], rows[-1][..., : self.spec.value_dim]]
        return [
            torch.nn.functional.pad(x.double() * scale, (0, 0, 0, 0, first, 0))
            for x, scale in zip(rows, self.scales, strict=True)
        ]

    def metadata(self, on_device=False, **options):
        arrays = [self.starts, [kv_len for _, kv_len in self.requests], self.table]
        if on_device and isinstance(options.get("parents"), list):
            options["parents"] = resident(options["parents"])
        return AttentionMetadata(*(map(resident, arrays) if on_device else arrays), **options)

    def random_mask(self):
        shape = (len(self.q), max([1, *(q_len for q_len, _ in self.requests)]))
        return (torch.rand(shape, generator=self.random) < 0.6).to(DEVICE)

    def random_parents(self):
        """Trees with several roots, and with branches both deep and bushy. A padding row's parent is nonsense."""
        parents = []
        for q_len, _ in self.requests:
            draws = torch.rand(q_len, 2, generator=self.random).tolist()
            parents += [t - 1 if deep < 0.6 else int(pick * (t + 1)) - 1 for t, (deep, pick) in enumerate(draws)]
        return parents + [0] * (len(self.q) - len(parents))

    def random_spans(self):
        """Up to three for each request. They may be empty, overlap, begin among its cached keys or pass its end."""
        spans = []
        for q_len, kv_len in self.requests:
            draws = torch.rand(int(torch.randint(1, 4, (), generator=self.random)), 2, generator=self.random).tolist()
            starts = [max(kv_len - q_len - 3 + int(at * (q_len + 3)), 0) for at, _ in draws]
            spans.append(
                [[start, start + int(size * (q_len + 2))] for start, (_, size) in zip(starts, draws, strict=True)]
            )
        return spans

    def random_picks(self, count):
        """Distinct positions in any order, some of them beyond the row or its request, and -1 among them."""
        picks = torch.full((len(self.q), count), -1)
        for request, (q_len, kv_len) in enumerate(self.requests):
            order = torch.rand(q_len, max(kv_len + 2, count), generator=self.random).argsort()[:, :count]
            picks[self.rows(request)] = order.where(torch.rand(order.shape, generator=self.random) < 0.9, -1)
        return picks.to(DEVICE)

    def tree_positions(self, parents):
        if parents is None:
            return None
        positions = []
        for request, (q_len, kv_len) in enumerate(self.requests):
            positions += [kv_len - q_len + len(path) - 1 for path in oracle.paths(parents[self.rows(request)])]
        return positions

    def rotated(self, x, request, positions):
        rows, (q_len, kv_len), rotary = self.rows(request), self.requests[request], self.spec.rotary
        if rotary is None:
            return x[rows].double()
        places = range(kv_len - q_len, kv_len) if positions is None else positions[rows]
        return oracle.rotate(x[rows], places, rotary.theta, rotary.dim, rotary.interleaved, self.spec.latent)

    def rows(self, request):
        return slice(self.starts[request], self.starts[request + 1])

    def expected(
        self,
        *,
        sinks=None,
        alibi_slopes=None,
        mask=None,
        causal=None,
        positions=None,
        parents=None,
        spans=None,
        picked=None,
    ):
        spec, positions = self.spec, self.tree_positions(parents) if positions is None else positions
        out = torch.zeros(len(self.q), spec.num_q_heads, spec.value_dim, dtype=torch.float64, device=DEVICE)
        lse = torch.full_like(out[..., 0], -math.inf)
        for request, (q_len, _) in enumerate(self.requests):
            if q_len:
                rows = self.rows(request)
                out[rows], lse[rows] = oracle.attend(
                    self.rotated(self.q, request, positions).to(spec.dtype),
                    *self.stored(request),
                    scale=spec.scale,
                    causal=spec.causal if causal is None else causal,
                    window=spec.window,
                    soft_cap=spec.soft_cap,
                    sinks=sinks,
                    slopes=alibi_slopes,
                    mask=None if mask is None else mask[rows],
                    parents=None if parents is None else parents[rows],
                    chunk=spec.chunk,
                    spans=() if spans is None else spans[request],
                    picked=None if picked is None else picked[rows],
                )
        return out, lse

    def check(self, result, **options):
        """Compare an output, or (output, LSE), with attention over what the cache now holds."""
        out, lse = result if isinstance(result, tuple) else (result, None)
        want, want_lse = self.expected(**options)
        assert out.dtype == self.spec.dtype
        assert_close(out, want, self.spec.dtype)
        if lse is not None:
            assert lse.dtype == FP32
            # Now and then a rotated q rounds the other way than the oracle's. Nothing else is below float32.
            slack = TOLERANCE[self.spec.dtype] + 2e-4 if self.spec.rotary else 2e-4
            if self.spec.kv_format == "k6v4" and self.backend._provider.name != "torch" and self.spec.dtype != FP32:
                slack += TOLERANCE[FP16]  # the kernels round q to float16 after its Hadamard rotation
            if self.backend._provider.name == "flashinfer":
                slack += ROUNDED_WEIGHTS[self.spec.dtype]
            torch.testing.assert_close(lse.double(), want_lse, atol=slack, rtol=1e-5)

    def check_stored(self, positions=None):
        """The new tokens are in the cache, to its precision."""
        for request, (q_len, kv_len) in enumerate(self.requests):
            if q_len and kv_len:
                k = self.rotated(self.k, request, positions)
                wanted = k, k[..., : self.spec.value_dim] if self.v is None else self.v[self.rows(request)].double()
                if self.spec.kv_format:
                    format_oracle.check_rounded(self.spec.kv_format, [x[-q_len:] for x in self.stored(request)], wanted)
                    continue
                precision = torch.finfo(self.spec.kv_dtype)
                for got, want, scale in zip(self.stored(request), wanted, self.scales, strict=True):
                    slack = 1e-5 + precision.tiny * precision.eps * float(scale.max())
                    torch.testing.assert_close(got[-q_len:], want, rtol=precision.eps * 0.51, atol=slack)

    def forward_and_check(
        self,
        *,
        on_device=False,
        out_plan=None,
        return_lse=True,
        mask=None,
        causal=None,
        parents=None,
        spans=None,
        **per_head,
    ):
        plan = self.backend.plan(
            self.metadata(on_device, mask=mask, causal=causal, parents=parents, spans=spans), out=out_plan
        )
        out = torch.full((*self.q.shape[:2], self.spec.value_dim), math.nan, dtype=self.spec.dtype, device=DEVICE)
        result = self.backend.forward(
            0, self.q, self.k, self.v, plan, out=out, return_lse=return_lse, cache=self.cache, **per_head
        )
        self.check_stored(self.tree_positions(parents))
        self.check(result, mask=mask, causal=causal, parents=parents, spans=spans, **per_head)
        return result

    def attend_and_check(self, *, on_device=False, mask=None, causal=None, parents=None, spans=None, **per_head):
        """Skips the write kernel, which is most of the interpreter's time."""
        plan = self.backend.plan(
            self.fill_new_tokens().metadata(on_device, mask=mask, causal=causal, parents=parents, spans=spans)
        )
        result = self.backend.attend(0, self.q, plan, return_lse=True, cache=self.cache, **per_head)
        self.check(result, mask=mask, causal=causal, parents=parents, spans=spans, **per_head)
        return result


def make_batch(provider, requests=MIXED, spec=None, page_size=16, **options):
    return Batch(make_backend(provider, spec, pages_for(requests, page_size), page_size), requests, **options)


def per_head(spec, seed=0):
    """Sinks and ALiBi slopes."""
    random = torch.Generator().manual_seed(seed)
    sinks, slopes = 2 * torch.randn(spec.num_q_heads, generator=random), torch.rand(spec.num_q_heads, generator=random)
    return sinks.to(DEVICE), (slopes / 50).to(DEVICE)
