"""The vLLM plugin: `vllm serve MODEL --attention-backend CUSTOM`."""

import functools
import logging
from typing import Any

__all__: list[str] = []

_log = logging.getLogger("vllm.kvattn")
_BACKEND = f"{__name__}.dispatch.Backend"
PREFILL_BACKEND = f"{__name__}.latent.prefill.ExpandedPrefill"


def register() -> None:
    """vLLM calls this in each of its processes, whichever backend is chosen. So it only leaves names.

    It has to be CUSTOM: a spawned engine unpickles its config, and so the backend's name, before it loads plugins.
    """
    try:
        from vllm.model_executor.models.config import DeepseekV4ForCausalLMConfig
        from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        from kvattn.integrations.vllm import formats
    except ImportError as error:
        _log.warning("kvattn cannot plug into this version of vLLM: %s", error)
        return
    if _is_free(AttentionBackendEnum.CUSTOM, _BACKEND):
        register_backend(AttentionBackendEnum.CUSTOM, _BACKEND)
        formats.register()
        _warn_when_passed_over(DeepseekV4ForCausalLMConfig)
        if _is_free(MLAPrefillBackendEnum.CUSTOM, PREFILL_BACKEND):
            register_mla_prefill_backend(MLAPrefillBackendEnum.CUSTOM, PREFILL_BACKEND)


def _is_free(custom: Any, ours: str) -> bool:
    if custom.is_overridden() and custom.get_path() != ours:
        _log.info("%s stays %s. To make it kvattn, leave that plugin out of VLLM_PLUGINS.", custom, custom.get_path())
        return False
    return True


@functools.cache
def _warn_when_passed_over(family: Any) -> None:
    """vLLM never loads a backend for these models, so its check of their config is the one place to speak."""
    verify = family.verify_and_update_config

    def verify_and_warn(config: Any) -> None:
        verify(config)
        backend = config.attention_config.backend
        if backend is not None and backend.name == "CUSTOM" and backend.get_path() == _BACKEND:
            _log.warning(
                "kvattn will not serve this model: vLLM runs its own attention for %s, whatever backend is named",
                config.model_config.architecture,
            )

    family.verify_and_update_config = staticmethod(verify_and_warn)
