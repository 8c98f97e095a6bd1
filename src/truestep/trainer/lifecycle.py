"""One call of fit, validate, test or predict, from its checks to its teardown."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from truestep.callbacks import ModelCheckpoint
from truestep.checkpoint import snapshot, trust
from truestep.checkpoint.transfer import fit_to_shards
from truestep.core.hyperparameters import hyperparameters_to_log
from truestep.engine.evaluate import evaluate, predict
from truestep.engine.fit import fit
from truestep.engine.hooks import overrides
from truestep.engine.loading import batch_preparer, has_source
from truestep.engine.optimizers import configure_optimizers
from truestep.engine.states import RunningStage, TrainerFn, TrainerStatus
from truestep.loggers import CSVLogger, TensorBoardLogger
from truestep.metrics.sync import prepare_metric_objects
from truestep.preview import refuse_certain_failures
from truestep.runtime.batch_norm import sync_batch_norm, unsync_batch_norm
from truestep.runtime.cluster import SLURMEnvironment
from truestep.runtime.speedups import fuse
from truestep.schedule.position import Position
from truestep.trainer.assembly import with_module_callbacks
from truestep.trainer.checkpoint_path import open_checkpoint, requeue_path
from truestep.trainer.removed import refuse_private_overrides, refuse_removed_hooks
from truestep.trainer.spawn import spawn
from truestep.utilities.cloud_io import is_local, local_path
from truestep.utilities.exceptions import MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from truestep import Trainer
    from truestep.engine.run import Run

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
            resumed = _set_up(trainer, ckpt_path, weights_only)
            joint = fn is TrainerFn.FITTING and run.runtime.world_size > 1
            stack.enter_context(run.signals.watched(joint, _requeue_signal(run)))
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
            _release(run)
            if fn is TrainerFn.FITTING and instead is None:
                run.hooks.call("on_fit_end")
            _call_everyone(run, "teardown")
            run.io.wait()
            _share_trust(run)
            run.signals.received = max(run.runtime.gather_objects(run.signals.noted))
            run.runtime.finish()
            run.signals.act()
        except BaseException as exception:
            _interrupt(trainer, exception)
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


def _set_up(trainer: Trainer, ckpt_path: Any, weights_only: bool | None) -> dict[str, Any] | None:
    """Everything before the loop. Gives the progress that a fit is to carry on from."""
    run, module, fitting = trainer._run, trainer._run.module, trainer.state.fn is TrainerFn.FITTING
    run.training_began = run.rescued = run.in_step = run.replaying = False
    for kind in ("train", "val") if fitting else (_STAGES[TrainerFn(str(run.state.fn))].dataloader_prefix,):
        run.feeds.pop(kind, None)
    run.hooks.clear()
    run.metrics.abandon()
    if overrides(module, "configure_callbacks") and (brought := run.hooks.call_module("configure_callbacks")):
        run.callbacks[:] = with_module_callbacks(run.callbacks, brought)
    for callback in run.callbacks:
        callback.log, callback.log_dict = _ModuleLog(run, "log"), _ModuleLog(run, "log_dict")
    _check(run)
    if fitting:
        _begin_fit(run)

    trainer.accelerator.setup_device(run.runtime.device)
    run.runtime.start()
    for owner in (run.datamodule, module):
        if overrides(owner, "prepare_data"):
            if not (run.runtime.local_rank if owner.prepare_data_per_node else run.runtime.rank):
                owner.prepare_data()
            run.runtime.barrier(patient=True)
    _share_trust(run)
    checkpoint = open_checkpoint(trainer, ckpt_path, weights_only)
    source = str(run.ckpt_path)
    for logger in run.loggers:
        getattr(logger, "experiment", None)  # Claims the version's folder, before anything asks where that is.
        if isinstance(logger, CSVLogger | TensorBoardLogger):
            logger._version = run.runtime.broadcast(logger.version)
    run.profiler.setup(
        str(run.state.fn), run.runtime.local_rank if run.runtime.world_size > 1 else None, trainer.log_dir
    )
    _call_everyone(run, "setup")
    if overrides(module, "configure_model"):
        with trainer.init_module():
            run.hooks.call_module("configure_model")
    trainer.accelerator.setup(trainer)
    # In its own precision first, so that wider weights are not rounded on their way in.
    run.runtime.precision.convert_module(module)
    if run.sync_batchnorm and run.runtime.world_size > 1 and fitting:
        sync_batch_norm(module, run.runtime)
    run.runtime.shard(module, loading=checkpoint is not None)
    if checkpoint is not None:
        checkpoint = fit_to_shards(run, checkpoint) if run.runtime.sharded else checkpoint
        snapshot.restore_module(run, checkpoint, source)
        if fitting:
            snapshot.restore_callbacks(run, checkpoint)

    run.metrics.clear()
    run.runtime.place(module)
    prepare_metric_objects(module, run.runtime)
    run.prepare_batch = batch_preparer(run, run.runtime.device)
    if fitting:
        run.can_validate = _has_validation(run)
        if run.plan.validate_at_end and not run.can_validate:
            raise MisconfigurationException("`validate_at_end=True` needs validation data and a `validation_step`.")
        configure_optimizers(run)
        run.hooks.call("on_fit_start")
    if run.loggers and trainer.enable_autolog_hparams:
        hyperparameters = hyperparameters_to_log(module, run.datamodule)
        for logger in run.loggers:
            if hyperparameters is not None:
                logger.log_hyperparams(hyperparameters)
            logger.log_graph(module)
            logger.save()
    if not fitting:
        return None
    resumed = None if checkpoint is None else snapshot.restore_training(run, checkpoint, source)
    if run.max_speed:
        _speed_up(run)
    if isinstance(trainer.logger, CSVLogger | TensorBoardLogger) and trainer.is_global_zero:
        folder = trainer.logger.log_dir
        if is_local(folder):
            run.journal.open(local_path(folder))
    return resumed


def _speed_up(run: Run) -> None:
    on = [f"fused {type(optimizer).__name__} updates" for optimizer in run.optimizers if fuse(optimizer)]
    on += ["background checkpoints"] * run.io.in_background
    on += ["pinned batches copied on a side stream"] * (run.runtime.device.type == "cuda")
    rank_zero_info(f'`speed="max"` turns on: {", ".join(on) or "nothing, with these optimizers and plugins"}.')


def _check(run: Run) -> None:
    """Refuse what is already known not to work."""
    module, stage = run.module, run.state.stage
    assert stage is not None
    kind, name = stage.dataloader_prefix, type(module).__name__
    for owner in (module, *run.callbacks):
        refuse_removed_hooks(owner)
    for owner in (run.datamodule, run.profiler, run.io, run.runtime.precision, run.trainer.strategy, *run.loggers):
        refuse_private_overrides(owner)
    for step in {"train": ("training", "validation"), "val": ("validation",)}.get(kind, (kind,)):
        if "dataloader_iter" in inspect.signature(getattr(module, f"{step}_step")).parameters:
            raise MisconfigurationException(
                f"`{name}.{step}_step` takes `dataloader_iter`, which is not supported. Take `(batch, batch_idx)`, "
                "and let the loader group the batches that one step needs."
            )
    needed = {"train": ("training_step", "configure_optimizers"), "val": ("validation_step",), "test": ("test_step",)}
    for method in needed.get(kind, ()):
        if not overrides(module, method):
            raise MisconfigurationException(f"`trainer.{run.state.fn}` needs a `{method}` method, and {name} has none.")
    if kind == "predict" and not overrides(module, "predict_step") and module.forward.__name__.startswith("_forward"):
        raise MisconfigurationException(f"`trainer.predict` needs `predict_step` or `forward`, and {name} has neither.")
    # `setup` may yet attach the hook, so an absent one is certain only where there is no `setup`.
    may_appear = any(overrides(owner, "setup") for owner in (module, run.datamodule))
    if not has_source(run, kind) and not may_appear and not run.plan.pass_limits[kind].off:
        raise MisconfigurationException(
            f"`trainer.{run.state.fn}` has no data. Pass a loader or a datamodule, or write `{kind}_dataloader`."
        )
    run.counted_units = set()
    budgets = [run.plan.pass_limits[k].budget for k in (("train", "val") if kind == "train" else (kind,))]
    for unit in {budget.unit for budget in budgets if budget} | (run.plan.units if kind == "train" else set()):
        run.require_unit(unit, "An interval or a limit of the Trainer", at_update=False)
    if kind == "train" and run.loss_weighting != "batches":
        run.require_unit(run.loss_weighting, "`loss_weighting`")
    if kind == "train" and not module.automatic_optimization:
        for option, is_set in (
            ("gradient_clip_val", run.gradient_clip_val),
            ("loss_weighting", run.loss_weighting != "batches"),
            ("accumulate_grad_batches", run.plan.accumulate_grad_batches != 1),
        ):
            if is_set:
                raise MisconfigurationException(
                    f"`Trainer({option}=...)` has no effect in manual optimization. Remove it, and do it in "
                    "`training_step`, or use automatic optimization."
                )


def _begin_fit(run: Run) -> None:
    """A later fit on the same Trainer goes on counting, and starts a new epoch."""
    plan, clock, old = run.plan, run.clock, run.position
    plan.check()
    if plan.min_epochs is None and plan.min_steps is None:
        plan.min_epochs = 0
    if plan.max_epochs is None:
        bounded = plan.limits or any(getattr(callback, "_duration", None) is not None for callback in run.callbacks)
        if not bounded:
            rank_zero_warn("No limit was given, so `max_epochs` is 1000. To train without end, give `max_epochs=-1`.")
        plan.max_epochs = -1 if bounded else 1000
    clock.epoch = clock.epochs
    run.ledger.begin_fit()
    run.position = Position(validated_at=old.validated_at)
    run.can_validate = has_source(run, "val") and overrides(run.module, "validation_step")
    run.last_check = refuse_certain_failures
    run.stop_requests.clear()
    run.stopping.clear()
    run.monitors_found.clear()
    run.frozen, run.paused, run.weights_replaced, run.switched = None, False, False, {}


def _has_validation(run: Run) -> bool:
    has_data, has_step = has_source(run, "val"), overrides(run.module, "validation_step")
    if has_data and not has_step:
        rank_zero_warn("There is validation data but no `validation_step`, so there is no validation.")
    return has_data and has_step


def _call_everyone(run: Run, hook: str) -> None:
    if run.datamodule is not None:
        getattr(run.datamodule, hook)(stage=run.state.fn)
    run.hooks.call(hook, stage=run.state.fn)


def _anomaly_mode(trainer: Trainer) -> Any:
    return torch.autograd.set_detect_anomaly(True) if trainer._detect_anomaly else ExitStack()


def _release(run: Run) -> None:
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


def _interrupt(trainer: Trainer, exception: BaseException) -> None:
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
        cleanup.callback(_release, run)
        run.hooks.call("on_exception", exception)
        if run.datamodule is not None:
            run.datamodule.on_exception(exception)
        saver = next((callback for callback in run.callbacks if isinstance(callback, ModelCheckpoint)), None)
        if by_signal and run.signals.received == _requeue_signal(run):
            _requeue(trainer)
        elif by_signal and run.worth_rescuing and not run.rescued and saver is not None:
            saver.save_interrupted(trainer)
        run.io.wait()
        run.runtime.barrier()  # A launcher ends every rank when the first one exits, so none does before the save.
        if run.signals.received:
            rank_zero_info(f"A signal ended the run at step {run.clock.steps}.")
    run.state.stage = None


def _requeue_signal(run: Run) -> int | None:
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


def _share_trust(run: Run) -> None:
    """What the first rank wrote, every rank may load."""
    run.io.wait()
    trust.own_digests.update(run.runtime.broadcast(trust.own_digests))


class _ModuleLog:
    """A callback's `self.log`, which goes to the module that is running."""

    def __init__(self, run: Run | None, method: str) -> None:
        self.run, self.method = run, method

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if self.run is None:
            raise MisconfigurationException(f"A callback can call `self.{self.method}` only while a Trainer runs it.")
        getattr(self.run.module, self.method)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ModuleLog, (None, self.method)
