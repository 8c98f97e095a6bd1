"""What the ranks decide together: stopping, signals, the clock's sums and time, and the end of uneven data."""

from __future__ import annotations

from typing import TYPE_CHECKING

from truestep.schedule.position import BY_A_RANK, BY_TIME_LIMIT
from truestep.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from truestep.engine.run import Run

_FLAGS = 7
_MOST_PENDING_BYTES = 2**30


def agree(run: Run) -> None:
    """Exchange one short message with the other ranks, and leave all with the same clock and the same decisions."""
    runtime, clock, position = run.runtime, run.clock, run.position
    if runtime.world_size == 1:
        return
    requests, feed = run.stop_requests, run.feeds.get("train")
    out_of_time = BY_TIME_LIMIT in requests
    is_last = feed is not None and feed.is_open and feed.is_last and run.epoch_batches < run.epoch_length
    counted = position.uncounted if runtime.counts else (0, 0)
    flags = [len(requests) > out_of_time, out_of_time, run.signals.noted, run.elapsed(), *counted, is_last]
    read_device = not position.held and _values_are_wanted(run)
    rows = runtime.exchange(flags + run.step_values.numbers(read_device))
    asked, timed_out, signals, seconds, samples, tokens, ended = list(zip(*rows, strict=True))[:_FLAGS]

    run.stopping.clear()
    run.stopping.update([BY_A_RANK] * any(asked) + [BY_TIME_LIMIT] * any(timed_out))
    run.signals.received = int(max(signals)) if any(signals) and _can_save_here(run) else 0
    clock.seconds = seconds[0]
    clock.samples, clock.tokens = clock.samples + int(sum(samples)), clock.tokens + int(sum(tokens))
    position.uncounted, position.out_of_data = (0, 0), any(ended)
    if any(ended) and not all(ended):
        warn_of_uneven_data()
    run.step_values.take([row[_FLAGS:] for row in rows], read_device)


def agree_to_step(run: Run, counts: tuple[int, int] | None, ran_dry: bool) -> tuple[int, int] | None:
    """Before a step that some rank may have no batch for: the samples and tokens of all ranks, or None for no step."""
    own = counts if counts and run.runtime.counts else (0, 0)
    ready, dry, samples, tokens = zip(*run.runtime.exchange([counts is not None, ran_dry, *own]), strict=True)
    if any(dry) and not all(dry):
        warn_of_uneven_data()
    return (int(sum(samples)), int(sum(tokens))) if all(ready) else None


def _can_save_here(run: Run) -> bool:
    """A save inside a window gathers every rank's gradients, so a large job acts on a signal when the window closes."""
    if not run.position.held or run.runtime.sharded:
        return True
    pending: int = sum(parameter.nbytes for parameter in run.module.parameters() if parameter.requires_grad)
    return pending * run.runtime.world_size <= _MOST_PENDING_BYTES


def _values_are_wanted(run: Run) -> bool:
    """Whether to wait for step values that are still on the device. On the CPU there are none."""
    if run.runtime.device.type == "cpu" or run.metrics.watched or run.stop_requests or run.epoch_ending():
        return True
    cadence = run.plan.log_cadence
    # The other ranks' share of these counters is not in yet, so whether a row is due cannot be told.
    row_due = cadence is not None and (
        cadence.unit in ("samples", "tokens", "seconds") or run.ledger.due("log", cadence)
    )
    names = {entry.settings.name for entry in run.metrics.training.values()}
    names |= {entry.step_name for entry in run.metrics.training.values()}
    monitored = any(getattr(watcher, "monitor", None) in names for watcher in (*run.callbacks, *run.schedulers))
    return row_due or monitored or run.validation_due()


def warn_of_uneven_data() -> None:
    rank_zero_warn("The ranks' training data differs in length. The epoch ends for all with the shortest.")
