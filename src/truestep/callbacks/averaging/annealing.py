"""The schedule that takes over when SWA starts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from truestep.engine.run import Run
    from truestep.schedule.cadence import Cadence

CURVES: dict[str, Callable[[float], float]] = {"cos": lambda part: (1 - math.cos(math.pi * part)) / 2, "linear": float}


class Annealing:
    """torch's `SWALR`, read off the run's clock: it takes any unit, and stepping it twice changes nothing."""

    def __init__(self, run: Run, rates: float | list[float], length: Cadence, curve: str, interval: str) -> None:
        self.run, self.optimizer = run, run.optimizers[0]
        self.rates, self.length, self.curve, self.interval = rates, length, curve, interval
        self.origin, self.elapsed = 0.0, 0.0

    def now(self) -> float:
        """The clock in the unit of `length`. A per-step schedule counts parts of an epoch."""
        run, clock = self.run, self.run.clock
        if self.length.unit != "epochs" or self.interval == "epoch" or clock.data_ended:
            return float(getattr(clock, self.length.unit))
        batches = run.epoch_length
        if clock.epoch and (batches == math.inf or run.plan.pass_limits["train"].budget):
            batches = run.position.epoch_start.batches / clock.epoch
        return clock.epoch + min(run.epoch_batches / batches, 1)

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Set the rates for the present. What the replaced scheduler would be given is of no use here."""
        before, self.elapsed = self.elapsed, max(self.now() - self.origin, self.elapsed)
        size, groups = self.length.size, self.optimizer.param_groups
        if size and before == self.elapsed:
            return
        old, new = (CURVES[self.curve](min(done / size, 1)) if size else 1 for done in (before, self.elapsed))
        rates = self.rates if isinstance(self.rates, list) else [self.rates] * len(groups)
        for group, target in zip(groups, rates, strict=False):
            first = target if old == 1 else (group["lr"] - old * target) / (1 - old)
            rate = target * new + first * (1 - new)
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """Its own state, and what an `SWALR` needs to carry on from it."""
        swalr = {"_step_count": int(self.elapsed) + 1, "_anneal_strategy": self.curve}
        return {"origin": self.origin, "elapsed": self.elapsed, **swalr}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.elapsed = state.get("elapsed", state["_step_count"] - 1)
        self.origin = state.get("origin", math.nan)
