"""A CPU has no CUDA graphs. This backend sends the steps that one would run through kvattn's hooks, padded."""

import copy

import torch
from sglang.srt.runtime_context import get_spec

from kvattn.integrations.sglang.backend import KvattnBackend
from kvattn.integrations.sglang.batch import generates
from tests.integrations.sglang.plugins import replace_backend

BATCH = 8


def install():
    replace_backend(create)


def padded(rows, count, value=0):
    return torch.cat([rows, rows.new_full((count - len(rows), *rows.shape[1:]), value)])


def create(runner, share_prefixes):
    tokens = BATCH * (get_spec().speculative_num_draft_tokens or 1)

    class Replaying(KvattnBackend):
        captured = None

        def init_forward_metadata(self, batch):
            if not generates(batch):
                return super().init_forward_metadata(batch)
            self.batch, fill = copy.copy(batch), self.get_cuda_graph_seq_len_fill_value()
            for name, value in {"req_pool_indices": 0, "seq_lens": fill, "seq_lens_cpu": fill}.items():
                setattr(self.batch, name, padded(getattr(batch, name), BATCH, value))
            self.batch.out_cache_loc = padded(batch.out_cache_loc, tokens)
            self.init_forward_metadata_out_graph(self.batch, in_capture=self.captured is None)
            self.init_forward_metadata_in_graph(self.batch)
            # A graph goes on reading the plans that it was captured with.
            self.forward_metadata = self.captured = self.captured or self.forward_metadata
            return None

        def forward(self, q, k, v, layer, batch, *others, **options):
            if not generates(batch):
                return super().forward(q, k, v, layer, batch, *others, **options)
            inputs = (padded(rows, tokens) for rows in (q, k, v))
            return super().forward(*inputs, layer, self.batch, *others, **options)[: len(q)]

    backend = Replaying(runner, share_prefixes)
    backend.init_cuda_graph_state(BATCH, tokens)
    return backend
