"""What speculative decoding needs on a CPU: a drafter that knows the answers, and stand-ins for compiled kernels."""

import ctypes
import json
import os
import sys

import numpy as np
import sgl_kernel

VARIABLE = "KVATTN_TEST_ANSWERS"
# The right tokens are nodes 2, 4 and 5. Each of the first two has a wrong sibling before it, which it must not see.
PARENTS, RIGHT = [-1, 0, 0, 2, 2, 4], [2, 4, 5]


def from_a_model(folder, steps=2, breadth=1):
    return {
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": folder,
        "speculative_num_steps": steps,
        "speculative_eagle_topk": breadth,
        "speculative_num_draft_tokens": 1 + steps * breadth,
    }


class Drafter:
    """In place of the n-gram corpus, which takes a C++ compiler."""

    def __init__(self, **settings):
        self.texts = json.loads(os.environ.get(VARIABLE, "[]"))
        self.mask = np.eye(len(PARENTS), dtype=bool)
        for node, parent in enumerate(PARENTS[1:], 1):
            self.mask[node] |= self.mask[parent]

    def batch_get(self, requests, tails, lengths):
        drafts = np.zeros((len(tails), len(PARENTS)), dtype=np.int64)  # no prompt has token 0
        for row, tail, length in zip(drafts, tails, lengths, strict=True):
            text = next(text for text in self.texts if text[length - len(tail) : length] == tail) + [0] * len(RIGHT)
            row[[0, *RIGHT]] = text[length - 1 : length + len(RIGHT)]
        return drafts.flatten(), np.tile(self.mask.flatten(), len(tails))

    def __getattr__(self, name):
        return lambda *arguments: None


def install():
    sys.modules["sgl_kernel.speculative"] = sgl_kernel
    from sglang.kernels.ops.kvcache import cache_move
    from sglang.kernels.ops.speculative import cache_locs, eagle, reconstruct_tree, spec_tree
    from sglang.srt.mem_cache import allocation
    from sglang.srt.speculative import ngram_worker

    def move(addresses, strides, targets, sources):
        for address, stride in zip(addresses.tolist(), strides.tolist(), strict=True):
            rows = [ctypes.string_at(address + source * stride, stride) for source in sources.tolist()]
            for target, row in zip(targets.tolist(), rows, strict=True):
                ctypes.memmove(address + target * stride, row, stride)

    cache_move.copy_all_layer_kv_cache_cpu = move
    ngram_worker.NgramCorpus = Drafter
    for module in (allocation, cache_locs, eagle, reconstruct_tree, spec_tree):
        module._is_cpu, module._is_xpu = False, True  # for which each has Triton kernels, that the interpreter can run
