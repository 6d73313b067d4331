"""Time latent attention, to every key and to picked ones, beside FlashMLA and FlashAttention-3 as vLLM ships them.

The peers are not timed while they plan, pad their heads or turn positions into slots.
"""

import importlib
from collections.abc import Iterator
from functools import partial
from types import ModuleType

import torch

from benchmarks import contest
from benchmarks.cases import DEVICE, DTYPE, EqualRequests, layers_for
from benchmarks.contest import Contest, relative_error
from benchmarks.contestants import Run, device_metadata, static_plan, vllm_flash_attn
from kvattn import AttentionBackend, AttentionSpec, PagedKVCache

KEY, VALUE, PAGE_SIZE = 576, 512, 64  # DeepSeek V3
SCALE, FP8, K = KEY**-0.5, torch.float8_e4m3fn, 1024
STORAGE = {"bf16": {}, "fp8": {"kv_dtype": FP8}, "fp8_ds_mla": {"kv_format": "fp8_ds_mla"}}


class Latents(EqualRequests):
    """Every contestant reads the same bytes, which kvattn wrote. With `picks`, each token has that many random keys."""

    def __init__(self, heads: int, requests: int, keys: int, new: int, storage: str, picks: int | None) -> None:
        super().__init__(requests, keys, new, PAGE_SIZE)
        self.heads, self.storage = heads, storage
        self.q = torch.randn(requests * new, heads, KEY, dtype=DTYPE, device=DEVICE)
        self.picked = self.picked_slots = None
        if picks:
            hidden = torch.arange(keys, device=DEVICE) >= self.ends[:, None]
            self.picked = torch.rand(hidden.shape, device=DEVICE).masked_fill_(hidden, -1).topk(picks).indices.int()
            self.picked_slots = self.slots.gather(1, self.picked.view(requests, -1).long()).view(-1, picks)

        spec = AttentionSpec(heads, 1, KEY, DTYPE, value_dim=VALUE, latent=True, scale=SCALE, **STORAGE[storage])
        layers = layers_for(requests * (new * picks if picks else keys) * spec.row_bytes)
        shape = self.table.numel(), PAGE_SIZE, 1, spec.row_bytes
        rows = [torch.empty(shape, dtype=torch.uint8, device=DEVICE) for _ in range(layers)]
        self.backend = AttentionBackend.from_cache(spec, PagedKVCache.wrap_rows(spec, rows))
        self.layers = [layer.view(spec.kv_dtype) for layer in rows]
        for layer in range(layers):
            k = torch.randn(requests * keys, 1, KEY, dtype=DTYPE, device=DEVICE)
            self.backend.write(layer, k, None, slot_mapping=self.slots.flatten())

    def by_request(self, heads: int = 0) -> torch.Tensor:
        """q as `[requests, new, heads, dim]`, padded with heads of zeros to at least `heads`."""
        q = torch.nn.functional.pad(self.q, (0, 0, 0, max(heads - self.heads, 0)))
        return q.unflatten(0, (len(self.table), -1))

    def error(self, out: torch.Tensor) -> float:
        """The worse of the first token's and the last's."""
        errors = []
        for token in (0, -1):
            slots = self.slots[token, : self.ends[token]] if self.picked_slots is None else self.picked_slots[token]
            k, v = (x[:, 0] for x in self.backend.cache.read(0, slots))
            want = (self.q[token].float() @ k.T * SCALE).softmax(1) @ v
            errors.append(relative_error(out.flatten(0, -3)[token, : self.heads], want))
        return float(torch.tensor(errors).max())


def kvattn(work: Latents) -> Run:
    backend = work.backend
    plan = backend.plan(device_metadata(work), out=static_plan(backend, work))
    return lambda layer: backend.attend(layer, work.q, plan, picked=work.picked)


def _flashmla() -> ModuleType:
    return importlib.import_module("vllm.third_party.flashmla.flash_mla_interface")


