"""The clock at any boundary of a run, worked out without running it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from truestep.schedule.cadence import Cadence
from truestep.schedule.clock import Clock
from truestep.schedule.plan import Plan

NEVER = 2**62
"""A boundary that no run reaches."""


class Boundary(NamedTuple):
    """What the loop knows after a window."""

    clock: Clock
    epoch_start: Clock
    epoch_length: float


@dataclass
class Supply:
    """An epoch offers each of `ranks` this many batches of `batch_size`, out of `rows` for all of them."""

    batches: float
    batch_size: int | None = None
    rows: float = math.inf
    ranks: int = 1


class _Stretch:
    """Windows of one size. It begins at an epoch's start, or else holds good to the end of that epoch."""

    def __init__(self, plan: Plan, supply: Supply, start: Clock, epoch_start: Clock, size: int, steps: int) -> None:
        self.start, self.epoch_start, self.size, self.steps = start, epoch_start, size, steps
        self.done, self.length = start.batches - epoch_start.batches, plan.epoch_length(supply.batches, size)
        self.batch_size, self.batches = (supply.batch_size or 0) * supply.ranks, int(min(self.length, NEVER**2))
        self.rows = NEVER**3 if supply.rows == math.inf else -(-int(supply.rows) // supply.ranks) * supply.ranks
        budget = plan.pass_limits["train"].budget
        if budget and budget.unit == "samples" and self.batch_size and budget.size <= self.rows:
            self.batches = min(self.batches, math.ceil(budget.size / self.batch_size))
        elif budget and budget.unit == "steps":
            self.batches = min(self.batches, math.ceil(budget.size / steps) * size)
        self.windows = max(-((self.done - self.batches) // size), 1)

    def _clock(self, epochs: int, windows: int) -> Clock:
        """After some whole epochs and some more windows."""
        start, closed = self.start, epochs * self.windows + windows
        batches, rows = min(self.done + windows * self.size, self.batches), self.rows
        samples = epochs * min(self.batches * self.batch_size, rows) + min(batches * self.batch_size, rows)
        return Clock(
            epoch=start.epoch + epochs,
            epochs=start.epoch + epochs + (windows == self.windows),
            batches=self.epoch_start.batches + epochs * self.batches + batches,
            padded_batches=start.padded_batches + closed * self.size,
            windows=start.windows + closed,
            steps=start.steps + closed * self.steps,
            updates=start.updates + closed,
            samples=self.epoch_start.samples + samples,
        )

    def at(self, number: int) -> Boundary:
        epochs, earlier = divmod(number - self.start.windows - 1, self.windows)
        epoch_start = self._clock(epochs, 0) if epochs else self.epoch_start
        return Boundary(self._clock(epochs, earlier + 1), epoch_start, self.length)


class Course:
    """A run's boundaries, numbered by `Clock.windows`. It knows the arithmetic; what is due it asks of the plan.

    Tokens and seconds stand still, as do samples without a batch size. `turns` are the only epochs at which the plan's
    accumulation schedule can change, where they are known. `steps` is how far a window advances `global_step`.
    """

    def __init__(
        self,
        plan: Plan,
        supply: Supply,
        start: Clock | None = None,
        epoch_start: Clock | None = None,
        *,
        turns: Sequence[int] | None = None,
        steps: int = 1,
    ) -> None:
        self.plan, self.start, self._turns = plan, start or Clock(), turns
        self._stretches: list[_Stretch] = []
        self._starts: list[int] = []
        self._gaps: dict[object, int] = {}
        clock, epoch_start, self.end = self.start, epoch_start or self.start, self.start.windows
        while supply.batches and not plan.limit_reached(clock):
            if clock.data_ended:
                clock = epoch_start = replace(clock, epoch=clock.epochs)
            stretch = _Stretch(plan, supply, clock, epoch_start, self._window(clock), steps)
            self._stretches.append(stretch)
            self._starts.append(clock.windows)
            self.end = NEVER
            sizes = (limit.size * (stretch.windows if limit.unit == "epochs" else 1) for limit in plan.limits)
            self._gaps["end"] = int(min([NEVER, *sizes])) or 1
            self.end = self._first(clock.windows, "end", lambda at: plan.limit_reached(at.clock))
            if (turn := self._next_turn(stretch)) >= self.end:
                break
            clock, epoch_start, _ = stretch.at(turn)

    def _window(self, clock: Clock) -> int:
        plan = self.plan
        if by_step := plan.accumulation_steps:
            return by_step[max(step for step in by_step if step <= clock.steps)]
        return plan.accumulation_schedule(clock.epoch) if plan.accumulation_schedule else plan.accumulate_grad_batches

    def _next_turn(self, stretch: _Stretch) -> int:
        """The last boundary for which this stretch holds good."""
        start, schedule = stretch.start, self.plan.accumulation_schedule
        turns = [start.windows + stretch.windows if stretch.done else NEVER]
        if by_step := self.plan.accumulation_steps:
            turns += [start.windows + step - start.steps for step in by_step if step > start.steps]
        elif schedule and (self._turns or self.end < NEVER):
            epochs = self._turns or range(start.epoch, stretch.at(self.end).clock.epoch + 1)
            turn = next((epoch for epoch in epochs if epoch > start.epoch and schedule(epoch) != stretch.size), NEVER)
            turns.append(start.windows + (turn - start.epoch) * stretch.windows)
        return min(turns)

    def at(self, number: int) -> Boundary:
        if number <= self.start.windows:
            return Boundary(self.start, self.start, 0)
        stretch = self._stretches[bisect_left(self._starts, number) - 1]
        boundary = stretch.at(number)
        if number == self.end and stretch.batches < stretch.length and boundary.clock.data_ended:
            # A spent budget is seen only at the next fetch, which a limit forestalls unless a window is still open.
            unseen = replace(boundary.clock, epochs=boundary.clock.epoch)
            if not (stretch.batches - stretch.done) % stretch.size and self.plan.limit_reached(unseen):
                return boundary._replace(clock=unseen)
        return boundary

    def _first(self, after: int, job: object, holds: Callable[[Boundary], bool]) -> int:
        """The first later boundary from which something holds, or NEVER. The job's last gap is the first guess."""
        low, high, reach = after, min(after + self._gaps.get(job, 1), self.end), 1
        while low < high and not holds(self.at(high)):
            low, high, reach = high, min(high + reach, self.end), reach * 4
        if low >= high:
            return NEVER
        if high - 1 > low and holds(self.at(high - 1)):
            high = low + 1 + bisect_left(range(low + 1, high - 1), True, key=lambda number: holds(self.at(number)))
        self._gaps[job] = high - after
        return high

    def next_due(self, cadence: Cadence, after: int) -> int:
        mark = self.at(after).clock
        return self._first(after, cadence, lambda at: cadence.due(mark, at.clock))

    def reaching(self, span: Cadence) -> int:
        """The first boundary at which this much has gone by since the start."""
        return self._first(self.start.windows, span, lambda at: span.reached(at.clock, self.start))

    def next_validation(self, after: int, job: str = "validation") -> int:
        plan, found = self.plan, after
        while found < NEVER:
            mark = self.at(found).clock
            # Counted within epochs, the plan's answer falls again, so a search stops past the next that validates.
            last = NEVER if plan.val_cadence else mark.epochs - (mark.epochs + 1) % -plan.val_epochs
            found = self._first(found, job, lambda at: at.clock.epoch > last or plan.validation_due(mark, *at))  # noqa: B023
            if found < NEVER and plan.validation_due(mark, *self.at(found)):
                return found
        return self.end if plan.validate_at_end and after < self.end else NEVER

    def follow(self, next_after: Callable[[int], int]) -> Iterator[int]:
        """Each boundary of a recurring job."""
        number = self.start.windows
        while (number := next_after(number)) < NEVER:
            yield number


def estimate_steps(
    plan: Plan, available: float, batch_size: int | None = None, rows: float = math.inf, ranks: int = 1
) -> float:
    """The windows in a run from its start: the most that its foreseeable limits allow, or infinity."""
    end = Course(plan, Supply(available, batch_size, rows, ranks)).end
    return math.inf if end == NEVER else end
