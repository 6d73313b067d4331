"""One prefill and one decode step, timed from the end of the imports. `footprint.py` runs it in a fresh process."""

import importlib
import sys
import time
from types import ModuleType

import torch

from benchmarks.cases import DTYPE, HEAD_DIM, KV_HEADS, PAGE_SIZE, Q_HEADS

PROMPT = 1024
_PAGES = PROMPT // PAGE_SIZE + 1
_SHAPE = (Q_HEADS, KV_HEADS, HEAD_DIM)
_STEPS = (slice(0, PROMPT), slice(PROMPT, PROMPT + 1))

Tensor = torch.Tensor


def with_kvattn(kvattn: ModuleType, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    spec = kvattn.AttentionSpec(*_SHAPE, DTYPE)
    backend = kvattn.AttentionBackend(spec, num_layers=1, num_pages=_PAGES, page_size=PAGE_SIZE, device=q.device)
    outputs = []
    for new in _STEPS:
        plan = backend.plan(kvattn.AttentionMetadata([0, new.stop - new.start], [new.stop], [range(_PAGES)]))
        outputs.append(backend.forward(0, q[new], k[new], v[new], plan))
    return outputs


def with_flashinfer(flashinfer: ModuleType, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Each wrapper chooses its own kernel."""
    cache = q.new_zeros(2, _PAGES, PAGE_SIZE, KV_HEADS, HEAD_DIM).unbind()
    workspace = q.new_zeros(128 << 20, dtype=torch.uint8)

    def int32(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=q.device)

    outputs = []
    for new in _STEPS:
        count = -(-new.stop // PAGE_SIZE)
        starts, pages, fill = int32(0, count), int32(*range(count)), int32((new.stop - 1) % PAGE_SIZE + 1)
        positions = int32(*range(new.start, new.stop))
        owners = torch.zeros_like(positions)
        flashinfer.append_paged_kv_cache(k[new], v[new], owners, positions, cache, pages, starts, fill)
        layout = starts.cpu(), pages, fill.cpu(), *_SHAPE, PAGE_SIZE
        if new.start == 0:
            wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace)
            wrapper.plan(int32(0, new.stop).cpu(), *layout, causal=True, q_data_type=DTYPE)
        else:
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace)
            wrapper.plan(*layout, q_data_type=DTYPE, kv_data_type=DTYPE)
        outputs.append(wrapper.run(q[new], cache))
    return outputs


def inputs(device: str) -> list[Tensor]:
    return [torch.randn(PROMPT + 1, n, HEAD_DIM, dtype=DTYPE, device=device) for n in (Q_HEADS, KV_HEADS, KV_HEADS)]


def error(outputs: list[Tensor], q: Tensor, k: Tensor, v: Tensor) -> float:
    """The worst token's relative error against float32."""
    heads_first = (x.float().repeat_interleave(Q_HEADS // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    wanted = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(0, 1)
    return float(((torch.cat(outputs) - wanted).norm(dim=(1, 2)) / wanted.norm(dim=(1, 2))).max())


def seconds(name: str) -> float:
    library = importlib.import_module(name)
    start = time.perf_counter()
    qkv = inputs("cuda")
    outputs = {"kvattn": with_kvattn, "flashinfer": with_flashinfer}[name](library, *qkv)
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    if not (worst := error(outputs, *qkv)) < 0.02:
        sys.exit(f"error: {name} took {elapsed:.1f} s, but its output has a relative error of {worst:.1e}")
    return elapsed
