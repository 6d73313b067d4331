"""Launches every kernel on sound and on hostile metadata, for compute-sanitizer to watch: `make sanitize`.

The suite checks the numbers. This does little besides launching, because the sanitizer is slow.
"""

import sys
from dataclasses import replace
from itertools import accumulate

import torch

from kvattn import AttentionMetadata, Rotary, SummaryDecode, merge_states
from tests.support.harness import DEVICE, E4M3, make_backend, make_spec, resident
from tests.support.launch_ops import launch_ops

ROTARY, PAGES = Rotary(1e4, 2048), 24
LONGEST = 1250  # keys, enough for a chunk to be split
LATENT = {"value_dim": 512, "latent": True, "scale": 0.1, "rotary": Rotary(1e4, 2048, dim=64)}
LAYERS = {  # spec, page size, options of the call
    "plain": (make_spec((8, 2), 128, rotary=ROTARY), 16, ()),
    "windowed": (make_spec((3, 1), 64, window=45, soft_cap=4.0), 48, ("sinks",)),
    "fp8": (make_spec((8, 2), 128, kv_dtype=E4M3), 16, ()),
    "wide": (make_spec((2, 1), 256, batch_invariant=True), 16, ()),
    "odd": (make_spec((6, 2), 80, value_dim=24, kv_dtype=E4M3, window=60), 5, ("alibi_slopes", "mask")),
    "tree": (make_spec((12, 1), 192, value_dim=128), 16, ("alibi_slopes", "parents")),
    "sparse": (make_spec((8, 2), 128, summary=SummaryDecode(128, dense_below=0)), 16, ()),
    "drafts": (make_spec((8, 2), 128, summary=SummaryDecode(128, dense_below=0, max_drafts=4)), 16, ()),
    "chunked": (make_spec((8, 2), 128, chunk=100, rotary=ROTARY), 16, ("spans", "picked", "ragged")),
    "k6v4": (make_spec((8, 2), 128, kv_format="k6v4"), 16, ()),
    "latent": (make_spec((16, 1), 576, **LATENT), 64, ("sinks", "picked")),
    "fp8_ds_mla": (make_spec((128, 1), 576, kv_format="fp8_ds_mla", **LATENT), 64, ("picked",)),
    "few-fp8_ds_mla": (make_spec((16, 1), 576, kv_format="fp8_ds_mla", **LATENT), 64, ("picked",)),
    "latent-fp8": (make_spec((16, 1), 576, kv_dtype=E4M3, window=200, **LATENT), 16, ("picked",)),
    "int8": (make_spec((8, 2), 64, kv_format="int8", window=45), 48, ()),
    "sparse-odd": (
        make_spec((3, 1), 24, kv_dtype=E4M3, summary=SummaryDecode(99, block_size=5, dense_below=0)),
        10,
        (),
    ),
}
WILD = [-1, PAGES, PAGES + 1, 10**6, 2**31 - 1, -(2**31)]


def steps(q_lens, page_size):
    """Keyword arguments for `AttentionMetadata`, all but two with one thing wrong. The requests share pages."""
    starts, kv_lens = [0, *accumulate(q_lens)], [1201, 1100, LONGEST]
    columns, tokens = -(-LONGEST // page_size), starts[-1]
    sound = {"query_start": starts, "kv_lens": kv_lens, "block_table": [[PAGES - 1] * columns] * 3}
    yield sound
    yield sound | {"kv_lens": [0, 1, 2]}
    yield sound | {"block_table": [(WILD * columns)[row : row + columns] for row in range(3)]}
    yield sound | {"slot_mapping": ([*WILD, PAGES * page_size, PAGES * page_size - 1] * tokens)[:tokens]}
    yield sound | {"block_table": [(WILD * columns)[:columns]] * 3}
    yield sound | {"slot_mapping": [0]}
    yield sound | {"kv_lens": [2**31 - 1, -7, columns * page_size + 1]}
    yield sound | {"query_start": [0, 1, 2, tokens + 500]}
    yield sound | {"query_start": [-9, tokens, 1, 2**31 - 1]}
    yield sound | {"query_start": [0, tokens, 0, tokens]}


def run(name):
    spec, page_size, options = LAYERS[name]
    backend, launched = make_backend("auto", spec, PAGES, page_size), 0
    per_head = {
        name: torch.ones(spec.num_q_heads, device=DEVICE) for name in ("sinks", "alibi_slopes") if name in options
    }
    spans = resident([[WILD[:2], [1190, 2**31 - 1], [-(2**31), 1099]]] * 3) if "spans" in options else None
    shapes = (spec.num_q_heads, spec.head_dim), (spec.num_kv_heads, spec.head_dim), (spec.num_kv_heads, spec.value_dim)
    for q_lens in ([1, 1, 1], [5, 2, 4], [1, 9, 150]):
        q, k, v = (torch.randn(sum(q_lens), *shape, dtype=spec.dtype).to(DEVICE) for shape in shapes)
        v = None if spec.latent else v
        mask = torch.ones(len(q), max(q_lens), dtype=torch.bool, device=DEVICE) if "mask" in options else None
        parents = resident(([-1, 0, 0, *WILD] * len(q))[: len(q)]) if "parents" in options else None
        static = backend.static_plan(3, len(q), LONGEST, max_spans=3 * ("spans" in options)) if len(q) > 3 else None
        for step in steps(q_lens, page_size):
            arrays = {field: resident(values) for field, values in step.items()}
            metadata = AttentionMetadata(**arrays, max_query_len=max(q_lens), mask=mask, parents=parents, spans=spans)
            for reused in {None, static}:
                out, lse = backend.forward(0, q, k, v, backend.plan(metadata, out=reused), return_lse=True, **per_head)
                launched += 1
            if "picked" in options:
                picked = resident([[*WILD, *range(0, 1300, 2)]] * len(q))
                backend.attend(0, q, backend.plan(metadata), picked=picked, return_lse=True)
            if "ragged" in options and metadata.slot_mapping is None:  # with far fewer keys than the lengths say
                backend.attend_ragged(q, k, v, backend.plan(replace(metadata, block_table=None)))
            if spec.summary:
                backend.summary_decode(0, q, backend.plan(metadata), return_selection=True)
            if spec.summary and not spec.summary.max_drafts:
                backend.summary_decode(0, q, backend.plan(metadata), selected=resident([[[*WILD, 0, 0, 3]]] * 3))
        slots = resident([PAGES * page_size, -1, 2**40], torch.int64)
        backend.write(0, k, v, slot_mapping=slots, positions=slots if spec.rotary else None)
    if spec.summary:
        backend.refresh_summaries(0, resident([*WILD, PAGES - 1]))
    merge_states([out, out], [lse, lse])
    torch.cuda.synchronize()
    print(f"{name}: {launched} steps", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*LAYERS, "ops"]:
        launch_ops(DEVICE) if name == "ops" else run(name)
