"""Stepping the learning-rate schedulers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from truestep.engine import monitors

if TYPE_CHECKING:
    from truestep.engine.run import Run


def step_schedulers(run: Run, interval: str, *, plateau: bool) -> None:
    """Step those of this interval and kind that are due. A plateau scheduler stays due until it has a new value."""
    if not run.schedulers or not run.module.automatic_optimization:
        return
    for index, config in enumerate(run.schedulers):
        if config.interval != interval or bool(config.reduce_on_plateau) != plateau:
            continue
        job, value = f"scheduler {index}", None
        if plateau:
            assert config.monitor is not None
            monitors.require(run, config.monitor, type(config.scheduler).__name__, config.strict)
        if not run.ledger.due(job, config.cadence, in_this_fit=True):
            continue
        if plateau:
            if (reading := monitors.consume(run, str(config.monitor), job)) is None:
                continue
            value = reading.value
        run.hooks.call_module("lr_scheduler_step", config.scheduler, value)
        run.ledger.serve(job)
