"""Everything that a call does before its loop, in the order of Lightning's hooks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from truestep.checkpoint import snapshot, trust
from truestep.checkpoint.transfer import fit_to_shards
from truestep.core.hyperparameters import hyperparameters_to_log
from truestep.engine.hooks import overrides
from truestep.engine.loading import batch_preparer, has_source
from truestep.engine.optimizers import configure_optimizers
from truestep.engine.states import TrainerFn
from truestep.loggers import CSVLogger, TensorBoardLogger
from truestep.metrics.sync import prepare_metric_objects
from truestep.preview import refuse_certain_failures
from truestep.runtime.batch_norm import sync_batch_norm
from truestep.runtime.speedups import fuse
from truestep.schedule.position import Position
from truestep.trainer.assembly import with_module_callbacks
from truestep.trainer.checkpoint_path import open_checkpoint
from truestep.trainer.checks import check_call
from truestep.utilities.cloud_io import is_local, local_path
from truestep.utilities.exceptions import MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from truestep import Trainer
    from truestep.engine.run import Run


def set_up(trainer: Trainer, ckpt_path: Any, weights_only: bool | None) -> dict[str, Any] | None:
    """Everything before the loop. Gives the progress that a fit is to carry on from."""
    run, module, fitting = trainer._run, trainer._run.module, trainer.state.fn is TrainerFn.FITTING
    run.training_began = run.rescued = run.in_step = run.replaying = False
    assert run.state.stage is not None
    for kind in ("train", "val") if fitting else (run.state.stage.dataloader_prefix,):
        run.feeds.pop(kind, None)
    run.hooks.clear()
    run.metrics.abandon()
    if overrides(module, "configure_callbacks") and (brought := run.hooks.call_module("configure_callbacks")):
        run.callbacks[:] = with_module_callbacks(run.callbacks, brought)
    for callback in run.callbacks:
        callback.log, callback.log_dict = _ModuleLog(run, "log"), _ModuleLog(run, "log_dict")
    check_call(run)
    if fitting:
        _begin_fit(run)

    trainer.accelerator.setup_device(run.runtime.device)
    run.runtime.start()
    for owner in (run.datamodule, module):
        if overrides(owner, "prepare_data"):
            if not (run.runtime.local_rank if owner.prepare_data_per_node else run.runtime.rank):
                owner.prepare_data()
            run.runtime.barrier(patient=True)
    share_trust(run)
    checkpoint = open_checkpoint(trainer, ckpt_path, weights_only)
    source = str(run.ckpt_path)
    for logger in run.loggers:
        getattr(logger, "experiment", None)  # Claims the version's folder, before anything asks where that is.
        if isinstance(logger, CSVLogger | TensorBoardLogger):
            logger._version = run.runtime.broadcast(logger.version)
    run.profiler.setup(
        str(run.state.fn), run.runtime.local_rank if run.runtime.world_size > 1 else None, trainer.log_dir
    )
    call_everyone(run, "setup")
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


def _speed_up(run: Run) -> None:
    on = [f"fused {type(optimizer).__name__} updates" for optimizer in run.optimizers if fuse(optimizer)]
    on += ["background checkpoints"] * run.io.in_background
    on += ["pinned batches copied on a side stream"] * (run.runtime.device.type == "cuda")
    rank_zero_info(f'`speed="max"` turns on: {", ".join(on) or "nothing, with these optimizers and plugins"}.')


def call_everyone(run: Run, hook: str) -> None:
    if run.datamodule is not None:
        getattr(run.datamodule, hook)(stage=run.state.fn)
    run.hooks.call(hook, stage=run.state.fn)


def share_trust(run: Run) -> None:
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
