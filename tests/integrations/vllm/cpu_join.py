"""Lets the kernel with which vLLM joins the ranks of context parallelism run in Triton's interpreter."""

from triton.runtime.interpreter import InterpretedFunction


class Extension:
    """Naming it as `worker_extension_cls` makes each worker import this module."""


def _constexprs(kernel):
    return [name for name, kind in kernel.fn.__annotations__.items() if "constexpr" in str(kind)]


InterpretedFunction.constexprs = property(_constexprs)
