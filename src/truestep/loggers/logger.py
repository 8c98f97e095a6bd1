"""The interface that every logger implements."""

import functools
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar, cast

from torch import Tensor, nn

from truestep.utilities.rank_zero import rank_zero_only

Position = dict[str, Any]
Getter = TypeVar("Getter", bound=Callable[..., Any])


class Logger(ABC):
    """Base class of loggers. A subclass gives `name`, `version`, `log_metrics` and `log_hyperparams`."""

    _version_was_given = False
    _VERSION_FOLDER = r"version_\d+"

    @property
    @abstractmethod
    def name(self) -> str | None:
        """The experiment's name."""

    @property
    @abstractmethod
    def version(self) -> int | str | None:
        """Which run of the experiment this is."""

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record one row of values."""

    @abstractmethod
    def log_hyperparams(self, params: dict[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:
        """Record hyperparameters."""

    @property
    def save_dir(self) -> str | None:
        """The folder that holds all experiments, if the logger writes files."""
        return None

    @property
    def root_dir(self) -> str | None:
        """The folder that holds all versions of this experiment, if the logger writes files."""
        return None

    @property
    def log_dir(self) -> str | None:
        """The folder of this version, if the logger writes files."""
        return None

    @property
    def group_separator(self) -> str:
        """What joins a group to a name in a metric's key."""
        return "/"

    def log_graph(self, model: nn.Module, input_array: Tensor | None = None) -> None:
        """Record the model's graph."""

    def save(self) -> None:
        """Write what has been recorded. Called after every row."""

    def finalize(self, status: str) -> None:
        """End a run, with "success" or "failed". The logger may be used again afterwards."""
        self.save()

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        """Called when a `ModelCheckpoint` has saved a file."""

    def position(self) -> Position | None:
        """Make the rows so far durable, and say which log this is and how long. A checkpoint stores the answer.

        The values are strings and numbers only.
        """
        return None

    def adopt(self, position: Position | None, checkpoint_path: str) -> None:
        """On resume, before anything is written: continue the checkpoint's log, if it is one of this logger's."""

    def rewind(self, position: Position | None) -> None:
        """On resume, before the run logs: set aside the rows after `position`. None keeps every row."""


class _DummyExperiment:
    """Accepts any call and does nothing."""

    def nop(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):  # Or pickle and copy would take it for their own hooks.
            raise AttributeError(name)
        return self.nop

    def __getitem__(self, index: int) -> Self:
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        pass


def rank_zero_experiment(fn: Getter) -> Getter:
    """Decorates a logger's `experiment`: other ranks than the first get an object that does nothing."""

    @functools.wraps(fn)
    def experiment(self: Logger) -> Any:
        return fn(self) if rank_zero_only.rank == 0 else _DummyExperiment()

    return cast(Getter, experiment)


class DummyLogger(Logger):
    """Stands in for the user's logger when logging is off, as in `fast_dev_run`. It accepts any call."""

    def __init__(self) -> None:
        self._experiment = _DummyExperiment()

    @property
    def experiment(self) -> _DummyExperiment:
        return self._experiment

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    def log_metrics(self, *args: Any, **kwargs: Any) -> None:
        pass

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getitem__(self, index: int) -> Self:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(_DummyExperiment(), name)
