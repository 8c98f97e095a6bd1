"""Timing each Python function that an action calls."""

import cProfile
import io
import marshal
import pstats
import re
import zlib
from typing import Any

from truestep.profilers.profiler import Profiler
from truestep.utilities.cloud_io import PathLike


class AdvancedProfiler(Profiler):
    """Runs cProfile on each action. What happens in an action inside another counts for the inner one.

    `line_count_restriction` is the number of functions to list, or as a float their share. `dump_stats` also writes a
    `.prof` file for each action.
    """

    def __init__(
        self,
        dirpath: PathLike | None = None,
        filename: str | None = None,
        line_count_restriction: float = 1.0,
        dump_stats: bool = False,
    ) -> None:
        super().__init__(dirpath, filename)
        self.line_count_restriction, self.dump_stats = line_count_restriction, dump_stats
        self.profiled_actions: dict[str, cProfile.Profile] = {}
        self._open: dict[str, cProfile.Profile] = {}

    def start(self, action_name: str) -> None:
        self._switch("disable")
        self._open[action_name] = self.profiled_actions.setdefault(action_name, cProfile.Profile())
        self._switch("enable")

    def stop(self, action_name: str) -> None:
        if action_name not in self._open:
            raise ValueError(f"The action {action_name!r} cannot stop, because it has not started.")
        self._switch("disable")
        del self._open[action_name]
        self._switch("enable")

    def _switch(self, method: str) -> None:
        if self._open:  # Python runs one profiler at a time: the innermost.
            getattr(next(reversed(self._open.values())), method)()

    def summary(self) -> str:
        sections = {}
        for name, profile in self.profiled_actions.items():
            stats: Any = pstats.Stats(profile, stream=(text := io.StringIO()))
            if self.dump_stats:
                plain = re.sub(r"[^\w.\[\]-]", "_", name, flags=re.ASCII)[:120]
                unique = plain if plain == name else f"{plain}-{zlib.crc32(name.encode()):08x}"
                self._write(f"-{unique}.prof", marshal.dumps(stats.stats))
            stats.strip_dirs().sort_stats("cumulative").print_stats(self.line_count_restriction)
            sections[name] = text.getvalue()
        self._switch("enable")  # Reading a profile switches profiling off.
        return self._report(sections)

    def teardown(self, stage: str | None) -> None:
        self.profiled_actions = dict(self._open)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "profiled_actions": {}, "_open": {}}
