"""What follows a batch, a window or an epoch, in its fixed order.

The tasks still owed are a list of names in the run's position. A snapshot holds that list, and a resumed run works
it off like any other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from truestep.checkpoint.progress import capture_pause, capture_progress
from truestep.engine.agreement import agree
from truestep.engine.evaluate import evaluate, evaluation_mode, in_stage
from truestep.engine.hooks import MONITORS, SAVERS
from truestep.engine.monitors import BEFORE_EPOCH_END
from truestep.engine.schedulers import step_schedulers
from truestep.engine.states import RunningStage
from truestep.engine.update import Step
from truestep.metrics.sync import sync_epoch
from truestep.runtime.speedups import fuse
from truestep.schedule.position import BY_TIME_LIMIT

if TYPE_CHECKING:
    from truestep.engine.run import Run

BEFORE_EPOCH = ("epoch_start_hooks", "open_pass", "agree")
AFTER_BATCH = ("batch_end_hooks", "agree", "step_saves")
AFTER_WINDOW = ("batch_end_hooks", "agree", "log", "step_saves", "validate", "step_plateaus", "validation_saves")
AFTER_EPOCH = (
    "last_log",
    "last_validation",
    "step_plateaus",
    "epoch_end_hooks",
    "epoch_monitors",
    "epoch_log",
    "epoch_plateaus",
    "closing_validation",
    "last_validation_saves",
    "epoch_saves",
    "agree",
    "next_epoch",
)
AT_THE_END = ("closing_validation", "last_validation_saves", "unsettle")


def settle(run: Run) -> None:
    """Do what is owed."""
    owed, called = run.position.owed, run.position.called
    while owed:
        _TASKS[owed[0]](run)
        del owed[0]
        called.clear()


def _open_pass(run: Run) -> None:
    for optimizer in run.optimizers if run.max_speed else ():  # The epoch's hooks may have added groups.
        fuse(optimizer)
    run.step = Step(run)
    feed = run.feeds["train"]
    run.guard_fetches()
    if run.clock.epoch or not feed.is_open:
        feed.open()


def _after_batch_end_hooks(run: Run) -> None:
    # The loop calls the hooks itself: a resumed run no longer has the batch to give them.
    if run.metrics.among_ranks:
        run.metrics.offer_windows()
    if run.metrics.watched:
        run.metrics.refresh()


def _log(run: Run) -> None:
    cadence = run.plan.log_cadence
    if cadence and (run.ledger.take("log", cadence) or (run.stopping and run.stopping != {BY_TIME_LIMIT})):
        if run.loggers:
            run.write_row(run.metrics.step_row())
            run.journal.note_rates()
        if run.runtime.device.type != "cpu":
            run.metrics.bar_numbers(wait=True)


def _last_log(run: Run) -> None:
    """A time limit writes the last step's row, which a longer run does not have."""
    unlogged = run.ledger.mark("log").windows != run.clock.windows
    if run.paused and run.stopping == {BY_TIME_LIMIT} and run.plan.log_cadence and unlogged:
        run.write_row(run.metrics.step_row())


def _step_saves(run: Run) -> None:
    run.io.check()
    if run.hooks[_STEP_SAVERS]:
        run.hooks.call_owed(_STEP_SAVERS, *run.last_batch)
    if not run.position.held:
        run.last_batch = (None, None, run.last_batch[2])


def _validate(run: Run, for_stop: bool = False) -> None:
    if not run.validation_due(for_stop=for_stop):
        return
    run.signals.act()
    position = run.position
    with in_stage(run, RunningStage.VALIDATING):
        run.hooks.call_module("on_validation_model_zero_grad")
    if not run.paused:
        run.frozen = capture_progress(run)

    def measured() -> None:
        """From here on the validation counts, and a resumed run does not repeat it."""
        position.validated_at, position.savers_await_validation = run.clock.windows, True
        position.owed[0] = "validation_end_hooks"
        if not run.paused:
            run.frozen = None
            run.clock.seconds = run.runtime.broadcast(run.elapsed())
            run.clock.validations += 1
            run.ledger.serve("validation")
        run.hooks.call_owed("on_validation_end")

    with run.journal.timing("validation"):
        evaluate(run, RunningStage.VALIDATING, measured)
    if not run.paused:
        run.frozen = None
    agree(run)


