"""Plain torch in place of the CUDA kernels that vLLM itself runs around latent attention. Importing installs them."""

import torch
from vllm import _custom_ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.models import deepseek_v2
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend

from tests.integrations.vllm.latent_models import unpack


def _context(src_cache, block_table, cu_seq_lens, seq_starts):
    requests = zip(block_table, seq_starts.tolist(), cu_seq_lens.diff().tolist(), strict=True)
    size = src_cache.shape[1]
    places = [(pages, torch.arange(start, start + length)) for pages, start, length in requests]
    return torch.cat([src_cache.view(torch.uint8)[pages[at // size], at % size] for pages, at in places])


def _gather(src_cache, dst, block_table, cu_seq_lens, seq_starts, kv_cache_dtype="auto", scale=None, **_):
    rows = _context(src_cache, block_table, cu_seq_lens, seq_starts).view(src_cache.dtype)
    dst[: len(rows)] = rows.float() * scale if kv_cache_dtype.startswith("fp8") else rows


def _gather_packed(src_cache, dst, block_table, workspace_starts, batch_size, seq_starts):
    dst.copy_(unpack(_context(src_cache, block_table, workspace_starts, seq_starts)))


class _NotACpu:
    """vLLM's CPU branch cannot gather an fp8 context, so the layer takes the GPU's."""

    def is_cpu(self):
        return False

    def __getattr__(self, name):
        return getattr(current_platform, name)


class _StepBuilder(AttentionMetadataBuilder):
    def __init__(self, *arguments):
        super().__init__(*arguments)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


def _pick(indexer, hidden, low_rank_q, positions, rotary):
    """The indexer with nothing rounded to fp8, so that it picks what transformers' does."""
    if (metadata := get_forward_context().attn_metadata) is None:
        return
    step, rope, buffer = metadata[indexer.k_cache.prefix], indexer.rope_dim, indexer.topk_indices_buffer
    q = indexer.wq_b(low_rank_q)[0].unflatten(1, (indexer.n_head, -1))
    k, weights = indexer.wk_weights_proj(hidden)[0].split([indexer.head_dim, indexer.n_head], 1)
    k = indexer.k_norm(k)[:, None]
    q[..., :rope], k[..., :rope] = rotary(positions, q[..., :rope].clone(), k[..., :rope].clone())

    # Under context parallelism a page stands for that of every rank. Each keeps all of these keys.
    pages, size, _ = indexer.k_cache.kv_cache.shape
    size *= indexer.indexer_op.dcp_world_size
    if not hasattr(indexer, "keys"):
        indexer.keys = torch.zeros(pages, size, indexer.head_dim)
    starts = step.query_start_loc.tolist()
    buffer.fill_(-1)
    for first, end, length, table in zip(starts, starts[1:], step.seq_lens, step.block_table_tensor, strict=False):
        at = torch.arange(length)
        new = at[length - (end - first) :]
        indexer.keys[table[new // size], new % size] = k[first:end, 0].float()
        products = (q[first:end].float() @ indexer.keys[table[at // size], at % size].T).relu()
        scores = (weights[first:end, :, None] * products).sum(1).masked_fill(at > new[:, None], -torch.inf)
        best = scores.topk(min(indexer.topk_tokens, length))
        buffer[first:end, : best.indices.shape[1]] = best.indices.masked_fill(best.values.isinf(), -1)


mla_attention.current_platform = _NotACpu()
_custom_ops.gather_and_maybe_dequant_cache = _custom_ops.cp_gather_cache = _gather
_custom_ops.cp_gather_and_upconvert_fp8_kv_cache = _gather_packed
DeepseekV32IndexerBackend.get_builder_cls = staticmethod(lambda: _StepBuilder)
deepseek_v2.Indexer.forward = _pick
