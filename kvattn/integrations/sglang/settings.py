"""What the engine was asked for, and whether kvattn can serve it."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from sglang.srt.configs.model_config import is_deepseek_dsa
from sglang.srt.runtime_context import (
    attention_backends,
    get_disagg,
    get_exec,
    get_memory,
    get_parallel,
    get_schedule,
    get_spec,
)

from kvattn import SummaryDecode
from kvattn.integrations.sglang import NAMES

_PREFIX = "KVATTN_SUMMARY_"
_SUMMARY_VARIABLES = [_PREFIX + name for name in ("BUDGET", "BLOCK_SIZE", "LOCAL_WINDOW", "DENSE_BELOW")]
_DRAFTERS = (None, "EAGLE", "EAGLE3", "NGRAM", "STANDALONE")  # NEXTN has become EAGLE by now


class Settings(NamedTuple):
    """What a layer's spec takes from the engine."""

    dtype: torch.dtype
    kv_dtype: torch.dtype
    share_prefixes: bool = True
    deterministic: bool = False
    chunk: int | None = None
    summary: SummaryDecode | None = None


def read(runner: Any, share_prefixes: bool) -> Settings:
    """Raises ValueError for an engine that kvattn cannot serve."""
    if runner.is_draft_worker:
        raise ValueError(
            "SGLang lets only its own backends serve a draft model: name one, "
            "as in --speculative-draft-attention-backend triton"
        )
    algorithm, deterministic = get_spec().speculative_algorithm, get_exec().deterministic.enable_deterministic_inference
    refuse(
        "kvattn cannot serve {} in SGLang",
        {
            f"speculative decoding by {algorithm}": algorithm not in _DRAFTERS,
            "sparse latent attention (DSA)": is_deepseek_dsa(runner.model_config.hf_config),
            "diffusion models": get_exec().dllm.dllm_algorithm is not None,
            "context parallelism": get_parallel().dcp_enabled or get_parallel().attn_cp_size > 1,
            "unified memory": runner.runner_ids.is_translating,
        },
    )
    if summary := summary_from(os.environ):
        _check_summary(runner)
        if algorithm:  # so that an answer does not depend on what was drafted
            summary = dataclasses.replace(summary, max_drafts=get_spec().speculative_num_draft_tokens - 1)
    chunk = runner.attention_chunk_size
    return Settings(runner.dtype, runner.kv_cache_dtype, share_prefixes, deterministic, chunk, summary)


def summary_from(environment: Mapping[str, str]) -> SummaryDecode | None:
    arguments = {}
    for name, value in environment.items():
        if name.startswith(_PREFIX):
            if name not in _SUMMARY_VARIABLES:
                raise ValueError(f"kvattn reads {', '.join(_SUMMARY_VARIABLES)}, got {name}")
            if not value.isdecimal():
                raise ValueError(f"{name} must be a whole number, got {value!r}")
            arguments[name.removeprefix(_PREFIX).lower()] = int(value)
    if arguments and "budget" not in arguments:
        raise ValueError(f"{_PREFIX}{min(arguments).upper()} needs {_PREFIX}BUDGET, which turns summary decode on")
    return SummaryDecode(**arguments) if arguments else None


def drafts_may_branch() -> bool:
    """N-gram drafts always may, as those that found no match hang from the root."""
    return get_spec().speculative_algorithm == "NGRAM" or (get_spec().speculative_eagle_topk or 1) > 1


def need_whole_images() -> None:
    if _cuts_prompts():
        raise ValueError("an image's tokens attend both ways, and a chunk could cut it: pass --chunked-prefill-size -1")


def need_encoder(runner: Any) -> None:
    """Attention that is not causal is served over a step's own keys, so no request may have others."""
    if runner.is_generation:
        raise ValueError("kvattn cannot serve attention that is not causal in a model that generates")
    if _cuts_prompts() or not get_memory().disable_radix_cache:
        raise ValueError(
            "an encoder's tokens depend on those after them, so it needs each prompt whole: "
            "pass --disable-radix-cache --chunked-prefill-size -1"
        )


def refuse(message: str, unserved: Mapping[str, object]) -> None:
    """Raises ValueError, with the first feature that is asked for in `message`'s braces."""
    for feature, asked in unserved.items():
        if asked:
            raise ValueError(message.format(feature))


def _cuts_prompts() -> bool:
    return (get_schedule().chunked_prefill_size or 0) > 0


def _check_summary(runner: Any) -> None:
    memory = get_memory()
    tiers = memory.enable_hierarchical_cache, memory.enable_lmcache, memory.enable_flexkv, memory.radix_cache_backend
    refuse(
        "kvattn's summary decode cannot be combined with {}",
        {
            "trees of drafts, which move without their summaries when accepted": drafts_may_branch(),
            "deterministic inference": get_exec().deterministic.enable_deterministic_inference,
            "adaptive speculation, which changes the number of drafts": get_spec().speculative_adaptive,
            "a second tier of cache, which moves pages without their summaries": (
                any(tiers) or memory.enable_unified_cache_external_linker
            ),
            "disaggregation, which moves pages without their summaries": get_disagg().disaggregation_mode != "null",
            "another backend for prefill or decode": not NAMES.keys() >= set(attention_backends()),
            "a pool that is sized after graphs are captured": runner.token_to_kv_pool.post_capture_active,
        },
    )
