"""An SGLang plugin that runs, in each of the engine's processes, the functions that a test has chosen."""

import itertools
import os
import pkgutil
from types import SimpleNamespace

from kvattn.integrations import savings
from kvattn.integrations.sglang import backend

VARIABLE = "KVATTN_TEST_PLUGINS"


def choose(*functions):
    return {VARIABLE: " ".join(f"{function.__module__}:{function.__name__}" for function in functions)}


def register():
    for name in os.environ.get(VARIABLE, "").split():
        pkgutil.resolve_name(name)()


def replace_backend(create):
    """The plugin looks its class up only when it makes one, so this holds in whatever order plugins are loaded."""
    backend.KvattnBackend = create


def hurry_the_log_line():
    savings.time = SimpleNamespace(monotonic=itertools.count(step=3).__next__)
