"""The only counters of a run."""

from dataclasses import dataclass, fields
from operator import attrgetter


@dataclass(slots=True)
class Clock:
    """How much training is complete. Only the loop advances it."""

    epoch: int = 0
    """The index of the present epoch. It moves on after the epoch-end hooks, as `current_epoch` does."""
    epochs: int = 0
    """Epochs whose data has ended."""
    batches: int = 0
    padded_batches: int = 0
    """Batches in closed windows, counting a short window as a full one."""
    windows: int = 0
    """Closed accumulation windows. Each is a boundary, and this is its number."""
    steps: int = 0
    """Optimizer steps, applied or not: `global_step`."""
    updates: int = 0
    """Windows whose update the loss scaler did not drop."""
    samples: int = 0
    tokens: int = 0
    seconds: float = 0.0
    validations: int = 0

    @property
    def data_ended(self) -> bool:
        """Whether the present epoch has no more batches."""
        return self.epochs > self.epoch

    def copy(self) -> "Clock":
        return Clock(*_readings(self))

    def state_dict(self) -> dict[str, float]:
        return dict(zip(_COUNTERS, _readings(self), strict=True))

    def load_state_dict(self, state: dict[str, float]) -> "Clock":
        for name, reading in state.items():
            setattr(self, name, reading)
        return self


_COUNTERS = [field.name for field in fields(Clock)]
_readings = attrgetter(*_COUNTERS)
