"""How one name serves every kind of layer, and what is declined of latent models before any request is taken."""

import sys
import types
from unittest import mock

import pytest
import torch
from transformers import DeepseekV4Config
from vllm import EngineArgs, ModelRegistry
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig, _cached_get_attn_backend

from kvattn.integrations import vllm as plugin
from kvattn.integrations.vllm.backend import KvattnBackend
from kvattn.integrations.vllm.latent.backend import LatentBackend, SparseBackend
from kvattn.integrations.vllm.latent.prefill import choose_unless_chosen
from tests.integrations.vllm.harness import engine
from tests.integrations.vllm.latent_models import save
from tests.support.harness import GPU

CUSTOM = AttentionBackendEnum.CUSTOM
ORDINARY = AttentionSelectorConfig(128, torch.bfloat16, "auto", 64)
LATENT = ORDINARY._replace(head_size=576, use_mla=True)
SPARSE = LATENT._replace(use_sparse=True, kv_cache_dtype="fp8_ds_mla")


@pytest.fixture(autouse=True)
def registered():
    plugin.register()


@pytest.fixture
def select(monkeypatch):
    """vLLM's own selection, as it runs on a Hopper GPU."""
    if not GPU:
        monkeypatch.setitem(sys.modules, "vllm._C_stable_libtorch", types.ModuleType("kernels"))  # it needs libcuda
    from vllm.platforms.cuda import CudaPlatformBase

    class Hopper(CudaPlatformBase):
        get_device_capability = staticmethod(lambda device_id=0: DeviceCapability(9, 0))

    def select(layer):
        with mock.patch("vllm.platforms.current_platform", Hopper()):
            return _cached_get_attn_backend.__wrapped__(CUSTOM, layer)

    return select


def test_the_cuda_platform_gets_a_backend_for_each_layer_in_any_order(select):
    wanted = {ORDINARY: KvattnBackend, LATENT: LatentBackend, SPARSE: SparseBackend}
    for layer in (LATENT, ORDINARY, SPARSE, SPARSE, LATENT, SPARSE, ORDINARY, ORDINARY, LATENT, LATENT):
        assert select(layer).full_cls_name() == wanted[layer].full_cls_name()
        assert not CUSTOM.get_class().is_mla()  # what a model gets that takes the class unvetted


def test_the_registered_path_leads_to_the_vetted_backend_once():
    """The ROCm platform follows that, where CUDA's asks the class for its name."""
    assert not CUSTOM.get_class().validate_configuration(device_capability=DeviceCapability(9, 4), **LATENT._asdict())
    assert CUSTOM.get_class() is LatentBackend
    assert not CUSTOM.get_class().is_mla()


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (LATENT._replace(head_size=288), "head_size"),
        (LATENT._replace(block_size=8), "block_size"),
        (LATENT._replace(kv_cache_dtype="fp8_e5m2"), "kv_cache_dtype"),
        (LATENT._replace(kv_cache_dtype="int8"), "kv_cache_dtype"),
        (LATENT._replace(kv_cache_dtype="fp8_ds_mla"), "kv_cache_dtype"),
        (LATENT._replace(has_sliding_window=True), "sliding window"),
        (LATENT._replace(has_sink=True), "sinks"),
        (LATENT._replace(use_pcp=True), "PCP"),
        (LATENT._replace(use_dcp=True, use_non_causal=True), "non-causal"),
        (SPARSE._replace(kv_cache_dtype="nvfp4_ds_mla"), "kv_cache_dtype"),
        (SPARSE._replace(use_batch_invariant=True), "batch invariance"),
        (SPARSE._replace(use_hisparse=True), "HiSparse"),
        (ORDINARY._replace(use_sparse=True), "sparse not supported"),
    ],
)
def test_a_layer_that_is_declined_leaves_the_next_one_unharmed(select, layer, reason):
    with pytest.raises(ValueError, match=reason):
        select(layer)
    assert select(ORDINARY).full_cls_name() == KvattnBackend.full_cls_name()


def test_summary_decode_is_declined(saved):
    folder = save(saved, "deepseek_v3").name_or_path
    with pytest.raises(ValueError, match=r"summary decode .* latent"), engine(folder, {"summary_budget": 128}):
        pass


def latent_impl(**given):
    sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "qk_head_dim": 192}
    sizes |= {"num_heads": 16, "num_kv_heads": 1, "head_size": 576, "v_head_dim": 128, "q_lora_rank": None}
    unused = ("alibi_slopes", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name", "kv_b_proj")
    usual = {"scale": 0.1, "kv_cache_dtype": "auto", "attn_type": "decoder", **sizes, **dict.fromkeys(unused)}
    return LatentBackend.get_impl_cls()(**usual | given)


@pytest.mark.parametrize("option", ["kv_sharing_target_layer_name", "sliding_window", "sinks"])
def test_an_option_that_a_layer_would_ignore_is_declined(option):
    with pytest.raises(ValueError, match=f"needs {option}"):
        latent_impl(**{option: 1})


def test_batch_invariance_is_declined_with_context_parallelism(monkeypatch):
    config = VllmConfig()
    config.parallel_config.decode_context_parallel_size = 2
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr("vllm.distributed.parallel_state.get_dcp_world_size_and_rank", lambda *_: (2, 0))
    with set_current_vllm_config(config), pytest.raises(ValueError, match="with context parallelism"):
        latent_impl()


def prefill_backend(given):
    config = types.SimpleNamespace(attention_config=types.SimpleNamespace(mla_prefill_backend=given))
    choose_unless_chosen(config)
    return config.attention_config.mla_prefill_backend


def test_our_prefill_backend_is_set_unless_the_user_or_another_plugin_has_spoken():
    assert prefill_backend(None).get_class().__name__ == "ExpandedPrefill"
    assert prefill_backend(MLAPrefillBackendEnum.FLASH_ATTN) is MLAPrefillBackendEnum.FLASH_ATTN
    register_mla_prefill_backend(MLAPrefillBackendEnum.CUSTOM, "theirs.Prefill")
    try:
        plugin.register()
        assert MLAPrefillBackendEnum.CUSTOM.get_path() == "theirs.Prefill"
        assert prefill_backend(None) is None
    finally:
        MLAPrefillBackendEnum.CUSTOM.clear_override()
        plugin.register()


@pytest.mark.parametrize(("backend", "warnings"), [("CUSTOM", 1), (None, 0)])
def test_deepseek_v4_gets_a_warning_that_vllm_passes_kvattn_over(tmp_path, backend, warnings):
    name = "DeepseekV4ForCausalLM"
    DeepseekV4Config(architectures=[name]).save_pretrained(tmp_path)
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())  # or another interpreter starts
    arguments = EngineArgs(str(tmp_path), attention_backend=backend, skip_tokenizer_init=True, max_model_len=512)
    with mock.patch.object(plugin._log, "warning") as warn:
        arguments.create_engine_config()
    messages = [call.args[0] % call.args[1:] for call in warn.call_args_list]
    assert len(messages) == warnings
    assert all("its own attention for DeepseekV4ForCausalLM" in message for message in messages)
