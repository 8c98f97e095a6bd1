"""Timing each action."""

import time
from collections import defaultdict

from truestep.profilers.profiler import Profiler
from truestep.utilities.cloud_io import PathLike


class SimpleProfiler(Profiler):
    """Reports the wall-clock time of each action. `extended` adds the number of calls and the share of the whole."""

    def __init__(self, dirpath: PathLike | None = None, filename: str | None = None, extended: bool = True) -> None:
        super().__init__(dirpath, filename)
        self.extended = extended
        self.current_actions: dict[str, float] = {}
        self.recorded_durations: dict[str, list[float]] = defaultdict(list)
        self.start_time = time.perf_counter()

    def start(self, action_name: str) -> None:
        if action_name in self.current_actions:
            raise ValueError(f"The action {action_name!r} cannot start, because it has started already.")
        self.current_actions[action_name] = time.perf_counter()

    def stop(self, action_name: str) -> None:
        now = time.perf_counter()
        if action_name not in self.current_actions:
            raise ValueError(f"The action {action_name!r} cannot stop, because it has not started.")
        self.recorded_durations[action_name].append(now - self.current_actions.pop(action_name))

    def summary(self) -> str:
        whole = time.perf_counter() - self.start_time
        totals = [(sum(times), len(times), name) for name, times in self.recorded_durations.items() if times]
        rows = [["Mean (s)", "Calls", "Total (s)", "Share (%)", "Action"]]
        rows += [["-", str(sum(calls for _, calls, _ in totals)), f"{whole:.5g}", "100", "Total"]] * self.extended
        for total, calls, name in sorted(totals, reverse=True):
            rows.append([f"{total / calls:.5g}", str(calls), f"{total:.5g}", f"{100 * total / whole:.1f}", name])
        shown = range(4) if self.extended else (0, 2)
        lines = ["".join(f"{row[column]:>10} | " for column in shown) + row[4] for row in rows]
        return self._report({"": "\n".join(lines)} if totals else {})
