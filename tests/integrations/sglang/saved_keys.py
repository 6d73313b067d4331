"""SGLang plans in a process of its own. This plugin has each plan say how many keys it saves."""

import re
import sys

from kvattn import AttentionBackend

_plan = AttentionBackend.plan


def install():
    AttentionBackend.plan = plan_and_tell


def plan_and_tell(backend, metadata, **options):
    plan = _plan(backend, metadata, **options)
    stats = plan.stats()
    print(f"kvattn saves {stats.keys_needed - stats.keys_read} keys", file=sys.stderr, flush=True)
    return plan


def most(errors):
    """The most that any plan saved, from what the engine wrote to stderr."""
    return max(map(int, re.findall(r"kvattn saves (\d+) keys", errors)))
