"""Named ranges for torch's profiler."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.autograd import profiler

_NOTHING = nullcontext()


def named(name: str) -> AbstractContextManager[Any]:
    """`record_function` takes microseconds even while nothing records, so it is made only under a profiler."""
    return profiler.record_function(name) if profiler._is_profiler_enabled else _NOTHING
