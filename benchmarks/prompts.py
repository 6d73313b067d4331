"""Time the prefills that are not plain: latent models' expanded heads, encoders, and prompts with images in them."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import contest, contestants
from benchmarks.cases import DEVICE, DTYPE, Case, Shape, Workload, layers_for
from benchmarks.contest import Contest, relative_error
from benchmarks.contestants import Run, device_metadata, static_plan, vllm_flash_attn
from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec

K = 1024


class Unpaged:
    """Whole prompts of one length, with their keys and values end to end."""

    def __init__(self, shape: Shape, requests: int, length: int, causal: bool) -> None:
        self.shape, self.length, self.causal, self.kv_lens = shape, length, causal, [length] * requests
        self.starts = torch.arange(requests + 1, dtype=torch.int32, device=DEVICE) * length
        randn = partial(torch.randn, requests * length, dtype=DTYPE, device=DEVICE)
        self.q, count = randn(*shape.heads[::2]), layers_for(requests * length * shape.token_bytes)
        self.layers = [[randn(shape.heads[1], dim) for dim in shape.dims] for _ in range(count)]

    def error(self, out: torch.Tensor) -> float:
        """Of the last request's middle token, which tells causal attention from the other kind."""
        first, token = len(self.q) - self.length, len(self.q) - self.length // 2
        k, v = (x[first : token + 1 if self.causal else None].float() for x in self.layers[0])
        scores = torch.einsum("hgd,khd->hgk", self.q[token].float().unflatten(0, (k.shape[1], -1)), k)
        want = torch.einsum("hgk,khd->hgd", (scores * k.shape[2] ** -0.5).softmax(2), v)
        return relative_error(out.flatten(0, -3)[token], want.flatten(0, 1))


def kvattn(work: Unpaged) -> Run:
    spec = AttentionSpec(*work.shape.heads, DTYPE, value_dim=work.shape.value_dim, causal=work.causal)
    backend = AttentionBackend.unbound(spec, page_size=16, device=DEVICE)
    step = AttentionMetadata(work.starts, work.starts.diff(), None, max_query_len=work.length, max_kv_len=work.length)
    plan = backend.plan(step, out=static_plan(backend, work))
    return lambda layer: backend.attend_ragged(work.q, *work.layers[layer], plan)


def flash_attention_3(work: Unpaged) -> Run:
    attend, lengths = vllm_flash_attn().flash_attn_varlen_func, (work.length, work.starts) * 2
    return lambda layer: attend(work.q, *work.layers[layer], *lengths, causal=work.causal, fa_version=3)


def cudnn(work: Unpaged) -> Run:
    def run(layer: int) -> torch.Tensor:
        q, k, v = (x.unflatten(0, (-1, work.length)).transpose(1, 2) for x in (work.q, *work.layers[layer]))
        options = {"is_causal": work.causal, "enable_gqa": q.shape[1] != k.shape[1]}
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)

    return run


def vllm_triton(work: Unpaged) -> Run | None:
    """What vLLM's Triton backend runs for an encoder."""
    if work.causal:
        return None
    from vllm.v1.attention.ops.triton_prefill_attention import context_attention_fwd

    out, lengths = torch.empty_like(work.q), (work.starts, work.starts.diff(), work.length)

    def run(layer: int) -> torch.Tensor:
        context_attention_fwd(work.q, *work.layers[layer], out, *lengths, is_causal=False)
        return out

    return run


def unpaged(shape: Shape, requests: int, length: int, causal: bool) -> Contest:
    work = Unpaged(shape, requests, length, causal)
    peers = {"fa3": flash_attention_3, "cudnn": cudnn, "vllm-triton": vllm_triton}
    made = {name: partial(peer, work) for name, peer in peers.items()}
    return Contest(_name(shape, requests, length), len(work.layers), kvattn(work), made, work.error)


def with_images(shape: Shape, requests: int, length: int, image: int, every: int) -> Contest:
    """Each run of `every` tokens ends with an image. FlashAttention-3 has no spans, so it does less: it is causal."""
    work = Workload(Case("", [(length, length)] * requests, shape))
    spans = [(end - image, end) for end in range(every, length + 1, every)]
    backend, bounds = contestants.kvattn_backend(work), torch.tensor([spans] * requests, device=DEVICE).int()
    plan = backend.plan(device_metadata(work, spans=bounds), out=static_plan(backend, work, max_spans=len(spans)))
    inclusive = bounds - bounds.new_tensor([0, 1])
    peers = {
        "fa3, causal": partial(contestants.flash_attention_3, work),
        "vllm-triton": partial(contestants.unified_attention, work, mm_prefix_range=inclusive),
    }
    name = f"{_name(shape, requests, length)}, {len(spans)} images of {image}"
    ours, error = partial(backend.attend, q=work.q, plan=plan), partial(work.error, spans=spans)
    return Contest(name, len(work.layers), ours, peers, error, {"fa3, causal": work.error})


def _name(shape: Shape, requests: int, length: int) -> str:
    return f"{requests}x{length:,}, {shape.heads[0]}/{shape.heads[1]} x {shape.heads[2]}"


def expanded() -> Iterator[Contest]:
    shape = Shape((16, 16, 192), value_dim=128)
    return (unpaged(shape, requests, length, causal=True) for requests, length in ((4, 4 * K), (1, 16 * K)))


def encoders() -> Iterator[Contest]:
    """MiniLM, BERT, Whisper large, and a Llama that embeds."""
    for heads, requests, length in (((12, 12, 32), 256, 128), ((12, 12, 64), 64, 512), ((20, 20, 64), 8, 1500)):
        yield unpaged(Shape(heads), requests, length, causal=False)
    yield unpaged(Shape(), 4, 4 * K, causal=False)


def spans() -> Iterator[Contest]:
    """Gemma 3's images, with the heads of its 27B and of its 12B."""
    for heads in ((32, 16, 128), (16, 8, 256)):
        yield with_images(Shape(heads), 4, 4 * K, image=256, every=1000)
        yield with_images(Shape(heads), 16, 400, image=256, every=300)


if __name__ == "__main__":
    contest.main("prompts", __doc__, {table.__name__: table for table in (expanded, encoders, spans)})
