"""`events.jsonl`: when a fit started, validated, saved and ended, and where its time went."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from truestep.engine.run import Run


class Journal:
    """It writes nothing until it is opened."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.data_seconds = 0.0
        self._seconds = {"validation": 0.0, "saving": 0.0}
        self._file: IO[str] | None = None
        self._began, self._rates = 0.0, [0.0]

    def open(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        self._file = open(os.path.join(folder, "events.jsonl"), "a", buffering=1, encoding="utf-8")  # noqa: SIM115
        self._began, self._rates, self.data_seconds = time.perf_counter(), [], 0.0
        self._seconds = dict.fromkeys(self._seconds, 0.0)
        path = self.run.ckpt_path
        self._write("start", resumed=path is not None, ckpt_path=None if path is None else str(path))
        self.note_rates()

    def close(self, status: str) -> None:
        if self._file is not None:
            with self._file:
                self._write("end", status=status, seconds=self._split())
            self._file = None

    @contextmanager
    def timing(self, event: str, **details: Any) -> Iterator[None]:
        """Around a "validation" or a "save"."""
        began, saving = time.perf_counter(), self._seconds["saving"]
        yield
        if self._file is not None:
            inner = self._seconds["saving"] - saving
            self._seconds["saving" if event == "save" else event] += time.perf_counter() - began - inner
            self._write(event, **details, seconds=self._split())

    def note_rates(self) -> None:
        """The schedulers have stepped, so these are the next update's rates, and they get its step."""
        if self._file is not None:
            groups = [group for optimizer in self.run.optimizers for group in optimizer.param_groups]
            rates = [float(group["lr"]) for group in groups if group.get("lr") is not None]
            if rates != self._rates:
                self._rates = rates
                self._write("rates", step=self.run.clock.windows, rates=rates)

    def _split(self) -> dict[str, float]:
        known = {"data": self.data_seconds, **self._seconds}
        return {**known, "step": time.perf_counter() - self._began - sum(known.values())}

    def _write(self, event: str, **details: Any) -> None:
        assert self._file is not None
        where = {"step": self.run.logger_step, "global_step": self.run.clock.steps}
        self._file.write(json.dumps({"event": event, **where, **details}) + "\n")
