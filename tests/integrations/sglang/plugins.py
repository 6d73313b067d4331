"""An SGLang plugin that runs, in each of the engine's processes, the functions that a test has chosen."""

import itertools
import os
import pkgutil
import sys
from types import SimpleNamespace

from kvattn.integrations import savings

VARIABLE = "KVATTN_TEST_PLUGINS"


def choose(*functions):
    return {VARIABLE: " ".join(f"{function.__module__}:{function.__name__}" for function in functions)}


def register():
    for name in os.environ.get(VARIABLE, "").split():
        pkgutil.resolve_name(name)()


def replace_backend(create):
    """The plugin looks its class up only when it makes one, so this holds in whatever order plugins are loaded."""
    from kvattn.integrations.sglang import backend

    backend.KvattnBackend = create


def hurry_the_log_line():
    savings.time = SimpleNamespace(monotonic=itertools.count(step=3).__next__)


def tell_replays():
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
    from sglang.srt.model_executor.runner.prefill_cuda_graph_runner import PrefillCudaGraphRunner

    for runner in (DecodeCudaGraphRunner, PrefillCudaGraphRunner):

        def execute(self, batch, *others, execute=runner.execute, **options):
            print(f"a graph is replayed for {batch.forward_mode.name}", file=sys.stderr, flush=True)
            return execute(self, batch, *others, **options)

        runner.execute = execute
