"""Letting go when a call ends, and saving when an exception or a signal ends it."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

from truestep.callbacks import ModelCheckpoint
from truestep.engine.states import TrainerFn, TrainerStatus
from truestep.runtime.batch_norm import unsync_batch_norm
from truestep.runtime.cluster import SLURMEnvironment
from truestep.trainer.checkpoint_path import requeue_path
from truestep.utilities.rank_zero import rank_zero_info

if TYPE_CHECKING:
    from truestep import Trainer
    from truestep.engine.run import Run


def release(run: Run) -> None:
    """Let go of workers, batches and the device, and wait for background saves."""
    for feed in run.feeds.values():
        feed.shut_down()
    run.metrics.refresh()
    run.metrics.hook = run.metrics.batch = None
    run.last_batch = (None, None, 0)
    run.io.wait()
    run.io.teardown()
    if run.sync_batchnorm:
        unsync_batch_norm(run.module)
    run.runtime.release(run.module, run.optimizers)
    run.trainer.accelerator.teardown()


def interrupt(trainer: Trainer, exception: BaseException) -> None:
    """Tell everyone, save a run that a signal is ending, and clean up even if that fails too."""
    run = trainer._run
    run.state.status = TrainerStatus.INTERRUPTED
    by_signal = bool(run.signals.received) and isinstance(exception, SystemExit | KeyboardInterrupt)
    by_signal = by_signal and not run.signals.forced and not run.in_step
    run.runtime.fail(exception, jointly=by_signal and run.state.fn is TrainerFn.FITTING)
    with ExitStack() as cleanup:
        for logger in run.loggers:
            cleanup.callback(logger.finalize, "failed")
        cleanup.callback(run.profiler.teardown, run.state.fn)
        cleanup.callback(run.journal.close, "interrupted")
        cleanup.callback(release, run)
        run.hooks.call("on_exception", exception)
        if run.datamodule is not None:
            run.datamodule.on_exception(exception)
        saver = next((callback for callback in run.callbacks if isinstance(callback, ModelCheckpoint)), None)
        if by_signal and run.signals.received == requeue_signal(run):
            _requeue(trainer)
        elif by_signal and run.worth_rescuing and not run.rescued and saver is not None:
            saver.save_interrupted(trainer)
        run.io.wait()
        run.runtime.barrier()  # A launcher ends every rank when the first one exits, so none does before the save.
        if run.signals.received:
            rank_zero_info(f"A signal ended the run at step {run.clock.steps}.")
    run.state.stage = None


def requeue_signal(run: Run) -> int | None:
    cluster = run.runtime.cluster
    return cluster.requeue_signal if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue else None


def _requeue(trainer: Trainer) -> None:
    run = trainer._run
    if run.worth_rescuing:
        trainer.save_checkpoint(requeue_path(trainer))
        run.io.wait()
    if trainer.is_global_zero:
        for logger in run.loggers:
            logger.finalize("finished")
        run.runtime.cluster.requeue()
