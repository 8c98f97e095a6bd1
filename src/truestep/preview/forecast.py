"""What `trainer.plan` returns."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from truestep.callbacks import ModelCheckpoint
from truestep.preview.failures import first_overrun
from truestep.preview.rates import Rehearsal
from truestep.preview.reading import Saves, course_of, merged, unknowns
from truestep.schedule.estimate import NEVER

if TYPE_CHECKING:
    from truestep.engine.run import Run

_EVENTS_PRINTED, _RATES_PRINTED = 1_000, 20_000
"""How far the table looks, so that it prints at once however long the run."""


class Forecast:
    """What `fit` would do. The lists are computed when first read, and are None for a run with no foreseeable end.

    Attributes:
        steps: The `global_step` at which the run ends, or None.
        epochs: How many epochs it begins, or None.
        unknown: What cannot be foreseen, each with what was taken instead.
    """

    def __init__(self, run: Run, notes: Iterable[str] = ()) -> None:
        self._course = course = course_of(run)
        self._validates, self._rehearsal = run.validates, Rehearsal(run, course)
        savers = [callback for callback in run.callbacks if isinstance(callback, ModelCheckpoint)]
        self._savers = [] if run.trainer.fast_dev_run else [Saves(run, course, saver) for saver in savers]
        self._last_rate, warning = first_overrun(run) or (course.end, "")
        self.unknown = list(dict.fromkeys([*notes, *unknowns(run), *filter(None, [warning])]))
        final, endless = course.at(course.end).clock, course.end == NEVER
        self.steps = None if endless else final.steps
        self.epochs = None if endless else final.epoch - course.start.epoch + (course.end > course.start.windows)

    def _validating(self) -> Iterable[int]:
        return self._course.follow(self._course.next_validation) if self._validates else ()

    def _steps_of(self, boundaries: Iterable[int]) -> list[int]:
        return [self._course.at(number).clock.steps for number in boundaries]

    @cached_property
    def validations(self) -> list[int] | None:
        """The `global_step` of each validation, without the sanity check."""
        return None if self.steps is None else self._steps_of(self._validating())

    @cached_property
    def saves(self) -> list[int] | None:
        """Each `global_step` at which a ModelCheckpoint may write."""
        return None if self.steps is None else self._steps_of(merged(self._savers))

    @cached_property
    def learning_rates(self) -> list[list[float]] | None:
        """For each step, the rate that each parameter group is updated with."""
        return None if self.steps is None else self._rehearsal.rates(self._last_rate)

    def _events(self, boundaries: Iterable[int]) -> str:
        steps = [f"{step:_}" for step in self._steps_of(islice(boundaries, _EVENTS_PRINTED + 1))]
        if len(steps) > _EVENTS_PRINTED:
            return f"over {_EVENTS_PRINTED:_}, at steps {', '.join(steps[:5])} ..."
        shown = steps if len(steps) <= 8 else [*steps[:5], "...", *steps[-2:]]
        return f"{len(steps)}, at step{'s' * (len(steps) > 1)} {', '.join(shown)}" if steps else "none"

    def _rate_rows(self) -> Iterable[tuple[str, str]]:
        rehearsal, start = self._rehearsal, self._course.start
        whole = self.steps is not None and self._last_rate - start.windows <= _RATES_PRINTED
        columns = list(zip(*self.learning_rates or (), strict=True)) if whole and rehearsal.varies else []
        for group, first in enumerate(rehearsal.initial):
            text = f"{first:.3g}" + " at first; `plot()` shows the rest" * rehearsal.varies
            if rates := columns and columns[group]:
                peak = f"{max(rates):.3g} at step {start.steps + rates.index(max(rates)):_}"
                text = f"{rates[0]:.3g} at first, {rates[-1]:.3g} at last, peak {peak}"
            yield f"rate of group {group}" if len(rehearsal.initial) > 1 else "learning rate", text

    def __repr__(self) -> str:
        length = "no end can be foreseen" if self.steps is None else f"{self.steps:_}, in {self.epochs:_} epoch(s)"
        rows = [("steps", length), ("validations", self._events(self._validating()))]
        rows += [("saves", self._events(merged(self._savers))), *self._rate_rows()]
        rows += [("unknown", note) for note in self.unknown]
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:{width}}  {text}" for name, text in rows)

    def plot(self, show: bool = False, ax: Any = None) -> Any:
        """Draw each group's rate against the step, with validations and saves marked, and give the figure."""
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ModuleNotFoundError("`plot` needs Matplotlib: `pip install matplotlib`.") from error
        if self.learning_rates is None:
            raise ValueError("This run has no foreseeable end, so it cannot be drawn. Give the Trainer `max_steps`.")
        axes, first = pyplot.subplots(layout="constrained")[1] if ax is None else ax, self._course.start.steps
        for group, rates in enumerate(zip(*self.learning_rates, strict=True)):
            axes.plot(range(first, first + len(rates)), rates, drawstyle="steps-post", label=f"group {group}")
        for name, steps, height, style in (
            ("validation", self.validations, 0.02, "k|"),
            ("save", self.saves, 0.06, "rv"),
        ):
            if steps:
                axes.plot(steps, [height] * len(steps), style, label=name, transform=axes.get_xaxis_transform())
        axes.set(xlabel="Step", ylabel="Learning rate")
        axes.legend(loc="upper right")
        if show:
            pyplot.show()
        return axes.figure
