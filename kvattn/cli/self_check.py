"""`python -m kvattn`: what a bug report needs. Versions, the device, the providers chosen, and a short self-check."""

import argparse
import importlib.metadata
import platform
import sys
import traceback

import torch

import kvattn
from kvattn import AttentionBackend, AttentionSpec, PageAllocator, SummaryDecode
from kvattn.common import checks

_PACKAGES = ("torch", "triton", "flashinfer-python", "vllm", "sglang", "transformers")
_TOLERANCE = 1e-2  # relative, for bfloat16
_PROMPT = 400
# New tokens by request: two prompts, then a decode beside a draft, then two decodes.
_STEPS = ({"long": _PROMPT, "short": 7}, {"long": 1, "short": 4}, {"long": 1, "short": 1})
_CHECKS = {
    "dense": {},
    "fp8 cache": {"kv_dtype": torch.float8_e4m3fn},
    "summary decode": {"summary": SummaryDecode(_PROMPT - 128, dense_below=0)},
}


def _versions() -> str:
    found = [f"kvattn {kvattn.__version__}", f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        try:
            found.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            continue
    return f"{', '.join(found)}\n{platform.platform()}"


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{device}, with {torch.cuda.device_count()} GPUs visible"
    card = torch.cuda.get_device_properties(device)
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{device}: {card.name}, capability {card.major}.{card.minor}, {card.total_memory >> 30} GiB, {toolkit}"


def _worst_error(backend: AttentionBackend) -> float:
    """Serve a few steps, and compare each request's last row with plain attention over what the cache holds."""
    spec, pages, errors = backend.spec, PageAllocator(backend.cache), []
    random = torch.Generator().manual_seed(0)
    for step in _STEPS:
        q, k, v = (
            torch.randn(sum(step.values()), heads, spec.head_dim, generator=random).to(backend.device, spec.dtype)
            for heads in (spec.num_q_heads, spec.num_kv_heads, spec.num_kv_heads)
        )
        q *= 4  # attention is then peaked, and these keys get next to none: they are what summary decode should skip
        k[16:200] = 0
        metadata = pages.grow(step)
        out = backend.forward(0, q, k, v, backend.plan(metadata))
        for request, end in zip(step, metadata.query_start[1:], strict=True):
            keys, values = (
                stored.float()[pages.pages(request)].flatten(0, 1)[: pages.length(request)].transpose(0, 1)
                for stored in (backend.cache.key(0), backend.cache.value(0))
            )
            grouped = q[end - 1].float().view(spec.num_kv_heads, -1, spec.head_dim)
            want = ((grouped @ keys.mT * spec.scale).softmax(-1) @ values).flatten(0, 1)
            errors.append((out[end - 1] - want).norm() / want.norm())
    return float(torch.stack(errors).max())


def main(argv: list[str] | None = None) -> None:
    others = "`python -m kvattn quality MODEL` measures what summary decode and compact caches cost a model."
    parser = argparse.ArgumentParser(prog="python -m kvattn", description=__doc__, epilog=others)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--provider", default="auto")
    args = parser.parse_args(argv)
    print(_versions())
    failed = False
    try:
        print(_describe(device := checks.device(args.device)))
        for name, options in _CHECKS.items():
            spec = AttentionSpec(8, 2, 128, torch.bfloat16, **options)  # type: ignore[arg-type]
            try:
                backend = AttentionBackend(spec, num_layers=1, num_pages=32, device=device, provider=args.provider)
            except ValueError as refusal:
                if not options:  # the provider cannot run here at all
                    raise
                print(f"\n{name}\n  skipped: {refusal}")
                continue
            print(f"\n{name}, heads of 128 in bfloat16", *backend.explain().splitlines(), sep="\n  ", flush=True)
            failed |= not _check(backend)
    except ValueError as error:
        sys.exit(f"error: {error}")
    if failed:
        sys.exit("\nerror: a self-check failed")


def _check(backend: AttentionBackend) -> bool:
    try:
        error = _worst_error(backend)
    except Exception:  # whatever it is, it belongs in the report, and the other checks may still say more
        traceback.print_exc()
        return False
    print(f"  self-check: {'passed' if error <= _TOLERANCE else 'FAILED'}, relative error {error:.1e}")
    return error <= _TOLERANCE
