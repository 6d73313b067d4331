"""One name, CUSTOM, for three backends: ordinary, latent, and latent with picked keys.

vLLM holds a backend class to one kind of layer. For each layer it looks our name up, has that class vet the layer,
and looks the name up again for the class to use. So `Backend` is the dispatcher, except just after it has passed a
layer: then it is, once, the class that serves that layer. Should that order change, a layer meets a class that
refuses it.
"""

from typing import Any

from kvattn.integrations.vllm.backend import KvattnBackend

_passed: type[Any] | None = None


class _Dispatcher(KvattnBackend):
    """Also the ordinary backend, since a few models take CUSTOM's class and use it unvetted."""

    __qualname__ = "Backend"  # the CUDA platform looks a vetted class up by this

    @classmethod
    def validate_configuration(cls, *, use_mla: bool, use_sparse: bool, **layer: Any) -> list[str]:
        global _passed
        chosen: type[Any] = KvattnBackend
        if use_mla:
            from kvattn.integrations.vllm.latent.backend import LatentBackend, SparseBackend

            chosen = SparseBackend if use_sparse else LatentBackend
        reasons: list[str] = chosen.validate_configuration(use_mla=use_mla, use_sparse=use_sparse, **layer)
        _passed = None if reasons else chosen
        return reasons


def __getattr__(name: str) -> type[Any]:
    global _passed
    if name != _Dispatcher.__qualname__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found, _passed = _passed or _Dispatcher, None
    return found
