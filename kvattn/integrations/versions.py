"""Warns about an engine release that kvattn has not been tested with."""

import re
import warnings


def warn_if_untested(engine: str, version: str, oldest: str, newest: str | None = None) -> None:
    """`oldest` and `newest` are the tested releases, as `major.minor`."""
    if not _release(oldest) <= _release(version) <= _release(newest or oldest):
        tested = oldest if newest is None else f"{oldest} to {newest}"
        warnings.warn(
            f"kvattn is tested with {engine} {tested}, and this is {engine} {version}. Its attention interface may "
            "have changed: compare a few answers with another backend's before relying on this one.",
            stacklevel=2,
        )


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])
