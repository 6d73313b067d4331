"""Finds a step's cache and latents, which an attention module has and does not give to the attention function."""

import functools
from typing import Any

import torch
from transformers import Cache, EncoderDecoderCache

from kvattn.integrations.transformers import cache, indexed, latent
from kvattn.integrations.transformers.cache import Enabled

NAME = "kvattn"


def watch(module: torch.nn.Module, config: Any, options: Enabled) -> None:
    """From its next call on, the module pages the cache that it is given, whenever `config` names kvattn."""
    if "_kvattn" not in vars(module):
        module.register_forward_pre_hook(_use_pages, with_kwargs=True)
    if hasattr(type(module), "expand_kv"):
        vars(module).setdefault("expand_kv", functools.partial(_expand_later, module))
    vars(module)["_kvattn"] = config, *options


def options_of(module: torch.nn.Module) -> Enabled:
    """A model that chose kvattn by name has not been through `enable`, so its modules are first met here."""
    if "_kvattn" not in vars(module):
        watch(module, getattr(module, "config", None), Enabled())
    return Enabled(*vars(module)["_kvattn"][1:])


def _is_on(module: torch.nn.Module) -> bool:
    """Dynamo cannot trace stand-ins."""
    config = vars(module)["_kvattn"][0]
    return getattr(config, "_attn_implementation", None) == NAME and not torch.compiler.is_compiling()


def _use_pages(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The cache's argument has had several names, so it is found by its type."""
    for argument in (*args, *kwargs.values()) if _is_on(module) else ():
        # Cross attention takes its keys out of its cache's layers, so those stay as they are.
        own = argument.self_attention_cache if isinstance(argument, EncoderDecoderCache) else argument
        if isinstance(own, Cache):
            is_new, shared = not hasattr(own, "_kvattn"), cache.adopt(own, options_of(module))
            if is_new and getattr(vars(module)["_kvattn"][0], "index_group_size", None) == 1:
                indexed.adopt(own, shared)


def _expand_later(module: Any, *parts: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Summaries and the formats for ordinary heads need the expanded keys."""
    if _is_on(module) and options_of(module) in (Enabled(), Enabled(None, "fp8_ds_mla")) and latent.can_absorb(module):
        return latent.Expansion(module, *parts).stand_ins()
    return type(module).expand_kv(module, *parts)
