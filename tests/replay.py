"""Takes a real model's activations to a GPU that cannot reach the model.

python -m tests.replay record activations.pt   # anywhere: runs SmolLM2 in transformers
python -m tests.replay check activations.pt    # on the GPU: prefill and decode through `auto`
"""

import argparse
import importlib
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import torch

from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, PageAllocator, SummaryDecode
from tests.support import oracle, summary_oracle
from tests.support.harness import BF16, DEVICE, assert_close

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def record(tokens=2048, layers=(0, 11, 29)):
    """q and k after the model's own rotary, and v, on the text of Python's language reference."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = "\n".join(topics[name] for name in ("execmodel", "objects", "types"))
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", truncation=True, max_length=tokens).input_ids
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="eager")
    module, recording = importlib.import_module(type(model).__module__), {}
    attention = module.eager_attention_forward

    def spy(layer, q, k, v, *args, **kwargs):
        if layer.layer_idx in layers:
            recording[layer.layer_idx] = [x[0].transpose(0, 1).to(BF16).contiguous() for x in (q, k, v)]
        return attention(layer, q, k, v, *args, **kwargs)

    with mock.patch.object(module, "eager_attention_forward", spy), torch.no_grad():
        model.model(ids)
    return recording


def check(recording, provider="auto"):
    """Replay each layer whole, in chunks, and with its last tokens decoded. Returns the relative errors."""
    errors = {}
    for layer, tensors in recording.items():
        q, k, v = (x.to(DEVICE) for x in tensors)
        tokens, spec = len(q), AttentionSpec(q.shape[1], k.shape[1], q.shape[2], BF16)
        backend = AttentionBackend(spec, num_layers=1, num_pages=tokens // 16 + 1, device=DEVICE, provider=provider)
        want, _ = oracle.attend(q, k, v, scale=spec.scale)
        decoded = tokens // 16
        for name, steps, judged in (
            ("prefill", [tokens], tokens),
            ("chunks", [300] * (tokens // 300) + [tokens % 300], tokens),
            ("decode", [tokens - decoded] + [1] * decoded, decoded),
        ):
            allocator, chunks = PageAllocator(backend.cache), zip(*(x.split(steps) for x in (q, k, v)), strict=True)
            outs = [backend.forward(0, *qkv, backend.plan(allocator.grow({0: len(qkv[0])}))) for qkv in chunks]
            got = torch.cat(outs)[-judged:]
            assert_close(got, want[-judged:], BF16)
            errors[layer, name] = float((got - want[-judged:]).norm() / want[-judged:].norm())
    return errors, backend.explain()


def compare_selections(recording, provider="auto", last=32):
    """The share of the torch provider's blocks that `provider` picks too. Any others must be near-ties."""
    agreement = {}
    for layer, tensors in recording.items():
        q, k, v = (x.to(DEVICE) for x in tensors)
        tokens, summary, picked = len(q), SummaryDecode(max(len(q) // 8, 128), dense_below=0), []
        spec, pages = AttentionSpec(q.shape[1], k.shape[1], q.shape[2], BF16, summary=summary), -(-tokens // 16)
        lengths = range(tokens - last + 1, tokens + 1)
        for name in ("torch", provider):
            backend = AttentionBackend(spec, num_layers=1, num_pages=pages, device=DEVICE, provider=name)
            backend.write(0, k, v, slot_mapping=range(tokens))
            plan = backend.plan(AttentionMetadata(range(last + 1), lengths, [range(pages)] * last))
            picked.append(backend.summary_decode(0, q[-last:], plan, return_selection=True)[1])
        for length, blocks in zip(lengths, picked[1].tolist(), strict=True):
            summary_oracle.check_choice(spec, q[length - 1], k[:length], blocks, slack=0.05)
        agreement[layer] = float((picked[0][..., None] == picked[1][..., None, :]).any(-1).float().mean())
    return agreement


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    if args.action == "record":
        torch.save(record(), args.file)
    else:
        errors, served = check(torch.load(args.file))
        print(served)
        for (layer, name), error in errors.items():
            print(f"layer {layer:2} {name:8} relative error {error:.1e}")
        for layer, share in compare_selections(torch.load(args.file)).items():
            print(f"layer {layer:2} summary decode picks {share:.2%} of the torch provider's blocks")