def validates_before_epoch_end(run: Run) -> bool:
    """Whether the plan or a stop request wants a validation here, and not only `validate_at_end`."""
    return run.validation_due(for_stop=run.stop_granted() and run.plan.validates_in(run.clock.epoch))


def _last_validation(run: Run) -> None:
    if validates_before_epoch_end(run):
        _validate(run, for_stop=True)


def _validation_end_hooks(run: Run) -> None:
    with evaluation_mode(run, RunningStage.VALIDATING):
        run.hooks.call_owed("on_validation_end")
    agree(run)


def _step_plateaus(run: Run) -> None:
    if run.schedulers:
        step_schedulers(run, "step", plateau=True)
        if run.position.validated_at == run.clock.windows:
            step_schedulers(run, "validation", plateau=False)
            step_schedulers(run, "validation", plateau=True)


def _closing_validation(run: Run) -> None:
    """For `validate_at_end`. It follows the epoch's end, which may decide to stop, and a longer run leaves it out."""
    if not run.plan.validate_at_end:
        return
    agree(run)
    if run.finished() and run.validation_due():
        if not run.paused:
            run.frozen, run.paused = capture_pause(run), True
        _validate(run, for_stop=True)


def _validation_saves(run: Run, last: bool = False) -> None:
    # At an epoch's last boundary they wait for its schedulers and stop decisions.
    if run.position.savers_await_validation and (last or not run.epoch_ending()):
        run.hooks.call_owed(f"{SAVERS}on_validation_end")
        run.position.savers_await_validation = False


def _epoch_end_hooks(run: Run) -> None:
    if not run.metrics.closing:
        run.ledger.notes[BEFORE_EPOCH_END] = run.metrics.present_values()
    run.metrics.close_pass()
    sync_epoch(run.metrics, run.runtime, run.module)
    run.hooks.call_owed("on_train_epoch_end")


def _epoch_monitors(run: Run) -> None:
    sync_epoch(run.metrics, run.runtime, run.module)
    run.hooks.call_owed(f"{MONITORS}on_train_epoch_end")


def _epoch_log(run: Run) -> None:
    sync_epoch(run.metrics, run.runtime, run.module)
    run.write_row(run.metrics.epoch_row())
    run.metrics.end_pass()
    run.position.epochs_wound_up += 1


def _epoch_plateaus(run: Run) -> None:
    step_schedulers(run, "epoch", plateau=True)
    step_schedulers(run, "step", plateau=True)


def _next_epoch(run: Run) -> None:
    clock, position = run.clock, run.position
    clock.epochs = clock.epoch = clock.epoch + 1
    position.in_epoch = position.settling = False
    run.ledger.notes.pop(BEFORE_EPOCH_END, None)
    run.feeds["train"].close()
    if run.paused and not run.finished():  # The stop request was taken back while the epoch was wound up.
        run.frozen, run.paused = None, False


_STEP_SAVERS = f"{SAVERS}on_train_batch_end"
_TASKS: dict[str, Callable[[Run], None]] = {
    "epoch_start_hooks": lambda run: run.hooks.call_owed("on_train_epoch_start"),
    "open_pass": _open_pass,
    "batch_end_hooks": _after_batch_end_hooks,
    "agree": agree,
    "log": _log,
    "step_saves": _step_saves,
    "validate": _validate,
    "validation_end_hooks": _validation_end_hooks,
    "step_plateaus": _step_plateaus,
    "validation_saves": _validation_saves,
    "last_log": _last_log,
    "last_validation": _last_validation,
    "epoch_end_hooks": _epoch_end_hooks,
    "epoch_monitors": _epoch_monitors,
    "epoch_log": _epoch_log,
    "epoch_plateaus": _epoch_plateaus,
    "closing_validation": _closing_validation,
    "last_validation_saves": lambda run: _validation_saves(run, last=True),
    "epoch_saves": lambda run: run.hooks.call_owed(f"{SAVERS}on_train_epoch_end"),
    "next_epoch": _next_epoch,
    "unsettle": lambda run: setattr(run.position, "settling", False),
}
