"""A size and a unit, and the one rule that says when it is due."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any

from truestep.schedule.clock import Clock
from truestep.utilities.exceptions import InvalidArgument

_COUNT_UNITS = {name: f"{name}s" for name in ("step", "epoch", "sample", "token")} | {"batch": "batches"}
_COUNT_UNITS |= {unit: unit for unit in _COUNT_UNITS.values()}
_SECONDS = {
    word: seconds
    for seconds, words in {
        1: "s sec secs second seconds",
        60: "min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for word in words.split()
}
_SCALES = {None: 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
# A scale goes only with a counted unit, so that "5 ms" is refused and not read as five million seconds.
_QUANTITY = re.compile(
    r"(?P<number>(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,2})?)\s*"
    rf"(?:(?P<scale>[kmbt])?\s*(?P<count>{'|'.join(_COUNT_UNITS)})|(?P<time>{'|'.join(_SECONDS)}))"
)
_DURATION = re.compile(r"(\d+):(\d{1,2}):(\d{1,2}):(\d{1,2})")
_HOW = (
    'Give a number and a unit, such as "500 steps", "10k samples" or "30 min". The units are steps, batches, epochs, '
    'samples, tokens, seconds, minutes, hours and days; a time may also be "DD:HH:MM:SS".'
)


@dataclass(frozen=True, slots=True)
class Cadence:
    """`size / parts` of `unit`, which names a counter of the clock. It serves as an interval and as a limit."""

    size: float
    unit: str
    parts: int = 1

    def passed(self, before: float, now: float) -> bool:
        """Whether a counter reached or passed a multiple on its way from `before` to `now`."""
        return not self.size or now * self.parts // self.size > before * self.parts // self.size

    def due(self, mark: Clock, clock: Clock, origin: Clock | None = None) -> bool:
        """Whether a multiple, counted from `origin`, lies after `mark` and not after `clock`."""
        unit = self.unit
        start = getattr(origin, unit) if origin else 0
        return self.passed(max(getattr(mark, unit) - start, 0), getattr(clock, unit) - start)

    def reached(self, clock: Clock, origin: Clock | None = None) -> bool:
        """Whether `size` has gone by since `origin`."""
        elapsed: float = getattr(clock, self.unit) - (getattr(origin, self.unit) if origin else 0)
        return elapsed >= self.size

    def __str__(self) -> str:
        singular = "batch" if self.unit == "batches" else self.unit.removesuffix("s")
        return f"{self.size} {singular if self.size == 1 else self.unit}"


def is_nth_epoch(epoch: int, n: int) -> bool:
    """Whether the epoch with this index completes a multiple of `n` epochs."""
    return Cadence(n, "epochs").passed(epoch, epoch + 1)


def parse_cadence(value: Any, name: str, unit: str | None = None, *, zero: bool = False) -> Cadence:
    """Read the argument `name`. A bare int counts `unit`, and `zero` allows a size of nothing."""
    if isinstance(value, str):
        cadence = _parse_text(value, name)
    elif isinstance(value, timedelta | Mapping):
        try:
            duration = timedelta(**value) if isinstance(value, Mapping) else value
        except TypeError as error:
            raise InvalidArgument(f"`{name}={value!r}` takes the keywords of `datetime.timedelta`: {error}.") from None
        cadence = Cadence(duration.total_seconds(), "seconds")
    elif unit and is_whole(value):
        cadence = Cadence(int(value), unit)
    else:
        whole = f"a whole number of {unit}, " if unit else ""
        raise InvalidArgument(f"`{name}` takes {whole}a timedelta or a string, but received {value!r}. {_HOW}")
    if cadence.size < 0 or (cadence.size == 0 and not zero and cadence.unit != "seconds"):
        raise InvalidArgument(f"`{name}` must be {'0 or more' if zero else 'above 0'}, but received {value!r}.")
    return cadence


def is_whole(value: Any) -> bool:
    """Whether this is an integer of any library, or a float such as `1e5` that holds one."""
    return not isinstance(value, bool) and (
        hasattr(value, "__index__") or (isinstance(value, float) and value.is_integer())
    )


def _parse_text(text: str, name: str) -> Cadence:
    cleaned = text.strip().lower()
    if duration := _DURATION.fullmatch(cleaned):
        days, hours, minutes, seconds = map(int, duration.groups())
        return Cadence(((days * 24 + hours) * 60 + minutes) * 60 + seconds, "seconds")
    match = _QUANTITY.fullmatch(cleaned)
    if not match:
        comma = " A comma may mark thousands or decimals: write 1_000 or 1.5." if "," in text else ""
        raise InvalidArgument(f"`{name}={text!r}` is ambiguous or has an unknown unit.{comma} {_HOW}")
    number = Decimal(match["number"])
    if match["time"]:
        return Cadence(float(number * _SECONDS[match["time"]]), "seconds")
    size, unit = number * _SCALES[match["scale"]], _COUNT_UNITS[match["count"]]
    if not match["scale"] and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", match["number"]):
        raise InvalidArgument(f"`{name}={text!r}` is ambiguous: the point may mark thousands or decimals. {_HOW}")
    if size != int(size):
        raise InvalidArgument(f"`{name}={text!r}` must come to a whole number of {unit}. {_HOW}")
    return Cadence(int(size), unit)
