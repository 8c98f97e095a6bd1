"""The base class of profilers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from truestep.checkpoint.atomic import replacing
from truestep.utilities.cloud_io import PathLike, locate
from truestep.utilities.rank_zero import rank_zero_info, rank_zero_only


class Profiler(ABC):
    """Is told when each action of a run starts and stops.

    The report is added to `dirpath/STAGE-filename.txt`, or without a `filename` is printed. `dirpath` is by default
    the trainer's `log_dir`.
    """

    dirpath: PathLike | None = None
    filename: str | None = None
    _stage: str | None = None
    _local_rank: int | None = None

    def __init__(self, dirpath: PathLike | None = None, filename: str | None = None) -> None:
        self.dirpath, self.filename = dirpath, filename

    @property
    def local_rank(self) -> int:
        return self._local_rank or 0

    @abstractmethod
    def start(self, action_name: str) -> None: ...

    @abstractmethod
    def stop(self, action_name: str) -> None: ...

    @contextmanager
    def profile(self, action_name: str) -> Iterator[str]:
        """Count the block as an action of this name."""
        self.start(action_name)
        try:
            yield action_name
        finally:
            self.stop(action_name)

    def summary(self) -> str:
        return ""

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        """A call to fit, validate, test or predict begins."""
        self._stage, self._local_rank, self.dirpath = stage, local_rank, self.dirpath or log_dir

    def describe(self) -> None:
        """The call has ended: report."""
        if (report := self.summary()) and self.filename:
            filesystem, path = locate(self._path(".txt"))
            earlier = filesystem.cat_file(path) if filesystem.exists(path) else b""
            self._write(".txt", earlier + f"{report}\n".encode())
        elif report:
            rank_zero_info(report)

    def teardown(self, stage: str | None) -> None:
        """Let go of what `setup` took."""

    def _report(self, sections: Mapping[str, str]) -> str:
        title = f"{(self._stage or '').upper()} Profiler Report".lstrip()
        parts = [f"Profile stats for: {name}\n{text}" if name else text for name, text in sections.items()]
        return "\n".join([title, *parts]) if parts else ""

    def _path(self, ending: str) -> str:
        # On several machines local ranks repeat, and a shared folder would get one file for two processes.
        rank = None if self._local_rank is None else str(rank_zero_only.rank)
        stem = "-".join(filter(None, (self._stage, self.filename, rank))) or "profile"
        return os.path.join(self.dirpath or ".", stem + ending)

    def _write(self, ending: str, content: bytes) -> None:
        with replacing(self._path(ending)) as file:
            file.write(content)


class PassThroughProfiler(Profiler):
    """The default. The loops do not call it at all."""

    def start(self, action_name: str) -> None:
        pass

    def stop(self, action_name: str) -> None:
        pass
