"""The vLLM plugin: `vllm serve MODEL --attention-backend CUSTOM`."""

import logging

__all__: list[str] = []


def register() -> None:
    """vLLM calls this in each of its processes, whichever backend is chosen. So it only leaves names.

    It has to be CUSTOM: a spawned engine unpickles its config, and so the backend's name, before it loads plugins.
    """
    log = logging.getLogger("vllm.kvattn")
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        from kvattn.integrations.vllm import formats
    except ImportError as error:
        log.warning("kvattn cannot plug into this version of vLLM: %s", error)
        return
    custom, ours = AttentionBackendEnum.CUSTOM, f"{__name__}.backend.KvattnBackend"
    if custom.is_overridden() and custom.get_path() != ours:
        log.info("CUSTOM stays %s. To make it kvattn, leave that plugin out of VLLM_PLUGINS.", custom.get_path())
    else:
        register_backend(custom, ours)
        formats.register()
