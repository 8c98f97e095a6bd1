"""Looking up the value that a callback or a scheduler watches."""

from __future__ import annotations

import difflib
import math
from typing import TYPE_CHECKING

from truestep.engine.states import RunningStage
from truestep.metrics.store import Reading
from truestep.utilities.exceptions import MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from truestep.engine.run import Run

BEFORE_EPOCH_END = "values before the epoch's end"
"""In the ledger's notes: what a save that was moved behind the epoch's end would have seen."""


class MissingMonitorError(MisconfigurationException, RuntimeError):
    """A monitored name that the run does not log."""


def read(run: Run, name: str) -> Reading | None:
    """The latest value of a name, if there is one yet. All ranks get the value of the first that has one."""
    reading = run.metrics.reading(name)
    if run.runtime.world_size > 1:
        own = reading and reading._replace(value=reading.value.detach().cpu())
        reading = next(filter(None, run.runtime.gather_objects(own)), None)
    if reading is None and name in ("step", "epoch"):
        return run.metrics.present(run.clock.steps if name == "step" else run.clock.epoch)
    return reading


def consume(run: Run, name: str, job: str) -> Reading | None:
    """The latest value of a name, unless this job has had it. What a cut epoch measures is not consumed."""
    reading = read(run, name)
    if reading is None or run.paused or run.ledger.notes.get(f"{job} consumed") == reading.serial:
        return None
    run.ledger.notes[f"{job} consumed"] = reading.serial
    return reading


def require(run: Run, name: str, watcher: str, strict: bool) -> None:
    """Refuse a name that a whole validation and epoch did not produce, and warn when only the epoch is outstanding."""
    position = run.position
    if name in run.monitors_found or (run.validates and position.validated_at < 0):
        return
    if read(run, name) is not None:
        run.monitors_found.add(name)
        return
    names = set().union(*run.runtime.gather_objects(run.metrics.names()))
    epoch_over = position.epochs_wound_up > 0 or (run.metrics.closing and run.state.stage is RunningStage.TRAINING)
    may_come = bool(run.hooks.of_users("on_train_epoch_end"))
    if name in names or (not epoch_over and (may_come or not run.validates)):
        return
    closest = sorted(names, key=lambda known: (-difflib.SequenceMatcher(None, name, known).ratio(), known))
    message = f"{watcher} monitors {name!r}, which was not logged. The names that were: {closest}."
    # A stream's epoch may never end, so there the first validation has to be proof enough.
    if strict and (epoch_over or run.epoch_length == math.inf):
        raise MissingMonitorError(f"{message} Log it with `self.log({name!r}, ...)`, or give `strict=False`.")
    rank_zero_warn(message, category=RuntimeWarning)
