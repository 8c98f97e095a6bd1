"""Failures that can be seen before the first step."""

from __future__ import annotations

import dis
import inspect
import math
from dataclasses import fields
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import ChainedScheduler, OneCycleLR, SequentialLR

from truestep.callbacks import EarlyStopping
from truestep.engine.hooks import overrides
from truestep.preview.reading import course_of, may_drop_updates
from truestep.schedule.cadence import Cadence
from truestep.schedule.estimate import NEVER
from truestep.schedule.plan import Plan
from truestep.utilities.exceptions import MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from truestep import Trainer
    from truestep.engine.run import Run

_SETTINGS = {"lr_scheduler_configs", "optimizers", *(field.name for field in fields(Plan))}


class ScheduleTooShortError(MisconfigurationException, ValueError):
    """A scheduler that would raise before the run ends."""


def refuse_certain_failures(trainer: Trainer) -> None:
    """Raise for what is sure to fail later, and warn if only an early end can avert it. It needs the training feed."""
    if overrun := first_overrun(trainer._run):
        rank_zero_warn(overrun[1])


def first_overrun(run: Run) -> tuple[int, str] | None:
    """The boundary at which a one-cycle schedule raises unless the run is cut short. Raises if it cannot be."""
    stepped = run.module.automatic_optimization and not overrides(run.module, "lr_scheduler_step")
    finite = [(config, room) for config in run.schedulers if (room := _room(config.scheduler)) < math.inf]
    if not stepped or not finite:
        return None
    course, overruns = course_of(run), []
    for config, room in finite:
        span = Cadence((room + 1) * config.cadence.size, config.cadence.unit)
        if span.unit in ("updates", "epochs") and (number := course.reaching(span)) < NEVER:
            overruns.append((number, config.interval, room))
        elif span.unit == "validations" and run.validates:
            closing = run.plan.validate_at_end or not course.at(course.end).clock.data_ended  # It may not count.
            last = islice(course.follow(course.next_validation), int(span.size) - 1, int(span.size))
            overruns += [(number, config.interval, room) for number in last if number < course.end or not closing]
    if not overruns:
        return None
    number, interval, room = min(overruns)
    clock = course.at(number).clock
    length = "has no end" if course.end == NEVER else f"goes on to step {course.at(course.end).clock.steps}"
    message = (
        f"OneCycleLR has {room} of its steps left, so it would raise at step {clock.steps}, and the run {length}. Give "
        + (
            "`total_steps=trainer.estimated_stepping_batches`"
            if interval == "step"
            else f"it a step for each {interval}"
        )
        + ", or shorten the run."
    )
    stops = [c for c in run.callbacks if isinstance(c, EarlyStopping) or getattr(c, "_duration", None) is not None]
    if (stops and course.plan.minimum_met(clock)) or _may_change_course(run, interval):
        return number, message
    raise ScheduleTooShortError(message)


def _room(scheduler: Any) -> float:
    """How many more times this scheduler can be stepped."""
    kind = type(scheduler)
    if kind is ChainedScheduler:
        return min(map(_room, scheduler._schedulers))
    if kind is not SequentialLR:
        return scheduler.total_steps - scheduler.last_epoch if kind is OneCycleLR else math.inf
    phases = zip(scheduler._schedulers, [0, *scheduler._milestones], [*scheduler._milestones, math.inf], strict=True)
    ends = [(start + part.total_steps, stop) for part, start, stop in phases if type(part) is OneCycleLR]
    now = scheduler.last_epoch
    return min((end - now for end, stop in ends if now <= end < stop - 1), default=math.inf)


def _may_change_course(run: Run, interval: str) -> bool:
    plan, feed = run.plan, run.feeds["train"]
    budget = plan.pass_limits["train"].budget
    units = {limit.unit for limit in (*plan.limits, budget) if limit}
    counts_samples = feed.batch_geometry()[0] and not overrides(run.module, "count_samples")
    if units & {"tokens", "seconds", *([] if counts_samples else ["samples"])} or may_drop_updates(run):
        return True
    epochs_vary = not feed.keeps_its_length or plan.reload_epochs or overrides(run.module, "on_train_batch_start")
    if epochs_vary and (interval != "step" or units - {"steps"}):
        return True
    anneals = any(getattr(callback, "_rates", None) for callback in run.callbacks)
    return anneals or any(_steers(code) for owner in (run.module, *run.callbacks) for code in _users_code(owner))


def _users_code(owner: Any) -> list[CodeType]:
    members = (member for holder in (owner, *type(owner).__mro__) for member in vars(holder).values())
    functions = (inspect.unwrap(member) for member in members if isinstance(member, FunctionType | MethodType))
    own = (function for function in functions if not str(function.__module__).startswith(("truestep.", "torch.")))
    return [function.__code__ for function in own if hasattr(function, "__code__")]


def _steers(code: CodeType) -> bool:
    """Whether this code may stop the run, or change its limits or its schedulers."""
    stored = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}
    named = {"should_stop", "setup_optimizers"}.intersection(code.co_names)
    return bool(named or (code.co_name != "__init__" and stored & _SETTINGS))
