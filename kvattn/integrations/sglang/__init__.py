"""The SGLang plugin: `sglang serve --model-path MODEL --attention-backend kvattn`. Experimental."""

from typing import Any

from kvattn.integrations.versions import warn_if_untested

__all__: list[str] = []


def register() -> None:
    """SGLang calls this in each of its processes, whichever backend is chosen. So it only leaves a name."""
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.server_args import add_attention_backend_choices

    add_attention_backend_choices(["kvattn"])
    register_attention_backend("kvattn")(_create)


def _create(runner: Any) -> Any:
    import sglang

    warn_if_untested("SGLang", sglang.__version__, "1.0")
    from kvattn.integrations.sglang.backend import KvattnBackend

    return KvattnBackend(runner)
