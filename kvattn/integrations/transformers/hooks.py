"""Finds a step's cache. transformers hands it to each attention module, and not to the attention function."""

from typing import Any

import torch
from transformers import Cache

from kvattn.integrations.transformers import cache
from kvattn.integrations.transformers.cache import Enabled

NAME = "kvattn"


def watch(module: torch.nn.Module, config: Any, options: Enabled) -> None:
    """From its next call on, the module pages the cache that it is given, whenever `config` names kvattn."""
    if "_kvattn" not in vars(module):
        module.register_forward_pre_hook(_use_pages, with_kwargs=True)
    vars(module)["_kvattn"] = config, *options


def options_of(module: torch.nn.Module) -> Enabled:
    """A model that chose kvattn by name has not been through `enable`, so its modules are first met here."""
    if "_kvattn" not in vars(module):
        watch(module, getattr(module, "config", None), Enabled())
    return Enabled(*vars(module)["_kvattn"][1:])


def _use_pages(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The cache's argument has had several names, so it is found by its type. Dynamo cannot trace stand-ins."""
    config = vars(module)["_kvattn"][0]
    if getattr(config, "_attn_implementation", None) == NAME and not torch.compiler.is_compiling():
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Cache):
                cache.adopt(argument, options_of(module))
