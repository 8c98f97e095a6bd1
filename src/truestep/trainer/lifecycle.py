"""One call of fit, validate, test or predict, from its set-up to its teardown."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from truestep.engine.evaluate import evaluate, predict
from truestep.engine.fit import fit
from truestep.engine.states import RunningStage, TrainerFn, TrainerStatus
from truestep.trainer.ending import interrupt, release, requeue_signal
from truestep.trainer.set_up import call_everyone, set_up, share_trust
from truestep.trainer.spawn import spawn

if TYPE_CHECKING:
    from truestep import Trainer

_STAGES = {
    TrainerFn.FITTING: RunningStage.TRAINING,
    TrainerFn.VALIDATING: RunningStage.VALIDATING,
    TrainerFn.TESTING: RunningStage.TESTING,
    TrainerFn.PREDICTING: RunningStage.PREDICTING,
}


def execute(
    trainer: Trainer,
    fn: TrainerFn,
    ckpt_path: Any,
    weights_only: bool | None,
    keep: bool = True,
    instead: Callable[[], Any] | None = None,
) -> Any:
    """Run one call on the module and data that are attached.

    `keep` is predict's `return_predictions`. `instead` runs in place of the loop, after the same set-up.
    """
    run, state, result = trainer._run, trainer.state, None
    if run.runtime.start_method is not None:
        return spawn(trainer, execute, fn, ckpt_path, weights_only, keep, instead)
    state.fn, state.stage, state.status = fn, _STAGES[fn], TrainerStatus.RUNNING
    with ExitStack() as stack:
        try:
            resumed = set_up(trainer, ckpt_path, weights_only)
            joint = fn is TrainerFn.FITTING and run.runtime.world_size > 1
            stack.enter_context(run.signals.watched(joint, requeue_signal(run)))
            if instead is None:
                run.module.zero_grad()
            if instead is not None:
                result = instead()
            elif fn is TrainerFn.FITTING:
                with torch.enable_grad(), _anomaly_mode(trainer):
                    fit(run, resumed)
            elif fn is TrainerFn.PREDICTING:
                result = predict(run, keep)
            else:
                result = evaluate(run, _STAGES[fn])
            release(run)
            if fn is TrainerFn.FITTING and instead is None:
                run.hooks.call("on_fit_end")
            call_everyone(run, "teardown")
            run.io.wait()
            share_trust(run)
            run.signals.received = max(run.runtime.gather_objects(run.signals.noted))
            run.runtime.finish()
            run.signals.act()
        except BaseException as exception:
            interrupt(trainer, exception)
            if isinstance(exception, KeyboardInterrupt):
                raise SystemExit(130) from None
            raise
    run.journal.close("finished")
    for logger in run.loggers:
        logger.finalize("success")
    run.profiler.describe()
    run.profiler.teardown(fn)
    state.stage, state.status = None, TrainerStatus.FINISHED
    return result


def _anomaly_mode(trainer: Trainer) -> Any:
    return torch.autograd.set_detect_anomaly(True) if trainer._detect_anomaly else ExitStack()
