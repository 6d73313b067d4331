"""The SGLang plugin: `sglang serve --model-path MODEL --attention-backend kvattn`."""

import functools
from typing import Any

from kvattn.integrations.versions import warn_if_untested

__all__: list[str] = []

# SGLang has no place for a backend's settings, so each name stands for one value of `share_prefixes`.
NAMES = {"kvattn": True, "kvattn_unshared": False}


def register() -> None:
    """SGLang calls this in each of its processes, whichever backend is chosen. So it only leaves names."""
    from sglang.srt.arg_groups import choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    choices.add_attention_backend_choices(list(NAMES))
    choices.add_deterministic_attention_backend_choices(list(NAMES))
    choices.add_radix_supported_deterministic_attention_backend_choices(list(NAMES))
    for name, share_prefixes in NAMES.items():
        choices.add_chunked_prefix_cache_attention_backend(name)
        register_attention_backend(name)(functools.partial(_create, share_prefixes=share_prefixes))


def _create(runner: Any, share_prefixes: bool) -> Any:
    import sglang

    warn_if_untested("SGLang", sglang.__version__, "1.0")
    from kvattn.integrations.sglang.backend import KvattnBackend

    return KvattnBackend(runner, share_prefixes)
