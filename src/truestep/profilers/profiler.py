"""The base class of profilers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager


class Profiler(ABC):
    """Is told when each action of a run starts and stops."""

    @abstractmethod
    def start(self, action_name: str) -> None: ...

    @abstractmethod
    def stop(self, action_name: str) -> None: ...

    @contextmanager
    def profile(self, action_name: str) -> Iterator[str]:
        self.start(action_name)
        try:
            yield action_name
        finally:
            self.stop(action_name)

    def summary(self) -> str:
        return ""

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        """A call to fit, validate, test or predict begins."""

    def describe(self) -> None:
        """The call has ended: report."""

    def teardown(self, stage: str | None) -> None:
        """Let go of what `setup` took."""


class PassThroughProfiler(Profiler):
    """The default. The loops do not call it at all."""

    def start(self, action_name: str) -> None:
        pass

    def stop(self, action_name: str) -> None:
        pass
