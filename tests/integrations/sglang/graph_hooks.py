"""A CPU has no CUDA graphs. This backend sends each decode step through kvattn's graph hooks, padded as for one."""

import copy

import torch
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.server_args import add_attention_backend_choices

NAME, BATCH = "kvattn_through_graph_hooks", 8


def register():
    add_attention_backend_choices([NAME])
    register_attention_backend(NAME)(create)


def padded(rows, value=0):
    return torch.cat([rows, rows.new_full((BATCH - len(rows), *rows.shape[1:]), value)])


def create(runner):
    from kvattn.integrations.sglang.backend import KvattnBackend

    class Replaying(KvattnBackend):
        captured = None

        def init_forward_metadata(self, batch):
            if not batch.forward_mode.is_decode():
                return super().init_forward_metadata(batch)
            self.batch, fill = copy.copy(batch), self.get_cuda_graph_seq_len_fill_value()
            for name, value in {
                "req_pool_indices": 0,
                "out_cache_loc": 0,
                "seq_lens": fill,
                "seq_lens_cpu": fill,
            }.items():
                setattr(self.batch, name, padded(getattr(batch, name), value))
            self.init_forward_metadata_out_graph(self.batch, in_capture=self.captured is None)
            self.init_forward_metadata_in_graph(self.batch)
            # A graph goes on reading the plans that it was captured with.
            self.forward_metadata = self.captured = self.captured or self.forward_metadata
            return None

        def forward_decode(self, q, k, v, layer, batch, **options):
            return super().forward_decode(*map(padded, (q, k, v)), layer, self.batch, **options)[: len(q)]

    backend = Replaying(runner)
    backend.init_cuda_graph_state(BATCH, BATCH)
    return backend
