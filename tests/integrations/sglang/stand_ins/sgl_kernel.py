"""SGLang imports its compiled kernels even where it runs on torch alone, and its makers' wheel of them is for CUDA.

Here every name can be imported, and none can be called.
"""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise RuntimeError(f"sgl_kernel.{name} is not available on a CPU")

    return missing
