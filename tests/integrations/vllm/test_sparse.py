"""DeepSeek V3.2 and GLM-5 in the real engine. vLLM's indexer needs a GPU, so `cpu_latent.py` stands in for it."""

import pytest
import torch

from tests.integrations import models
from tests.integrations.vllm.harness import assert_matches, builders, engine, errors, generate
from tests.integrations.vllm.latent_models import (
    CHUNK,
    TOP_K,
    attention_layers,
    counting,
    paged_step,
    save,
    unpack,
)
from tests.support.harness import E4M3, GPU

pytestmark = pytest.mark.skipif(GPU, reason="vLLM's own indexer rounds to fp8: see test_latent_default_backend.py")

# The first is expanded until it outgrows the picks. The last outgrows them as it decodes.
PROMPTS = models.prompts(3 * CHUNK, 5, TOP_K - 2)


@pytest.mark.parametrize("kind", ["deepseek_v32", "glm_moe_dsa"])
def test_prompts_past_the_top_k_give_eager_log_probabilities(saved, kind):
    model = save(saved, kind)
    with engine(model.name_or_path, block_size=64, max_num_batched_tokens=CHUNK) as llm:
        layers = attention_layers(llm)
        assert {type(layer.impl).__name__ for layer in layers} == {"SparseImpl"}
        assert any(layer.indexer is None for layer in layers) == (kind == "glm_moe_dsa")  # it reuses the last picks
        with counting("attend_ragged") as expanded, counting("attend") as absorbed:
            results = generate(llm, PROMPTS, 5)
            # A decode, and beside it an expanded prompt over a context.
            results += generate(llm, [PROMPTS[1], PROMPTS[0][:64] + PROMPTS[2][:2], PROMPTS[2][::-1]], 3)
    assert_matches(model, results)
    assert results[-2].num_cached_tokens == 64
    assert max(rows for rows, _ in expanded) == max(rows for rows, _ in absorbed) == CHUNK
    assert all(options["picked"].shape == (rows, TOP_K) for rows, options in absorbed)

    for layer in model.model.layers:
        if layer.self_attn.indexer is not None:
            layer.self_attn.indexer.index_topk = 512
    assert errors(model, results[0]).max() > 0.05, "dense attention would have passed"


def test_the_triton_kernels_serve_expanded_and_picked_rows_in_vllms_own_memory(saved, monkeypatch):
    """The interpreter is slow, so everything is small, and there is nothing to warm."""
    monkeypatch.setattr("kvattn.AttentionBackend.warm_up", lambda *_, **__: None)
    monkeypatch.setattr("kvattn.integrations.vllm.latent.builder._LONGEST_ABSORBED", 2)
    model = save(saved, "deepseek_v32", num_hidden_layers=1, index_topk=12)
    options = {"block_size": 64, "max_num_batched_tokens": 6}
    with engine(model.name_or_path, {"provider": "triton"}, **options) as llm, counting("attend_ragged") as expanded:
        assert_matches(model, generate(llm, models.prompts(15), 2))
        assert len(expanded) == 3  # two chunks, and the second's context
        (layer,) = attention_layers(llm)
        _, backend, cache = layer.impl._kv_view_cache
        assert "decode: triton" in backend.explain()
        assert cache.key(0).data_ptr() == layer.kv_cache.data_ptr()


def packed_rows(count):
    """`fp8_ds_mla` as vLLM's own kernel writes it, with a different scale for each group of each token."""
    codes, scales = (100 * torch.randn(count, 512)).clamp(-448, 448).to(E4M3), 2.0 ** torch.randint(-9, -5, (count, 4))
    return torch.cat([part.view(torch.uint8) for part in (codes, scales, torch.randn(count, 64).bfloat16())], 1)


def test_fp8_ds_mla_is_read_as_vllm_writes_it(saved):
    model = save(saved, "deepseek_v32", kv_lora_rank=512, num_hidden_layers=1)
    options = {"block_size": 64, "max_num_batched_tokens": CHUNK, "dtype": "bfloat16", "kv_cache_dtype": "fp8_ds_mla"}
    with engine(model.name_or_path, **options) as llm, torch.inference_mode():
        (layer,) = attention_layers(llm)
        torch.manual_seed(0)
        cache, buffer = layer.kv_cache, layer.impl.topk_indices_buffer
        assert cache.shape[1:] == (64, 656)

        # A decode, and 70 tokens of a prompt that is past the top k. What is not picked is NaN.
        starts, kv_lens, tables = [0, 1, 71], [130, 190], [[5, 2, 7], [3, 6, 1]]
        cache.fill_(255)
        buffer.fill_(-1)
        q = torch.randn(71, 4, 576).bfloat16()
        wanted = []
        for first, end, length, table in zip(starts, starts[1:], kv_lens, torch.tensor(tables), strict=False):
            rows, odd = packed_rows(length), torch.arange(1, length, 2)
            cache[table[odd // 64], odd % 64] = rows[odd]
            for token in range(first, end):
                seen = odd[odd <= length - (end - token)]
                picked = seen[torch.randperm(len(seen))[:40]]
                buffer[token, torch.randperm(TOP_K)[:40]] = picked.int()
                keys = unpack(rows[picked]).double()
                wanted.append((q[token].double() @ keys.T * layer.scale).softmax(-1) @ keys[:, :512])

        before, metadata = buffer.clone(), builders(llm)[layer.layer_name].build(0, paged_step(starts, kv_lens, tables))
        for given in (q, (q[..., :512], q[..., 512:])):
            out, _ = layer.impl.forward_mqa(given, cache, metadata, layer)
            torch.testing.assert_close(out.double(), torch.stack(wanted), atol=1e-2, rtol=2**-7)
        assert torch.equal(buffer, before)  # later layers may reuse it

        # And kvattn's write, which serves the models that have no kernel of their own for it.
        k, slots = torch.randn(3, 576).bfloat16(), torch.tensor([64 + 9, -1, 4 * 64])
        layer.impl.do_kv_cache_update(k[:, :512], k[:, None, 512:], cache, slots, "fp8_ds_mla", layer._k_scale)
        torch.testing.assert_close(unpack(cache[[1, 4], [9, 0]]), k[[0, 2]].float(), atol=1e-4, rtol=2**-4)
