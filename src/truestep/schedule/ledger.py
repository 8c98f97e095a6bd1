"""When each recurring job was last done."""

from typing import Any

from truestep.schedule.cadence import Cadence
from truestep.schedule.clock import Clock


class Ledger:
    """Remembers the clock at which each named job was last served. It is part of every snapshot."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.notes: dict[str, Any] = {}
        """Plain data that a job keeps beside its mark, such as the last value that it consumed."""
        self._marks: dict[str, Clock] = {}
        self._opened = clock.copy()

    def mark(self, job: str) -> Clock:
        """The clock when the job was last served."""
        return self._marks.get(job, self._opened)

    def due(self, job: str, cadence: Cadence, *, in_this_fit: bool = False) -> bool:
        """Whether the job is due. It stays so until it is served."""
        origin = self._marks.get("fit") if in_this_fit else None
        return cadence.due(self._marks.get(job, self._opened), self.clock, origin)

    def begin_fit(self) -> None:
        """A job that is new in this fit owes nothing for the earlier ones."""
        self._opened = self._marks["fit"] = self.clock.copy()

    def serve(self, job: str) -> None:
        self._marks[job] = self.clock.copy()

    def take(self, job: str, cadence: Cadence) -> bool:
        """Serve the job if it is due, and say whether it was."""
        if due := self.due(job, cadence):
            self.serve(job)
        return due

    def state_dict(self) -> dict[str, Any]:
        marks = {job: mark.state_dict() for job, mark in self._marks.items()}
        return {"marks": marks, "opened": self._opened.state_dict(), "notes": dict(self.notes)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._marks = {job: Clock().load_state_dict(mark) for job, mark in state["marks"].items()}
        self._opened = Clock().load_state_dict(state["opened"])
        self.notes = dict(state["notes"])
