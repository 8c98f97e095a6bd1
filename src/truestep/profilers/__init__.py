"""Profilers: where a run's time goes."""

from typing import Any

from truestep.profilers.profiler import PassThroughProfiler, Profiler
from truestep.utilities.exceptions import InvalidArgument

__all__ = ["PassThroughProfiler", "Profiler"]


def choose_profiler(given: Any) -> Profiler:
    if given is not None and not isinstance(given, Profiler):
        raise InvalidArgument(f"`profiler` is a Profiler, but received {given!r}.")
    return given or PassThroughProfiler()
