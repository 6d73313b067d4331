"""The plugin, and what it declines before any request is taken."""

import importlib
import subprocess
import sys

import pytest
import transformers
import vllm
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from kvattn.integrations.vllm import backend, register, settings
from kvattn.integrations.vllm.layer import KvattnImpl
from tests.integrations.vllm.harness import engine, save_with_tokenizer

SUMMARY = {"summary_budget": 128}
LOOKUP = {"method": "ngram_gpu", "num_speculative_tokens": 16, "prompt_lookup_max": 2}
OFFLOADING = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}


def test_loading_the_plugin_leaves_a_name_and_does_nothing_else():
    script = """
        import sys
        from vllm.plugins import load_plugins_by_group
        from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backends

        paths = {each: each.get_path() for each in Backends if each.value}
        before = set(sys.modules)
        load_plugins_by_group("vllm.general_plugins")["kvattn"]()
        assert Backends.CUSTOM.get_path().startswith("kvattn.")
        assert paths == {each: each.get_path() for each in paths}
        added = set(sys.modules) - before - {"kvattn.integrations.vllm.formats"}  # which has only names too
        assert not [name for name in added if name.startswith(("kvattn.kernels", "kvattn.integrations.vllm."))], added
    """
    subprocess.run([sys.executable, "-c", f"if True:{script}"], check=True)


def test_another_plugins_custom_backend_is_left_alone():
    register_backend(AttentionBackendEnum.CUSTOM, "theirs.Backend")
    try:
        register()
        assert AttentionBackendEnum.CUSTOM.get_path() == "theirs.Backend"
    finally:
        AttentionBackendEnum.CUSTOM.clear_override()
        register()


def test_an_untested_vllm_gets_a_warning(monkeypatch, recwarn):
    importlib.reload(backend)
    assert not [each for each in recwarn if "kvattn is tested" in str(each.message)]
    monkeypatch.setattr(vllm, "__version__", "0.36.0rc1")
    with pytest.warns(UserWarning, match=r"tested with vLLM 0\.35, and this is vLLM 0\.36\.0rc1"):
        importlib.reload(backend)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", {"kvattn": {"summary_budjet": 128}}, "takes provider, .*summary_budget.*got 'summary_budjet'"),
        ("llama", {"additional_config": {"kvatn": SUMMARY}}, "has 'kvatn'"),
        ("llama", {"additional_config": SUMMARY}, "has 'summary_budget'"),
        ("llama", {"additional_config": {"share_prefixes": False}}, "has 'share_prefixes'"),
        ("llama", {"kvattn": 128}, "must be an object"),
        ("llama", {"kvattn": {"summary_local_window": 32}}, "needs summary_budget"),
        ("llama", {"kvattn": {"summary_budget": 16}}, "budget"),
        ("llama", {"kvattn": {"provider": "cuda"}}, "provider must be one of"),
        ("llama", {"kvattn": SUMMARY, "speculative_config": LOOKUP}, "more than 15 speculative tokens"),
        ("lfm2", {"kvattn": SUMMARY, "kv_transfer_config": OFFLOADING}, "both a KV connector and Mamba"),
        ("bloom", {"kvattn": SUMMARY}, "ALiBi"),
        ("mistral", {"kvattn": SUMMARY}, "without a sliding window"),
        ("llama", {"kvattn": SUMMARY | {"summary_block_size": 32, "summary_budget": 256}}, "block.size"),
        ("llama", {"block_size": 8}, "block_size not supported"),
        ("llama", {"kv_cache_dtype": "int4_per_token_head"}, "kv_cache_dtype not supported"),
        ("llama", {"kv_cache_dtype": "k6v4"}, "'k6v4' takes a head_dim"),
        ("llama", {"diffusion_config": {"canvas_length": 4}}, "cannot serve diffusion models"),
    ],
)
def test_what_cannot_be_served_is_declined(saved, kind, options, message):
    with pytest.raises(ValueError, match=message), engine(saved(kind).name_or_path, **options):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [({"kv_cache_dtype": "fp8"}, "an encoder, which has no cache"), ({"kvattn": SUMMARY}, "needs a decoder layer")],
)
def test_options_that_cannot_apply_to_an_encoder_are_declined(tmp_path, options, message):
    shape = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 1, "intermediate_size": 32}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=16, **shape))
    options = options | save_with_tokenizer(model, tmp_path) | {"runner": "pooling", "max_model_len": 32}
    with pytest.raises(ValueError, match=message), engine(**options):
        pass


@pytest.mark.parametrize("kind", ["encoder_only", "encoder_decoder"])
def test_alibi_outside_a_decoder_is_declined(kind):
    with set_current_vllm_config(VllmConfig()), pytest.raises(ValueError, match="ALiBi is for decoders"):
        KvattnImpl(1, 32, 1.0, alibi_slopes=[0.5], attn_type=kind)


def test_summary_decode_is_declined_under_batch_invariance(monkeypatch):
    config = VllmConfig(additional_config={"kvattn": SUMMARY})
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(ValueError, match="VLLM_BATCH_INVARIANT"):
        settings.read(config)


@pytest.mark.parametrize(
    ("kind", "kvattn", "message"),
    [
        ("gemma2", None, "a sliding window"),
        ("bloom", None, "ALiBi, several KV heads"),
        ("llama", SUMMARY, "summary decode"),
    ],
)
def test_what_context_parallelism_cannot_serve_is_declined(saved, monkeypatch, kind, kvattn, message):
    """One worker is told that it is the first of two."""
    monkeypatch.setattr(parallel_state, "get_dcp_world_size_and_rank", lambda *_: (2, 0))
    with pytest.raises(ValueError, match=f"parallelism cannot .*{message}"), engine(saved(kind).name_or_path, kvattn):
        pass


def test_share_prefixes_as_a_string_is_declined(saved):
    folder = saved("llama").name_or_path
    with pytest.raises(TypeError, match="share_prefixes must be"), engine(folder, {"share_prefixes": "false"}):
        pass


def test_heads_over_512_are_declined(saved):
    with pytest.raises(ValueError, match="head_size not supported"), engine(saved("llama", head_dim=576).name_or_path):
        pass


@pytest.mark.parametrize("name", ["fp8", "fp8_e4m3"])
def test_the_fp8_of_an_mi300_is_declined(saved, monkeypatch, name):
    monkeypatch.setattr(type(current_platform), "is_fp8_fnuz", classmethod(lambda _: True))
    with pytest.raises(ValueError, match="float8_e4m3fnuz"), engine(saved("llama").name_or_path, kv_cache_dtype=name):
        pass
