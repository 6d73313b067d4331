"""What the user asked for in `--additional-config '{"kvattn": {...}}'`, and what follows from vLLM's own options."""

import dataclasses
import difflib
from typing import Any, NamedTuple

from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config_or_none

from kvattn import SummaryDecode
from kvattn.integrations.vllm import formats
from kvattn.summary import MAX_DRAFTS

_SUMMARY_KEYS = ("summary_budget", "summary_block_size", "summary_local_window", "summary_dense_below")
_KEYS = ("provider", "share_prefixes", *_SUMMARY_KEYS)


class EngineConfig(NamedTuple):
    provider: str = "auto"
    summary: SummaryDecode | None = None
    share_prefixes: bool = True
    compact: bool = False  # the cache's format
    copies_pages: bool = False  # as vLLM does for a prefix that ends inside a Mamba model's long page


_latest = EngineConfig()


def current() -> EngineConfig:
    """The settings of the engine that is starting.

    vLLM sizes pages through class methods, after it has stopped publishing its config. Those calls get the
    settings that the model's layers were just built with.
    """
    global _latest
    if (config := get_current_vllm_config_or_none()) is not None:
        _latest = read(config)
    return _latest


def has_connector(config: VllmConfig) -> bool:
    """Offloading is a connector too."""
    return config.kv_transfer_config is not None and config.kv_transfer_config.is_kv_transfer_instance


def read(config: VllmConfig) -> EngineConfig:
    """Raises ValueError for a key or a combination that would otherwise be ignored or go wrong."""
    extra = config.additional_config if isinstance(config.additional_config, dict) else {}
    for name in extra.keys() - {"kvattn"}:
        if name in ("share_prefixes", *_SUMMARY_KEYS) or difflib.get_close_matches(
            str(name).lower(), ["kvattn"], cutoff=0.8
        ):
            raise ValueError(f'additional_config has {name!r}, but kvattn reads only {{"kvattn": {{...}}}}')
    given = extra.get("kvattn", {})
    if not isinstance(given, dict):
        raise ValueError(f'additional_config["kvattn"] must be an object, got {given!r}')
    if unknown := sorted(given.keys() - set(_KEYS)):
        raise ValueError(f'additional_config["kvattn"] takes {", ".join(_KEYS)}, got {unknown[0]!r}')
    summary = _summary({key.removeprefix("summary_"): given[key] for key in _SUMMARY_KEYS if key in given})
    if summary and (obstacle := _summary_obstacle(config)):
        raise ValueError(f"kvattn's summary decode cannot be combined with {obstacle}")
    if summary:  # so that an answer does not depend on what was drafted
        summary = dataclasses.replace(summary, max_drafts=config.num_speculative_tokens)
    return EngineConfig(
        given.get("provider", "auto"),
        summary,
        given.get("share_prefixes", True),
        compact=config.cache_config.cache_dtype in formats.NAMES,
        copies_pages=_is_hybrid(config) and config.cache_config.enable_prefix_caching,
    )


def _summary(arguments: dict[str, Any]) -> SummaryDecode | None:
    if not arguments:
        return None
    if "budget" not in arguments:
        raise ValueError(f"summary_{next(iter(arguments))} needs summary_budget, which turns summary decode on")
    return SummaryDecode(**arguments)


def _summary_obstacle(config: VllmConfig) -> str | None:
    if config.num_speculative_tokens > MAX_DRAFTS:
        return f"more than {MAX_DRAFTS} speculative tokens, got {config.num_speculative_tokens}"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT: a preempted request recomputes its tokens densely"
    if config.model_config is not None and config.model_config.is_encoder_decoder:
        return "an encoder-decoder model: vLLM does not say which of its requests are still in their prompts"
    if _is_hybrid(config) and has_connector(config):
        return (
            "both a KV connector and Mamba or linear attention layers: "
            "vLLM does not say which of such a model's requests have just arrived"
        )
    return None


def _is_hybrid(config: VllmConfig) -> bool:
    return config.model_config is not None and config.model_config.is_hybrid
