"""The limits and cadences of a run. Asked at a boundary, the plan says what is due."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from typing import Any

from truestep.schedule.cadence import Cadence, is_nth_epoch, is_whole, parse_cadence
from truestep.schedule.clock import Clock
from truestep.utilities.exceptions import InvalidArgument

Interval = int | float | str | timedelta | dict[str, float]


@dataclass(frozen=True, slots=True)
class PassLimit:
    """How much of a loader one pass takes: a fraction, a number of batches, or a budget in another unit."""

    name: str
    fraction: float = 1.0
    batches: float = math.inf
    budget: Cadence | None = None

    @classmethod
    def parse(cls, value: Any, name: str) -> "PassLimit":
        value = _plain(value)
        if isinstance(value, float) and 0 <= value <= 1:
            return cls(name, fraction=value)
        if isinstance(value, float) and not value.is_integer():
            raise InvalidArgument(f"`{name}` takes a fraction from 0.0 to 1.0, an int or a string, not {value!r}.")
        limit = parse_cadence(value, name, "batches", zero=True)
        if limit.unit == "epochs" or (limit.unit == "steps" and name != "limit_train_batches"):
            raise InvalidArgument(f"`{name}={value!r}` limits one pass: give batches, samples, tokens or a time.")
        return cls(name, batches=limit.size) if limit.unit == "batches" or not limit.size else cls(name, budget=limit)

    @property
    def off(self) -> bool:
        return not (self.fraction and self.batches)

    def of(self, length: float) -> float:
        """The batches taken from a loader of this length, which is infinite when it is unknown."""
        if self.fraction == 1:
            return min(length, self.batches)
        if length == math.inf:
            raise InvalidArgument(
                f"`{self.name}={self.fraction}` is a fraction, but the loader has no length. Give a number of batches."
            )
        if length and not int(length * self.fraction):
            raise InvalidArgument(
                f"`{self.name}={self.fraction}` of {length} batches is less than one. Give at least {1 / length:.3g}."
            )
        return int(length * self.fraction)


@dataclass
class Plan:
    """The Trainer's scheduling arguments, under their own names. Setting one takes effect at the next boundary."""

    max_epochs: int | str | None = None
    min_epochs: int | str | None = None
    max_steps: int | str = -1
    min_steps: int | str | None = None
    limit_train_batches: Interval = 1.0
    limit_val_batches: Interval = 1.0
    limit_test_batches: Interval = 1.0
    limit_predict_batches: Interval = 1.0
    val_check_interval: Interval = 1.0
    check_val_every_n_epoch: int | str | None = 1
    num_sanity_val_steps: float | str = 2
    log_every_n_steps: int | str = 50
    accumulate_grad_batches: int = 1
    reload_dataloaders_every_n_epochs: int | str = 0
    validate_at_end: bool = False
    accumulation_steps: dict[int, int] | None = None
    """The window size from each of these steps on, where a callback will change it."""
    accumulation_schedule: Callable[[int], int] | None = None
    """The window size of each epoch, where a callback will change it."""

    def __post_init__(self) -> None:
        self._read_arguments()
        self.check()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _plain(value) if name in _ARGUMENTS else value)
        if name in _ARGUMENTS and hasattr(self, "log_cadence"):
            self._read_arguments()

    def _read_arguments(self) -> None:
        if not is_whole(self.accumulate_grad_batches) or self.accumulate_grad_batches < 1:
            raise InvalidArgument(
                f"`accumulate_grad_batches` must be an int of 1 or more, but received {self.accumulate_grad_batches!r}."
                " To change it by epoch, use the `GradientAccumulationScheduler` callback."
            )
        self.limits = self._bounds("max")
        # A minimum of epochs is met only after the last one's hooks, in which a stop request may still lapse.
        self.minimums = [replace(m, unit="epoch") if m.unit == "epochs" else m for m in self._bounds("min")]
        self.pass_limits = {
            stage: PassLimit.parse(getattr(self, f"limit_{stage}_batches"), f"limit_{stage}_batches")
            for stage in ("train", "val", "test", "predict")
        }
        sanity = self.num_sanity_val_steps
        self.sanity_batches = math.inf if sanity in (-1, math.inf) else self._count("num_sanity_val_steps", "batches")
        self.reload_epochs = self._count("reload_dataloaders_every_n_epochs", "epochs")
        self._read_validation()
        log = parse_cadence(self.log_every_n_steps, "log_every_n_steps", "steps", zero=True)
        # The loggers count windows, however many optimizers step in one.
        self.log_cadence = None if not log.size else replace(log, unit="windows") if log.unit == "steps" else log

    def _bounds(self, side: str) -> list[Cadence]:
        values = {unit: getattr(self, f"{side}_{unit}") for unit in ("epochs", "steps")}
        return [
            parse_cadence(value, f"{side}_{unit}", unit, zero=True)
            for unit, value in values.items()
            if value not in (None, -1, math.inf)
        ]

    def _count(self, name: str, unit: str) -> int:
        count = parse_cadence(getattr(self, name), name, unit, zero=True)
        if count.unit != unit and (count.unit, unit) != ("steps", "batches"):
            raise InvalidArgument(f"`{name}` counts {unit}, but received {getattr(self, name)!r}.")
        return int(count.size)

    def _read_validation(self) -> None:
        every, interval = self.check_val_every_n_epoch, self.val_check_interval
        self.val_epochs = 1
        self.val_cadence: Cadence | None = None
        """Counted over the whole run. Without one, `val_check_interval` counts within each epoch."""
        if every is not None:
            cadence = parse_cadence(every, "check_val_every_n_epoch", "epochs")
            if cadence.unit == "epochs":
                self.val_epochs = int(cadence.size)
            else:
                self.val_cadence = cadence
        if isinstance(interval, float) and 0 <= interval <= 1:
            return
        cadence = parse_cadence(interval, "val_check_interval", "batches")
        if not is_whole(interval):
            self.val_cadence = cadence
        elif every is None:
            self.val_cadence = replace(cadence, unit="padded_batches")

    def check(self) -> None:
        """Refuse arguments that contradict each other."""
        every, interval = self.check_val_every_n_epoch, self.val_check_interval
        pair = f"`val_check_interval={interval!r}` and `check_val_every_n_epoch={every!r}`"
        if every is None and isinstance(interval, float) and interval < 1:
            raise InvalidArgument(f"{pair}: a fraction needs epochs to count in. Give an int, or a string with a unit.")
        budget, at_end = self.pass_limits["train"].budget, isinstance(interval, float) and interval == 1
        if budget and budget.unit != "steps" and self.val_cadence is None and not at_end:
            raise InvalidArgument(
                f"`val_check_interval={interval!r}` needs the length of an epoch, which `limit_train_batches="
                f'{self.limit_train_batches!r}` leaves open. Give it a unit, as in "500 steps".'
            )
        every_is_interval = every is not None and parse_cadence(every, "", "epochs").unit != "epochs"
        counts_across_epochs = self.val_cadence is not None and self.val_cadence.unit != "seconds"
        if (every_is_interval and interval != 1.0) or (counts_across_epochs and self.val_epochs != 1):
            raise InvalidArgument(f"{pair} both say when to validate. Give only `val_check_interval`.")

    def check_epoch_length(self, length: float, validates: bool) -> None:
        """Refuse a validation interval that an epoch of this length cannot keep."""
        interval = self.val_check_interval
        if not validates or self.val_cadence is not None or not isinstance(interval, int | float):
            return
        if isinstance(interval, float) and interval < 1 and length == math.inf:
            raise InvalidArgument(
                f"`val_check_interval={interval}` is a fraction, but the training data has no length. "
                'Give a number of batches, or a string such as "500 steps".'
            )
        if interval > length:
            raise InvalidArgument(
                f"`val_check_interval={interval}` is more than the {length} batches of an epoch, so it would never "
                "validate. Lower it, or set `check_val_every_n_epoch=None` to count across epochs."
            )

    @property
    def units(self) -> set[str]:
        """Every unit that the training loop is asked to count."""
        cadences = [*self.limits, *self.minimums, self.val_cadence, self.log_cadence, self.pass_limits["train"].budget]
        return {cadence.unit for cadence in cadences if cadence}

    def limit_reached(self, clock: Clock) -> bool:
        for limit in self.limits:  # noqa: SIM110  (asked at every step, and a generator costs more than the check)
            if getattr(clock, limit.unit) >= limit.size:
                return True
        return False

    def minimum_met(self, clock: Clock) -> bool:
        return all(minimum.reached(clock) for minimum in self.minimums)

    def epoch_length(self, available: float, window: int | None = None) -> float:
        """The batches of an epoch, given what the feed offers."""
        budget = self.pass_limits["train"].budget
        if budget and budget.unit == "steps":
            return min(available, budget.size * (window or self.accumulate_grad_batches))
        return available

    def validates_in(self, epoch: int) -> bool:
        return self.val_epochs == 1 or is_nth_epoch(epoch, self.val_epochs)

    @property
    def validates_once_an_epoch(self) -> bool:
        """Whether validation falls at the end of every epoch, and nowhere else."""
        interval = self.val_check_interval
        return self.val_cadence is None and self.val_epochs == 1 and isinstance(interval, float) and interval == 1

    def validation_due(self, last: Clock, clock: Clock, epoch_start: Clock, epoch_length: float) -> bool:
        """Whether to validate at this boundary, when the last validation was at `last`."""
        interval = self.val_check_interval
        if not self.validates_in(clock.epoch):
            return False
        if self.val_cadence is not None:
            return self.val_cadence.due(last, clock)
        assert isinstance(interval, int | float)
        if not isinstance(interval, float) or interval > 1:
            return Cadence(interval, "batches").due(last, clock, epoch_start)
        if interval == 1:
            return clock.data_ended
        parts = round(1 / interval) if interval else 0
        if not math.isclose(parts * interval, 1, rel_tol=1e-9):
            return Cadence(max(1, int(epoch_length * interval)), "batches").due(last, clock, epoch_start)
        return clock.data_ended or Cadence(epoch_length, "batches", parts).due(last, clock, epoch_start)

    def reload_due(self, loaded_in: float, epoch: int) -> bool:
        return 0 < self.reload_epochs <= epoch - loaded_in


def _plain(value: Any) -> Any:
    """A bool or one of NumPy's numbers as a Python int or float."""
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


_ARGUMENTS = frozenset(field.name for field in fields(Plan))