def flashmla_dense(work: Latents) -> Run:
    q, lens = work.by_request(), device_metadata(work).kv_lens
    if work.storage == "bf16":
        rest = work.table, lens, VALUE, _flashmla().FlashMLASchedMeta()  # which the first call fills
        attend = partial(_flashmla().flash_mla_with_kvcache, softmax_scale=SCALE, causal=True)
        return lambda layer: attend(q, work.layers[layer], *rest)[0]
    importlib.import_module("vllm._flashmla_extension_C")
    kernels, q, unit = torch.ops._flashmla_extension_C, q.to(FP8), torch.ones(1, device=DEVICE)
    schedule = kernels.get_mla_decoding_metadata_dense_fp8(lens, q.shape[1] * work.heads, 1)
    rest = VALUE, lens, work.table, SCALE, True, *schedule, unit, unit
    return lambda layer: kernels.fwd_kvcache_mla_fp8(q, work.layers[layer], *rest)[0]


def flashmla_picked(work: Latents, padded: bool) -> Run | None:
    """vLLM pads few heads to 64, which the kernel for `fp8_ds_mla` needs, and which can speed up the other."""
    few, compact = work.heads < 64, work.storage == "fp8_ds_mla"
    if (padded and not few) or (compact and few and not padded):
        return None
    flashmla, q = _flashmla(), work.by_request(64 if padded else 0)
    if compact:
        rest = None, None, VALUE, flashmla.FlashMLASchedMeta()
        options = {"softmax_scale": SCALE, "is_fp8_kvcache": True, "indices": work.picked_slots.view(*q.shape[:2], -1)}
        return lambda layer: flashmla.flash_mla_with_kvcache(q, work.layers[layer], *rest, **options)[0]
    q, slots = q.flatten(0, 1), work.picked_slots[:, None]
    return lambda layer: flashmla.flash_mla_sparse_fwd(q, work.layers[layer].flatten(0, 1), slots, SCALE)[0]


def flash_attention_3(work: Latents) -> Run | None:
    """For picked keys, each token is a request with pages of one key."""
    if work.storage != "bf16":
        return None
    step, (latents, tails) = device_metadata(work), work.q.split(VALUE, 2)
    starts, lens, table, page_size, schedule = step.query_start, step.kv_lens, work.table, PAGE_SIZE, None
    new, keys = step.max_query_len, step.max_kv_len
    if work.picked_slots is None:
        options = {"headdim_v": VALUE, "cu_seqlens_q": starts, "page_size": page_size, "causal": True}
        schedule = vllm_flash_attn().get_scheduler_metadata(
            len(lens), new, keys, work.heads, 1, KEY - VALUE, lens, **options
        )
    else:
        table, page_size, new, keys = work.picked_slots, 1, 1, work.picked_slots.shape[1]
        starts, lens = torch.arange(len(table) + 1, device=DEVICE).int(), table.new_full(table.shape[:1], keys)
    attend = partial(
        vllm_flash_attn().flash_attn_varlen_func,
        q_v=latents,
        cu_seqlens_q=starts,
        max_seqlen_q=new,
        max_seqlen_k=keys,
        seqused_k=lens,
        block_table=table,
        scheduler_metadata=schedule,
        softmax_scale=SCALE,
        causal=True,
        fa_version=3,
    )
    caches = [layer.view(-1, page_size, 1, KEY).split(VALUE, 3)[::-1] for layer in work.layers]
    return lambda layer: attend(tails, *caches[layer])


def row(heads: int, requests: int, keys: int, new: int = 1, storage: str = "bf16", picks: int | None = None) -> Contest:
    work = Latents(heads, requests, keys, new, storage, picks)
    peers = {"fa3": partial(flash_attention_3, work), "flashmla": partial(flashmla_dense, work)}
    if picks:
        peers["flashmla"], peers["flashmla-64"] = (partial(flashmla_picked, work, padded) for padded in (False, True))
    return Contest(f"{heads} heads, {work}, {storage}", len(work.layers), kvattn(work), peers, work.error)


def dense() -> Iterator[Contest]:
    yield from (row(16, requests, keys) for requests, keys in ((1, 32 * K), (64, 4 * K), (256, K), (8, 128 * K)))
    yield row(16, 64, 4 * K, new=2)
    yield row(16, 64, 4 * K, storage="fp8")
    yield from (row(128, 64, 4 * K, new) for new in (1, 2))


def picked() -> Iterator[Contest]:
    for requests, new in ((64, 1), (1, 4 * K)):
        for heads in (16, 128):
            yield from (row(heads, requests, 32 * K, new, storage, picks=2 * K) for storage in ("bf16", "fp8_ds_mla"))


if __name__ == "__main__":
    contest.main("latent", __doc__, {"dense": dense, "picked": picked})
