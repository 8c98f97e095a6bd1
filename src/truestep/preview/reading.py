"""From a run that is set up to its course, its saves, and what cannot be foreseen."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

from torch.utils.data import IterableDataset

from truestep.callbacks import BaseFinetuning, EarlyStopping, ModelCheckpoint, WeightAveraging
from truestep.callbacks import GradientAccumulationScheduler as Accumulation
from truestep.data.combined import length_of
from truestep.engine.hooks import overrides
from truestep.schedule.cadence import Cadence, is_nth_epoch
from truestep.schedule.estimate import NEVER, Course, Supply

if TYPE_CHECKING:
    from truestep.engine.run import Run


def course_of(run: Run) -> Course:
    """The rest of the run, from its last boundary."""
    feed, position, ranks = run.feeds["train"], run.position, run.runtime.data_size
    size, rows = (None, math.inf) if overrides(run.module, "count_samples") else feed.batch_geometry()
    start = replace(run.clock, batches=run.clock.batches - position.held, tokens=0, seconds=0.0)
    schedule = run.plan.accumulation_schedule
    stock = getattr(schedule, "__func__", None) is Accumulation.get_accumulate_grad_batches
    return Course(
        copy(run.plan),
        Supply(feed.length, size, rows * ranks, ranks),
        start,
        position.epoch_start if position.in_epoch else None,
        turns=schedule.__self__.epochs if stock else None,  # type: ignore[union-attr]
        steps=1 if run.module.automatic_optimization else len(run.optimizers),
    )


class Saves:
    """The boundaries at which one ModelCheckpoint may write. Its monitor is taken to come from the validation."""

    def __init__(self, run: Run, course: Course, saver: ModelCheckpoint) -> None:
        self.course, self.cadence, self.epochs = course, saver._cadence, saver.every_n_epochs
        self.at_epoch_end, self.untriggered = saver._should_save_on_train_epoch_end(run.trainer), saver._untriggered
        self.waits = bool(run.validates and saver.save_top_k and saver.monitor not in (None, "step", "epoch"))
        self.when_due, self.last = bool(saver.save_last or (saver.save_top_k and not self.waits)), saver.save_last
        self.averages = any(isinstance(callback, WeightAveraging) for callback in run.callbacks)
        self.closes = saver.monitor is not None and run.validates and run.plan.validate_at_end

    def _next_due(self, after: int) -> int:
        end = self.course.end
        return min(self._next_trigger(after), end if self.closes and after < end else NEVER)

    def _next_trigger(self, after: int) -> int:
        course = self.course
        if self.cadence or not self.epochs or after >= course.end:
            return course.next_due(self.cadence, after) if self.cadence else NEVER
        if self.untriggered and not self.at_epoch_end:
            return course.next_validation(after)
        end = min(course.next_due(Cadence(self.epochs, "epochs"), after), course.end)
        if end == NEVER or not is_nth_epoch(course.at(end).clock.epoch, self.epochs):
            return NEVER
        opened = course.at(end).epoch_start.windows
        if self.at_epoch_end or course.next_validation(opened) > end:
            return end
        validation = course.next_validation(max(after, opened))
        return validation if validation <= end else self._next_trigger(end)

    def _next_ranked(self, after: int) -> int:
        return self.course.next_validation(self._next_due(after) - 1, "ranking")

    def __iter__(self) -> Iterator[int]:
        course, start = self.course, self.course.start.windows
        final = self.last and start < course.end < NEVER and (self.averages or self._next_due(start) == NEVER)
        due = course.follow(self._next_due) if self.when_due else ()
        return iter(
            heapq.merge(due, course.follow(self._next_ranked) if self.waits else (), [course.end] * bool(final))
        )


def merged(savers: list[Saves]) -> Iterator[int]:
    return (number for number, _ in groupby(heapq.merge(*savers)))


def unknowns(run: Run) -> list[str]:
    """What may make the run differ from its forecast, each with what the forecast takes instead."""
    plan, module, feed, notes = run.plan, run.module, run.feeds["train"], []
    hidden = {"tokens": "tokens are counted only in real batches", "seconds": "wall-clock time cannot be foreseen"}
    if overrides(module, "count_samples") or not feed.batch_geometry()[0]:
        hidden["samples"] = "the loader does not state its batches' size"
    sources = [getattr(loader, "dataset", loader) for loader in feed.loaders.flattened]
    if any(isinstance(source, IterableDataset) or length_of(source) == math.inf for source in sources):
        notes.append("The length of a stream cannot be known: it is taken to last to its stated length, or for ever.")
    if plan.reload_epochs:
        notes.append("The loaders are made again later: they are taken to keep their length.")
    cadences = [("The limit of", limit) for limit in (*plan.limits, plan.pass_limits["train"].budget)]
    cadences += [("Validation every", plan.val_cadence if run.validates else None)]
    for callback in run.callbacks:
        name = type(callback).__name__
        if isinstance(callback, ModelCheckpoint):
            cadences.append(("Saving every", callback._cadence))
            if callback.monitor and callback.save_top_k:
                notes.append(f"A save ranked by {callback.monitor!r} depends on the score: it counts as possible.")
        elif isinstance(callback, EarlyStopping):
            notes.append(f"{name} may end the run sooner, depending on {callback.monitor!r}.")
        elif isinstance(callback, BaseFinetuning) or callback._searches:
            notes.append(f"What {name} will change is left out.")
        elif (duration := getattr(callback, "_duration", None)) is not None:
            cadences.append(("The limit of", Cadence(duration, "seconds")))
        elif isinstance(callback, WeightAveraging) and getattr(callback, "_rates", None):
            cadences += [("SWA's annealing by", cadence) for cadence in callback._cadences]
    for config in run.schedulers if module.automatic_optimization else ():
        name = type(config.scheduler).__name__
        cadences.append((f"Stepping {name} every", config.cadence))
        if config.reduce_on_plateau:
            notes.append(f"{name} depends on a plateau of {config.monitor!r}: the rates are those without one.")
    if not module.automatic_optimization:
        notes.append("Optimization is manual: each optimizer is taken to step once a batch, and no scheduler at all.")
    if overrides(module, "optimizer_step"):
        notes.append("Rates that `optimizer_step` sets are left out.")
    if run.schedulers and may_drop_updates(run):
        notes.append(
            "An update with a non-finite gradient is dropped, and holds step schedulers back: none is assumed."
        )
    return notes + [f"{job} {c} is left out: {hidden[c.unit]}." for job, c in cadences if c and c.unit in hidden]


def may_drop_updates(run: Run) -> bool:
    return bool(run.runtime.precision.scaler) or run.on_nonfinite == "skip"
