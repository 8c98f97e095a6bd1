"""The learning rates of a run, from its own schedulers stepped by the loop's own rule."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from truestep.callbacks import StochasticWeightAveraging
from truestep.engine.schedulers import step_schedulers
from truestep.engine.update import Step
from truestep.runtime.randomness import isolated_random
from truestep.schedule.estimate import NEVER, Course
from truestep.schedule.position import Position
from truestep.tuner.undo import Attributes, keep_objects

if TYPE_CHECKING:
    from truestep.engine.run import Run

_COUNTED = ("batches", "padded_batches", "windows", "steps", "updates", "samples")


class Rehearsal:
    """Keeps a set-up that is about to be undone, and goes back to it for as long as it takes to step the schedulers.

    A scheduler's function may read the module or the Trainer, which by then may have been trained or changed.
    """

    def __init__(self, run: Run, course: Course) -> None:
        self.run, self.course = run, course
        self.swa = next((c for c in run.callbacks if isinstance(c, StochasticWeightAveraging) and c._rates), None)
        self.varies = bool(self.swa or (run.schedulers and run.module.automatic_optimization))
        self.initial, self.originals = self._rates(), self._copied(run.optimizers, run.schedulers)
        self.owners = [run, run.trainer, run.trainer.strategy, run.trainer.state, run.module, run.datamodule]
        self.owners += [run.ledger, run.plan, *run.callbacks]
        self.as_set_up = [Attributes(owner) for owner in self.owners]

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for opt in self.run.optimizers for group in opt.param_groups if "lr" in group]

    def _copied(self, optimizers: list[Any], schedulers: list[Any]) -> tuple[list[Any], list[Any]]:
        run = self.run
        shared = [run.module, run.trainer, run.datamodule, *(optimizer.state for optimizer in optimizers)]
        shared += [part for optimizer in optimizers for group in optimizer.param_groups for part in group["params"]]
        return copy.deepcopy((optimizers, schedulers), {id(part): part for part in shared})

    def rates(self, until: int) -> list[list[float]]:
        """The rate of each group, for each step up to this boundary."""
        run, course = self.run, self.course
        if not self.varies:
            return [list(self.initial) for _ in range(course.at(until).clock.steps - course.start.steps)]
        with ExitStack() as undo, warnings.catch_warnings(), isolated_random(run.runtime.device):
            warnings.simplefilter("ignore")  # Torch warns of a scheduler that steps without its optimizer.
            keep_objects(undo, *self.owners, *([self.swa._average] if self.swa else []))
            for attributes in self.as_set_up:
                attributes.restore()
            undo.callback(run.clock.load_state_dict, run.clock.state_dict())
            run.optimizers, run.schedulers = self._copied(*self.originals)
            run.position, run.step = Position(), Step(run)
            if self.swa:
                self.swa.setup(run.trainer, run.module, "fit")
            return list(self._walk(until))

    def _walk(self, until: int) -> Iterator[list[float]]:
        run, course, clock = self.run, self.course, self.run.clock
        validation = course.next_validation(clock.windows) if run.validates else NEVER
        for number in range(clock.windows + 1, until + 1):
            after, run.position.epoch_start, _ = course.at(number)
            if run.plan.accumulate_grad_batches != (size := after.padded_batches - clock.padded_batches):
                run.plan.accumulate_grad_batches = size
            clock.epoch = after.epoch
            if self.swa and clock.windows == run.position.epoch_start.windows:
                self.swa._advance(run)
            for _ in range(after.steps - clock.steps):
                yield self._rates()
            if number == until:
                return
            clock.load_state_dict({name: getattr(after, name) for name in _COUNTED})
            step_schedulers(run, "step", plateau=False)
            if self.swa:
                self.swa._advance(run)
            if after.data_ended:
                clock.epochs += 1
                step_schedulers(run, "epoch", plateau=False)
            if number == validation:
                clock.validations, validation = clock.validations + 1, course.next_validation(number)
                step_schedulers(run, "validation", plateau=False)
