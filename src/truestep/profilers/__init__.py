"""Profilers: where a run's time goes."""

from typing import Any

from truestep.profilers.advanced import AdvancedProfiler
from truestep.profilers.profiler import PassThroughProfiler, Profiler
from truestep.profilers.pytorch import PyTorchProfiler
from truestep.profilers.simple import SimpleProfiler
from truestep.utilities.exceptions import InvalidArgument

__all__ = ["AdvancedProfiler", "PassThroughProfiler", "Profiler", "PyTorchProfiler", "SimpleProfiler"]

_BY_NAME: dict[str, Any] = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}


def choose_profiler(given: Any) -> Profiler:
    """The profiler that the Trainer's argument stands for."""
    profiler = _BY_NAME[given.lower()]() if isinstance(given, str) and given.lower() in _BY_NAME else given
    if profiler is not None and not isinstance(profiler, Profiler):
        raise InvalidArgument(f"`profiler` is a Profiler, None or one of {list(_BY_NAME)}, but received {given!r}.")
    return profiler or PassThroughProfiler()
