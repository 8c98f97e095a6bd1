"""Which evaluation batches a monitor writes a row for."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from truestep import Trainer


def logs_batch(trainer: Trainer, count: int) -> bool:
    """Whether the `count`th batch of an evaluation gets a row: each `log_every_n_steps`th, or else the first."""
    cadence = trainer._run.plan.log_cadence
    if cadence is None:
        return False
    return cadence.passed(count - 1, count) if cadence.unit in ("windows", "steps", "batches") else count == 1
